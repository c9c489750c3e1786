"""An embedding's gradient, added row by row. Autograd would make and add a whole matrix for each pass."""

from typing import Any

import torch
from torch import Tensor, nn


def add_gradient_by_rows(embedding: nn.Module) -> None:
    """For one process alone, since DDP and FSDP wait for autograd to bring each gradient."""
    if type(embedding) is nn.Embedding:  # a subclass may scale what it looks up
        embedding.register_forward_hook(detach_rows, prepend=True)


def detach_rows(embedding: Any, inputs: tuple[Tensor, ...], rows: Tensor) -> Tensor:
    if not (rows.requires_grad and embedding.weight.requires_grad):
        return rows
    weight, ids = embedding.weight, inputs[0].flatten()

    def add_rows(grad: Tensor) -> None:
        grad = grad.flatten(0, -2)
        if embedding.padding_idx is not None:
            grad = grad.masked_fill(ids[:, None] == embedding.padding_idx, 0)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.index_add_(0, ids, grad)

    leaf = rows.detach().requires_grad_()
    leaf.register_hook(add_rows)
    return leaf.clone()  # some models add to it in place
