"""The output layer and the cross-entropy together, some rows at a time, so that the full logits never exist."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from openllm.models.matmul import matmul

CPU_ROWS, GPU_ROWS = 512, 4096


def compute_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def logits_in_chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    chunks = math.ceil(len(hidden) / (CPU_ROWS if hidden.is_cpu else GPU_ROWS))
    size = math.ceil(len(hidden) / chunks)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        yield rows, matmul(hidden[rows], weight.T, bias)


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
        for rows, logits in logits_in_chunks(inputs, matrix, None if bias is None else bias.to(dtype)):
            # One pass turns the logits into probabilities; less one at the target, those are their gradient.
            wanted = targets[rows, None]
            wanted_logit, largest = (
                logits.gather(1, wanted),
                logits.amax(1, keepdim=True) if dtype != torch.float32 else None,
            )
            grad = torch.softmax(logits, 1, out=logits)
            chance = grad.gather(1, wanted).float()
            if largest is None:
                total -= chance.clamp_min(torch.finfo(chance.dtype).tiny).log().sum()
            else:  # half precision cannot hold a small probability, so go by way of the largest
                total += (largest.float() - wanted_logit.float() - grad.amax(1, keepdim=True).float().log()).sum()
            grad.scatter_(1, wanted, (chance - 1).to(dtype))
            grad_hidden[rows] = matmul(grad, matrix).float() * scale
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(grad.T, inputs[rows], alpha=scale)
            elif grad_weight is not None:
                grad_weight.add_(grad.T @ inputs[rows], alpha=scale)
            if grad_bias is not None:
                grad_bias.add_(grad.sum(0), alpha=scale)
            del logits, grad  # so that the next chunk can have their memory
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
