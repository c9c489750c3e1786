"""The model card. It quotes no text and names no local file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openllm.data.text.languages import ENGLISH
from openllm.evaluation.result import Result
from openllm.evaluation.statistics import Change, as_perplexity
from openllm.export.card_edits import MARK, with_users_words
from openllm.export.usage import ways_to_run
from openllm.hub.download import DATASET_NAME, MODEL_NAME
from openllm.hub.lineage import public_family
from openllm.runs.remote.outbound import without_names
from openllm.settings import Settings
from openllm.settings.flags import DATA_SETTINGS, MODEL_SETTINGS, names_in

FILE, PLOT = "README.md", "loss.png"
ALWAYS_SHOWN = (
    "stage",
    "method",
    "steps",
    "learning_rate",
    "anchor",
    "batch_size",
    "accumulation",
    "seq_len",
    "schedule",
    "seed",
)
NEVER_SHOWN = {*DATA_SETTINGS, "base", "include", "exclude", "row_formats", "teacher", "teacher_model"}
NEVER_SHOWN |= {"output", "push_to", "public", "overwrite", "backup_data"}


def plain(text: object) -> str:
    """Markdown that shows exactly this text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~#$!@]|:(?=//)", lambda mark: f"&#{ord(mark[0])};", " ".join(str(text).split()))


def source_link(name: str, kind: str = "") -> str:
    if os.path.isabs(name):
        return "local text" if kind else "a local model"
    if hub_name := (DATASET_NAME if kind else MODEL_NAME).fullmatch(name):
        return (
            f"[{name.partition('@')[0]}](https://huggingface.co/{kind}{hub_name['repo']}/tree/{hub_name['revision']})"
        )
    known = {"scratch": "random weights", "demo": "the tiny demo base"}
    return known.get(name, "the documentation that comes with Python")


def front_matter(result: Result, settings: Settings) -> dict[str, Any]:
    base = MODEL_NAME.fullmatch(settings.base)
    datasets = [
        found["repo"] for name in settings.data + settings.replay_data if (found := DATASET_NAME.fullmatch(name))
    ]
    fields = {
        **result.licence,
        "library_name": "peft" if result.layout == "adapter" else "transformers",
        "pipeline_tag": pipeline_tag(result),
        "base_model": base and base["repo"],
        "datasets": list(dict.fromkeys(datasets)),
        "tags": ["openllm-space", "continued-pretraining"],
    }
    return {key: value for key, value in fields.items() if value}


def pipeline_tag(result: Result) -> str | None:
    if result.is_reward_model:
        return "text-classification"
    if result.takes_images:
        return "image-text-to-text"
    return None if result.text_to_text else "text-generation"


def bullets(texts: list[str]) -> str:
    return "\n".join(f"- {plain(text)}" for text in texts)


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def change_row(text: str, change: Change) -> tuple[str, ...]:
    def cell(value: float) -> str:
        return change.figure(value) + (f" (perplexity {as_perplexity(value)})" if change.unit == "loss" else "")

    return f"{text}, {change.unit}", cell(change.before), cell(change.after), change.interval


def notes(result: Result, settings: Settings) -> list[str]:
    found: list[str] = list(map(without_names, result.warnings))
    if result.chain and "studied" in result.chain[-1]:
        preface = ENGLISH.preface.rstrip()
        found.append(f'A reply on its documents begins with "{preface}", or its translation. It may still be wrong.')
    if result.added_tokens:
        found.append(f"The vocabulary has {result.added_tokens:,} more tokens than the base's.")
    if settings.add_layers:
        found.append(f"The model has {settings.add_layers} more layers than the base, whose own are unchanged.")
    if (result.added_tokens or settings.add_layers) and result.layout == "openllm":
        found.append("OpenLLM's own scripts assume a fixed shape and cannot load this model; transformers can.")
    if result.layout == "adapter" and os.path.isabs(settings.base):
        found.append("This is an adapter for a base that is not on the Hub, and it works only on that base.")
    if settings.shift_attention:
        found.append("It was trained with shifted groups of attention, and is measured and used with full attention.")
    if settings.quantize != "none":
        found.append(
            f"The losses were measured on the base in {settings.quantize}; in full precision they differ a little."
        )
    return found


def settings_rows(settings: Settings) -> list[tuple[str, ...]]:
    shown = {name: getattr(settings, name) for name in ALWAYS_SHOWN} | settings.differences()
    return [
        (f"`{name}`", ", ".join(map(source_link, names_in(settings, name))) if name in MODEL_SETTINGS else plain(value))
        for name, value in shown.items()
        if name not in NEVER_SHOWN
    ]


def introduction(result: Result, settings: Settings) -> Iterator[str]:
    data, replay = (
        ", ".join(dict.fromkeys(source_link(name, "datasets/") for name in names))
        for names in (settings.data, settings.replay_data)
    )
    mixed = f", with {settings.replay_fraction:.0%} replay of {replay}" if settings.replay_fraction else ""
    yield f"Trained from {source_link(settings.base)} on {data}{mixed}."
    yield f"These are the weights of step {result.step} of {settings.steps}, which did best on held-out text."
    if result.base_steps:
        yield f"With the base's {result.base_steps}, they have had {result.base_steps + result.step} steps."
    licence = result.licence.get("license", "none stated")
    yield f"Licence, from the base: {plain(licence if isinstance(licence, str) else ', '.join(licence))}."


def chain_table(result: Result) -> str:
    rows = [
        (
            plain(run.get("stage")),
            plain(run.get("base")),
            plain(", ".join(run.get("data", ()))),
            plain(run.get("steps")),
        )
        for run in result.chain
    ]
    return table(("Stage", "From", "On", "Steps"), list(rows))


def render(result: Result, settings: Settings, earlier: str = "") -> str:
    """With whatever the user has written on the `earlier` card."""
    verdict, warnings = result.verdict, notes(result, settings)
    name = settings.push_to.split("/")[-1] if settings.push_to else f"{public_family(result.model_dump())}-extended"
    sections = [
        f"# {plain(name)}",
        "\n".join(introduction(result, settings)),
        *(["## The runs behind it", chain_table(result)] if len(result.chain) > 1 else []),
        "## Did it get better?",
        f"**{verdict.headline}**",
        bullets([finding.message for finding in verdict.findings]),
        table(
            ("", "Before", "After", "Change, with its 95% interval"),
            [change_row(measure.title, measure.change) for measure in verdict.measures],
        ),
        f"![Loss by step]({PLOT})",
        *(["## Warnings", bullets(warnings)] if warnings else []),
        "## How to run it",
        *(
            f"### {way.title}\n\n```{way.language}\n{way.code}```\n\n{plain(way.note)}"
            for way in ways_to_run(result, settings.push_to or "path/to/this/folder")
        ),
        "## Settings",
        table(("Setting", "Value"), settings_rows(settings)),
    ]
    return with_users_words(front_matter(result, settings), "\n\n".join(sections), earlier)


def for_folder(folder: Path, result: Result, settings: Settings) -> str:
    """For a run's own model folder. A card there that has no mark was written before cards had one, and is all ours."""
    earlier = (folder / FILE).read_text(encoding="utf-8", errors="replace") if (folder / FILE).is_file() else ""
    return render(result, settings, earlier if MARK.search(earlier) else "")
