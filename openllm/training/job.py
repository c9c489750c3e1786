"""A run's phases, in order: prepare, claim the repo, train, export, publish."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from openllm.data.sources import files_to_keep
from openllm.messages import Message, UserError, sentences, tell
from openllm.results.publish import upload_model
from openllm.results.result import Result
from openllm.runs import branch, checkpoint, destination, lifecycle, trackers
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Record, Run
from openllm.runs.progress import Progress
from openllm.settings import Settings
from openllm.system import cluster, device
from openllm.system.shelf import ShelvedWeights
from openllm.training import demo, trials
from openllm.training.baseline import Baseline, meet_base
from openllm.training.finish import export_best
from openllm.training.loop import train
from openllm.training.pacer import MOST_RETREATS, schedule_of
from openllm.training.prepare import Prepared, prepare, restore
from openllm.training.resources import check_disk
from openllm.training.saver import Saver
from openllm.training.stopping import Stop


def run_job(
    run: Run | None,
    open_run: Callable[[], tuple[Settings, Record]],
    progress: Progress,
    stop: Stop,
    preparing: ExitStack,
) -> None:
    """`run` is None in every process but the main one, which alone calls `open_run`. `preparing` ends before step 1."""
    with cluster.joined():
        with preparing, stop.at_once(allowed=cluster.size() == 1):
            settings, record = cluster.from_main(open_run)
            cluster.from_main(lambda: trackers.check_installed(settings.report_to))
            stored = cluster.from_main(lambda: checkpoint.latest(run) if run else None)
            prepared, baseline = get_ready(run, settings, record, stored)
            settings = cluster.from_main(lambda: begin(run, prepared))
        prepared = prepared._replace(settings=settings)
        progress.update(**baseline.figures())
        earlier_metrics = (stored.path / checkpoint.METRICS).read_text() if run and stored else ""
        saver = Saver(run, prepared, stored)
        try:
            with progress.training(settings, earlier_metrics):
                came_to_end = train_and_save(run, prepared, saver, progress, stop)
            if run:
                conclude(run, prepared, baseline, saver, progress, came_to_end, stop)
        except Exception:
            saver.finish_uploads()
            raise
        finally:
            if saver.uploader:  # after a second Ctrl-C, a notebook's process lives on
                saver.uploader.abandon()


def get_ready(
    run: Run | None, settings: Settings, record: Record, stored: Checkpoint | None
) -> tuple[Prepared, Baseline]:
    demo.make_base_if_named(settings)
    holder = stored.path if stored else run.prepared if run and record.resolved else None
    prepared = prepare(
        settings, record, stored, cluster.from_main(lambda: checkpoint.kept_files(holder) if holder else {})
    )
    cluster.from_main(lambda: check_disk(run.path, prepared.learner.model, prepared.settings) if run else None)
    baseline = meet_base(prepared, is_resumed=stored is not None)
    settings, learner, batching = prepared.settings, prepared.learner, prepared.corpus.batching
    is_automatic = settings.learning_rate == "auto" or record.has_automatic_rate
    is_early = stored is None or stored.step < (MOST_RETREATS + 1) * max(1, settings.steps // 10)
    start = ShelvedWeights(learner.weights) if is_automatic and is_early else None
    if start and settings.learning_rate == "auto":
        rate = trials.choose_rate(learner, prepared.batches, prepared.evaluator, settings, batching, start)
        settings = settings.deriving(learning_rate=rate)
    prepared.pacer.begin(schedule_of(settings), batching, start)
    if stored:
        restore(prepared, stored)
    record = prepared.record.model_copy(update={"has_automatic_rate": is_automatic})
    return prepared._replace(settings=settings, record=record), baseline


def begin(run: Run | None, prepared: Prepared) -> Settings:
    assert run
    settings, origin = prepared.settings, prepared.learner.model.origin
    record = prepared.record.model_copy(update={"local_data": prepared.corpus.local_paths()})
    name = destination.automatic_name(origin.family, origin.steps + settings.steps, settings)
    sources = [source for group in prepared.corpus.sources.values() for source in group]
    return lifecycle.begin(run, settings, record, name, prepared.kept, partial(files_to_keep, sources))


def train_and_save(run: Run | None, prepared: Prepared, saver: Saver, progress: Progress, stop: Stop) -> bool:
    learner, evaluator, model = prepared.learner, prepared.evaluator, prepared.learner.model
    message = Message("Resuming from step {step:,}.", step=learner.steps_done) if saver.latest else Message("Training.")
    progress.update(device=device.describe(model.device, model.precision), repo_id=prepared.settings.push_to)
    progress.say("Training", message)
    came_to_end = train(prepared, saver, progress, stop)
    if run and not came_to_end and stop.on_purpose:
        lifecycle.set_state(run, "stopped")
    saver.save()
    if run and saver.uploader and not came_to_end:
        saver.uploader.hurry()  # a machine that is shutting down may not wait for the export
        lifecycle.tell_hub(run)  # nor may the user wait for a large upload that fails
    # After the save, so that a resumed run knows nothing of this evaluation and goes on as an unbroken one would.
    if saver.latest and saver.latest.step == learner.steps_done and not evaluator.has_evaluated(learner.steps_done):
        progress.record(evaluator.record(learner.steps_done))
    return came_to_end


def conclude(
    run: Run, prepared: Prepared, baseline: Baseline, saver: Saver, progress: Progress, came_to_end: bool, stop: Stop
) -> None:
    if prepared.pacer.retreats:
        prepared = prepared._replace(
            settings=prepared.settings.deriving(learning_rate=prepared.pacer.schedule.peak_rate)
        )
        run.save(prepared.settings, run.record())
    settings, steps = prepared.settings, prepared.learner.steps_done
    result, place = None, None
    if saver.latest and prepared.evaluator.scorecard.best:
        progress.update(eta_seconds=None)
        progress.say("Training", Message("Writing the model."))
        result = export_best(run, prepared, baseline, saver.latest, progress.caveats, came_to_end)
        tell(result.summary())
        progress.update(**result.figures())
        place = Message("The model is in {folder}.", folder=run.model)
    if came_to_end and result and settings.push_to:
        place = upload(run, result, settings, progress)
    saver.finish_uploads()
    if came_to_end:
        early = Message(
            "Ended early at step {steps:,}, as the held-out loss had stopped falling; a larger --patience goes on.",
            steps=steps,
        )
        message = sentences(early if steps < settings.steps else None, progress.status["verdict"], place)
        lifecycle.end(run, "completed", "Completed", message, eta_seconds=0)
    else:
        stopped = Message("Stopped at step {steps:,} on request.", steps=steps)
        if not stop.on_purpose:
            stopped = Message("Stopped at step {steps:,} because the process was told to end.", steps=steps)
        message = sentences(stopped, place, Message("Resume goes on from here."))
        lifecycle.end(run, "stopped" if stop.on_purpose else "unfinished", "Stopped", message)
    tell(message)


def upload(run: Run, result: Result, settings: Settings, progress: Progress) -> Message:
    progress.say("Uploading", Message("Uploading the model to {repo_id}.", repo_id=settings.push_to))
    try:
        url = upload_model(run, result, settings)
    except UserError as error:
        repo_id = "OWNER/NAME" if isinstance(error, branch.LostClaimError) else str(settings.push_to)
        raise UserError(
            "Training ended, but the upload failed. {error} The model is in {folder}. Publish it with: {command}",
            error=error,
            folder=run.model,
            command=shlex.join(["openllm-space", "publish", str(run.path), "--push-to", repo_id]),
        ) from error
    progress.update(published=True)
    return Message("The model is on the Hub: {url}", url=url)
