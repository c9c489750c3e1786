"""What `inspect` says about data."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from openllm.data.advice import CHARACTERS_PER_TOKEN, suggest, tokenizer_warnings
from openllm.data.encoder import Encoder
from openllm.data.holdout import scattered
from openllm.data.passages import Passage
from openllm.data.sources import Source, digest_of
from openllm.messages import Message
from openllm.settings import Settings

SAMPLE_CHARACTERS = 20 * 10**6
STREAM_SAMPLE_CHARACTERS = 4 * 10**6
EXAMPLES, EXAMPLE_TOKENS, EXAMPLE_CHARACTERS = 3, 120, 500


def spread(lengths: list[int]) -> dict[str, int]:
    marks = np.percentile(lengths, (0, 50, 90, 99, 100))
    return dict(zip(("min", "median", "p90", "p99", "max"), map(round, marks), strict=True))


def by_document(passages: list[Passage], lengths: list[int]) -> list[int]:
    starts = [0, *(at for at, passage in enumerate(passages) if at and passage.before is None)]
    return np.add.reduceat(lengths, starts).tolist()


def take_sample(source: Source) -> tuple[list[Passage], bool]:
    """Passages, and whether they are all that there is."""
    if source.characters is not None and source.characters <= SAMPLE_CHARACTERS:
        return list(source.in_order()), True
    passages, room = [], STREAM_SAMPLE_CHARACTERS
    for passage in scattered(source):
        passages.append(passage)
        if (room := room - len(passage.text)) <= 0:
            return passages, False
    return passages, True


def inspection(source: Source, settings: Settings, encoder: Encoder | None) -> dict[str, Any]:
    passages, whole = take_sample(source)
    if not passages:
        return {"documents": 0, "skipped": dict(+source.skipped)}
    lengths = by_document(passages, [len(passage.text) for passage in passages])
    digests = by_document(passages, [digest_of(passage) >> 24 for passage in passages])
    facts: dict[str, Any] = {"documents": len(lengths), "characters": sum(lengths), "sampled": not whole}
    scale = 1 if whole else (source.characters or 0) / sum(lengths)
    if not whole:
        facts["note"] = Message("The data is large, so these figures describe a sample of it.")
    if not whole and source.characters:
        facts |= {"total_documents": sum(it.ends for it in source.in_order()), "total_characters": source.characters}
    facts |= {"characters_per_document": spread(lengths), "repeats": len(digests) - len(set(digests))}
    facts |= {"skipped": dict(+source.skipped), "warnings": []}
    facts["examples"] = [passage.text[:EXAMPLE_CHARACTERS] for passage in passages[:EXAMPLES]]
    if encoder:
        facts |= token_facts(passages, encoder)
    if scale:
        facts["suggested"] = suggest(scale * facts.get("tokens", sum(lengths) / CHARACTERS_PER_TOKEN), settings)
    return facts


def token_facts(passages: list[Passage], encoder: Encoder) -> dict[str, Any]:
    tokenizer, lengths, unknown = encoder.tokenizer, [], 0
    for start in range(0, len(passages), 1000):
        for tokens in encoder.tokens(passages[start : start + 1000]):
            lengths.append(tokens.count)
            unknown += tokens.scored.count(tokenizer.unk) if tokenizer.unk is not None else 0
    shown = [(tokens.given + tokens.scored)[:EXAMPLE_TOKENS] for tokens in encoder.tokens(passages[:EXAMPLES])]
    return {
        "tokens": sum(lengths),
        "tokens_per_document": spread(by_document(passages, lengths)),
        "unk_share": unknown / sum(lengths),
        "warnings": tokenizer_warnings(
            [passage.text for passage in passages[:: len(passages) // 500 + 1]], tokenizer, encoder.parses_markers
        )
        + sorted(encoder.said),
        "examples": list(map(tokenizer.decode, shown)),
    }


def dump(source: Source) -> Iterator[str]:
    """JSON Lines of every document, in pieces so that none is ever whole in memory."""
    is_open = False
    for passage in source.in_order():
        if passage.before is None and is_open:
            yield '"}\n'
        if passage.before is None or not is_open:
            prompt = "" if passage.prompt is None else f'"prompt": {json.dumps(passage.prompt, ensure_ascii=False)}, '
            yield f'{{{prompt}"text": "'
        yield json.dumps(passage.text, ensure_ascii=False)[1:-1]
        is_open = True
    if is_open:
        yield '"}\n'
