"""Choosing the text that judges a run: new text that it never trains on, and earlier text if there is any."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from openllm.data.conversations import whole_text
from openllm.data.corpus import Corpus
from openllm.data.encoder import Encoder
from openllm.data.holdout import HoldOut, held_out, key_of, paragraphs_of, scattered
from openllm.data.overlap import shares_found
from openllm.data.passages import Passage
from openllm.data.testset import TestSet
from openllm.messages import Message, caveat
from openllm.messages.notices import notify

DEFAULT_TOKENS, FEWEST_PASSAGES, GIVEN_SET_TOKENS = 8192, 20, 100_000
# The share of a passage that may stand in the training text. Pairs often share a long instruction, and rightly.
MOST_OVERLAP, MOST_OVERLAP_OF_PAIR = 0.5, 0.9
MUCH_LEAKED = 0.15  # most real data has a few near repeats, which need no warning
SEARCHED_CHARACTERS, SEARCHED_CHARACTERS_OF_STREAM = 10**9, 10**7


class HeldOut(NamedTuple):
    new: TestSet
    earlier: TestSet | None
    keys: frozenset[int]  # of all that is kept out of training, wherever it turns up


class Candidates(NamedTuple):
    """One source's, with the limits on how much of them is scored."""

    test_set: TestSet
    most_tokens: float = math.inf
    fewest_passages: int = 0


def hold_out(corpus: Corpus, encoder: Encoder, earlier_encoder: Encoder, eval_every: int) -> HeldOut:
    new = candidates(corpus, "eval_data", "data", encoder, eval_every)
    earlier = candidates(corpus, "retain_data", "replay_data", earlier_encoder, eval_every)
    passages = [passage for found in new + earlier for passage in found.test_set.passages]
    keys = frozenset(key_of(unit) for passage in passages for unit in (passage, *paragraphs_of(passage)))
    leaked = set() if corpus.settings.is_as_first_release else in_training_text(passages, corpus, keys)
    return HeldOut(without(new, leaked), without(earlier, leaked) if earlier else None, keys)


def candidates(corpus: Corpus, given: str, cut_from: str, encoder: Encoder, eval_every: int) -> list[Candidates]:
    settings = corpus.settings
    for source in corpus.sources[given]:
        test_set = TestSet.take(source.in_order(), encoder, True, settings.eval_tokens or GIVEN_SET_TOKENS)
        if not test_set.complete:
            caveat(
                "Only the first {count:,} tokens of {label} are scored; see --eval-tokens.",
                count=test_set.token_count,
                label=source.label,
            )
        return [Candidates(test_set)]
    tokens, fewest, spare = DEFAULT_TOKENS, 0 if settings.eval_tokens else FEWEST_PASSAGES, 2  # some may have leaked
    if settings.is_as_first_release:
        tokens, fewest, spare = int(min(100_000, max(4096, 0.03 * eval_every * corpus.batching.tokens))), 0, 1
    sources, found = corpus.sources[cut_from], []
    weights = settings.data_weights if len(sources) > 1 else [1] * len(sources)
    for source, weight in zip(sources, weights, strict=True):
        most, least = (settings.eval_tokens or tokens) * weight / sum(weights), round(fewest * weight / sum(weights))
        taken = TestSet.take(held_out(source, corpus.share_of(source)), encoder, False, spare * most, spare * least)
        found.append(Candidates(taken, most, least))
    return found


def in_training_text(passages: list[Passage], corpus: Corpus, keys: frozenset[int]) -> set[int]:
    """The ids of the passages that largely do. Text may rightly recur with another label or image."""
    judged = [
        it for it in passages if not (it.details or {}).keys() & {"rejected", "label", "is_prompt_alone", "images"}
    ]

    def training_texts() -> Iterator[str]:
        for source in corpus.trained_on if corpus.batching.replay_fraction else corpus.sources["data"]:
            room = SEARCHED_CHARACTERS if source.characters else SEARCHED_CHARACTERS_OF_STREAM
            sieve = HoldOut(corpus.share_of(source), keys)
            for passage in scattered(source):
                yield from map(whole_text, sieve.trainable(passage))
                if (room := room - len(passage.text)) < 0:
                    break

    shares = shares_found(list(map(whole_text, judged)), training_texts()) if judged else []
    limits = (MOST_OVERLAP if passage.prompt is None else MOST_OVERLAP_OF_PAIR for passage in judged)
    return {id(passage) for passage, share, limit in zip(judged, shares, limits, strict=True) if share > limit}


def without(found: list[Candidates], leaked: set[int]) -> TestSet:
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
    first, sets = found[0].test_set, []
    for test_set, most, fewest in found:
        passages = (passage for passage in test_set.passages if is_all_lost or id(passage) not in leaked)
        sets.append(TestSet.take(passages, first.encoder, False, most, fewest))
    return TestSet(
        [passage for test_set in sets for passage in test_set.passages],
        [tokens for test_set in sets for tokens in test_set.tokens],
        first.encoder,
        contiguous=first.contiguous and (is_all_lost or not lost),
        complete=all(it.complete for it in sets) and all(it.test_set.complete for it in found),
        is_in_training_text=is_all_lost,
    )
