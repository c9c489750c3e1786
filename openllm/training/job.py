"""A run's phases, in order: prepare, claim the repo, train, export, publish."""

import logging
import shlex
from collections.abc import Callable

from openllm import checkpoint, cluster, trackers
from openllm.config import Settings
from openllm.errors import UserError
from openllm.hub import backup, branch, destination
from openllm.models import device
from openllm.progress import Progress
from openllm.results.publish import upload_model
from openllm.results.result import Result
from openllm.run import Record, Run
from openllm.training import demo, trials
from openllm.training.finish import export_best
from openllm.training.loop import train
from openllm.training.prepare import Parts, prepare
from openllm.training.resources import check_disk
from openllm.training.saver import Saver
from openllm.training.stopping import Stop

log = logging.getLogger(__name__)


def run_job(run: Run | None, open_run: Callable[[], tuple[Settings, Record]], progress: Progress, stop: Stop) -> None:
    """`run` is None in every process but the main one, which alone calls `open_run`."""
    with cluster.joined():
        with stop.at_once(allowed=cluster.size() == 1):
            settings, record = cluster.from_main(open_run)
            cluster.from_main(lambda: trackers.check_installed(settings.report_to))
            stored = cluster.from_main(lambda: checkpoint.latest(run) if run else None)
            parts = get_ready(run, settings, record, stored)
        earlier_metrics = (stored.path / checkpoint.METRICS).read_text() if run and stored else ""
        saver = Saver(run, parts, stored)
        try:
            with progress.training(parts.settings, earlier_metrics):
                came_to_end = train_and_save(run, parts, saver, progress, stop)
            if run:
                conclude(run, parts, saver, progress, came_to_end, stop)
        except Exception:
            if saver.uploader:
                saver.uploader.close()
            raise


def get_ready(run: Run | None, settings: Settings, record: Record, stored: checkpoint.Checkpoint | None) -> Parts:
    demo.make_base_if_named(settings)
    parts = prepare(settings, record, stored)
    cluster.from_main(lambda: check_disk(run.path, parts.learner.model, parts.settings) if run else None)
    settings = parts.settings
    if settings.learning_rate == "auto":
        settings = settings.but(
            learning_rate=trials.choose_rate(parts.learner, parts.batches, parts.examiner, settings)
        )
    parts = parts._replace(settings=settings)
    settings, record = cluster.from_main(lambda: settle(run, parts, is_new=not record.resolved))
    return parts._replace(settings=settings, record=record)


def settle(run: Run | None, parts: Parts, is_new: bool) -> tuple[Settings, Record]:
    """Store the resolved settings, and for a new run take its place on the Hub."""
    assert run
    settings, record, origin = parts.settings, parts.record, parts.learner.model.origin
    record.local_data = parts.corpus.local_paths()
    if settings.push_to and is_new:
        name = destination.automatic_name(origin.family, origin.steps, settings)
        repo_id = destination.choose(settings.push_to, name, record.run_id, settings.overwrite)
        destination.create(repo_id, settings.public)
        if settings.backup_data and record.local_data:
            record.data_repo = backup.upload(record.local_data, repo_id, record.run_id)
        settings = settings.but(push_to=repo_id)
        # The claim comes first: a run that is resolved on disk can count on its branch.
        branch.write_marker(repo_id, settings, record, claim=True)
    run.save(settings, record)
    return settings, record


def train_and_save(run: Run | None, parts: Parts, saver: Saver, progress: Progress, stop: Stop) -> bool:
    learner, examiner = parts.learner, parts.examiner
    message = f"Resuming from step {learner.steps_done:,}." if learner.steps_done else "Training."
    progress.say(
        "Training", message, device=device.describe(learner.device, learner.dtype), repo_id=parts.settings.push_to
    )
    came_to_end = train(parts, saver, progress, stop)
    if run and not came_to_end and stop.on_purpose:
        parts.record.state = "stopped"
        run.save_record(parts.record)
    saver.save()
    if saver.uploader and not came_to_end:
        saver.uploader.hurry()  # a machine that is shutting down may not wait for the export
    # After the save, so that a resumed run knows nothing of this evaluation and goes on as an unbroken one would.
    if saver.latest and saver.latest.step == learner.steps_done and not examiner.has_examined(learner.steps_done):
        progress.record(examiner.examine(learner.model, learner.steps_done))
    return came_to_end


def conclude(run: Run, parts: Parts, saver: Saver, progress: Progress, came_to_end: bool, stop: Stop) -> None:
    settings, steps = parts.settings, parts.learner.steps_done
    result: Result | None = None
    if saver.latest and parts.examiner.scorecard.best:
        progress.update(message="Writing the model.", eta_seconds=None)
        result = export_best(run, parts, saver.latest, progress.caveats, came_to_end)
        log.info(result.summary())
        progress.update(verdict=result.verdict.headline, model_step=result.step)
    place = f"The model is in {run.model}."
    if came_to_end and result and settings.push_to:
        progress.say("Uploading", f"Uploading the model to {settings.push_to}.")
        try:
            place = f"The model is on the Hub: {upload_model(run, result, settings)}"
        except UserError as error:
            command = shlex.join(["openllm-space", "publish", str(run.path), "--push-to", settings.push_to])
            raise UserError(
                f"Training ended, but the upload failed. {error} {place} Publish it with: {command}"
            ) from error
        progress.update(published=True)
    if came_to_end:
        parts.record.state = "completed"
        run.save_record(parts.record)
    if saver.uploader:
        saver.uploader.close()
        branch.mark(saver.uploader.repo_id, parts.record.run_id, parts.record.state)
    if came_to_end:
        early = f"Ended early at step {steps:,}, as the held-out loss had stopped falling. " * (steps < settings.steps)
        progress.say("Completed", f"{early}{progress.status['verdict']} {place}", eta_seconds=0)
    else:
        reason = "on request" if stop.on_purpose else "because the process was told to end"
        progress.say(
            "Stopped", f"Stopped at step {steps:,} {reason}. {place + ' ' if result else ''}Resume goes on from here."
        )
