"""Exact state for resuming: safetensors and JSON only, so that it holds neither code nor training text."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openllm.messages import UserError, warn
from openllm.runs.folder import Run
from openllm.system.formats import Format
from openllm.system.storage import Files, atomic_folder, digest_of_file, read_json, write_files, write_json

WEIGHTS, OPTIMIZER, BEST = "weights.safetensors", "optimizer.safetensors", "best.safetensors"
STATE, DIGESTS, METRICS = "state.json", "digests.json", "metrics.jsonl"
RECENT_KEPT = 3


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    learner, scorecard = state["learner"], state.pop("scorecard")
    scale = learner.pop("loss_scale")
    learner["scaler"] = {"scale": scale, "_growth_tracker": learner["steps_done"] % 500} if scale != 1 else {}
    learner["objective"] = {}
    for evaluation in filter(None, map(scorecard.get, ("base", "original", "best", "last"))):
        scores = {"eval_loss": evaluation.pop("new"), "retain_loss": evaluation.pop("earlier")}
        evaluation["scores"] = {
            name: score | {"sums": score["nats"], "counts": score["tokens"]} for name, score in scores.items() if score
        }
    return state | {"evaluator": {"scorecard": scorecard}, "pacer": {}}


CHECKPOINT = Format(from_version_1)


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # on the main process's disk
    state: dict[str, Any]  # by its owners

    @property
    def step(self) -> int:
        return self.state["learner"]["steps_done"]

    def weights_of(self, step: int) -> Path:
        """For this checkpoint's step, or for the best step before it."""
        return self.path / (WEIGHTS if step == self.step else BEST)


def files_of(tensors: Path) -> list[Path]:
    """The file of that name, or else its shards."""
    return [tensors] if tensors.exists() else sorted(tensors.parent.glob(f"{tensors.stem}-*{tensors.suffix}"))


def copy_tensors(source: Path, target: Path) -> None:
    for file in files_of(source):
        shutil.copyfile(file, target.with_name(file.name.replace(source.stem, target.stem)))


def kept_files(folder: Path) -> dict[str, bytes]:
    """What a run made before its first step and cannot be sure to make again, such as a tokenizer."""
    own = (".", STATE, DIGESTS, METRICS, *(Path(name).stem for name in (WEIGHTS, OPTIMIZER, BEST)))
    return {path.name: path.read_bytes() for path in folder.glob("*") if not path.name.startswith(own)}


def digests_in(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.iterdir()) if path.name != DIGESTS and not path.name.startswith("."))
    return {path.name: digest_of_file(path) for path in files}


def folder_for(run: Run, step: int) -> Path:
    return run.checkpoints / f"step-{step:08d}"


def folders(run: Run) -> list[Path]:
    """Oldest first. A folder of any other name, such as a user's copy, is not ours."""
    return sorted(path for path in run.checkpoints.glob("step-" + "[0-9]" * 8 + "*") if path.name[5:].isdigit())


def last_step(run: Run) -> int:
    return max((int(folder.name[5:]) for folder in folders(run)), default=0)


@contextmanager
def writing(run: Run, state: dict[str, Any], kept: Files) -> Iterator[Path]:
    """Yields the folder for the tensors. It becomes a checkpoint once all is on the disk."""
    with atomic_folder(folder_for(run, state["learner"]["steps_done"])) as draft:
        yield draft
        write_files(draft, kept)
        shutil.copyfile(run.metrics_path, draft / METRICS)
        CHECKPOINT.write(draft / STATE, state)
        write_json(draft / DIGESTS, digests_in(draft))


def prune(run: Run, also_keep: Iterable[Path | None]) -> None:
    for folder in set(folders(run)[:-RECENT_KEPT]) - set(also_keep):
        # Renamed first: half removed, it would pass for a damaged checkpoint.
        folder.rename(folder.with_name(f".{folder.name}.old"))
    for leftover in run.checkpoints.glob(".step-*"):
        shutil.rmtree(leftover)


def damaged_file(folder: Path) -> str | None:
    try:
        expected = read_json(folder / DIGESTS)
    except (UserError, OSError):
        return DIGESTS
    found = digests_in(folder)
    return next(
        (name for name in {STATE: "", **expected} if name not in found or found[name] != expected.get(name)), None
    )


def latest(run: Run) -> Checkpoint | None:
    """The newest whole checkpoint. Damaged ones are named and set aside."""
    found = folders(run)
    for folder in reversed(found):
        if name := damaged_file(folder):
            warn(
                "Checkpoint {name} is damaged ({file} is missing or changed), so it is set aside.",
                name=folder.name,
                file=name,
            )
            shutil.rmtree(aside := folder.with_name(f"damaged-{folder.name}"), ignore_errors=True)
            folder.rename(aside)
            continue
        return Checkpoint(folder, CHECKPOINT.read(folder / STATE))
    if found:
        raise UserError(
            "Every checkpoint in {checkpoints} is damaged. Resume from the run's repo on the Hub if it has one, or "
            "resume this folder again to start over from step 0.",
            checkpoints=run.checkpoints,
        )
    return None
