"""The page's pieces of HTML. All text that a user or a file supplies is escaped here, and nowhere else is HTML made."""

import os
from collections.abc import Iterable
from html import escape
from typing import Any

from openllm.hub.client import url_of
from openllm.hub.download import DATASET_NAME, MODEL_NAME
from openllm.messages import wording
from openllm.results.result import Result
from openllm.runs.folder import ACTIVE
from openllm.settings import SIZES, Settings
from openllm.settings.groups import repo_of_size


def tag(name: str, inner: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{inner}</{name}>' if kind else f"<{name}>{inner}</{name}>"


def note(text: str, kind: str = "note") -> str:
    return tag("p", escape(text), kind)


def link(url: str, text: str) -> str:
    return f'<a href="{escape(url)}" target="_blank" rel="noopener">{escape(text)}</a>'


def figures(pairs: dict[str, Any]) -> str:
    cells = (
        tag("div", tag("dt", escape(name)) + tag("dd", escape(str(value)))) for name, value in pairs.items() if value
    )
    return tag("dl", "".join(cells), "figures")


def warnings(texts: Iterable[str]) -> str:
    return "".join(note(text, "warning") for text in texts)


def source(name: str, kind: str) -> str:
    name = repo_of_size(name) if name in SIZES and kind == "model" else name
    found = (MODEL_NAME if kind == "model" else DATASET_NAME).fullmatch(name)
    if found and not os.path.exists(name):
        return link(url_of(found["repo"], kind), found["repo"])
    return escape(os.path.basename(name) or name)


def sources(settings: Settings) -> str:
    data = ", ".join(source(name, "dataset") for name in settings.data[:5]) + ", …" * (len(settings.data) > 5)
    return tag("p", f"Base: {source(settings.base, 'model')} · Data: {data}", "note")


def header(device: str) -> str:
    return tag("h1", "OpenLLM Space") + note(f"Continue a language model's pretraining on your text. Device: {device}.")


def duplicate_offer(reason: str, space_id: str) -> str:
    return tag(
        "p",
        f"{escape(reason)} {link(url_of(space_id, 'space') + '?duplicate=true', 'Duplicate this Space')}",
        "warning",
    )


def status_line(status: dict[str, Any], settings: Settings | None) -> str:
    state, step, total = status["status"], status["current_step"], status["total_steps"]
    message = (
        status.get("waiting")
        or status.get("message")
        or ("Choose a base and some text, and click Start." if state == "Ready" else "")
    )
    parts = [f'<p role="status" class="status {state.lower()}">{tag("strong", state)} {escape(message)}</p>']
    if total:
        left = status.get("eta_seconds") if state in ACTIVE else None
        speed, memory, loss = status.get("tokens_per_second"), status.get("peak_memory_bytes"), status["loss"]
        parts.append(f'<progress aria-label="Steps done" max="{total:d}" value="{step:d}"></progress>')
        shown = {
            "Step": f"{step:,} of {total:,}",
            "Time left": left and wording.duration(left),
            "Loss": loss and f"{loss:.3f}",
            "Speed": speed and f"{speed:,.0f} tokens/s",
            "Peak memory": memory and wording.size(memory),
            "Device": status.get("device"),
        }
        parts.append(figures(shown))
    return "".join(
        [
            *parts,
            sources(settings) if settings else "",
            warnings(filter(None, [status.get("refusal"), *status.get("warnings", [])])),
        ]
    )


def outcome(result: Result, repo_id: str | None) -> str:
    verdict = result.verdict
    is_good = verdict.is_better and not verdict.forgot
    findings = tag("ul", "".join(tag("li", escape(finding.message)) for finding in verdict.findings))
    place = tag("p", f"On the Hub: {link(url_of(repo_id), repo_id)}") if repo_id else ""
    return tag("div", tag("h2", escape(verdict.headline)) + findings + place, "verdict good" if is_good else "verdict")


def data_report(report: dict[str, Any], proposal: str = "") -> str:
    lengths = report.get("tokens_per_document") or report.get("characters_per_document")
    unit = "tokens" if "tokens" in report else "characters"
    shown = {
        "Documents": f"{report['documents']:,}",
        unit.capitalize(): f"{report.get(unit, 0):,}",
        "Length": lengths and f"{lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,}",
        "Repeats": f"{report.get('repeats', 0):,}",
        "<unk>": "unk_share" in report and f"{report['unk_share']:.2%}",
        "Skipped": wording.counts(report["skipped"]),
    }
    examples = "".join(tag("pre", escape(example), "example") for example in report.get("examples", []))
    notes = "".join(map(note, filter(None, (report.get("note"), proposal))))
    return figures(shown) + notes + warnings(report.get("warnings", [])) + examples


def estimate(plan: dict[str, Any]) -> str:
    shown = {
        "Duration": wording.duration(plan["seconds"]),
        "Peak memory": wording.size(plan["peak_memory_bytes"]),
        "Steps": f"{plan['steps']:,}",
        "Tokens": f"{plan['tokens']:,}",
        "Passes over the data": "unknown for a stream" if plan["passes"] is None else f"{plan['passes']:g}",
        "Cost": plan["dollars"] and f"${plan['dollars']:.2f}",
        "Repo": plan["repo_id"],
    }
    return figures(shown) + warnings(plan["warnings"])


def score(found: dict[str, Any], most_tokens: int) -> str:
    shown = {
        "Loss": f"{found['loss']:.4f}",
        "Perplexity": f"{found['perplexity']:,.1f}",
        "Bits per byte": f"{found['bits_per_byte']:.3f}",
        "Token accuracy": "token_accuracy" in found and f"{found['token_accuracy']:.1%}",
        "Documents": f"{found['documents']:,}",
        "Tokens": f"{found['tokens']:,}",
        "Skipped": wording.counts(found["skipped"]),
    }
    return figures(shown) + ("" if found["complete"] else note(f"The page scores the first {most_tokens:,} tokens."))


def log(tail: str) -> str:
    return f'<div class="log" role="log" aria-label="Log" tabindex="0">{tag("pre", escape(tail))}</div>' if tail else ""


def table(header: list[str], rows: list[list[str]]) -> str:
    def row(cells: list[str], kind: str) -> str:
        return tag("tr", "".join(tag(kind, escape(cell)) for cell in cells))

    return tag("table", row(header, "th") + "".join(row(it, "td") for it in rows)) if rows else note("No runs yet.")
