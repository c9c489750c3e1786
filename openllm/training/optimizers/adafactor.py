"""Adafactor, by `transformers`: torch's own gives the rate another meaning, relative to the weights' size."""

from transformers import optimization

from openllm.settings import OptimizerSettings
from openllm.training.optimizers.interface import Optimizer, Weights


class Adafactor(Optimizer):
    def __init__(self, weights: Weights, settings: OptimizerSettings) -> None:
        super().__init__(weights, settings)
        self.inner = optimization.Adafactor(self.groups(), lr=0.0, scale_parameter=False, relative_step=False)

    def state_bytes(self) -> int:
        return 4 * sum(sum(weight.shape) for weight in self.weights.values())


OPTIMIZER = Adafactor
