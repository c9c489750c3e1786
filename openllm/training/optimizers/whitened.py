"""AdamW in the coordinates in which a matrix's inputs are white. See models/methods/editing.py.

The harm to what the base knew grows with the square of the change, and a slightly smaller change gives most answers.
So between steps the model holds only a part of the change, as in weight interpolation (Wortsman et al., 2022).
That is the model which is scored, saved and exported.
"""

from typing import Any

import torch
from torch import Tensor

from openllm.models.kernels.matmul import matmul
from openllm.training.optimizers.unfused_adamw import UnfusedAdamW

KEPT_SHARE = 0.9  # less keeps more general answers, but gives fewer from the documents and seldom declines


class WhitenedAdamW(UnfusedAdamW):
    betas = (0.9, 0.999)  # so that the steps shrink as the facts are learned

    def state_bytes(self) -> int:
        return super().state_bytes() + sum(4 * weight.shape[1] ** 2 + weight.nbytes for weight in self.weights.values())

    def before_step(self, steps_done: int) -> None:
        super().before_step(steps_done)
        self.scale_change(1 / KEPT_SHARE)

    def after_step(self) -> None:
        self.scale_change(KEPT_SHARE)

    @torch.no_grad()
    def scale_change(self, factor: float) -> None:
        weight: Any
        for weight in self.weights.values():
            weight.lerp_(weight.unedited, 1 - factor)

    def update(self, weight: Any, gradient: Tensor, rate: float, decay: float) -> None:
        whitener = weight.whitener
        direction = self.direction(weight, matmul(gradient.to(whitener.dtype), whitener.T).float())
        self.move(weight, weight, matmul(direction.to(whitener.dtype), whitener), rate, decay)
