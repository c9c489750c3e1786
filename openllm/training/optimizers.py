"""The optimizer's parameter groups, and the learning rate as a pure function of the step."""

import math
from typing import Any

import torch
from torch import nn

from openllm.settings.asked import Settings

WARMUP_START = 0.01
DECAY_SHARE = 0.4  # of the steps after warmup, in the warmup-stable-decay schedule


def learning_rate_at(step: int, settings: Settings) -> float:
    """The rate of the update that follows `step` finished steps."""
    peak, warmup = float(settings.learning_rate), settings.warmup_steps or 0
    if step < warmup:
        return peak * (WARMUP_START + (1 - WARMUP_START) * step / warmup)
    done = (step - warmup) / max(1, settings.steps - warmup)
    shares = {
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "constant": 1,
        "wsd": min(1, (1 - done) / DECAY_SHARE),
    }
    return peak * shares[settings.schedule]


def default_warmup(steps: int) -> int:
    return min(50, steps // 10)


def make_optimizer(weights: dict[str, nn.Parameter], settings: Settings) -> torch.optim.Optimizer:
    """Each group has a `rate_scale`, by which its rate differs from the schedule's."""
    grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, weight in weights.items():
        decay = settings.weight_decay if weight.dim() >= 2 else 0.0
        grouped.setdefault((decay, settings.loraplus_ratio if "lora_B" in name else 1.0), []).append(weight)
    groups: list[dict[str, Any]] = [
        {"params": members, "weight_decay": decay, "rate_scale": scale} for (decay, scale), members in grouped.items()
    ]
    if settings.optimizer == "adafactor":
        # torch's own scales each step by the size of the weights, which would give the rate another meaning.
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)
    return torch.optim.AdamW(groups, lr=0.0, betas=(0.9, 0.95), eps=1e-8, fused=True)
