"""An objective turns a step's examples into a loss, and held-out examples into named scores."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from openllm.data.batching.encoder import Encoder
from openllm.data.batching.packing import Pack
from openllm.data.batching.stream import Batches, Step
from openllm.data.splits.eval_set import EvalSet
from openllm.evaluation.losses import held_out_losses
from openllm.evaluation.report import Report, gain_in_loss
from openllm.evaluation.scores import Scores
from openllm.models.interface import LanguageModel
from openllm.models.micro_batches import MicroBatches
from openllm.settings import Batching
from openllm.settings.groups import ObjectiveSettings


class Term(NamedTuple):
    """One addend of the loss."""

    name: str  # in metrics.jsonl
    packs: list[Pack]
    # The share of the term that some of those packs have. The shares add up, so that no split changes the update.
    share: Callable[[list[Pack]], Tensor]
    weight: float = 1.0
    is_packed: bool = True  # if not, each pack is one example, and a micro-batch takes as many as fit


class Update(NamedTuple):
    """One step of the optimizer."""

    terms: list[Term]
    figures: Mapping[str, float] = MappingProxyType({})  # more for metrics.jsonl


class Work(NamedTuple):
    sampled: float = 0  # tokens
    scored: float = 0  # tokens
    steps: float = 0  # work that is as much as this many steps
    stored_bytes: float = 0  # in temporary files


class Ahead(NamedTuple):
    """What a run will meet."""

    batches: Batches
    batching: Batching
    steps: int
    held_out: EvalSet
    artifacts: dict[str, bytes]  # files that are put here are stored with the run, and are here again when it resumes


class Objective(ABC):
    """What a stage learns. It takes a step's packs and gives the terms of the loss, which the trainer minimises."""

    teaches_text = True  # whether the model is to learn the very words of its data
    rate_factor = 1.0  # its usual learning rate, over that of pretraining
    fewest_sequences = 1  # in a step
    windows_per_example = 1
    keeps_language = True  # whether the result still predicts text, so that it can forget

    def __init__(self, model: LanguageModel, settings: ObjectiveSettings, micro_batches: MicroBatches) -> None:
        self.model, self.settings, self.micro_batches = model, settings, micro_batches

    @abstractmethod
    def updates(self, step: Step, steps_done: int) -> Iterator[Update]:
        """What the optimizer does in one step, which is most often a single update."""

    @classmethod
    def add_heads(cls, model: LanguageModel) -> None:
        """Small layers of its own, which are trained and saved with the model."""
        return

    def cost(self, scores: Scores) -> float:
        """By which the best step and the learning rate are chosen, beside forgetting. It is in nats, or like them."""
        return scores["eval_loss"].mean

    @classmethod
    def encoder(
        cls, model: LanguageModel, settings: ObjectiveSettings, length: int, longest_example: int = 0
    ) -> Encoder:
        """How its data becomes examples."""
        return replace(model.encoder(settings, length), longest_example=longest_example)

    @classmethod
    def sampled_tokens(cls, settings: ObjectiveSettings) -> int:
        """That it adds to each example, and that the sequence must have room for."""
        return 0

    def scores(self, held_out: EvalSet) -> Scores:
        return held_out_losses(self.model, held_out, self.micro_batches)

    def check(self, batches: Batches) -> None:
        """Refuse data or steps that it cannot learn from. `plan` asks this too."""
        return

    def look_ahead(self, ahead: Ahead) -> None:
        """Get from the model, while it is still the base, what the run will need."""
        return

    def work_ahead(self, batching: Batching, steps: int) -> Work:
        """What `look_ahead` would do, for an estimate."""
        return Work()

    def use_stand_ins(self, batching: Batching) -> None:
        """In place of `look_ahead`, so that steps can be timed without it."""
        return

    def report(self, base: Scores, best: Scores) -> Report:
        """What the verdict says of the held-out scores."""
        return gain_in_loss(base["eval_loss"], best["eval_loss"])

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return


def objective_of(stage: str) -> type[Objective]:
    """A stage's objective is `OBJECTIVE` in the file of that name."""
    name = "next_token" if stage in ("auto", "pretrain", "sft") else stage
    return importlib.import_module(f"openllm.training.objectives.{name}").OBJECTIVE
