"""From settings to all that the loop needs. Whatever can go wrong should go wrong here, before step 1."""

from typing import Any, NamedTuple

from openllm.data.advice import warn_of_passes
from openllm.data.corpus import Corpus, with_row_formats
from openllm.data.stream import Batches
from openllm.hub.model_files import locate
from openllm.messages import UserError, warn
from openllm.models.interface import LanguageModel
from openllm.models.load import check_chat_template, load_base
from openllm.models.native.gpt import SHAPES
from openllm.objectives.interface import objective_of
from openllm.results import export
from openllm.runs import checkpoint
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.fingerprints import Fingerprints, check_unchanged
from openllm.runs.folder import Record
from openllm.settings import Batching, Schedule, Settings
from openllm.settings.flags import MODEL_SETTINGS
from openllm.settings.resolved import DEFAULT_REPLAY, DEFAULT_SEQ_LEN, default_warmup
from openllm.system import cluster
from openllm.system.device import choose_device, choose_dtype
from openllm.system.storage import Files
from openllm.training import length
from openllm.training.assembly import assemble, compile_if_it_pays, learn_tokenizer, set_up_for_training
from openllm.training.evaluator import Evaluator, evaluation_budget
from openllm.training.learner import Learner
from openllm.training.resources import fitting_passes, fitting_window
from openllm.training.tensors import load_weights, read_tensors


class Prepared(NamedTuple):
    settings: Settings  # with what has been derived so far
    record: Record
    corpus: Corpus
    learner: Learner
    batches: Batches
    evaluator: Evaluator
    kept: dict[str, bytes]  # files that are made before step 1, and go into every checkpoint

    def owners_of_state(self) -> dict[str, Any]:
        return {"learner": self.learner, "batches": self.batches, "evaluator": self.evaluator}


def prepare(
    settings: Settings, record: Record, stored: Checkpoint | None = None, kept: Files | None = None
) -> Prepared:
    """All but the slow parts, on which `plan` must not spend. The model is still at step 0."""
    device = choose_device(settings.device)
    choose_dtype(settings.precision, device)  # to refuse it before anything is loaded
    if settings.rope_scaling == "none" and settings.rope_factor != Settings().rope_factor:
        warn("--rope-factor does nothing without --rope-scaling.")
    settings, fingerprints = pin_models(settings)
    check_unchanged(record.fingerprints, fingerprints)
    base = None if settings.is_new else load_base(settings, device)
    if base:
        cluster.from_main(lambda: export.rehearse(base, settings))

    batching = resolve_batching(settings, record, base)
    settings = with_row_formats(settings).deriving(seq_len=batching.seq_len)
    if settings.replay_data:
        settings = settings.deriving(replay_fraction=batching.replay_fraction)
    corpus = Corpus.open(settings, batching)
    check_unchanged(record.fingerprints, corpus.fingerprints())
    settings, fingerprints = settings.but(**corpus.pinned_names()), corpus.fingerprints() | fingerprints
    record = record.model_copy(update={"sequences_per_step": batching.sequences, "fingerprints": fingerprints})

    kept = dict(kept or cluster.from_main(lambda: learn_tokenizer(base, corpus, settings)))
    model = assemble(base, settings, kept)
    check_chat_template(model.tokenizer, settings)
    set_up_for_training(model, settings, device, batching.seq_len)
    if settings.parallel == "fsdp" and cluster.size() > 1:
        cluster.shard(model, model.layers(), device)
    else:
        model.place(device)
    passes = fitting_passes(model, settings, batching.seq_len)
    objective = objective_of(settings.stage)(model, settings, passes)

    # A resumed run keeps its window, or its losses could not be compared.
    window = stored.state["evaluator"].get("longest_window", model.longest_evaluated) if stored else None
    model.longest_evaluated = window or fitting_window(model, settings, batching.seq_len)
    budget = evaluation_budget(settings.eval_every, batching)
    sets = corpus.test_sets(objective.encoder(model.longest_evaluated), budget)
    batches = corpus.batches(objective.encoder(batching.seq_len), sets)
    corpus.report(model.tokenizer)
    evaluator = Evaluator(objective, sets["new"], {"retain_loss": sets["earlier"]} if "earlier" in sets else {})

    settings = length.with_epochs_as_steps(settings, corpus, batches)
    compile_if_it_pays(model, settings, batching)
    learner = Learner(objective, settings)
    settings = length.with_minutes_as_steps(settings, learner, batches, evaluator)
    if settings.warmup_steps is None:
        settings = settings.deriving(warmup_steps=default_warmup(settings.steps))
    warn_of_passes(length.passes_over_data(settings.steps, corpus, batches) or 0)
    return Prepared(settings, record, corpus, learner, batches, evaluator, kept)


def pin_models(settings: Settings) -> tuple[Settings, Fingerprints]:
    names = {setting: getattr(settings, setting) for setting in MODEL_SETTINGS}
    found = {setting: locate(name) for setting, name in names.items() if name not in (None, "scratch")}
    pinned = settings.but(**{setting: files.name for setting, files in found.items()})
    return pinned, {setting: files.fingerprints() for setting, files in found.items()}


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


def schedule_of(settings: Settings) -> Schedule:
    """Once the length and the rate are derived."""
    assert settings.warmup_steps is not None and isinstance(settings.learning_rate, float)
    return Schedule(settings.steps, settings.warmup_steps, settings.learning_rate, settings.schedule)


def restore(prepared: Prepared, stored: Checkpoint) -> None:
    for name, owner in prepared.owners_of_state().items():
        owner.load_state_dict(stored.state[name])
    load_weights(prepared.learner.weights, stored.path / checkpoint.WEIGHTS)
    for name, tensor in read_tensors(stored.path / checkpoint.OPTIMIZER):
        prepared.learner.optimizer.load_tensor(name, tensor)
