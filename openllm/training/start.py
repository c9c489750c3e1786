"""Opening a run folder and giving it an honest last status. This much works before torch is imported."""

import os
from collections.abc import Callable
from typing import Any

from openllm.hub import repos
from openllm.hub.client import HubError, causes
from openllm.messages import Message, explain, first_line
from openllm.messages.notices import heard_by, log
from openllm.runs import branch, destination
from openllm.runs.folder import Record, Run
from openllm.runs.progress import Progress
from openllm.settings.asked import Settings
from openllm.training.stopping import Stop, StoppedEarly

Opener = Callable[[], tuple[Settings, Record]]


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def follow() -> Run | None:
    """Work as one of torchrun's other processes, which get their settings from the main one."""
    return work(None, Settings(), lambda: (Settings(), Record()))


def start(settings: Settings) -> Run | None:
    """Run a new job in the foreground. Returns its folder, in the main process."""
    if settings.push_to not in (None, "auto"):
        repos.check_name(str(settings.push_to))
    if not is_main():
        return follow()
    run = Run(settings.output) if settings.output else Run.new()
    with run.locked():
        run.check_unused()
        record = run.record() if run.exists() else Record()  # the page has made the folder, and named the starter
        record.asked = settings.but(output=None).differences()
        run.save(settings, record)

        def open_run() -> tuple[Settings, Record]:
            if settings.push_to:  # at once, before the base and the data are fetched
                destination.check(settings.push_to, record.run_id, settings.overwrite)
            return settings, record

        return work(run, settings, open_run)


def work(run: Run | None, settings: Settings, open_run: Opener) -> Run | None:
    progress, stop = Progress(run), Stop()
    with heard_by(progress), stop.listening(run):
        try:
            where = f" The run folder is {run.path}." if run else ""
            progress.say(
                "Preparing", Message("Loading the base and the data.{where}", where=where), total_steps=settings.steps
            )
            from openllm.training.job import run_job

            run_job(run, open_run, progress, stop)
        except StoppedEarly:
            set_state(run, "stopped" if stop.on_purpose else "unfinished")
            progress.say("Stopped", Message("Stopped while preparing. Resume starts it again."))
        except KeyboardInterrupt:
            set_state(run, "stopped")
            progress.say(
                "Interrupted",
                Message("A second Ctrl-C ended the run at once. Resume goes on from the last checkpoint."),
            )
            raise
        except Exception as error:
            message = explain(error)
            if message is None:
                log.debug("The run failed.", exc_info=True)
            # A run that the Hub let down may go on by itself later; one that is wrong in itself must not.
            passing = any(isinstance(cause, HubError) and cause.passing for cause in causes(error))
            set_state(run, "unfinished" if passing else "failed")
            message = message or Message(
                "An unexpected error ended the run: {reason}. train.log has the details.", reason=first_line(error)
            )
            progress.update(status="Failed", message=progress.scrubbed(message), eta_seconds=None, waiting=None)
            log.debug(message)
            raise
    return run


def set_state(run: Run | None, state: Any) -> None:
    if run and (record := run.record()).state != state:
        record.state = state
        run.save_record(record)
        if (repo_id := run.settings().push_to) and (record.resolved or record.awaits_download):
            branch.mark(repo_id, record.run_id, state)
