"""The commands as functions. Keywords are the settings, and a failure that a user can cure is a `UserError`.

Each imports what it needs when it is called, since torch takes seconds.
"""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from openllm.data.corpus import with_row_formats
from openllm.messages import UsageError
from openllm.results.convert import ExportDtype, Exported, ExportFormat, export_model
from openllm.results.result import Result
from openllm.runs import lifecycle
from openllm.runs.folder import Run
from openllm.settings import Settings
from openllm.settings.asked import named
from openllm.settings.files import settings_from, without_paths
from openllm.settings.flags import DATA_SETTINGS, RESUME_SETTINGS
from openllm.system.guest import as_guest

Location = str | os.PathLike[str]
RESUME_MAY_CHANGE = ("steps", "push_to", "base", *DATA_SETTINGS, *RESUME_SETTINGS)


@dataclass(frozen=True)
class RunResult:
    status: str  # Completed or Stopped
    folder: Path
    model: Path | None  # None if it was stopped before its first step
    verdict: str | None  # the headline, and then a finding on each line
    figures: dict[str, Any] = field(repr=False)  # all of status.json


def result_of(run: Run | None) -> RunResult:
    if run is None:  # one of torchrun's other processes
        return RunResult("Ready", Path(), None, None, {})
    figures, result = lifecycle.status(run), Result.of(run)
    if result is None:
        return RunResult(figures["status"], run.path, None, None, figures)
    return RunResult(figures["status"], run.path, run.model, str(result.verdict), figures)


def train(config: Location | None = None, **settings: Any) -> RunResult:
    """Run a job. An interrupt ends it after the current step, with a checkpoint and a model."""
    from openllm.training.start import start

    with as_guest():
        return result_of(start(settings_from(config, settings)))


def resume(run: Location, output: Location | None = None, **changes: Any) -> RunResult:
    """Go on from a run folder, or from a repo on the Hub."""
    from openllm.training.resume import resume

    if fixed := sorted(changes.keys() - RESUME_MAY_CHANGE):
        raise UsageError("A run that has begun cannot change {flags}. Start a new one.", flags=list(map(named, fixed)))
    if not isinstance(changes.get("steps", 0), int):
        raise UsageError("--steps cannot be {value}. Give a whole number.", value=repr(changes["steps"]))
    if changes.get("push_to", "") in ("none", None):
        changes |= {"push_to": None, "backup_data": False}
    with as_guest():
        return result_of(resume(os.fspath(run), os.fspath(output) if output else None, without_paths(changes)))


def publish(
    run: Location, push_to: str | None = None, public: bool | None = None, overwrite: bool = False
) -> RunResult:
    """Upload a finished or stopped run."""
    from openllm.results.publish import publish

    with as_guest():
        publish(found := Run.existing(os.fspath(run)), push_to, public, overwrite)
        return result_of(found)


def plan(config: Location | None = None, **settings: Any) -> dict[str, Any]:
    """What a run would cost, from a few real steps."""
    with as_guest():
        chosen, started = settings_from(config, settings), time.monotonic()
        from openllm.training.plan import plan

        return plan(chosen, started)


def evaluate(
    base: Location, data: Any, predictions: Location | None = None, max_new_tokens: int = 100, **settings: Any
) -> dict[str, Any]:
    """A model's loss on some text."""
    with as_guest():
        chosen = with_row_formats(settings_for_use(settings | {"base": base, "data": data}))
        from openllm.results.evaluate import evaluate
        from openllm.training.use import load_for_use

        return evaluate(load_for_use(chosen), chosen, Path(predictions) if predictions else None, max_new_tokens)


def generate(
    base: Location,
    prompt: str | list[dict[str, Any]],
    max_new_tokens: int = 100,
    temperature: float = 0.7,
    top_k: int = 40,
    top_p: float = 1.0,
    image: Location | None = None,
    on_text: Callable[[str], object] | None = None,
    **settings: Any,
) -> str:
    """Continue a text, or reply to a list of turns. `on_text` gets each piece as it comes."""
    with as_guest():
        chosen = settings_for_use(settings | {"base": base})
        from openllm.models.generate import Sampling
        from openllm.training.use import load_for_use, response

        sampling, pieces = Sampling(max_new_tokens, temperature, top_k, top_p, chosen.seed), []
        for piece in response(load_for_use(chosen), chosen, prompt, sampling, os.fspath(image) if image else None):
            pieces.append(piece)
            if on_text:
                on_text(piece)
        return "".join(pieces)


def export(
    model: Location, output: Location, format: ExportFormat = "gguf", dtype: ExportDtype | None = None
) -> Exported:
    """Write a model as a GGUF file, or as a transformers folder in another type."""
    with as_guest():
        return export_model(os.fspath(model), format, Path(output), dtype)


def compare(runs: Iterable[Location], **settings: Any) -> list[dict[str, Any]]:
    """Score the runs' models on the same text, which is the first one's held-out text unless `data` is given."""
    with as_guest():
        found, given = [Run.existing(os.fspath(run)) for run in runs], without_paths(settings)
        if not found:
            raise UsageError("There is nothing to compare. Name some run folders.")
        from openllm.training.comparison import compare_runs

        return compare_runs(found, given)


def settings_for_use(values: dict[str, Any]) -> Settings:
    return settings_from(None, values | {"method": "lora"} if values.keys() & {"adapter", "quantize"} else values)
