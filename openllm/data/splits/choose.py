"""Choosing the text that judges a run: new text that it never trains on, and earlier text if there is any."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from openllm.data.batching.conversations import scored_text, whole_text
from openllm.data.batching.encoder import Encoder
from openllm.data.corpus import Corpus
from openllm.data.passages import Passage
from openllm.data.sources.source import Source
from openllm.data.splits.eval_set import EvalSet
from openllm.data.splits.holdout import held_out, key_of, paragraphs_of, scattered
from openllm.data.splits.overlap import shares_found
from openllm.messages import Message, UserError, caveat
from openllm.messages.notices import notify

DEFAULT_TOKENS, FEWEST_PASSAGES, GIVEN_SET_TOKENS = 8192, 30, 100_000
# The share of a passage that may stand in the training text. Pairs often share a long instruction, and rightly.
MOST_OVERLAP, MOST_OVERLAP_OF_PAIR = 0.5, 0.9
SHORTEST_TELLING = 100  # characters
MUCH_LEAKED = 0.15  # most real data has a few near repeats, which need no warning
SEARCHED_CHARACTERS, SEARCHED_CHARACTERS_OF_STREAM = 10**9, 10**7


class HeldOut(NamedTuple):
    """The text that a run is scored on."""

    new: EvalSet
    earlier: EvalSet | None
    keys: frozenset[int]  # of all that is kept out of training, wherever it turns up


class Candidates(NamedTuple):
    """One source's, with the limits on how much of them is scored."""

    eval_set: EvalSet
    most_tokens: float = math.inf
    fewest_passages: int = 0


def hold_out(corpus: Corpus, encoder: Encoder, earlier_encoder: Encoder) -> HeldOut:
    corpus.check_conversations(encoder, earlier_encoder)
    encoder, earlier_encoder = (replace(it, skips_refused=True) for it in (encoder, earlier_encoder))
    new = candidates(corpus, "eval_data", "data", encoder)
    earlier = candidates(corpus, "retain_data", "replay_data", earlier_encoder)
    passages = [passage for found in new + earlier for passage in found.eval_set.passages]
    kept_out = itertools.chain(
        passages, *map(all_of, corpus.sources["eval_data"] + corpus.sources["retain_data"] + corpus.sources["quiz"])
    )
    keys = frozenset(key_of(unit) for passage in kept_out for unit in (passage, *paragraphs_of(passage)))
    leaked = in_training_text(passages, corpus, keys)
    return HeldOut(without(new, leaked), without(earlier, leaked) if earlier else None, keys)


def all_of(source: Source) -> Iterator[Passage]:
    """Text that was given for evaluation is never trained on, whether or not it is scored."""
    room = math.inf if source.characters else SEARCHED_CHARACTERS
    for passage in source.in_order():
        if (room := room - len(passage.text)) < 0:
            raise UserError("{label} is too large to be kept out of training. Give a part of it.", label=source.label)
        yield passage


def candidates(corpus: Corpus, given: str, cut_from: str, encoder: Encoder) -> list[Candidates]:
    settings = corpus.settings
    for source in corpus.sources[given]:
        eval_set = taken(source, source.in_order(), encoder, True, settings.eval_tokens or GIVEN_SET_TOKENS)
        if not eval_set.complete:
            caveat(
                "Only the first {count:,} tokens of {label} are scored; see --eval-tokens.",
                count=eval_set.token_count,
                label=source.label,
            )
        return [Candidates(eval_set)]
    tokens, fewest = settings.eval_tokens or DEFAULT_TOKENS, 0 if settings.eval_tokens else FEWEST_PASSAGES
    sources, found = corpus.sources[cut_from], []
    weights = settings.data_weights if len(sources) > 1 else [1] * len(sources)
    for source, weight in zip(sources, weights, strict=True):
        most, least = tokens * weight / sum(weights), round(fewest * weight / sum(weights))
        passages = held_out(source, corpus.hold_out_rule(source))
        # Twice as many, since some may turn out to stand in the training text.
        found.append(Candidates(taken(source, passages, encoder, False, 2 * most, 2 * least), most, least))
    return found


def taken(source: Source, passages: Iterator[Passage], encoder: Encoder, *limits: Any) -> EvalSet:
    if not (eval_set := EvalSet.take(passages, encoder, *limits)).passages:
        raise UserError(encoder.nothing_fits(source.label))
    return eval_set


def in_training_text(passages: list[Passage], corpus: Corpus, keys: frozenset[int]) -> set[int]:
    """The ids of the passages that largely do. Text may rightly recur with another label, image or question."""
    may_recur = {"rejected", "label", "is_prompt_alone", "images", "asked_for"}
    judged = [it for it in passages if not (it.details or {}).keys() & may_recur]

    def training_texts() -> Iterator[str]:
        for source in corpus.trained_on:
            room = SEARCHED_CHARACTERS if source.characters else SEARCHED_CHARACTERS_OF_STREAM
            rule = corpus.hold_out_rule(source, keys)
            for passage in scattered(source):
                yield from map(whole_text, rule.trainable(passage))
                if (room := room - len(passage.text)) < 0:
                    break

    shares = shares_found(list(map(telling_text, judged)), training_texts()) if judged else []
    limits = (MOST_OVERLAP if passage.prompt is None else MOST_OVERLAP_OF_PAIR for passage in judged)
    return {id(passage) for passage, share, limit in zip(judged, shares, limits, strict=True) if share > limit}


def telling_text(passage: Passage) -> str:
    """What is scored. A short reply may rightly recur, so it counts together with its question."""
    if passage.prompt is None or len(scored := scored_text(passage)) < SHORTEST_TELLING:
        return whole_text(passage._replace(prompt=passage.prompt[-1:]) if isinstance(passage.prompt, list) else passage)
    return scored


def without(found: list[Candidates], leaked: set[int]) -> EvalSet:
    """One set, less the leaked passages and the spare ones."""
    everything = [pair for it, _, _ in found for pair in zip(it.passages, it.counts, strict=True)]
    lost = [count for passage, count in everything if id(passage) in leaked]
    is_all_lost = len(lost) == len(everything)
    if lost and not is_all_lost:
        share = sum(lost) / sum(count for _, count in everything)
        message = Message(
            "{count:,} of {total:,} held-out passages ({share:.0%} of their tokens) largely stand in the training text "
            "too, so they are not scored.",
            count=len(lost),
            total=len(everything),
            share=share,
        )
        notify("caveat" if share > MUCH_LEAKED else "news", message)
    elif lost:
        caveat("All of the held-out text stands in the training text too, so its loss shows only what was memorised.")
    first, sets = found[0].eval_set, []
    for eval_set, most, fewest in found:
        passages = (passage for passage in eval_set.passages if is_all_lost or id(passage) not in leaked)
        sets.append(EvalSet.take(passages, first.encoder, False, most, fewest))
    # Each source is spread evenly over the whole, so that the validation part has its share of all.
    places = sorted(
        (at / len(it.passages), number, at) for number, it in enumerate(sets) for at in range(len(it.passages))
    )
    return EvalSet(
        [sets[number].passages[at] for _, number, at in places],
        [sets[number].tokens[at] for _, number, at in places],
        first.encoder,
        contiguous=first.contiguous and (is_all_lost or not lost),
        complete=all(it.complete for it in sets) and all(it.eval_set.complete for it in found),
        is_in_training_text=is_all_lost,
    )
