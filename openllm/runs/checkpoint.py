"""Exact state for resuming: safetensors and JSON only, so that it holds neither code nor training text.

There is no generator state to store, because each step seeds its own randomness from the run's seed and its number.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from torch import Tensor

from openllm.messages import UserError, warn
from openllm.runs.folder import Run
from openllm.system import cluster
from openllm.system.storage import atomic_folder, read_json, read_versioned, write_json, write_versioned

WEIGHTS, OPTIMIZER, BEST = "weights.safetensors", "optimizer.safetensors", "best.safetensors"
STATE, DIGESTS, METRICS, TOKENIZER = "state.json", "digests.json", "metrics.jsonl", "tokenizer.model"
KEPT = 3


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # on the main process's disk
    state: dict[str, Any]
    learned_tokenizer: bytes | None

    @property
    def step(self) -> int:
        return self.state["learner"]["steps_done"]

    def weights_of(self, step: int) -> Path:
        """For this checkpoint's step, or for the best step before it."""
        return self.path / (WEIGHTS if step == self.step else BEST)


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """In every process, though the main one alone need have the file."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(safetensors.safe_open(path, "pt")) if cluster.rank() == 0 else None
        for name in cluster.from_main(lambda: file.keys()):
            yield name, cluster.from_main(partial(lambda name: file.get_tensor(name), name))


def digests_in(folder: Path) -> dict[str, str]:
    digests = {}
    for path in sorted(folder.iterdir()):
        if path.name != DIGESTS and not path.name.startswith("."):
            with path.open("rb") as file:
                digest = xxhash.xxh3_64()
                while chunk := file.read(2**20):
                    digest.update(chunk)
            digests[path.name] = digest.hexdigest()
    return digests


def folder_for(run: Run, step: int) -> Path:
    return run.checkpoints / f"step-{step:08d}"


def write(
    run: Run,
    state: dict[str, Any],
    tensors: dict[str, dict[str, Tensor]],
    earlier_best: Path | None,
    learned_tokenizer: bytes | None,
) -> Checkpoint:
    final = folder_for(run, state["learner"]["steps_done"])
    with atomic_folder(final) as draft:
        for name, content in tensors.items():
            write_tensors(draft / name, content)
        if earlier_best:  # a copy, so that damage to one checkpoint never reaches another
            shutil.copyfile(earlier_best, draft / BEST)
        if learned_tokenizer:
            (draft / TOKENIZER).write_bytes(learned_tokenizer)
        shutil.copyfile(run.metrics_path, draft / METRICS)
        write_versioned(draft / STATE, state)
        write_json(draft / DIGESTS, digests_in(draft))
    return Checkpoint(final, state, learned_tokenizer)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        safetensors.torch.save_file({name: it.detach().cpu().contiguous() for name, it in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise UserError(
            "A checkpoint could not be written ({error}). Free some disk space, then resume.", error=error
        ) from None


def prune(run: Run, also_keep: Iterable[Path | None]) -> None:
    for folder in set(sorted(run.checkpoints.glob("step-*"))[:-KEPT]) - set(also_keep):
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
    folders = sorted(run.checkpoints.glob("step-*"), reverse=True)
    for folder in folders:
        if name := damaged_file(folder):
            warn(
                "Checkpoint {name} is damaged ({file} is missing or changed), so it is set aside.",
                name=folder.name,
                file=name,
            )
            shutil.rmtree(aside := folder.with_name(f"damaged-{folder.name}"), ignore_errors=True)
            folder.rename(aside)
            continue
        tokenizer = (folder / TOKENIZER).read_bytes() if (folder / TOKENIZER).exists() else None
        return Checkpoint(folder, read_versioned(folder / STATE), tokenizer)
    if folders:
        raise UserError(
            "Every checkpoint in {checkpoints} is damaged. Resume from the run's repo on the Hub if it has one, or "
            "resume this folder again to start over from step 0.",
            checkpoints=run.checkpoints,
        )
    return None
