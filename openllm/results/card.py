"""The model card, and its plot."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from openllm.data.reading.files import printable
from openllm.hub.download import DATASET_NAME, MODEL_NAME
from openllm.results.changes import Change, as_perplexity
from openllm.results.result import Result
from openllm.results.usage import ways_to_run
from openllm.settings import Settings
from openllm.settings.flags import DATA_SETTINGS, MODEL_SETTINGS, names_in

PLOT = "loss.png"
CURVE_LABELS = {
    "loss": "training",
    "eval_loss": "held-out",
    "retain_loss": "earlier text",
    "chat_loss": "conversations",
    "long_loss": "beyond the old context",
}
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
NEVER_SHOWN = (*DATA_SETTINGS, "base", "output", "push_to", "public", "overwrite", "backup_data", "row_formats")


def plain(text: object) -> str:
    """Markdown that shows exactly this text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~#$!@]|:(?=//)", lambda mark: f"&#{ord(mark[0])};", " ".join(str(text).split()))


def source_link(name: str, kind: str = "") -> str:
    if os.path.isabs(name):
        return f"{plain(printable(Path(name).name))} (local)"
    if hub_name := (DATASET_NAME if kind else MODEL_NAME).fullmatch(name):
        return (
            f"[{name.partition('@')[0]}](https://huggingface.co/{kind}{hub_name['repo']}/tree/{hub_name['revision']})"
        )
    known = {"scratch": "random weights", "demo": "the tiny demo base"}
    return known.get(name, "the documentation that comes with Python")


def front_matter(result: Result, settings: Settings) -> str:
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
    return f"---\n{yaml.safe_dump({key: value for key, value in fields.items() if value}, sort_keys=False)}---"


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
    found: list[str] = list(result.warnings)
    if result.added_tokens:
        found.append(f"The vocabulary has {result.added_tokens:,} more tokens than the base's.")
    if settings.add_layers:
        found.append(f"The model has {settings.add_layers} more layers than the base, whose own are unchanged.")
    if (result.added_tokens or settings.add_layers) and result.layout == "openllm":
        found.append("OpenLLM's own scripts assume a fixed shape and cannot load this model; transformers can.")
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
        ", ".join(source_link(name, "datasets/") for name in it) for it in (settings.data, settings.replay_data)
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


def render(result: Result, settings: Settings) -> str:
    verdict, warnings = result.verdict, notes(result, settings)
    changes = {
        "Held-out data": verdict.new,
        "Earlier text": verdict.earlier,
        "Conversations": verdict.chat,
        "Beyond the old context": verdict.long,
        "Terms recalled": verdict.recall,
        "Replies that end": verdict.endings,
    }
    sections = [
        front_matter(result, settings),
        f"# {plain(settings.push_to.split('/')[-1] if settings.push_to else result.family + '-extended')}",
        "\n".join(introduction(result, settings)),
        *(["## The runs behind it", chain_table(result)] if len(result.chain) > 1 else []),
        "## Did it get better?",
        f"**{verdict.headline}**",
        bullets([finding.message for finding in verdict.findings]),
        table(
            ("", "Before", "After", "Change, with its 95% interval"),
            [change_row(text, it) for text, it in changes.items() if it],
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
    return "\n\n".join(sections) + "\n"


def write_card(folder: Path, result: Result, settings: Settings) -> None:
    (folder / "README.md").write_text(render(result, settings), encoding="utf-8")


def write_plot(folder: Path, curves: dict[str, list[list[float]]], published_step: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, label in CURVE_LABELS.items():
        if curves.get(name):
            is_training = name == "loss"
            axes.plot(
                *zip(*curves[name], strict=True),
                "-" if is_training else ".-",
                label=label,
                alpha=0.5 if is_training else 1,
            )
    axes.axvline(published_step, color="grey", linestyle=":", label="these weights")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.legend()
    figure.savefig(folder / PLOT, dpi=110)
