"""result.json: all that the card, the page and the summary say about a run's model."""

import zipfile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from openllm.hub.client import files_under
from openllm.results.changes import StoredMessage
from openllm.results.verdict import Verdict
from openllm.runs import checkpoint
from openllm.runs.folder import Run
from openllm.system.formats import Format
from openllm.system.storage import digest_of_file

GgufState = Literal["included", "exportable", "unsupported"]


def from_version_1(result: dict[str, Any]) -> dict[str, Any]:
    verdict = result["verdict"]
    findings = [{"kind": "note", "message": text} for text in verdict["findings"]]
    is_better = verdict["headline"].startswith("The model got better")
    return result | {"verdict": verdict | {"findings": findings, "is_better": is_better}}


RESULT = Format(from_version_1)


class Sample(BaseModel):
    prompt: str
    before: str | None
    after: str


class Result(BaseModel):
    step: int  # of this run, from which the weights come
    is_final: bool  # false if the run was stopped
    base_steps: int
    family: str
    licence: dict[str, str | list[str]]
    layout: Literal["openllm", "transformers", "adapter"]
    text_to_text: bool
    added_tokens: int
    verdict: Verdict
    samples: list[Sample]  # they continue the user's own text, so they stay off the card
    warnings: list[StoredMessage]
    measures: dict[str, float] = {}  # for status.json
    recites: bool = False
    is_reward_model: bool = False
    takes_images: bool = False
    chain: list[dict[str, Any]] = []  # the runs behind the model, with this one last
    runs_own_code: bool = False
    # Release 1.0.0 stored none of these.
    last_step: int | None = None
    total_steps: int | None = None
    digests: dict[str, str] = {}  # of the model's files, but for the card, which is written again when it is published
    gguf: GgufState = "exportable"
    has_chat_template: bool = False

    @classmethod
    def of(cls, run: Run) -> "Result | None":
        return cls(**RESULT.read(run.result_path)) if run.has_model() else None

    def save(self, run: Run) -> None:
        RESULT.write(run.result_path, self.model_dump(mode="json"))

    def has_every_step(self, run: Run) -> bool:
        """Whether training came to its end with this result, and the run has not been lengthened since."""
        settings, saved = run.settings(), checkpoint.last_step(run)
        if self.total_steps is None:
            return self.is_final and (not 0 < saved < settings.steps or settings.patience is not None)
        return self.is_final and self.total_steps == settings.steps and saved <= (self.last_step or 0)

    def damaged_file(self, run: Run) -> str | None:
        for name, digest in self.digests.items():
            if not (run.model / name).is_file() or digest_of_file(run.model / name) != digest:
                return name
        if self.digests:
            return None
        weights = [*run.model.glob("*.safetensors"), *run.model.glob("*.pt")] or [run.model / "model.safetensors"]
        return next((path.name for path in weights if not is_whole(path)), None)

    def figures(self) -> dict[str, Any]:
        """For status.json."""
        return {"verdict": self.verdict.headline, "model_step": self.step, **self.measures}

    def summary(self) -> str:
        lines = [str(self.verdict)]
        for sample in self.samples:
            versions = {"prompt": sample.prompt, "before": sample.before, "after": sample.after}
            lines += [f"  {when:>6}: {text!r}" for when, text in versions.items() if text is not None]
        return "\n".join(lines)


def digests_of_model(folder: Path) -> dict[str, str]:
    return {name: digest_of_file(path) for name, path in files_under(folder).items() if name != "README.md"}


def is_whole(weights: Path) -> bool:
    """By its structure, which shows a file that was cut short."""
    if weights.suffix == ".pt":
        return zipfile.is_zipfile(weights)
    try:
        with safe_open(weights, "numpy"):
            return True
    except (SafetensorError, OSError):
        return False
