"""What `inspect` says about data."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from openllm.data.advice import CHARACTERS_PER_TOKEN, suggest, tokenizer_warnings
from openllm.data.encoder import Encoder
from openllm.data.holdout import scattered
from openllm.data.passages import Passage
from openllm.data.reading.skipped import NAMES_TOLD, first_few
from openllm.data.repeats import digest_of
from openllm.data.responses import PromptEncoder, kind_of_passages, rejected_of
from openllm.data.sources import Source
from openllm.messages import Message
from openllm.settings import Settings

SAMPLE_CHARACTERS = 20 * 10**6
STREAM_SAMPLE_CHARACTERS = 4 * 10**6
EXAMPLES, EXAMPLE_TOKENS, EXAMPLE_CHARACTERS = 3, 120, 500
LARGEST_FILES = 20
DOMINANT_SHARE, DOMINANT_MULTIPLE = 0.3, 4  # of all the text, and of the other files' mean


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
        return {"documents": 0} | file_facts(source)
    lengths = by_document(passages, [len(passage.text) for passage in passages])
    digests = by_document(passages, [digest_of(passage) >> 24 for passage in passages])
    facts: dict[str, Any] = {"documents": len(lengths), "characters": sum(lengths), "sampled": not whole}
    scale = 1 if whole else (source.characters or 0) / sum(lengths)
    if not whole:
        facts["note"] = Message("The data is large, so these figures describe a sample of it.")
    if not whole and source.characters:
        facts |= {"total_documents": sum(it.ends for it in source.in_order()), "total_characters": source.characters}
    facts |= {"characters_per_document": spread(lengths), "repeats": len(digests) - len(set(digests))}
    facts |= file_facts(source) | {"warnings": []}
    facts["examples"] = [passage.text[:EXAMPLE_CHARACTERS] for passage in passages[:EXAMPLES]]
    facts["stage"] = kind_of_passages(passages)
    facts["example_prompts"] = [last_prompt(passage)[:EXAMPLE_CHARACTERS] for passage in passages[:EXAMPLES]]
    facts["example_paths"] = [passage.path for passage in passages[:EXAMPLES]]
    if encoder:
        facts |= token_facts(passages, encoder.as_a(PromptEncoder) if facts["stage"] == "ppo" else encoder)
    facts["warnings"] += file_warnings(source)
    if scale:
        facts["suggested"] = suggest(scale * facts.get("tokens", sum(lengths) / CHARACTERS_PER_TOKEN), settings)
    return facts


def last_prompt(passage: Passage) -> str:
    if isinstance(passage.prompt, list):
        return str(passage.prompt[-1].get("content") or "") if passage.prompt else ""
    return passage.prompt or ""


def file_facts(source: Source) -> dict[str, Any]:
    total = source.sizes.total()
    largest = source.sizes.most_common(LARGEST_FILES)
    return {
        "file_count": len(source.sizes),
        "files": [{"path": path, "characters": size, "share": size / max(total, 1)} for path, size in largest],
        "skipped": dict(+source.skipped),
        "set_aside": source.skipped.listing(),
    }


def file_warnings(source: Source, is_trained_on: bool = True) -> list[Message]:
    """The files that could not be read, those that are read although they look wrong, and one that dominates."""
    warnings = source.skipped.problems[:NAMES_TOLD]
    doubted = defaultdict(list)
    for name, reason in source.skipped.doubts.items():
        doubted[reason].append(name)
    for reason, names in doubted.items():
        warnings.append(
            Message(
                "These look like {kind}, and are read because they were asked for: {names}. The model may learn to "
                "repeat them.",
                kind=reason,
                names=first_few(names),
            )
        )
    if is_trained_on and source.used and len(source.sizes) > 1:
        [(name, size)], total = source.sizes.most_common(1), source.sizes.total()
        usual = (total - size) / (len(source.sizes) - 1)
        if size > DOMINANT_SHARE * total and size > DOMINANT_MULTIPLE * usual:
            warnings.append(
                Message(
                    "{name} is {share:.0%} of the text, so the model will learn much from that one file. If that is "
                    "not meant, leave it out with --exclude, or give it a share with --data-weights.",
                    name=name,
                    share=size / total,
                )
            )
    return warnings


def skipped_notice(source: Source) -> Message:
    if source.characters is None:
        return Message("Skipped so far in {label}: {counts}.", label=source.label, counts=source.skipped.summary())
    return Message("Skipped in {label}: {counts}.", label=source.label, counts=source.skipped.summary())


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
        "scored": [what_is_scored(passage, encoder) for passage in passages[:EXAMPLES]],
    }


def what_is_scored(passage: Passage, encoder: Encoder) -> dict[str, Any]:
    details, responses = passage.details or {}, {"text": passage}
    if "is_prompt_alone" in details:
        return {}
    if "rejected" in details:
        responses = {"chosen": passage, "rejected": rejected_of(passage)}
    shown: dict[str, Any] = {"label": details["label"]} if "label" in details else {}
    for name, tokens in zip(responses, encoder.tokens(list(responses.values())), strict=True):
        shown[name] = encoder.tokenizer.decode(np.delete(tokens.scored, tokens.unscored).tolist()[:EXAMPLE_TOKENS])
    return shown


def dump(source: Source, with_paths: bool = False) -> Iterator[str]:
    """JSON Lines of every document, in pieces so that none is ever whole in memory."""
    is_open = False
    for passage in source.in_order():
        if passage.before is None and is_open:
            yield '"}\n'
        if passage.before is None or not is_open:
            prompt = "" if passage.prompt is None else f'"prompt": {json.dumps(passage.prompt, ensure_ascii=False)}, '
            path = f'"path": {json.dumps(passage.path, ensure_ascii=False)}, ' if with_paths else ""
            yield f'{{{path}{prompt}"text": "'
        yield json.dumps(passage.text, ensure_ascii=False)[1:-1]
        is_open = True
    if is_open:
        yield '"}\n'
