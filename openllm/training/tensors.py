"""The tensors of a checkpoint: the trained weights and their optimizer's state, by name."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from openllm.messages import UserError, first_line
from openllm.system import cluster


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise UserError(
            "A checkpoint could not be written ({reason}). Free some disk space, then resume.", reason=first_line(error)
        ) from None


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """In every process, though the main one alone need have the file."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(safetensors.safe_open(path, "pt")) if cluster.rank() == 0 else None
        for name in cluster.from_main(lambda: file.keys()):
            yield name, cluster.from_main(partial(lambda name: file.get_tensor(name), name))


@torch.no_grad()
def load_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    missing = set(weights)
    for name, tensor in read_tensors(path):
        if name in missing and tensor.shape == weights[name].shape:
            weights[name].copy_(cluster.laid_out_like(tensor, weights[name]))
            missing.remove(name)
    if missing:
        raise UserError(
            "The checkpoint does not fit the base ({name}). Give the base that the run began with.", name=min(missing)
        )
