"""Evaluating the model as it trains."""

import statistics
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from openllm.data.passages import Passage
from openllm.data.testset import TestSet
from openllm.data.tokens import Tokens
from openllm.messages import Message, UserError, wait
from openllm.models import own_text
from openllm.models.generate import ready_to_sample
from openllm.models.interface import LanguageModel
from openllm.models.own_text import Writer
from openllm.objectives.interface import Objective
from openllm.results.evaluate import loss_on
from openllm.results.scores import Evaluation, Scorecard

OWN_TEXT_FILE, OWN_TEXT_LENGTH = "own-text.json", 96
FORGETTING_WEIGHT = 1 / 3  # a nat of it, against a nat of gain


class DivergedError(UserError):
    def __init__(self, step: int) -> None:
        cure = Message(
            "The last good checkpoint is kept. Start again with a lower --learning-rate, or with --precision fp32."
        )
        if step == 0:
            cure = Message("Choose another base.")
        super().__init__("The loss is not a number (NaN) at step {step}. {cure}", step=step, cure=cure)


@dataclass
class Evaluator:
    objective: Objective
    held_out: TestSet
    earlier: dict[str, TestSet]  # on which forgetting is measured, by the names of their losses
    scorecard: Scorecard = field(default_factory=Scorecard)

    @property
    def token_count(self) -> int:
        return sum(test_set.token_count for test_set in (self.held_out, *self.earlier.values()))

    def add_own_text(self, writer: Writer, kept: dict[str, bytes], may_sample: bool) -> None:
        """To measure forgetting on. It depends on the base alone, so that any two runs can be compared."""
        model = self.objective.model
        if OWN_TEXT_FILE not in kept and may_sample:
            wait("Sampling text from the base, to measure forgetting on.")
            kept[OWN_TEXT_FILE] = own_text.as_file(held_out_samples(writer, set(self.earlier)))
            wait("")
        for name, samples in own_text.from_file(kept.get(OWN_TEXT_FILE, b"{}")).items():
            self.earlier[name] = sampled_set(samples, model)

    def score_untouched_base(self, untouched: LanguageModel) -> None:
        """Before its vocabulary was extended, or its context."""
        length = min(self.held_out.encoder.length, untouched.context)
        encoder = replace(self.held_out.encoder, tokenizer=untouched.tokenizer, length=length)
        sets = ({"eval_loss": self.held_out} if self.objective.teaches_text else {}) | self.earlier
        scores = {name: loss_on(untouched, it.encoded_by(encoder), self.objective.passes) for name, it in sets.items()}
        self.scorecard.original = Evaluation(step=0, scores=scores)

    def evaluate(self, step: int) -> Evaluation:
        model, passes = self.objective.model, self.objective.passes
        earlier = {name: loss_on(model, test_set, passes) for name, test_set in self.earlier.items()}
        return Evaluation(step=step, scores=self.objective.scores(self.held_out) | earlier)

    def record(self, step: int) -> dict[str, float]:
        """Evaluate for the scorecard. Returns the line for metrics.jsonl."""
        evaluation = self.evaluate(step)
        if not evaluation.is_finite:
            raise DivergedError(step)
        self.scorecard.add(evaluation, self.cost)
        return {"step": step} | {
            name: score.mean for name, score in evaluation.scores.items() if not name.startswith("_")
        }

    def cost(self, evaluation: Evaluation, base: Evaluation | None = None) -> float:
        """Gain and forgetting together. The evaluation may be of the first passages alone."""
        cost, base = self.objective.cost(evaluation.scores), base or self.scorecard.base
        if base is None or not self.earlier or self.objective.settings.is_as_first_release:
            return cost
        later = {name: evaluation.scores[name] for name in self.earlier}
        rises = (max(0, it.mean - base.scores[name].first(len(it.sums)).mean) for name, it in later.items())
        return cost + FORGETTING_WEIGHT * statistics.fmean(rises)

    def briefer(self, tokens: int) -> "Evaluator":
        earlier = {name: test_set.first(tokens) for name, test_set in self.earlier.items()}
        return replace(self, held_out=self.held_out.first(tokens), earlier=earlier)

    def has_evaluated(self, step: int) -> bool:
        return self.scorecard.last is not None and self.scorecard.last.step == step

    def is_best(self, step: int) -> bool:
        return self.scorecard.best is not None and self.scorecard.best.step == step

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.scorecard.since_best >= patience

    def state_dict(self) -> dict[str, Any]:
        window = self.objective.model.longest_evaluated
        return {"scorecard": self.scorecard.model_dump(mode="json"), "longest_window": window}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scorecard = Scorecard(**state["scorecard"])


def held_out_samples(writer: Writer, without: Collection[str] = ()) -> dict[str, list[Tokens]]:
    context = writer.model.context
    chat_length = min(context, len(writer.opening) + OWN_TEXT_LENGTH + own_text.LONGEST_QUESTION // 2)
    kinds = {"retain_loss": partial(writer.documents, min(context, OWN_TEXT_LENGTH), seed=0)}
    if writer.has_room_for_chat(chat_length):
        kinds["chat_loss"] = partial(writer.conversations, chat_length, seed=0)
    wanted = {name: write for name, write in kinds.items() if name not in without}
    with ready_to_sample(writer.model, own_text.ROWS) if wanted else nullcontext():
        return dict(zip(wanted, own_text.in_every_process(writer.model, list(wanted.values())), strict=True))


def sampled_set(samples: list[Tokens], model: LanguageModel) -> TestSet:
    return TestSet([Passage("")] * len(samples), samples, model.encoder(), is_sampled=True)
