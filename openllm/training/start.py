"""Opening a run folder and giving it an honest last status. This much works before torch is imported."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from openllm import hosting
from openllm.config import DATA_SETTINGS, Settings, flag
from openllm.errors import UsageError, UserError, explain, first_line
from openllm.hub import backup, branch, destination
from openllm.hub.client import HubError, causes
from openllm.hub.download import MODEL_NAME
from openllm.progress import Progress
from openllm.run import Record, Run
from openllm.training.stopping import Stop, StoppedEarly

log = logging.getLogger(__name__)
Opener = Callable[[], tuple[Settings, Record]]


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def follow() -> Run | None:
    """Work as one of torchrun's other processes, which get their settings from the main one."""
    return work(None, Settings(), lambda: (Settings(), Record()))


def start(settings: Settings) -> Run | None:
    """Run a new job in the foreground. Returns its folder, in the main process."""
    if settings.push_to not in (None, "auto"):
        destination.check_name(str(settings.push_to))
    if not is_main():
        return follow()
    run = Run(settings.output) if settings.output else Run.new()
    with run.locked():
        run.check_unused()
        record = run.record() if run.exists() else Record()  # the page has made the folder, and named the starter
        run.save(settings, record)

        def open_run() -> tuple[Settings, Record]:
            if settings.push_to:  # at once, before the base and the data are fetched
                destination.check(settings.push_to, record.run_id, settings.overwrite)
            return settings, record

        return work(run, settings, open_run)


def resume(name: str, output: str | None, changes: dict[str, Any]) -> Run | None:
    """Go on with a run folder, or with the run in a Hub repo."""
    if not is_main():
        return follow()
    if Run(name).exists() or os.path.exists(name) or not MODEL_NAME.fullmatch(name):
        run, repo_id = Run.existing(name), None
        if output and Run(output).path != run.path:
            raise UsageError("--output is for a run that comes from the Hub. A folder goes on where it is.")
    else:
        run, repo_id = folder_for_repo(name, output), name
    with run.locked():
        settings = run.settings()
        if not repo_id and run.record().state == "completed" and changes.get("steps", settings.steps) == settings.steps:
            log.info("This run is complete. To lengthen it, give a larger --steps.")
            return run
        check_length(run, changes)
        return work(run, settings, lambda: reopen(run, repo_id, changes))


def folder_for_repo(repo_id: str, output: str | None) -> Run:
    marker = branch.read_marker(repo_id)
    if marker is None:
        raise UserError(
            f"{repo_id} is neither a run folder nor a repo with a run on its {branch.BRANCH} branch. "
            "Check the name; for a private repo, set HF_TOKEN to a token with access to it."
        )
    run = Run(output) if output else Run.new()
    if not (run.exists() and run.record().run_id == marker.run_id):
        run.check_unused()
        run.save(Settings(push_to=repo_id), Record(run_id=marker.run_id, awaits_download=True))
    return run


def check_length(run: Run, changes: dict[str, Any]) -> None:
    done = max((int(path.name.removeprefix("step-")) for path in run.checkpoints.glob("step-*")), default=0)
    if changes.get("steps", done) < done:
        raise UsageError(f"--steps is the new total, and the run has done {done:,} already. Give at least that.")


def reopen(run: Run, repo_id: str | None, changes: dict[str, Any]) -> tuple[Settings, Record]:
    settings, record = run.settings(), run.record()
    if repo_id := repo_id or (settings.push_to if record.awaits_download else None):
        here = record
        settings, record = branch.download_run(repo_id, run)
        settings, record.starter, record.space = settings.but(push_to=repo_id), here.starter, here.space
        check_length(run, changes)
    settings = settings.but(**{"trust_remote_code": False} | changes)  # stored settings never grant that
    settings = find_local_data(run, settings, record, from_hub=bool(repo_id))
    if repo_id and os.environ.get(hosting.HOSTED):
        hosting.confine(settings, [run.uploads])
    record.state, record.fruitless_resumes = "unfinished", record.fruitless_resumes + 1
    run.save(settings, record)
    branch.tell_state(run)  # before anything that could crash, so that a run which keeps failing is counted
    return settings, record


def find_local_data(run: Run, settings: Settings, record: Record, from_hub: bool) -> Settings:
    wanted = [(role, name) for role in DATA_SETTINGS for name in getattr(settings, role) if name in record.local_data]
    foreign = from_hub and os.environ.get(hosting.HOSTED)
    if not (missing := [(role, name) for role, name in wanted if foreign or not os.path.exists(name)]):
        return settings
    if not record.data_repo:
        names = ", ".join(Path(name).name for _, name in missing)
        flags = " and ".join(sorted({flag(role) for role, _ in missing}))
        raise UserError(
            f"This run read local files that are not here: {names}. Resume it again, and give them with {flags}."
        )
    places = dict(
        zip(record.local_data, backup.download(record.data_repo, record.local_data, run.uploads), strict=True)
    )
    return settings.but(
        **{role: [places.get(name, name) for name in getattr(settings, role)] for role in DATA_SETTINGS}
    )


def work(run: Run | None, settings: Settings, open_run: Opener) -> Run | None:
    progress, stop = Progress(run), Stop()
    with progress.listening(), stop.listening(run):
        try:
            where = f" The run folder is {run.path}." if run else ""
            progress.say("Preparing", f"Loading the base and the data.{where}", total_steps=settings.steps)
            from openllm.training.job import run_job

            run_job(run, open_run, progress, stop)
        except StoppedEarly:
            set_state(run, "stopped" if stop.on_purpose else "unfinished")
            progress.say("Stopped", "Stopped while preparing. Resume starts it again.")
        except KeyboardInterrupt:
            set_state(run, "stopped")
            progress.say(
                "Interrupted", "A second Ctrl-C ended the run at once. Resume goes on from the last checkpoint."
            )
            raise
        except Exception as error:
            message = explain(error)
            if message is None:
                log.debug("The run failed.", exc_info=True)
            # A run that the Hub let down may go on by itself later; one that is wrong in itself must not.
            passing = any(isinstance(cause, HubError) and cause.passing for cause in causes(error))
            set_state(run, "unfinished" if passing else "failed")
            message = message or f"An unexpected error ended the run: {first_line(error)}. train.log has the details."
            progress.update(status="Failed", message=progress.scrubbed(message), eta_seconds=None, waiting=None)
            log.debug(message)
            raise
    return run


def set_state(run: Run | None, state: Any) -> None:
    if run and (record := run.record()).state != state:
        record.state = state
        run.save_record(record)
        branch.tell_state(run)
