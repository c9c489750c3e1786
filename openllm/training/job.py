"""A run's phases, in order: prepare, claim the repo, train, export, publish."""

import shlex
from collections.abc import Callable

from openllm.hub import backup, repos
from openllm.messages import Message, UserError, tell
from openllm.results.publish import upload_model
from openllm.results.result import Result
from openllm.runs import branch, checkpoint, destination, trackers
from openllm.runs.folder import Record, Run
from openllm.runs.progress import Progress
from openllm.settings.asked import Settings
from openllm.system import cluster, device
from openllm.training import demo, trials
from openllm.training.finish import export_best
from openllm.training.loop import train
from openllm.training.prepare import Prepared, prepare
from openllm.training.resources import check_disk
from openllm.training.saver import Saver
from openllm.training.stopping import Stop


def run_job(run: Run | None, open_run: Callable[[], tuple[Settings, Record]], progress: Progress, stop: Stop) -> None:
    """`run` is None in every process but the main one, which alone calls `open_run`."""
    with cluster.joined():
        with stop.at_once(allowed=cluster.size() == 1):
            settings, record = cluster.from_main(open_run)
            cluster.from_main(lambda: trackers.check_installed(settings.report_to))
            stored = cluster.from_main(lambda: checkpoint.latest(run) if run else None)
            prepared = get_ready(run, settings, record, stored)
        earlier_metrics = (stored.path / checkpoint.METRICS).read_text() if run and stored else ""
        saver = Saver(run, prepared, stored)
        try:
            with progress.training(prepared.settings, earlier_metrics):
                came_to_end = train_and_save(run, prepared, saver, progress, stop)
            if run:
                conclude(run, prepared, saver, progress, came_to_end, stop)
        except Exception:
            if saver.uploader:
                saver.uploader.close()
            raise


def get_ready(run: Run | None, settings: Settings, record: Record, stored: checkpoint.Checkpoint | None) -> Prepared:
    demo.make_base_if_named(settings)
    prepared = prepare(settings, record, stored)
    cluster.from_main(lambda: check_disk(run.path, prepared.learner.model, prepared.settings) if run else None)
    settings = prepared.settings
    if settings.learning_rate == "auto":
        settings = settings.but(
            learning_rate=trials.choose_rate(prepared.learner, prepared.batches, prepared.evaluator, settings)
        )
    prepared = prepared._replace(settings=settings)
    settings, record = cluster.from_main(lambda: settle(run, prepared, is_new=not record.resolved))
    return prepared._replace(settings=settings, record=record)


def settle(run: Run | None, prepared: Prepared, is_new: bool) -> tuple[Settings, Record]:
    """Store the resolved settings, and for a new run take its place on the Hub."""
    assert run
    settings, record, origin = prepared.settings, prepared.record, prepared.learner.model.origin
    record.local_data = prepared.corpus.local_paths()
    if settings.push_to and is_new:
        name = destination.automatic_name(origin.family, origin.steps, settings)
        repo_id = destination.choose(settings.push_to, name, record.run_id, settings.overwrite)
        repos.create(repo_id, settings.public)
        if settings.backup_data and record.local_data:
            record.data_repo = backup.upload(record.local_data, repo_id, record.run_id)
        settings = settings.but(push_to=repo_id)
        # The claim comes first: a run that is resolved on disk can count on its branch.
        branch.write_marker(repo_id, settings, record, claim=True)
    run.save(settings, record)
    return settings, record


def train_and_save(run: Run | None, prepared: Prepared, saver: Saver, progress: Progress, stop: Stop) -> bool:
    learner, evaluator = prepared.learner, prepared.evaluator
    message = f"Resuming from step {learner.steps_done:,}." if learner.steps_done else "Training."
    progress.say(
        "Training", message, device=device.describe(learner.device, learner.dtype), repo_id=prepared.settings.push_to
    )
    came_to_end = train(prepared, saver, progress, stop)
    if run and not came_to_end and stop.on_purpose:
        prepared.record.state = "stopped"
        run.save_record(prepared.record)
    saver.save()
    if saver.uploader and not came_to_end:
        saver.uploader.hurry()  # a machine that is shutting down may not wait for the export
    # After the save, so that a resumed run knows nothing of this evaluation and goes on as an unbroken one would.
    if saver.latest and saver.latest.step == learner.steps_done and not evaluator.has_examined(learner.steps_done):
        progress.record(evaluator.examine(learner.model, learner.steps_done))
    return came_to_end


def conclude(run: Run, prepared: Prepared, saver: Saver, progress: Progress, came_to_end: bool, stop: Stop) -> None:
    settings, steps = prepared.settings, prepared.learner.steps_done
    result: Result | None = None
    if saver.latest and prepared.evaluator.scorecard.best:
        progress.update(message="Writing the model.", eta_seconds=None)
        result = export_best(run, prepared, saver.latest, progress.caveats, came_to_end)
        tell(result.summary())
        progress.update(verdict=result.verdict.headline, model_step=result.step)
    place = Message("The model is in {model}.", model=run.model)
    if came_to_end and result and settings.push_to:
        progress.say("Uploading", Message("Uploading the model to {push_to}.", push_to=settings.push_to))
        try:
            place = Message("The model is on the Hub: {run}", run=upload_model(run, result, settings))
        except UserError as error:
            command = shlex.join(["openllm-space", "publish", str(run.path), "--push-to", settings.push_to])
            raise UserError(
                "Training ended, but the upload failed. {error} {place} Publish it with: {command}",
                error=error,
                place=place,
                command=command,
            ) from error
        progress.update(published=True)
    if came_to_end:
        prepared.record.state = "completed"
        run.save_record(prepared.record)
    if saver.uploader:
        saver.uploader.close()
        branch.mark(saver.uploader.repo_id, prepared.record.run_id, prepared.record.state)
    if came_to_end:
        early = f"Ended early at step {steps:,}, as the held-out loss had stopped falling. " * (steps < settings.steps)
        progress.say("Completed", f"{early}{progress.status['verdict']} {place}", eta_seconds=0)
    else:
        reason = "on request" if stop.on_purpose else "because the process was told to end"
        progress.say(
            "Stopped",
            Message(
                "Stopped at step {steps:,} {reason}. {value}Resume goes on from here.",
                steps=steps,
                reason=reason,
                value=place + " " if result else "",
            ),
        )
