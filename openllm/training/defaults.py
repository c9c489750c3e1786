"""What a run takes where its settings leave the choice to it."""

from openllm.data.corpus import Corpus, no_pairs
from openllm.data.reading.columns import STAGE_COLUMNS
from openllm.messages import UserError
from openllm.models.interface import LanguageModel
from openllm.models.native.gpt import SHAPES
from openllm.models.native.gpt_model import NativeGpt
from openllm.objectives.anchor import AUTOMATIC_WEIGHT
from openllm.objectives.interface import Objective
from openllm.runs.folder import Record
from openllm.settings import DEFAULT_DATA, Batching, Settings
from openllm.settings.resolved import DEFAULT_REPLAY, DEFAULT_SEQ_LEN
from openllm.system import cluster

OPENLLM_RATE = 3e-4
RATE_TIMES_WIDTH, LORA_FACTOR = 0.1, 5


def with_stage(settings: Settings, corpus: Corpus) -> Settings:
    if settings.is_as_first_release and settings.stage == "auto":
        return settings.deriving(stage="sft" if settings.has_pairs else "pretrain")
    kind = corpus.kind()
    if settings.image_column and not corpus.most_images:
        raise UserError(
            "No table in the data has images in a column {column!r}. Correct --image-column.",
            column=settings.image_column,
        )
    if settings.shift_attention and kind not in ("pretrain", "sft"):
        raise UserError("--shift-attention is for pretraining and supervised training. Leave it out.")
    if kind == "pretrain" and (settings.has_pairs or settings.stage == "sft"):
        raise no_pairs()
    if kind in ("pretrain", "sft") and settings.stage in STAGE_COLUMNS:
        raise UserError(
            "--stage {stage} needs a table with the columns {needed}.",
            stage=settings.stage,
            needed=STAGE_COLUMNS[settings.stage],
        )
    if kind not in ("pretrain", "sft") and corpus.batching.replay_fraction:
        raise UserError("Preference training replays nothing. Give that text as --retain-data, and use --anchor.")
    derived = settings.deriving(stage=kind) if settings.stage == "auto" else settings
    derived.but()  # refuses a setting that is for another stage
    return derived


def with_anchor_and_rate(settings: Settings, objective: Objective) -> Settings:
    model = objective.model
    is_openllm = isinstance(model, NativeGpt) and model.is_openllm
    can_anchor = model.decoder_start is None and objective.keeps_language and not settings.is_new
    if settings.anchor == "auto":
        is_own_job = is_openllm and [name.partition("@")[0] for name in settings.data] == [DEFAULT_DATA]
        is_wanted = can_anchor and objective.teaches_text and not is_own_job
        settings = settings.deriving(anchor=AUTOMATIC_WEIGHT if is_wanted else 0.0)
    if settings.anchor and not can_anchor:
        raise UserError("--anchor needs a model that continues text, and this is none. Leave it out.")
    if settings.learning_rate is None:
        return settings.deriving(
            learning_rate=stage_rate(objective, settings) or (OPENLLM_RATE if is_openllm else "auto")
        )
    return settings


def resolve_batching(settings: Settings, record: Record, base: LanguageModel | None) -> Batching:
    context = base.context if base else settings.context or SHAPES[settings.size]["block_size"]
    seq_len = settings.seq_len or min(DEFAULT_SEQ_LEN, context)
    if seq_len > context:
        raise UserError(
            "--seq-len {seq_len} is more than the base's context of {context}. Lower it.",
            seq_len=seq_len,
            context=context,
        )
    replay = DEFAULT_REPLAY if settings.replay_fraction is None else settings.replay_fraction
    sequences = record.sequences_per_step or settings.batch_size * settings.accumulation * cluster.size()
    return Batching(seq_len, sequences, replay if settings.replay_data else 0)


def stage_rate(objective: Objective, settings: Settings) -> float | None:
    return None if objective.teaches_text else float(f"{usual_rate(objective, settings):.1g}")


def usual_rate(objective: Objective, settings: Settings) -> float:
    """Wider models take lower rates, and an adapter a higher one."""
    rate = RATE_TIMES_WIDTH / objective.model.embedding().weight.shape[1] * objective.rate_factor
    return rate * LORA_FACTOR if settings.method == "lora" else rate
