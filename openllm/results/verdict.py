"""Whether the model got better, in plain words, from the measurements alone."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import BaseModel

from openllm.results.scores import Score, Scorecard, perplexity
from openllm.settings import Settings

FEWEST_PASSAGES = 5
NEGLIGIBLE = 0.01  # a rise in loss of less than 1% of perplexity is not called forgetting or overfitting


class Change(BaseModel):
    before: float
    after: float
    margin: float | None  # half the 95% interval of the difference; None with too few passages
    passages: int
    unit: Literal["loss", "bits per byte"]

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def direction(self) -> Literal["better", "worse", "unclear"]:
        if self.margin is None or abs(self.difference) <= self.margin:
            return "unclear"
        return "better" if self.difference < 0 else "worse"

    @property
    def interval(self) -> str:
        return f"{self.difference:+.3f}" + ("" if self.margin is None else f" ± {self.margin:.3f}")

    def describe(self, text: str) -> str:
        figures = f"{self.unit} went from {self.before:.3f} to {self.after:.3f} ({self.interval})"
        if self.unit == "loss":
            figures += f", perplexity from {perplexity(self.before):,.1f} to {perplexity(self.after):,.1f}"
        return f"On {text}, {figures}."


class Verdict(BaseModel):
    headline: str
    findings: list[str]
    new: Change
    earlier: Change | None
    overfitted: bool
    forgot: bool

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.findings])


def compare(before: Score, after: Score, in_bytes: bool = False) -> Change:
    """A paired comparison that takes passages, not tokens, as the independent draws."""
    if in_bytes:
        before, after = before.per_byte(), after.per_byte()
    old, new, sizes = np.array(before.sums), np.array(after.sums), np.array(after.counts)
    count, total, margin = len(sizes), sizes.sum(), None
    if count >= FEWEST_PASSAGES:
        residuals = (new - old) - (new - old).sum() / total * sizes
        student_t = 1.96 + 2.37 / (count - 1) + 3.6 / (count - 1) ** 2  # within 0.3% of the exact quantile
        margin = student_t * math.sqrt((residuals**2).sum() * count / (count - 1)) / total
    unit: Literal["loss", "bits per byte"] = "bits per byte" if in_bytes else "loss"
    return Change(before=old.sum() / total, after=new.sum() / total, margin=margin, passages=count, unit=unit)


def clearly_rose(change: Change | None) -> bool:
    return change is not None and change.direction == "worse" and change.difference > NEGLIGIBLE


def judge(scorecard: Scorecard, settings: Settings) -> Verdict:
    base, best, last = scorecard.original or scorecard.base, scorecard.best, scorecard.last
    assert base and best and last
    in_bytes = scorecard.original is not None
    new = compare(base.scores["eval_loss"], best.scores["eval_loss"], in_bytes)
    earlier = (
        compare(base.scores["retain_loss"], best.scores["retain_loss"], in_bytes)
        if "retain_loss" in base.scores
        else None
    )
    overfitted, forgot = (
        clearly_rose(compare(best.scores["eval_loss"], last.scores["eval_loss"])),
        clearly_rose(earlier),
    )
    headline = {
        "better": "The model got better on the new text",
        "worse": "The model got worse on the new text",
        "unclear": "There is no clear change on the new text",
    }[new.direction]
    findings = [new.describe(f"held-out new text ({new.passages:,} passages)")]
    if earlier:
        findings.append(earlier.describe(f"earlier text ({earlier.passages:,} passages)"))
    if in_bytes:
        findings.append(
            "The tokenizer changed, so the figures are per byte, with 8 bits for each byte behind an <unk>."
        )
    findings += advice(new, earlier, forgot, settings)
    if overfitted:
        findings.append(
            f"The run overfitted: held-out loss was lowest at step {best.step:,} and rose to "
            f"{last.scores['eval_loss'].mean:.3f} by "
            f"step {last.step:,}. The weights are those of step {best.step:,}. Use fewer steps or more text."
        )
    ending = f", {'but' if new.direction == 'better' else 'and'} it forgot some of the earlier text." if forgot else "."
    return Verdict(
        headline=headline + ending, findings=findings, new=new, earlier=earlier, overfitted=overfitted, forgot=forgot
    )


def advice(new: Change, earlier: Change | None, forgot: bool, settings: Settings) -> Iterator[str]:
    if new.margin is None:
        yield "Too few passages were held out to tell a change from noise. Give more text, or --eval-data."
    elif new.direction == "unclear":
        yield "The change is within the noise. Train longer, or on text that is newer to the base."
    elif new.direction == "worse":
        yield "Keep the base for now. Lower --learning-rate or set it to auto, and check the data with inspect."
    if forgot:
        replay = "Raise --replay-fraction" if settings.replay_fraction else "Mix earlier text in with --replay-data"
        yield f"{replay}, or lower --learning-rate, to forget less."
    if earlier is None and not settings.is_new:
        yield "Forgetting was not measured. Give --retain-data or --replay-data to measure it."
