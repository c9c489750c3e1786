"""Evaluating the model as it trains."""

from dataclasses import dataclass, field, replace
from typing import Any

from openllm.data.testset import TestSet
from openllm.messages import Message, UserError
from openllm.models.generate import Sampling, continuation
from openllm.models.interface import LanguageModel
from openllm.objectives.interface import Objective
from openllm.results.evaluate import loss_on
from openllm.results.scores import Evaluation, Scorecard
from openllm.settings import Batching

# Fixed, so that no prompt comes from the user's text.
SAMPLE_PROMPTS = ("The most important", "In the first")
SAMPLE_SAMPLING = Sampling(max_new_tokens=24, temperature=0.7, top_k=40)
SCORED_SHARE, FEWEST_SCORED, MOST_SCORED = 0.03, 4096, 100_000


class DivergedError(UserError):
    def __init__(self, step: int) -> None:
        cure = Message(
            "The last good checkpoint is kept. Start again with a lower --learning-rate, or with --precision fp32."
        )
        if step == 0:
            cure = Message("Choose another base.")
        super().__init__("The loss is not a number (NaN) at step {step}. {cure}", step=step, cure=cure)


def evaluation_budget(eval_every: int, batching: Batching) -> int:
    """Tokens for each held-out set. A token costs a third as much to score as to train on, so this is about 1%."""
    return int(min(MOST_SCORED, max(FEWEST_SCORED, SCORED_SHARE * eval_every * batching.tokens)))


def samples(model: LanguageModel) -> list[str]:
    return ["".join(continuation(model, prompt, SAMPLE_SAMPLING)) for prompt in SAMPLE_PROMPTS]


@dataclass
class Evaluator:
    objective: Objective
    held_out: TestSet
    earlier: dict[str, TestSet]  # on which forgetting is measured, by the names of their losses
    scorecard: Scorecard = field(default_factory=Scorecard)

    @property
    def token_count(self) -> int:
        return sum(test_set.token_count for test_set in (self.held_out, *self.earlier.values()))

    def meet_base(self, untouched: LanguageModel | None) -> None:
        """Note what cannot be had after training. `untouched` is the base before its vocabulary was extended."""
        model, passes = self.objective.model, self.objective.passes
        self.scorecard.base_samples = samples(model)
        if untouched:
            encoder, sets = untouched.encoder(model.longest_evaluated), {"eval_loss": self.held_out, **self.earlier}
            scores = {name: loss_on(untouched, it.encoded_by(encoder), passes) for name, it in sets.items()}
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
        return {"step": step} | {name: score.mean for name, score in evaluation.scores.items()}

    def cost(self, evaluation: Evaluation) -> float:
        return evaluation.scores[self.objective.goal].mean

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
