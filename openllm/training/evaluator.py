"""Evaluating the model as it trains."""

from dataclasses import dataclass, replace

from openllm.data.testset import TestSet
from openllm.messages import Message, UserError
from openllm.models.generate import Sampling, continuation
from openllm.models.interface import LanguageModel
from openllm.results.evaluate import score
from openllm.results.scores import Evaluation, Scorecard
from openllm.settings.asked import Settings
from openllm.system import cluster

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


def evaluation_budget(settings: Settings, sequences_per_step: int) -> int:
    """Tokens for each held-out set. A token costs a third as much to score as to train on, so this is about 1%."""
    between_evaluations = settings.eval_every * sequences_per_step * (settings.seq_len or 0)
    return int(min(MOST_SCORED, max(FEWEST_SCORED, SCORED_SHARE * between_evaluations)))


def samples(model: LanguageModel) -> list[str]:
    return ["".join(continuation(model, prompt, SAMPLE_SAMPLING)) for prompt in SAMPLE_PROMPTS]


@dataclass
class Evaluator:
    sets: dict[str, TestSet]
    scorecard: Scorecard
    length: int
    pass_size: int

    def meet_base(self, model: LanguageModel, untouched: LanguageModel | None) -> None:
        """Note what cannot be had after training. `untouched` is the base before its vocabulary was extended."""
        self.scorecard.base_samples = cluster.from_main(lambda: samples(model))
        if untouched:
            sets = {name: it.encoded_by(untouched.encoder(model.longest_evaluated)) for name, it in self.sets.items()}
            self.scorecard.original = replace(self, sets=sets).evaluate(untouched, 0)

    def evaluate(self, model: LanguageModel, step: int) -> Evaluation:
        return Evaluation(
            step=step, **{name: score(model, it, self.length, self.pass_size) for name, it in self.sets.items()}
        )

    def examine(self, model: LanguageModel, step: int) -> dict[str, float]:
        """Evaluate, for the record. Returns the line for metrics.jsonl."""
        evaluation = self.evaluate(model, step)
        if not evaluation.is_finite:
            raise DivergedError(step)
        self.scorecard.add(evaluation)
        scores = {"eval_loss": evaluation.new, "retain_loss": evaluation.earlier}
        return {"step": step} | {name: score.loss for name, score in scores.items() if score}

    def has_examined(self, step: int) -> bool:
        return self.scorecard.last is not None and self.scorecard.last.step == step

    def is_best(self, step: int) -> bool:
        return self.scorecard.best is not None and self.scorecard.best.step == step

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.scorecard.since_best >= patience
