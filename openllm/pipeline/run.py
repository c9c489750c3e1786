"""A whole run: ingest → study → build → split → resolve → baseline → train → evaluate → export → publish."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime

from openllm.evaluation.result import Result
from openllm.hub import lineage
from openllm.launch.signals import Stop
from openllm.messages import Message, sentences, tell
from openllm.pipeline import publish, resources
from openllm.pipeline.baseline import score_base
from openllm.pipeline.build import build
from openllm.pipeline.estimate import guess_seconds
from openllm.pipeline.evaluate import evaluate
from openllm.pipeline.export import export
from openllm.pipeline.ingest import ingest
from openllm.pipeline.plan import Prepared
from openllm.pipeline.resolve import resolve
from openllm.pipeline.setup import Setup, set_up
from openllm.pipeline.split import split
from openllm.pipeline.study import study
from openllm.pipeline.train import Trained, ready_to_train, train
from openllm.runs import checkpoint, lifecycle, trackers
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Run
from openllm.runs.progress import Progress
from openllm.runs.record import Record
from openllm.settings import Settings
from openllm.system import cluster, machine
from openllm.training.checkpointer import Checkpointer


def prepare(
    settings: Settings,
    record: Record,
    artifacts: dict[str, bytes],
    stored: Checkpoint | None = None,
    run: Run | None = None,
) -> Prepared:
    """The phases that `plan` shares with a run. Whatever can go wrong should go wrong here, before step 1."""
    studied = study(ingest(settings, record), record, artifacts, run)
    inputs = studied.inputs
    model = build(inputs, artifacts, datetime.fromisoformat(record.date) if record.date else datetime.now())
    artifacts |= studied.artifacts
    held_out = split(inputs, model, stored)
    return Prepared(studied, model, held_out, resolve(studied, model, held_out, record))


def run_job(
    run: Run | None, open_run: Callable[[], tuple[Settings, Record]], progress: Progress, stop: Stop, attempt: ExitStack
) -> None:
    """`run` is None in every process but the main one, which alone calls `open_run`. `attempt` ends before step 1."""
    with cluster.joined(), ExitStack() as uploads:
        with attempt, stop.at_once(allowed=cluster.size() == 1):
            settings, record, stored, artifacts = cluster.from_main(lambda: what_is_stored(run, *open_run()))
            prepared = prepare(settings, record, artifacts, stored, run)
            record, setup = with_decisions(record, prepared, stored), set_up(prepared)
            cluster.from_main(lambda: check_disk(run, prepared, setup, record))
            progress.expect(guess_seconds(prepared, setup, stored.step if stored else 0))
            baseline = score_base(prepared, setup, artifacts, has_scorecard=stored is not None)
            plan, state = ready_to_train(prepared, setup, baseline.validator, record, stored)
            prepared = prepared._replace(plan=plan)
            settings = cluster.from_main(lambda: publish.begin(run, prepared, record, artifacts) if run else settings)
        progress.update(**baseline.figures())
        checkpointer = uploads.enter_context(Checkpointer(run, state, settings, artifacts, stored))
        trained = train(run, checkpointer, progress, stop)
        if run is None:
            return
        result = published = None
        if trained.checkpoint and baseline.validator.scorecard.best:
            progress.say("Training", Message("Scoring and writing the model."))
            state.trainer.restart()  # drops the optimizer's state, so that the export never sets the peak of memory
            machine.release_freed_memory()
            evaluated = evaluate(prepared, run.settings(), baseline, trained.checkpoint)
            result = export(run, prepared, trained, evaluated, progress.caveats)
            tell(result.summary())
            progress.update(**result.figures())
        if result and trained.came_to_end and settings.push_to:
            published = publish.publish(run, result, progress)
            checkpointer.offer_latest()  # which a public repo may take only now
        uploads.close()
        conclude(run, trained, result, published, stop)


def what_is_stored(
    run: Run | None, settings: Settings, record: Record
) -> tuple[Settings, Record, Checkpoint | None, dict[str, bytes]]:
    assert run
    trackers.check_installed(settings.report_to)
    stored = checkpoint.latest(run)
    artifacts = checkpoint.artifacts_in(stored.path if stored else run.prepared) if record.resolved else {}
    return settings, record.model_copy(update={"date": record.date or datetime.now().isoformat()}), stored, artifacts


def with_decisions(record: Record, prepared: Prepared, stored: Checkpoint | None) -> Record:
    """What a resumed run must decide as this one did, beside its settings."""
    inputs, model, plan = prepared.inputs, prepared.model, prepared.plan
    has_private_text = any(source.is_private for source in inputs.corpus.trained_on)
    decided = {
        "sequences_per_step": plan.batching.sequences,
        "pack_length": plan.batching.pack_length,
        "has_automatic_rate": record.has_automatic_rate or plan.searches_rate,
        "fingerprints": inputs.fingerprints,
        "may_read_differently": False,
        "new_stream_from": stored.step if stored and inputs.reads_differently else record.new_stream_from,
        "local_data": inputs.corpus.local_paths(),
        "is_private": has_private_text or lineage.recites(model.origin.chain),
    }
    return record.model_copy(update=decided)


def check_disk(run: Run | None, prepared: Prepared, setup: Setup, record: Record) -> None:
    assert run
    model, plan = prepared.model, prepared.plan
    temporary = setup.trainer.objective.work_ahead(plan.batching, plan.schedule.steps).stored_bytes
    temporary += resources.trained_bytes(model) if record.has_automatic_rate else 0
    resources.check_disk(run.path, model, prepared.settings, plan.schedule.steps, int(temporary))


def conclude(
    run: Run, trained: Trained, result: Result | None, published: publish.Published | None, stop: Stop
) -> None:
    """The run's last status."""
    place = published.message if published else result and Message("The model is in {folder}.", folder=run.model)
    if not (result and trained.came_to_end):
        stopped = Message("Stopped at step {steps:,} on request.", steps=trained.steps)
        if not stop.on_purpose:
            stopped = Message("Stopped at step {steps:,} because the process was told to end.", steps=trained.steps)
        message = sentences(stopped, place, Message("Resume goes on from here."))
        lifecycle.end(run, "stopped" if stop.on_purpose else "unfinished", "Stopped", message)
    elif published and not published.is_on_hub:
        lifecycle.end(run, "stopped", "Stopped", message := sentences(result.verdict.headline, place), published=False)
    else:
        early = Message(
            "Ended early at step {steps:,}, as its scores had stopped improving; a larger --patience goes on.",
            steps=trained.steps,
        )
        is_early = trained.steps < (result.total_steps or 0)
        message = sentences(early if is_early else None, result.verdict.headline, place, publish.open_up(run, result))
        lifecycle.end(run, "completed", "Completed", message, eta_seconds=0)
        checkpoint.prune(run, also_keep=[], recent=1)  # the last has the best weights too
    tell(message)
