"""Whether the model got better and kept what it knew, from the measurements alone."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from pydantic import BaseModel

from openllm.messages import Message
from openllm.results.changes import NEGLIGIBLE, Change, Finding, Gain, StoredMessage, compare
from openllm.results.scores import Scorecard
from openllm.settings import Settings

# A rise on earlier text is called forgetting if it is clear, and over a tenth of the gain or over this.
MOST_TOLERATED, TOLERATED_SHARE_OF_GAIN = 0.1, 0.1
FEWER_ENDINGS = 0.2
RECITES = Message("The model recites long passages of its training text, so whoever gets the model can read them.")


class Verdict(BaseModel):
    headline: StoredMessage
    findings: list[Finding]
    new: Change
    earlier: Change | None = None
    chat: Change | None = None
    long: Change | None = None  # beyond the old length of the context
    recall: Change | None = None
    endings: Change | None = None  # the share of a chat model's replies that end by themselves
    is_better: bool
    overfitted: bool = False
    forgot: bool = False

    def __str__(self) -> str:
        return "\n".join([self.headline, *(finding.message for finding in self.findings)])


class Evidence(NamedTuple):
    gain: Gain
    scorecard: Scorecard
    probes: Mapping[str, Change] = MappingProxyType({})  # recall, endings and recited
    old_context: int | None = None
    is_earlier_text_sampled: bool = False
    is_held_out_text_trained_on: bool = False
    is_held_out_text_limited: bool = False  # by --eval-tokens, and not by the data


def judge(evidence: Evidence, settings: Settings) -> Verdict:
    scorecard, gain, probes = evidence.scorecard, evidence.gain, evidence.probes
    before, best, last = scorecard.before, scorecard.best, scorecard.last
    assert best and last
    earlier, chat, long = (
        compare(before[name], best.scores[name]) if name in before else None
        for name in ("retain_loss", "chat_loss", "long_loss")
    )
    direction = "unclear" if evidence.is_held_out_text_trained_on else gain.change.direction
    tolerated = min(MOST_TOLERATED, TOLERATED_SHARE_OF_GAIN * gain.change.improvement)
    rambles = "endings" in probes and probes["endings"].difference <= -FEWER_ENDINGS
    forgot = rambles or any(it and it.direction == "worse" and it.difference > tolerated for it in (earlier, chat))
    later = compare(best.scores["eval_loss"], last.scores["eval_loss"])
    overfitted = gain.change.unit in ("loss", "bits per byte") and later.direction == "worse"
    findings = [*gain.findings, *on_forgetting(earlier, chat, evidence), *on_recall(probes)]
    if evidence.old_context:
        findings.append(on_long_text(long, evidence.old_context))
    if best.step < last.step:
        findings.append(on_published_step(best.step, last.step, later if overfitted else None))
    findings += on_gain(direction, evidence, settings)
    if forgot:
        findings.append(to_forget_less(settings))
    return Verdict(
        headline=headline(direction, gain.subject, forgot, earlier is not None and earlier.margin is not None),
        findings=findings,
        new=gain.change,
        earlier=earlier,
        chat=chat,
        long=long,
        recall=probes.get("recall"),
        endings=probes.get("endings"),
        is_better=direction == "better",
        overfitted=overfitted,
        forgot=forgot,
    )


def headline(direction: str, subject: Message, forgot: bool, has_measured_forgetting: bool) -> Message:
    if direction == "better" and forgot:
        return Message("The model got better {subject}, but it forgot some of what it knew.", subject=subject)
    if direction == "better" and has_measured_forgetting:
        return Message("The model got better {subject}, and kept what it knew.", subject=subject)
    if direction == "better":
        return Message("The model got better {subject}.", subject=subject)
    start = Message("There is no clear change {subject}", subject=subject)
    if direction == "worse":
        start = Message("The model got worse {subject}", subject=subject)
    return (
        Message("{start}, and it forgot some of what it knew.", start=start)
        if forgot
        else Message("{start}.", start=start)
    )


def on_forgetting(earlier: Change | None, chat: Change | None, evidence: Evidence) -> Iterator[Finding]:
    if earlier:
        text = (
            Message("held-out text that the base wrote")
            if evidence.is_earlier_text_sampled
            else Message("earlier text")
        )
        yield Finding(kind="measure", message=earlier.describe(text))
    if chat:
        yield Finding(kind="measure", message=chat.describe(Message("held-out conversations that the base wrote")))
    if endings := evidence.probes.get("endings"):
        message = Message(
            "Of its replies to {count} plain requests, the share that ends by itself went {figures}.",
            count=endings.passages,
            figures=endings.figures(),
        )
        yield Finding(kind="warning" if endings.difference <= -FEWER_ENDINGS else "measure", message=message)


def on_long_text(long: Change | None, old_context: int) -> Finding:
    if long is None:
        message = Message(
            "No held-out text is longer than the old context of {count:,} tokens, so the longer one is untested. Give "
            "long documents as --eval-data.",
            count=old_context,
        )
        return Finding(kind="warning", message=message)
    message = Message(
        "Beyond the old context of {count:,} tokens, held-out loss went {figures}, starting from the base with its "
        "positions scaled.",
        count=old_context,
        figures=long.figures(),
    )
    return Finding(kind="measure", message=message)


def on_recall(probes: Mapping[str, Change]) -> Iterator[Finding]:
    if recall := probes.get("recall"):
        message = Message(
            "Of the names, numbers and identifiers picked from the training text, the share that it completes from "
            "their context went {figures}. That is recall of text it was trained on, not of anything new.",
            figures=recall.figures(),
        )
        yield Finding(kind="measure", message=message)
    if (recited := probes.get("recited")) and recited.difference > 0:
        yield Finding(kind="warning", message=RECITES)


def on_published_step(best: int, last: int, overfitting: Change | None) -> Finding:
    if overfitting is None:
        message = Message(
            "The model has the weights of step {best:,} of {last:,}, where gain and forgetting together were best.",
            best=best,
            last=last,
        )
        return Finding(kind="note", message=message)
    message = Message(
        "The run overfitted: held-out loss rose to {loss:.3f} by step {last:,}, so the model has the weights of step "
        "{best:,}. Use fewer --steps or more text.",
        loss=overfitting.after,
        last=last,
        best=best,
    )
    return Finding(kind="advice", message=message, settings={"steps": best})


def on_gain(direction: str, evidence: Evidence, settings: Settings) -> Iterator[Finding]:
    change = evidence.gain.change
    if evidence.is_held_out_text_trained_on:
        message = Message(
            "All of the held-out text stands in the training text, so a gain on it proves nothing. Remove the repeats, "
            "or give other text as --eval-data."
        )
        yield Finding(kind="warning", message=message)
    elif direction == "worse":
        message = Message("Keep the base for now. Lower --learning-rate, and check the data.")
        yield Finding(kind="advice", message=message, settings={"learning_rate": lower_rate(settings)})
    elif direction == "unclear" and change.margin is not None and abs(change.difference) <= NEGLIGIBLE:
        message = Message(
            "The change is too small to matter. Raise --steps, or train on text that is newer to the base."
        )
        yield Finding(kind="advice", message=message, settings={"steps": 3 * settings.steps})
    elif direction == "unclear" and evidence.is_held_out_text_limited:
        message = Message("Too little text was scored to tell this change from noise. Raise --eval-tokens.")
        tokens = 10 * max(settings.eval_tokens or 0, 3000)
        yield Finding(kind="advice", message=message, settings={"eval_tokens": tokens})
    elif direction == "unclear" and change.margin is None:
        message = Message("Too few passages were held out to tell a change from noise. Give more text, or --eval-data.")
        yield Finding(kind="advice", message=message)
    elif direction == "unclear":
        message = Message("The change is within the noise. Raise --steps, or train on text that is newer to the base.")
        yield Finding(kind="advice", message=message, settings={"steps": 3 * settings.steps})


def to_forget_less(settings: Settings) -> Finding:
    if settings.stage not in ("pretrain", "sft"):
        message = Message("To forget less, lower --learning-rate.")
        return Finding(kind="advice", message=message, settings={"learning_rate": lower_rate(settings)})
    message = Message("To forget less, raise --anchor, or lower --learning-rate.")
    anchor = 3 * settings.anchor if isinstance(settings.anchor, float) and settings.anchor else "auto"
    return Finding(kind="advice", message=message, settings={"anchor": anchor})


def lower_rate(settings: Settings) -> float | str:
    return float(f"{settings.learning_rate / 3:.1g}") if isinstance(settings.learning_rate, float) else "auto"
