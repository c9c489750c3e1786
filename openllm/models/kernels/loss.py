"""The output layer and the cross-entropy together, some rows at a time, so that the full logits never exist."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from openllm.models.kernels.matmul import matmul

CPU_ROWS, GPU_ROWS = 256, 2048  # of fp32 logits; twice as many in half precision
CPU_VOCABULARY_ROWS = 4096


def compute_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def logits_in_chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    chunks = math.ceil(len(hidden) / ((CPU_ROWS if hidden.is_cpu else GPU_ROWS) * 4 // hidden.itemsize))
    size = math.ceil(len(hidden) / chunks)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        yield rows, matmul(hidden[rows], weight.T, bias)


def turn_into_gradient(logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, float]:
    """Overwrite logits with their gradient: the probabilities, less one at the target.

    Returns the summed loss, and what is left of `scale` to apply.
    """
    wanted = torch.arange(len(targets), device=targets.device), targets
    is_fp16 = logits.dtype == torch.float16  # which holds small probabilities only once they are scaled
    chances = logits.float() if is_fp16 else logits
    chances = torch.softmax(chances, 1, out=chances) if not chances.is_mps else chances.copy_(chances.softmax(1))
    loss = -chances[wanted].float().clamp_min(torch.finfo(torch.float32).tiny).log().sum()  # at most 87 a token
    if chances.dtype == torch.float32:
        chances[wanted] -= 1
    else:  # bf16 rounds a confident probability to 1, but keeps the others, which sum to the same difference
        chances[wanted] = chances.new_zeros(())
        chances[wanted] = -chances.sum(1)
    if is_fp16:
        logits.copy_(chances.mul_(scale))
    return loss, 1.0 if is_fp16 else scale


def add_weight_gradient(total: Tensor, grad: Tensor, inputs: Tensor, scale: float) -> None:
    if total.dtype == grad.dtype:
        total.addmm_(grad.T, inputs, alpha=scale)
        return
    size = CPU_VOCABULARY_ROWS if total.is_cpu else len(total)  # each piece is widened to fp32 while in the cache
    for piece, columns in zip(total.split(size), grad.split(size, dim=1), strict=True):
        piece.add_(columns.T @ inputs, alpha=scale)


class FusedLoss(torch.autograd.Function):
    """The gradients are computed in the forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, in_place: bool
    ) -> Tensor:
        _, for_weight, for_bias = ctx.needs_input_grad[:3]
        if for_weight and in_place and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        grad_weight = (weight.grad if in_place else torch.zeros_like(weight)) if for_weight else None
        grad_bias = torch.zeros_like(bias) if for_bias and bias is not None else None
        grad_hidden, total = torch.empty_like(hidden), hidden.new_zeros((), dtype=torch.float32)
        dtype = compute_dtype(weight)
        inputs, matrix = hidden.to(dtype), weight.to(dtype)
        with torch.autocast(weight.device.type, enabled=False):  # each device's autocast has other rules
            for rows, logits in logits_in_chunks(inputs, matrix, None if bias is None else bias.to(dtype)):
                loss, factor = turn_into_gradient(logits, targets[rows], scale)
                total += loss
                grad_hidden[rows] = matmul(logits, matrix).float() * factor
                if grad_weight is not None:
                    add_weight_gradient(grad_weight, logits, inputs[rows], factor)
                if grad_bias is not None:
                    grad_bias.add_(logits.sum(0), alpha=factor)
                del logits  # so that the next chunk can have its memory
        ctx.gradients = grad_hidden, None if in_place else grad_weight, grad_bias
        return total * scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(upstream) for gradient in gradients), None, None, None


def fused_loss(hidden: Tensor, head: nn.Linear, targets: Tensor, scale: float, in_place: bool) -> Tensor:
    """`scale` times the summed cross-entropy.

    With `in_place`, the output layer's gradient goes straight into its `.grad`, which saves several passes over the
    largest matrix; the caller must then call `backward` on the result as it is.
    """
    return FusedLoss.apply(hidden, head.weight, head.bias, targets, scale, in_place)


def token_scores(logits: Tensor, targets: Tensor, accuracy: bool) -> Tensor:
    """For each row, its loss and whether the target ranks first."""
    losses = -torch.log_softmax(logits.float(), 1).gather(1, targets[:, None])[:, 0]
    return torch.stack([losses, logits.argmax(1) == targets if accuracy else torch.zeros_like(losses)], 1)


def fused_token_scores(hidden: Tensor, head: nn.Linear, targets: Tensor, accuracy: bool) -> Tensor:
    dtype = compute_dtype(head.weight)
    chunks = logits_in_chunks(
        hidden.to(dtype), head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)
    )
    return torch.cat([token_scores(logits, targets[rows], accuracy) for rows, logits in chunks])
