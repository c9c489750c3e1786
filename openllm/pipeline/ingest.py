"""Ingest: from names to a loaded base and text that has been read through, both pinned."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from openllm.data.corpus import Corpus, no_pairs, with_row_formats
from openllm.data.schemas.reading import check_has_columns
from openllm.data.sources.source import questions_of
from openllm.hub import lineage
from openllm.hub.model_files import locate
from openllm.messages import UserError, caveat, warn
from openllm.models.interface import LanguageModel
from openllm.models.load import load_base
from openllm.models.native.gpt import SHAPES
from openllm.models.native.gpt_model import NativeGpt
from openllm.models.suitability import check_takes_images
from openllm.runs.fingerprints import Fingerprints, change_in, check_unchanged
from openllm.runs.record import Record
from openllm.settings import DEFAULT_DATA, Settings
from openllm.settings.flags import DATA_SETTINGS, MODEL_SETTINGS, names_in
from openllm.settings.resolved import DEFAULT_SEQ_LEN
from openllm.system.device import choose_device, choose_dtype


@dataclass(frozen=True)
class Inputs:
    """What a run is made from."""

    settings: Settings  # as they were asked for, with every name pinned to a path or a commit
    device: torch.device
    base: LanguageModel | None  # None for a new model
    corpus: Corpus
    stage: str
    pack_length: int
    fingerprints: Fingerprints
    reads_differently: bool  # than when the run began, so that its stream cannot go on where it was
    is_studying: bool = False  # whether the corpus now has questions in place of the documents

    @property
    def has_openllm_base(self) -> bool:
        return self.base is None or (isinstance(self.base, NativeGpt) and self.base.is_openllm)

    @property
    def is_openllms_own_job(self) -> bool:
        """Its base on its own dataset, which keeps the recipe that OpenLLM has."""
        return self.has_openllm_base and [name.partition("@")[0] for name in self.settings.data] == [DEFAULT_DATA]


def ingest(asked: Settings, record: Record) -> Inputs:
    """Takes the settings, and the record of a run that may have begun already, whose files must not have changed."""
    device = choose_device(asked.device)
    choose_dtype(asked.precision, device)  # to refuse it before anything is loaded
    if asked.rope_scaling == "none" and asked.rope_factor != Settings().rope_factor:
        warn("--rope-factor does nothing without --rope-scaling.")
    settings, of_models = pin_models(with_row_formats(asked))
    check_unchanged(record.fingerprints, of_models)
    base = None if settings.is_new else load_base(settings, device)
    check_takes_images(base, settings)
    pack_length = record.pack_length or pack_length_for(settings, base)
    corpus = Corpus.open(settings, pack_length, record.adapts_split)
    return Inputs(
        settings=settings.but(**corpus.pinned_names()),
        device=device,
        base=base,
        corpus=corpus,
        stage=stage_of(settings, corpus),
        pack_length=pack_length,
        fingerprints=corpus.fingerprints() | of_models,
        reads_differently=reads_differently(record, corpus),
    )


def check_without_weights(asked: Settings, yet_to_come: Collection[str]) -> None:
    """Raises what `ingest` would about the names and the data, but for those that do not exist yet."""
    for setting in MODEL_SETTINGS:
        for name in set(names_in(asked, setting)) - {*yet_to_come, *lineage.BUILT_IN}:
            locate(name)
    if not any(name in yet_to_come for setting in DATA_SETTINGS for name in names_in(asked, setting)):
        settings = with_row_formats(asked)
        check_data(settings, Corpus.open(settings, settings.seq_len or DEFAULT_SEQ_LEN, True))


def check_data(settings: Settings, corpus: Corpus) -> None:
    """For a run that starts later or elsewhere: that the data suits the stage, and that the quiz is one."""
    stage_of(settings, corpus)
    for source in corpus.sources["quiz"]:
        questions_of(source)


def pin_models(settings: Settings) -> tuple[Settings, Fingerprints]:
    pinned: dict[str, Any] = {}
    fingerprints: Fingerprints = {}
    for setting in MODEL_SETTINGS:
        if found := [locate(name) for name in names_in(settings, setting) if name != "scratch"]:
            pinned[setting] = [files.name for files in found] if len(found) > 1 else found[0].name
            fingerprints[setting] = [entry for files in found for entry in files.fingerprints()]
    return settings.but(**pinned), fingerprints


def pack_length_for(settings: Settings, base: LanguageModel | None) -> int:
    context = base.context if base else settings.context or SHAPES[settings.size]["block_size"]
    check_fits_context(settings, context)
    return settings.seq_len or min(DEFAULT_SEQ_LEN, context)


def check_fits_context(settings: Settings, context: int) -> None:
    if settings.seq_len and settings.seq_len > context:
        raise UserError(
            "--seq-len {seq_len} is more than the base's context of {context}. Lower it.",
            seq_len=settings.seq_len,
            context=context,
        )


def reads_differently(record: Record, corpus: Corpus) -> bool:
    if not record.may_read_differently:
        check_unchanged(record.fingerprints, corpus.fingerprints())
    elif change := change_in(record.fingerprints, corpus.fingerprints()):
        warn("{change} This release may only be reading it otherwise than the one that began the run.", change=change)
        caveat(
            "The data reads differently than when the run began, so its stream began anew. Some held-out text may "
            "have been trained on before that."
        )
        return True
    return False


def stage_of(settings: Settings, corpus: Corpus) -> str:
    """The one that was asked for, if the data suits it, or else the one that the data implies."""
    kind = corpus.kind()
    kind = "sft" if kind == "pretrain" and settings.study == "on" else kind
    if settings.image_column and not corpus.most_images:
        raise UserError(
            "No table in the data has images in a column {column!r}. Correct --image-column.",
            column=settings.image_column,
        )
    if kind == "pretrain" and (settings.has_pairs or (settings.stage == "sft" and settings.study != "on")):
        raise no_pairs()
    check_has_columns(settings.stage, kind)
    if kind not in ("pretrain", "sft") and corpus.replay_fraction:
        raise UserError("Preference training replays nothing. Give that text as --retain-data, and use --anchor.")
    # Checked again with the stage, which refuses a setting that is for another.
    return settings.but(stage=kind).stage if settings.stage == "auto" else settings.stage
