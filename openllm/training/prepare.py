"""From settings to all that the loop needs. Whatever can go wrong should go wrong here, before step 1."""

from typing import Any, NamedTuple

from openllm.data.advice import warn_of_passes
from openllm.data.corpus import Corpus, with_row_formats
from openllm.data.judging import hold_out
from openllm.data.stream import Batches
from openllm.hub.model_files import locate
from openllm.messages import warn
from openllm.models.configs import weight_dtype
from openllm.models.load import check_chat_template, check_takes_images, load_base
from openllm.models.own_text import Writer
from openllm.objectives.anchor import Anchored
from openllm.objectives.interface import objective_of
from openllm.results import export
from openllm.results.llama_cpp.in_run import rehearse_gguf
from openllm.runs import checkpoint
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.fingerprints import Fingerprints, check_unchanged
from openllm.runs.folder import Record
from openllm.settings import Settings
from openllm.settings.flags import MODEL_SETTINGS, names_in
from openllm.settings.resolved import default_warmup
from openllm.system import cluster
from openllm.system.device import choose_device, choose_dtype
from openllm.system.storage import Files
from openllm.training import defaults, length
from openllm.training.assembly import assemble, compile_if_it_pays, learn_tokenizer, set_up_for_training
from openllm.training.evaluator import Evaluator
from openllm.training.learner import Learner
from openllm.training.pacer import Pacer
from openllm.training.resources import fitting_passes, fitting_window, has_room_for_head
from openllm.training.tensors import load_weights, read_tensors
from openllm.training.timing import Estimate


class Prepared(NamedTuple):
    settings: Settings  # with what has been derived so far
    record: Record
    corpus: Corpus
    learner: Learner
    batches: Batches
    evaluator: Evaluator
    pacer: Pacer
    writer: Writer | None  # of text like the base's, if the run can forget
    kept: dict[str, bytes]  # files that are made before step 1, and go into every checkpoint

    def owners_of_state(self) -> dict[str, Any]:
        return {"learner": self.learner, "batches": self.batches, "evaluator": self.evaluator, "pacer": self.pacer}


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
    check_takes_images(base, settings)
    if base:
        cluster.from_main(lambda: export.rehearse(base, settings))
    cluster.from_main(lambda: rehearse_gguf(base, settings))

    batching = defaults.resolve_batching(settings, record, base)
    settings = with_row_formats(settings).deriving(seq_len=batching.seq_len)
    if settings.replay_data:
        settings = settings.deriving(replay_fraction=batching.replay_fraction)
    corpus = Corpus.open(settings, batching)
    check_unchanged(record.fingerprints, corpus.fingerprints())
    settings, fingerprints = settings.but(**corpus.pinned_names()), corpus.fingerprints() | fingerprints
    record = record.model_copy(update={"sequences_per_step": batching.sequences, "fingerprints": fingerprints})

    settings = defaults.with_stage(settings, corpus)

    kept = dict(kept or cluster.from_main(lambda: learn_tokenizer(base, corpus, settings)))
    model = assemble(base, settings, kept)
    check_chat_template(model.tokenizer, settings)
    if settings.add_tokens and base:
        cluster.from_main(lambda: rehearse_gguf(model, settings))
    if corpus.most_images:
        model.expect_images(corpus.most_images)
    set_up_for_training(model, settings, device, batching.seq_len)
    if settings.parallel == "fsdp" and cluster.size() > 1:
        cluster.shard(model, model.layers(), device, weight_dtype(settings, device))
    else:
        model.place(device)
    passes = fitting_passes(model, settings, batching.seq_len)
    objective = objective_of(settings.stage)(model, settings, passes)

    # A resumed run keeps its window, or its losses could not be compared.
    window = stored.state["evaluator"].get("longest_window", model.longest_evaluated) if stored else None
    model.longest_evaluated = window or fitting_window(model, settings, batching.seq_len)
    held_out = hold_out(
        corpus, objective.encoder(model.longest_evaluated), model.encoder(settings), settings.eval_every
    )
    batches = corpus.batches(objective.encoder(batching.seq_len), held_out.keys)
    corpus.report(model.tokenizer)
    evaluator = Evaluator(objective, held_out.new, {"retain_loss": held_out.earlier} if held_out.earlier else {})

    settings = defaults.with_anchor_and_rate(settings, objective)
    writer = Writer(model, settings) if base and model.decoder_start is None and objective.keeps_language else None
    if writer and settings.anchor:
        objective = Anchored(objective, float(settings.anchor), writer, has_room_for_head(model, settings, passes))
    settings = length.with_epochs_as_steps(settings, corpus, batches)
    compile_if_it_pays(model, settings, batching)
    learner = Learner(objective, settings)
    settings = length.with_minutes_as_steps(Estimate(settings, learner, batches, evaluator, batching, writer))
    if derived := learner.optimizer.derived_settings(settings.steps):
        settings = learner.settings = settings.deriving(**derived)
        learner.restart()
    if settings.warmup_steps is None:
        settings = settings.deriving(warmup_steps=default_warmup(settings.steps))
    warn_of_passes(length.passes_over_data(settings.steps, corpus, batches) or 0)
    return Prepared(settings, record, corpus, learner, batches, evaluator, Pacer(learner, evaluator), writer, kept)


def pin_models(settings: Settings) -> tuple[Settings, Fingerprints]:
    pinned: dict[str, Any] = {}
    fingerprints: Fingerprints = {}
    for setting in MODEL_SETTINGS:
        if found := [locate(name) for name in names_in(settings, setting) if name != "scratch"]:
            pinned[setting] = [files.name for files in found] if len(found) > 1 else found[0].name
            fingerprints[setting] = [entry for files in found for entry in files.fingerprints()]
    return settings.but(**pinned), fingerprints


def restore(prepared: Prepared, stored: Checkpoint) -> None:
    for name, owner in prepared.owners_of_state().items():
        owner.load_state_dict(stored.state[name])
    load_weights(prepared.learner.weights, stored.path / checkpoint.WEIGHTS)
    for name, tensor in read_tensors(stored.path / checkpoint.OPTIMIZER):
        prepared.learner.optimizer.load_tensor(name, tensor)
