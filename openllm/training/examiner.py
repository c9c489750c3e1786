"""Evaluating the model as it trains."""

from dataclasses import dataclass

from openllm.config import Settings
from openllm.data.testset import TestSet
from openllm.evaluate import score
from openllm.generate import Sampling, continuation
from openllm.models.interface import LanguageModel
from openllm.results.scores import Evaluation, Scorecard

# Fixed, so that no prompt comes from the user's text.
SAMPLE_PROMPTS = ("The most important", "In the first")
SAMPLE_SAMPLING = Sampling(max_new_tokens=24, temperature=0.7, top_k=40)
SCORED_SHARE, FEWEST_SCORED, MOST_SCORED = 0.03, 4096, 100_000


def evaluation_budget(settings: Settings, sequences_per_step: int) -> int:
    """Tokens for each held-out set. A token costs a third as much to score as to train on, so this is about 1%."""
    between_evaluations = settings.eval_every * sequences_per_step * (settings.seq_len or 0)
    return int(min(MOST_SCORED, max(FEWEST_SCORED, SCORED_SHARE * between_evaluations)))


def samples(model: LanguageModel) -> list[str]:
    return ["".join(continuation(model, prompt, SAMPLE_SAMPLING)) for prompt in SAMPLE_PROMPTS]


@dataclass
class Examiner:
    sets: dict[str, TestSet]
    scorecard: Scorecard
    length: int
    pass_size: int

    def evaluate(self, model: LanguageModel, step: int) -> Evaluation:
        return Evaluation(
            step=step, **{name: score(model, it, self.length, self.pass_size) for name, it in self.sets.items()}
        )

    def examine(self, model: LanguageModel, step: int) -> Evaluation:
        """Evaluate, for the record."""
        evaluation = self.evaluate(model, step)
        if evaluation.is_finite:
            self.scorecard.add(evaluation)
        return evaluation

    def has_examined(self, step: int) -> bool:
        return self.scorecard.last is not None and self.scorecard.last.step == step

    def is_best(self, step: int) -> bool:
        return self.scorecard.best is not None and self.scorecard.best.step == step

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.scorecard.since_best >= patience
