"""Losses kept passage by passage, so that a change can be told from noise."""

import math

from pydantic import BaseModel


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


class Score(BaseModel):
    """Each list has an entry for each passage."""

    nats: list[float]
    tokens: list[int]
    bytes: list[int]
    unknown_bytes: list[int]
    ranked_first: int = 0

    @property
    def loss(self) -> float:
        return sum(self.nats) / sum(self.tokens)

    @property
    def lossless_bits(self) -> list[float]:
        """With 8 bits charged for each byte behind an <unk>, which is otherwise a cheap way to predict anything."""
        return [nats / math.log(2) + 8 * lost for nats, lost in zip(self.nats, self.unknown_bytes, strict=True)]


class Evaluation(BaseModel):
    step: int
    new: Score
    earlier: Score | None = None

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(score.loss) for score in (self.new, self.earlier) if score)


class Scorecard(BaseModel):
    base: Evaluation | None = None
    original: Evaluation | None = None  # the base under its own tokenizer, if the run changes that
    best: Evaluation | None = None  # after step 0
    last: Evaluation | None = None
    since_best: int = 0
    base_samples: list[str] = []

    def add(self, evaluation: Evaluation) -> None:
        self.last = evaluation
        if evaluation.step == 0:
            self.base = evaluation
        elif self.best is None or evaluation.new.loss < self.best.new.loss:
            self.best, self.since_best = evaluation, 0
        else:
            self.since_best += 1
