"""An evaluator is asked of the base and of the trained model, and gives a score for each of its items."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

from openllm.data.batching.packing import Window
from openllm.data.batching.tokens import Tokens
from openllm.data.schemas.questions import Question
from openllm.data.splits.choose import HeldOut
from openllm.data.splits.eval_set import EvalSet
from openllm.evaluation.report import Finding, Measure, Report
from openllm.evaluation.scores import Score, Scores
from openllm.evaluation.statistics import Unit, compare
from openllm.inference.base_cache import BaseCache
from openllm.messages import Message
from openllm.models.interface import LanguageModel
from openllm.models.micro_batches import MicroBatches


class Task(Protocol):
    """What evaluators may ask of the run's objective."""

    model: LanguageModel
    micro_batches: MicroBatches
    teaches_text: bool
    keeps_language: bool

    def scores(self, held_out: EvalSet) -> Scores: ...

    def cost(self, scores: Scores) -> float: ...

    def report(self, base: Scores, best: Scores) -> Report: ...


class Quizzes(NamedTuple):
    """The questions that a run is asked. It trains on none but the corrected ones."""

    given: Sequence[Question] = ()  # by the user
    held_out: Sequence[Question] = ()  # on the facts that it studies, in other words
    changed: Sequence[Question] = ()  # those of them that are new in an update
    unanswered: Sequence[Question] = ()  # by the documents, so that it should decline
    corrected: Sequence[Question] = ()  # by a person, who wants to know whether that took

    @property
    def count(self) -> int:  # type: ignore[override]
        return sum(map(len, self))


@dataclass(frozen=True)
class Materials:
    """What a run has that an evaluator can draw its items from."""

    task: Task
    held_out: HeldOut
    own_text: dict[str, list[Tokens]]  # that the base wrote, by the name of its loss
    trained: list[Window]  # some of the text that the run is sure to train on
    is_chat_model: bool
    quizzes: Quizzes
    memory: dict[Any, Any] = field(default_factory=dict)  # for work that evaluators share


class Evaluator(ABC):
    """Most need only `name`, `title`, `meaning` and `scores`."""

    name: str  # of its score; status.json has it as NAME for the model, and as base_NAME for the base
    title: Message
    meaning: Message
    unit: Unit = "share"
    tolerance: float | None = None  # if it measures what the base knew, by how much that may get worse
    is_periodic = False  # whether it is also scored at each validation, where its `cost` helps to choose the step
    is_stored = True  # whether a run keeps the base's scores, or asks it again when it resumes
    has_fixed_items = False  # so that a base's scores hold for every run

    def __init__(self, materials: Materials) -> None:
        self.materials, self.micro_batches = materials, materials.task.micro_batches

    def applies(self) -> bool:
        """A reward model writes no text, and so is asked nothing by default."""
        return self.materials.task.keeps_language

    @abstractmethod
    def scores(self, model: LanguageModel) -> Scores:
        """The same items for every model, in the same order. It may be empty if there are none."""

    def cached_scores(self, base: LanguageModel, cache: BaseCache) -> Scores:
        if not self.has_fixed_items:
            return self.scores(base)
        found = cache.get(lambda: {name: dict(score) for name, score in self.scores(base).items()}, self.name)
        return {name: Score(**score) for name, score in found.items()}

    def report(self, before: Scores, after: Scores) -> Report:
        if self.name not in after:
            return Report([], [])
        change = compare(before[self.name], after[self.name], self.unit)
        measure = Measure(
            name=self.name, title=self.title, meaning=self.meaning, change=change, tolerance=self.tolerance
        )
        return Report([measure], [Finding(kind="measure", message=self.sentence(measure))])

    def sentence(self, measure: Measure) -> Message:
        return Message(
            "{title} went {figures}, over {count:,} {count:item|items}.",
            title=measure.title,
            figures=measure.change.figures(),
            count=measure.change.items,
        )

    def cost(self, scores: Scores, base: Scores) -> float:
        """Of a periodic one, in nats or like them. The step with the lowest sum of these is kept."""
        return 0.0

    def brief(self, tokens: int) -> Self:
        """Of a periodic one: a copy that scores only its first items, about that many tokens of them."""
        return self


def as_read_by(model: LanguageModel, eval_set: EvalSet) -> EvalSet:
    """The base may have a smaller vocabulary, or a shorter context, than the model that is trained."""
    encoder = eval_set.encoder
    if encoder.tokenizer is model.tokenizer and encoder.length <= model.context:
        return eval_set
    return eval_set.encoded_by(replace(encoder, tokenizer=model.tokenizer, length=min(encoder.length, model.context)))
