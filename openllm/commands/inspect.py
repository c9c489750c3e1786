"""`inspect`: the data as a run would read it."""

import math
from collections.abc import Iterator
from typing import Any

from openllm.data import report
from openllm.data.corpus import with_row_formats
from openllm.data.schemas.reading import Reading
from openllm.data.sources.source import Source, open_source
from openllm.messages import UserError, warn
from openllm.settings import Settings, length
from openllm.settings.resolved import DEFAULT_SEQ_LEN
from openllm.study.documents import characters_to_study
from openllm.system import machine

CHARACTERS_PER_TOKEN = 4
SHOWN_CHARACTERS = 200_000
TRAINED_SHARE = 0.95  # the rest is held out


def read(settings: Settings) -> Source:
    return open_source(settings.data, Reading(with_row_formats(settings), settings.seq_len or DEFAULT_SEQ_LEN))


def documents(settings: Settings, with_paths: bool, file: str | None = None) -> Iterator[str]:
    """As JSON Lines: all of them, or one file's."""
    source = read(settings)
    yield from report.dump(report.passages_of_file(source, file) if file else source.in_order(), with_paths)
    if +source.skipped:
        warn(report.skipped_notice(source))
    for warning in report.file_warnings(source, is_trained_on=False):
        warn(warning)


def text_of(settings: Settings, file: str) -> Iterator[str]:
    """One file's text as it will be trained on, in pieces."""
    return report.readable(report.passages_of_file(read(settings), file))


def start_of(settings: Settings, file: str) -> dict[str, Any]:
    """As much of that as the page shows."""
    text = ""
    for piece in text_of(settings, file):
        if len(text := text + piece) > SHOWN_CHARACTERS:
            break
    return {"text": text[:SHOWN_CHARACTERS], "is_cut": len(text) > SHOWN_CHARACTERS}


def inspect(settings: Settings, has_base: bool) -> dict[str, Any]:
    source, encoder = read(settings), None
    if has_base:
        if settings.is_new:
            raise UserError("scratch has no tokenizer yet. Leave --base out, or name a trained model.")
        from openllm.commands.demo import make_base_if_named
        from openllm.models.load import load_encoder

        make_base_if_named(settings)
        encoder = load_encoder(settings)
    pack_length = settings.seq_len or min(DEFAULT_SEQ_LEN, encoder.length if encoder else DEFAULT_SEQ_LEN)
    facts = report.inspection(source, encoder, pack_length)
    if facts["documents"] and source.characters:
        sequences = facts["sequences"] if encoder else guessed_sequences(source, facts["stage"], pack_length)
        facts["sequences"] = math.ceil(TRAINED_SHARE * sequences)
    if facts["documents"] and not facts["sampled"]:
        facts["characters_to_study"] = characters_to_study(source.in_order())
    if facts.get("sequences"):
        device = length.GPU if machine.gpu_names() else length.CPU
        facts["suggested"] = length.derive(settings, length.Workload(facts["sequences"], device))
    return facts


def guessed_sequences(source: Source, stage: str, pack_length: int) -> float:
    """Without a tokenizer."""
    if stage not in ("pretrain", "sft"):
        return source.documents
    return (source.spooled_bytes if stage == "sft" else source.characters or 0) / CHARACTERS_PER_TOKEN / pack_length
