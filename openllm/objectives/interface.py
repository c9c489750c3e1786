"""An objective turns a step's examples into a loss, and held-out examples into named scores."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from openllm.data.stream import Batches, Step
from openllm.data.testset import TestSet
from openllm.data.windows import Encoder, Pack
from openllm.models.interface import LanguageModel
from openllm.models.passes import Passes
from openllm.results.evaluate import loss_on
from openllm.results.scores import Scores
from openllm.settings.groups import ObjectiveSettings


class Term(NamedTuple):
    """One addend of the loss."""

    name: str  # in metrics.jsonl
    packs: list[Pack]
    # The share of the term that some of those packs have. The shares add up, so that no split changes the update.
    share: Callable[[list[Pack]], Tensor]
    weight: float = 1.0


class Update(NamedTuple):
    terms: list[Term]
    figures: Mapping[str, float] = MappingProxyType({})  # more for metrics.jsonl


class Objective(ABC):
    goal = "eval_loss"  # the score by which the best step and the learning rate are chosen

    def __init__(self, model: LanguageModel, settings: ObjectiveSettings, passes: Passes) -> None:
        self.model, self.settings, self.passes = model, settings, passes

    @abstractmethod
    def updates(self, step: Step, steps_done: int) -> Iterator[Update]:
        """What the optimizer does in one step, which is most often a single update."""

    def encoder(self, length: int) -> Encoder:
        return self.model.encoder(length, self.settings.chat_template)

    def scores(self, held_out: TestSet) -> Scores:
        return {"eval_loss": loss_on(self.model, held_out, self.passes)}

    def look_ahead(self, batches: Batches, steps: int, kept: dict[str, bytes]) -> None:
        """Get from the model, while it is still the base, what that many steps will need.

        Files that are put into `kept` are stored with the run, and are there again when it resumes.
        """
        return

    def rehearse(self, batches: Batches, steps: int) -> float:
        """Set up stand-ins for that, so that steps can be timed. Returns the seconds that `look_ahead` would take."""
        return 0

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return


def objective_of(stage: str) -> type[Objective]:
    """A stage's objective is `OBJECTIVE` in the file of that name."""
    name = "next_token" if stage in ("auto", "pretrain", "sft") else stage
    return importlib.import_module(f"openllm.objectives.{name}").OBJECTIVE
