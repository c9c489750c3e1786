"""From settings to the prepared that the loop needs. Whatever can go wrong should go wrong here, before step 1."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from openllm.data.advice import warn_of_passes
from openllm.data.corpus import Corpus, with_row_formats
from openllm.data.stream import Batches
from openllm.hub.model_files import locate
from openllm.messages import UserError, tell
from openllm.models.interface import LanguageModel
from openllm.models.load import check_chat_template, load_base, new_model
from openllm.models.methods.choice import add_embedding_noise, apply_method
from openllm.models.methods.new_tokens import adopt_tokenizer
from openllm.models.native.gpt import SHAPES
from openllm.models.native.model import NativeModel
from openllm.results import export
from openllm.results.scores import Scorecard
from openllm.runs import checkpoint
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Record
from openllm.settings.asked import Settings
from openllm.system import cluster
from openllm.system.device import choose_device, choose_dtype
from openllm.tokenizers import vocabulary
from openllm.tokenizers.pieces import PieceTokenizer
from openllm.training import trials
from openllm.training.evaluator import Evaluator, evaluation_budget
from openllm.training.learner import Learner
from openllm.training.optimizers import default_warmup
from openllm.training.resources import fitting_pass_size, fitting_window

DEFAULT_SEQ_LEN, DEFAULT_REPLAY = 512, 0.25
COMPILE_FROM_OPERATIONS = 1e17  # about five minutes of an H100; on a shorter run, compiling costs more than it saves
EXACT_EPOCH_BLOCKS = 20


class Prepared(NamedTuple):
    settings: Settings
    record: Record
    corpus: Corpus
    learner: Learner
    batches: Batches
    evaluator: Evaluator
    adapter: Any
    learned_tokenizer: bytes | None


def prepare(settings: Settings, record: Record, stored: Checkpoint | None = None) -> Prepared:
    """Everything but the Hub and the trials for an automatic learning rate, on which `plan` must not spend."""
    device = choose_device(settings.device)
    choose_dtype(settings.precision, device)  # to refuse it before anything is loaded
    base = None if settings.is_new else load_base(settings, device)
    settings = resolve_early(settings, base)

    if base:
        cluster.from_main(lambda: export.rehearse(base, settings))

    corpus = Corpus.open(settings)
    if record.resolved:
        corpus.check_unchanged(record.fingerprints)
    settings = settings.but(**corpus.pinned_names())
    sequences = record.sequences_per_step or settings.batch_size * settings.accumulation * cluster.size()
    record = record.model_copy(update={"sequences_per_step": sequences, "fingerprints": corpus.fingerprints()})

    learn = partial(learn_tokenizer, base, corpus, settings)
    tokenizer = stored.learned_tokenizer if stored else cluster.from_main(learn)
    model, adapter = assemble(base, settings, tokenizer)
    check_fits(model, settings)
    if not (settings.parallel == "fsdp" and cluster.size() > 1):  # that moves it a layer at a time
        model.place(device)
    pass_size = fitting_pass_size(model, settings, device)

    # A resumed run keeps its window, or its losses could not be compared.
    window = stored.state.get("longest_evaluated", model.longest_evaluated) if stored else None
    model.longest_evaluated = window or fitting_window(model, settings, device)
    length, chat = settings.seq_len or 0, settings.chat_template
    sets = corpus.test_sets(settings, model.test_encoder(chat), evaluation_budget(settings, sequences))
    batches = corpus.batches(settings, model.encoder(length, chat), sets, sequences)
    corpus.report(settings, model.tokenizer)
    evaluator = Evaluator(sets, Scorecard(**stored.state["scorecard"]) if stored else Scorecard(), length, pass_size)
    if base and not stored:
        evaluator.meet_base(model, load_base(settings).place(device) if settings.add_tokens else None)

    speed_up(model, settings, device, sequences)
    learner = Learner(model, settings, device, pass_size)
    settings = resolve_length(settings, learner, batches, evaluator)
    if stored:
        restore(stored, learner, batches)
    warn_of_passes(passes_over_data(batches, settings) or 0)
    return Prepared(settings, record, corpus, learner, batches, evaluator, adapter, tokenizer)


def resolve_early(settings: Settings, base: LanguageModel | None) -> Settings:
    """What is known before any data is read."""
    context = base.context if base else settings.context or SHAPES[settings.size]["block_size"]
    if (settings.seq_len or 0) > context:
        raise UserError(
            "--seq-len {seq_len} is more than the base's context of {context}. Lower it.",
            seq_len=settings.seq_len,
            context=context,
        )
    pinned = {name: locate(value).name for name in ("tokenizer", "adapter") if (value := getattr(settings, name))}
    replay = DEFAULT_REPLAY if settings.replay_data and settings.replay_fraction is None else settings.replay_fraction
    return with_row_formats(settings).but(
        base=base.origin.name if base else settings.base,
        seq_len=settings.seq_len or min(DEFAULT_SEQ_LEN, context),
        replay_fraction=replay,
        **pinned,
    )


def learn_tokenizer(base: LanguageModel | None, corpus: Corpus, settings: Settings) -> bytes | None:
    if base is None:
        return vocabulary.new_tokenizer(corpus.sample_text(vocabulary.SAMPLE_CHARACTERS), settings.vocab_size).model
    if not settings.add_tokens:
        return None
    if not isinstance(base.tokenizer, PieceTokenizer):
        raise UserError(
            "--add-tokens extends the SentencePiece tokenizer of an OpenLLM base only. Drop it for this base."
        )
    texts = corpus.sample_text(vocabulary.SAMPLE_CHARACTERS)
    return vocabulary.extended_tokenizer(base.tokenizer, texts, settings.add_tokens).model


def assemble(base: LanguageModel | None, settings: Settings, tokenizer: bytes | None) -> tuple[LanguageModel, Any]:
    """The model as it is at step 0, and its adapter if it has one."""
    model = base or new_model(settings, PieceTokenizer(tokenizer or b""))
    if tokenizer and isinstance(base, NativeModel):
        adopt_tokenizer(base, PieceTokenizer(tokenizer))
    return model, apply_method(model, settings)


def check_fits(model: LanguageModel, settings: Settings) -> None:
    check_chat_template(model.tokenizer, settings)
    if settings.parallel == "fsdp" and not model.packs:
        raise UserError("--parallel fsdp needs a base whose documents can be packed, and this one pads. Use ddp.")


def speed_up(model: LanguageModel, settings: Settings, device: torch.device, sequences: int) -> None:
    if settings.gradient_checkpointing:
        model.recompute_activations()
    if settings.neftune_alpha:
        add_embedding_noise(model, settings.neftune_alpha, settings.seq_len or 0)
    weights = sum(weight.numel() for weight in model.parameters())
    pays = 6 * weights * settings.steps * sequences * (settings.seq_len or 0) > COMPILE_FROM_OPERATIONS * cluster.size()
    if settings.compile == "on" or (settings.compile == "auto" and device.type == "cuda" and pays):
        model.compile_layers()


def steps_per_pass(batches: Batches, settings: Settings, most_blocks: int) -> float | None:
    """Steps in which as much new text is drawn as there is; None if the size is not known."""
    streams = batches.streams[: len(settings.data_weights) or 1]
    counts = [stream.sequences_per_pass(most_blocks) for stream in streams]
    if None in counts:
        return None
    return sum(filter(None, counts)) / (1 - (settings.replay_fraction or 0)) / batches.sequences_per_step


def passes_over_data(batches: Batches, settings: Settings) -> float | None:
    per_pass = steps_per_pass(batches, settings, most_blocks=1)
    return settings.steps / per_pass if per_pass else None


def resolve_length(settings: Settings, learner: Learner, batches: Batches, evaluator: Evaluator) -> Settings:
    steps = settings.steps
    if settings.epochs:
        if (per_pass := steps_per_pass(batches, settings, EXACT_EPOCH_BLOCKS)) is None:
            raise UserError("--epochs needs the data's size, and a stream has none. Use --steps, or --max-documents.")
        steps = max(1, math.ceil(settings.epochs * per_pass))
    if settings.minutes:
        step, evaluation = trials.seconds_per_step(learner, batches), trials.seconds_per_evaluation(learner, evaluator)
        steps = max(1, int((60 * settings.minutes - 2 * evaluation) / (step + evaluation / settings.eval_every)))
    if settings.epochs or settings.minutes:
        tell("That comes to {steps:,} steps.", steps=steps)
    return settings.but(
        steps=steps, warmup_steps=default_warmup(steps) if settings.warmup_steps is None else settings.warmup_steps
    )


def restore(stored: Checkpoint, learner: Learner, batches: Batches) -> None:
    learner.load_state_dict(stored.state["learner"])
    learner.load_tensors(
        *(checkpoint.read_tensors(stored.path / name) for name in (checkpoint.WEIGHTS, checkpoint.OPTIMIZER))
    )
    batches.load_state_dict(stored.state["batches"])
