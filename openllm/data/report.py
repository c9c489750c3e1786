"""What `inspect` says about data."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from openllm.data.advice import texts_of, tokenizer_warnings
from openllm.data.batching.encoder import Encoder
from openllm.data.batching.preferences import PromptEncoder, kind_of_passages, rejected_of
from openllm.data.batching.refusals import check_conversations
from openllm.data.formats.readers import PLAIN_TEXT
from openllm.data.passages import Passage, digest_of
from openllm.data.schemas.dialogues import text_in
from openllm.data.skipped import NAMES_TOLD, first_few
from openllm.data.sources.source import Source, is_local
from openllm.data.splits.holdout import scattered
from openllm.messages import Message, UserError

SAMPLE_CHARACTERS = 20 * 10**6
STREAM_SAMPLE_CHARACTERS = 4 * 10**6
EXAMPLES, EXAMPLE_TOKENS, EXAMPLE_CHARACTERS = 3, 120, 500
MOST_KINDS = 20
DOCUMENT_RULE = f"\n\n{'─' * 40}\n\n"
DOMINANT_SHARE, DOMINANT_MULTIPLE = 0.3, 4  # of all the text, and of the other files' mean


def spread(lengths: list[int]) -> dict[str, int]:
    marks = np.percentile(lengths, (0, 50, 90, 99, 100))
    return dict(zip(("min", "median", "p90", "p99", "max"), map(round, marks), strict=True))


def by_document(passages: Iterable[Passage], lengths: list[int]) -> list[int]:
    starts = [0, *(at for at, passage in enumerate(passages) if at and passage.before is None)]
    return np.add.reduceat(lengths, starts).tolist()


def take_sample(source: Source) -> tuple[Callable[[], Iterable[Passage]], bool]:
    """A way to go through some passages, and whether they are all that there is."""
    if source.characters is not None and source.characters <= SAMPLE_CHARACTERS:
        return source.in_order, True

    def sample() -> Iterator[Passage]:
        room = STREAM_SAMPLE_CHARACTERS
        for passage in scattered(source):
            yield passage
            if (room := room - len(passage.text)) <= 0:
                return

    if source.characters:  # it is on the disk, and need not be held
        return sample, source.characters < STREAM_SAMPLE_CHARACTERS
    passages = list(sample())
    return lambda: passages, sum(len(passage.text) for passage in passages) < STREAM_SAMPLE_CHARACTERS


def inspection(source: Source, encoder: Encoder | None, pack_length: int) -> dict[str, Any]:
    sample, whole = take_sample(source)
    if not any(sample()):
        return {"documents": 0} | file_facts(source)
    lengths = by_document(sample(), [len(passage.text) for passage in sample()])
    digests = by_document(sample(), [digest_of(passage) >> 24 for passage in sample()])
    facts: dict[str, Any] = {"documents": len(lengths), "characters": sum(lengths), "sampled": not whole}
    if not whole:
        facts["note"] = Message("The data is large, so these figures describe a sample of it.")
    if not whole and source.characters:
        facts |= {"total_documents": source.documents, "total_characters": source.characters}
    facts |= {"characters_per_document": spread(lengths), "repeats": len(digests) - len(set(digests))}
    facts |= file_facts(source) | {"warnings": []}
    examples = examples_of(source, sample)
    facts["examples"] = [passage.text[:EXAMPLE_CHARACTERS] for passage in examples]
    facts["stage"] = kind_of_passages(sample())
    facts["example_prompts"] = [last_prompt(passage)[:EXAMPLE_CHARACTERS] for passage in examples]
    facts["example_paths"] = [passage.path for passage in examples]
    if encoder:
        encoder = encoder.as_a(PromptEncoder) if facts["stage"] == "ppo" else encoder
        if source.characters:
            check_conversations(source.in_order(), encoder)
        encoder = replace(encoder, skips_refused=True)
        measured, sizes = token_facts(list(sample()), examples, encoder)
        facts |= measured
        if source.characters:
            scale = source.characters / facts["characters"]  # from the sample to all
            facts["sequences"] = scale * sequences_of(sample(), sizes, facts["stage"], pack_length)
    facts["warnings"] += file_warnings(source)
    return facts


def sequences_of(passages: Iterable[Passage], sizes: list[int], stage: str, pack_length: int) -> float:
    """An estimate from each passage's tokens, of which a skipped one has none. `plan` has the exact figures."""
    if stage not in ("pretrain", "sft"):
        return sum(map(bool, sizes))
    # A conversation that is longer than a pack is not cut, and so is one sequence.
    packed = (size if it.prompt is None else min(size, pack_length) for it, size in zip(passages, sizes, strict=True))
    return sum(packed) / pack_length


def examples_of(source: Source, sample: Callable[[], Iterable[Passage]]) -> list[Passage]:
    """One of each kind of file, and of what is streamed. The first passages make up the number if those are few."""
    kinds = sorted(source.examples.items(), key=lambda it: it[0][1] is PLAIN_TEXT)  # code has the most suffixes
    examples = [passage for _, passage in kinds[:MOST_KINDS]]
    if source.characters is None:
        read_whole = {file.name for file in source.files}
        examples += itertools.islice((passage for passage in sample() if passage.path not in read_whole), 1)
    others = (passage for passage in sample() if passage not in examples)
    return examples + list(itertools.islice(others, max(0, EXAMPLES - len(examples))))


def last_prompt(passage: Passage) -> str:
    if isinstance(passage.prompt, list):
        return str(passage.prompt[-1].get("content") or "") if passage.prompt else ""
    return passage.prompt or ""


def largest_files(source: Source) -> list[dict[str, Any]]:
    total = max(1, source.characters or sum(file.characters for file in source.files))
    return [{"path": path, "characters": size, "share": size / total} for path, size in source.sizes.most_common()]


def file_facts(source: Source) -> dict[str, Any]:
    return {
        "file_count": len(source.files),
        "files": largest_files(source),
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
    for encoding, names in source.skipped.guesses.items():
        warnings.append(
            Message(
                "These are not UTF-8, and are read as {encoding}: {names}. If `inspect` shows wrong letters, name "
                "their encoding with --encoding.",
                encoding=encoding,
                names=first_few(names),
            )
        )
    if is_trained_on and len(source.sizes) > 1 and any(map(is_local, source.names)):
        largest = largest_files(source)[0]
        usual = (1 - largest["share"]) / (len(source.files) - 1)
        if largest["share"] > max(DOMINANT_SHARE, DOMINANT_MULTIPLE * usual):
            warnings.append(dominant_file(largest["path"], largest["share"]))
    return warnings


def dominant_file(name: str = "", share: float = 1) -> Message:
    return Message(
        "{name} is {share:.0%} of the text, so the model will learn much from that one file. If that is not meant, "
        "leave it out with --exclude, or give it a share with --data-weights.",
        name=name,
        share=share,
    )


def skipped_notice(source: Source) -> Message:
    if source.characters is None:
        return Message("Skipped so far in {label}: {counts}.", label=source.label, counts=source.skipped.summary())
    return Message("Skipped in {label}: {counts}.", label=source.label, counts=source.skipped.summary())


def token_facts(passages: list[Passage], examples: list[Passage], encoder: Encoder) -> tuple[dict[str, Any], list[int]]:
    """With each passage's size in tokens, scored or not."""
    tokenizer, lengths, sizes, unknown = encoder.tokenizer, [], [], 0
    for start in range(0, len(passages), 1000):
        for tokens in encoder.tokens(passages[start : start + 1000]):
            lengths.append(tokens.count)
            sizes.append(encoder.size_of(tokens) if tokens.count else 0)
            unknown += tokens.scored.count(tokenizer.unk) if tokenizer.unk is not None else 0
    shown = [(tokens.given + tokens.scored)[:EXAMPLE_TOKENS] for tokens in encoder.tokens(examples)]
    return {
        "tokens": sum(lengths),
        "tokens_per_document": spread(by_document(passages, lengths)),
        "unk_share": unknown / max(1, sum(lengths)),
        "warnings": tokenizer_warnings(
            [text for it in passages[:: len(passages) // 500 + 1] for text in texts_of(it)],
            tokenizer,
            encoder.parses_markers,
        )
        + sorted(encoder.said)
        + ([encoder.too_long_notice()] if encoder.too_long else []),
        "examples": list(map(tokenizer.decode, shown)),
        "scored": [what_is_scored(passage, encoder) for passage in examples],
    }, sizes


def what_is_scored(passage: Passage, encoder: Encoder) -> dict[str, Any]:
    details, responses = passage.details or {}, {"text": passage}
    if "is_prompt_alone" in details:
        return {}
    if "rejected" in details:
        responses = {"chosen": passage, "rejected": rejected_of(passage)}
    shown: dict[str, Any] = {"label": details["label"]} if "label" in details else {}
    for name, tokens in zip(responses, encoder.as_a(Encoder).tokens(list(responses.values())), strict=True):
        shown[name] = encoder.tokenizer.decode(np.delete(tokens.scored, tokens.unscored).tolist()[:EXAMPLE_TOKENS])
    return shown


def passages_of_file(source: Source, name: str) -> Iterator[Passage]:
    """`name` is a path as the report gives it, or the end of one."""

    def matching(paths: Collection[str]) -> list[str]:
        return (
            [name]
            if name in paths
            else [path for path in paths if f"/{name}".endswith(f"/{path}") or path.endswith(f"/{name}")]
        )

    if len(found := matching(dict.fromkeys(file.name for file in source.files))) > 1:
        raise UserError(
            "Several files are called {name}: {names}. Give more of its path.", name=name, names=first_few(found)
        )
    if found:
        return (passage for part in source.shards[0]() for passage in part() if passage.path == found[0])
    for reason, problems in source.skipped.names.items():
        for path in matching(problems):
            raise UserError(
                problems[path] or Message("{name} is set aside among {kind}.", name=path, kind=Message(reason))
            )
    raise UserError("No file called {name} is read from {label}. Name one that is.", name=name, label=source.label)


def readable(passages: Iterable[Passage]) -> Iterator[str]:
    """As plain text, with a rule between documents and a name before each turn."""
    for at, passage in enumerate(passages):
        yield DOCUMENT_RULE if at and passage.before is None else ""
        details = passage.details or {}
        if isinstance(passage.prompt, list):
            yield "\n".join(f"[{turn['role']}] {text_in([turn])}" for turn in passage.prompt + details["reply"])
        else:
            yield passage.text if passage.prompt is None else f"[prompt] {passage.prompt}\n[response] {passage.text}"
        if "rejected" in details:
            yield f"\n[rejected] {rejected_of(passage).text}"
        if "label" in details:
            yield f"\n[label] {details['label']}"


def dump(passages: Iterable[Passage], with_paths: bool = False) -> Iterator[str]:
    """JSON Lines of every document, in pieces so that none is ever whole in memory."""
    is_open = False
    for passage in passages:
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
