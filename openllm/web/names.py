"""What the page calls runs, models and data."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from openllm.messages import Message
from openllm.runs.folder import Run, runs_folder
from openllm.settings import DEFAULT_DATA, SIZES, Settings
from openllm.settings.groups import repo_of_size

LONGEST_TITLE, SOURCES_NAMED = 80, 3
AUTOMATIC_FOLDER = re.compile(r"(\d{8}-\d{6})-[0-9a-f]{4}")


def tidy(title: str) -> str:
    return " ".join(title.encode(errors="replace").decode().split())[:LONGEST_TITLE]


def key_of(run: Run) -> str:
    """What a click knows a run by. Two sweeps may each have a folder of the same name."""
    return "|".join(run.path.relative_to(runs_folder()).parts) if runs_folder() in run.path.parents else run.name


def set_title(run: Run, title: str) -> None:
    run.title_path.write_text(tidy(title), encoding="utf-8")


def title_of(run: Run) -> str:
    title = ""
    with suppress(OSError):
        title = run.title_path.read_text(encoding="utf-8", errors="replace")
    return title or key_of(run).replace("|", "/")


def new_title(settings: Settings, others: Iterable[Run]) -> str:
    """Such as "notes · small" or "pairs · small · dpo", in no language, and numbered if another run has it."""
    text = "Wikipedia" if short(settings.data[0]) == short(DEFAULT_DATA) else short(settings.data[0])
    base = short(settings.base)
    if parent := run_of_model(settings.base):  # the base that its title names, or the name that its user gave it
        base = re.sub(r" \(\d+\)$", "", title_of(parent).split(" · ")[:2][-1])
    parts = [text[:30], base[:30]]
    if settings.stage not in ("auto", "pretrain"):
        parts.append(settings.stage)
    wanted, taken = tidy(" · ".join(parts)), set(map(title_of, others))
    numbered = (f"{wanted} ({number})" for number in itertools.count(2))
    return next(title for title in itertools.chain([wanted], numbered) if title not in taken)


def began(run: Run) -> datetime:
    with suppress(ValueError):
        if found := AUTOMATIC_FOLDER.fullmatch(run.name):
            return datetime.strptime(found[1], "%Y%m%d-%H%M%S")
    return datetime.fromtimestamp(run.config_path.stat().st_mtime)


def short(name: str) -> str:
    return Path(name if os.path.isabs(name) else name.partition("@")[0]).name or name


def run_of_model(name: str) -> Run | None:
    path = Path(name)
    is_model = path.is_absolute() and path.name == "model" and Run(path.parent).exists()
    return Run(path.parent) if is_model else None


def of_model(name: str) -> str:
    if run := run_of_model(name):
        return Message("the model of “{title}”", title=title_of(run))
    sizes = {spelling: f"OpenLLM {size}" for size in SIZES for spelling in (size, repo_of_size(size))}
    built_in = {"demo": Message("the tiny demo base"), "scratch": Message("a new model")}
    return (sizes | built_in).get(name.partition("@")[0]) or short(name)


def of_data(data: Sequence[str]) -> Message:
    built_in = {DEFAULT_DATA: Message("OpenLLM's Wikipedia text"), "sample": Message("the built-in sample")}
    names = [built_in.get(name.partition("@")[0]) or short(name) for name in data[:SOURCES_NAMED]]
    if len(data) > SOURCES_NAMED:
        return Message("{names} and {count:,} more", names=names, count=len(data) - SOURCES_NAMED)
    return Message("{names}", names=names)
