"""A run's states and their changes. The record, the status and the Hub's marker change here, and nowhere else.

unfinished   steps are left or the upload is; such a run may go on by itself
stopped      ended on purpose
failed       ended by a fault that another try would meet again
completed    every step ran, and the model is where it was asked to be
"""

import shutil
import time
from contextlib import suppress
from typing import Any, Literal, Self

from filelock import Timeout

from openllm.hub import backup, repos
from openllm.messages import Message, UserError, sentences, tell, warn
from openllm.runs import branch, checkpoint, destination
from openllm.runs.descent import introduce_to_parents, runs_that_need
from openllm.runs.folder import ACTIVE, READY, Record, Run, State
from openllm.settings import Settings
from openllm.system.storage import Files, atomic_folder, write_files

Action = Literal["stop", "resume", "publish", "use", "delete"]
AT_REST = {"unfinished": "Interrupted", "stopped": "Stopped", "failed": "Failed", "completed": "Completed"}
DEAD_WORKER = Message("The worker ended without a word: it was killed, ran out of memory, or the machine restarted.")
RESERVE_BYTES = 2**18


def status(run: Run, cause_of_death: Message = DEAD_WORKER) -> dict[str, Any]:
    """The stored status, first corrected if it is lost or claims a worker that is gone."""
    stored = run.stored_status()
    if stored and stored["status"] not in ACTIVE:
        return stored
    try:
        with run.lock().acquire(timeout=0):
            stored = run.stored_status() or rebuilt_status(run)
            if stored["status"] in ACTIVE:
                message = sentences(cause_of_death, Message("Resume goes on from the last checkpoint."))
                stored |= {"status": "Interrupted", "message": message, "eta_seconds": None, "waiting": None}
            release_reserve(run)
            with suppress(OSError):  # the truth is told even if the disk is too full to hold it
                run.write_status(stored)
    except Timeout:
        pass
    return {key: value for key, value in (READY | stored).items() if value is not None or key in READY}


def rebuilt_status(run: Run) -> dict[str, Any]:
    settings, record = run.settings(), run.record()
    figures = {"current_step": checkpoint.last_step(run), "total_steps": settings.steps}
    is_published = record.state == "completed" and settings.push_to is not None
    hub = {"repo_id": settings.push_to if record.resolved else None, "published": is_published or None}
    return READY | figures | hub | {"status": AT_REST[record.state]}


def actions(run: Run, shown: dict[str, Any]) -> set[Action]:
    """What can be done with the run, given its status. The commands and the page's buttons both go by this."""
    if shown["status"] in ACTIVE:
        return {"stop"}
    record = run.record()
    possible: dict[Action, bool] = {
        "stop": record.state == "unfinished" or bool(record.untold_repos),
        "resume": shown["status"] != "Completed",
        "publish": run.has_model(),
        "use": run.has_model(),
        "delete": True,
    }
    return {action for action, is_possible in possible.items() if is_possible}


def check(run: Run, action: Action, shown: dict[str, Any]) -> None:
    if action in actions(run, shown):
        return
    if shown["status"] in ACTIVE:
        raise UserError("This run is in progress. Stop it first.")
    if action == "resume":
        raise UserError("This run is complete. To lengthen it, give a larger --steps.")
    raise UserError("This run has no model yet. Resume it, and let it finish or stop it.")


def create(run: Run, settings: Settings, record: Record) -> None:
    run.check_unused()
    run.save(settings, record)


def announce(run: Run, phase: str, message: str, **figures: Any) -> None:
    """A phase of the work, which is one of ACTIVE."""
    if phase == "Preparing":  # what an earlier try said no longer holds
        earlier = run.stored_status()
        kept = {key: earlier[key] for key in (*READY, "repo_id") if key in earlier}
        run.write_status(READY | kept | figures | {"status": phase, "message": message})
    else:
        run.update_status(status=phase, message=message, **figures)
    tell(message)


class Attempt:
    """Around the checks before step 1. If a resume is refused, all is as it was, and the status says why."""

    def __init__(self, run: Run) -> None:
        self.run, self.shown, self.step = run, run.stored_status(), checkpoint.last_step(run)
        self.before: tuple[Settings, Record] | None = None
        self.has_told_hub = False

    def reopen(self, steps: int, tells_hub: bool) -> Record:
        """Count the try before anything could crash, so that a Space does not resume a doomed run for ever."""
        self.before = settings, record = self.run.settings(), self.run.record()
        tries = record.fruitless_resumes + 1
        record = record.model_copy(update={"state": "unfinished", "is_dismissed": False, "fruitless_resumes": tries})
        settings = settings if steps == settings.steps else settings.but(steps=steps)
        self.run.save(settings, record)
        if tells_hub and settings.push_to:
            self.has_told_hub = True
            branch.write_marker(settings.push_to, settings, record)
        return record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        run = self.run
        settings, record = self.before or (run.settings(), run.record())
        if not isinstance(error, UserError) or not (record.resolved or record.awaits_download):
            return
        run.save(settings, record)
        if self.has_told_hub:
            with suppress(UserError):
                branch.write_marker(str(settings.push_to), settings, record)
        if record.awaits_download or checkpoint.last_step(run) > self.step:  # the folder has no model of that step
            shown = rebuilt_status(run) | {"status": "Failed", "message": error.message}
        else:
            is_true = self.shown and self.shown["status"] not in ACTIVE
            shown = (self.shown if is_true else rebuilt_status(run)) | {"refusal": error.message}
        run.write_status(shown)
        raise RefusedError(error.message, error.exit_status) from error


class RefusedError(UserError):
    """The run has not failed: it is as it was."""

    def __init__(self, message: Message, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def begin(
    run: Run, settings: Settings, record: Record, automatic_name: str, kept: Files, files_of: backup.FilesOf
) -> Settings:
    """Store what was derived, and take the run's place on the Hub. From here on, the run can be resumed."""
    is_new = not run.record().resolved
    earlier_repo, wanted = None if is_new else run.settings().push_to, settings.push_to
    if wanted and wanted == earlier_repo and record.repo_name == "automatic for a stop":
        wanted = "auto"
    if wanted and wanted != earlier_repo:
        repo_id = destination.choose(wanted, automatic_name, record.run_id, is_new and settings.overwrite)
        repos.create(repo_id, settings.public)
        if settings.backup_data and record.local_data and not record.data_repo:
            record.data_repo = backup.upload(record.local_data, repo_id, record.run_id, files_of)
        record.repo_name = "automatic" if wanted == "auto" else "given"
        settings = settings.but(push_to=wanted).deriving(push_to=repo_id)
        # The claim comes first: a run that is resolved on disk can count on its branch.
        branch.claim(repo_id, settings, record)
    if kept and not checkpoint.folders(run):
        with atomic_folder(run.prepared) as draft:
            write_files(draft, kept)
    introduce_to_parents(run, settings)
    (run.path / ".reserve").write_bytes(bytes(RESERVE_BYTES))
    move(run, settings, record, earlier_repo)
    return settings


def move(run: Run, settings: Settings, record: Record, earlier_repo: str | None) -> None:
    """Store the settings. If they name another repo, nothing must resume the run in the earlier one."""
    if earlier_repo and earlier_repo != settings.push_to:
        record.untold_repos = [*record.untold_repos, earlier_repo]
    run.save(settings, record)
    tell_hub(run)


def note_checkpoint(run: Run) -> None:
    shutil.rmtree(run.prepared, ignore_errors=True)
    if (record := run.record()).fruitless_resumes:
        run.save_record(record.model_copy(update={"fruitless_resumes": 0}))


def set_state(run: Run, state: State) -> None:
    """On the disk. The Hub learns of it with `tell_hub`."""
    record, repo_id = run.record(), run.settings().push_to
    record.state = state
    if repo_id and (record.resolved or record.awaits_download) and repo_id not in record.untold_repos:
        record.untold_repos.append(repo_id)
    run.save_record(record)


def tell_hub(run: Run, is_deleted: bool = False) -> None:
    """A repo that cannot be told now stays on the record, for `stop`, `resume` and the page to try again."""
    record, own_repo = run.record(), run.settings().push_to
    for repo_id in list(record.untold_repos):
        is_dismissed = is_deleted or repo_id != own_repo
        state = "stopped" if is_dismissed and record.state == "unfinished" else record.state
        try:
            branch.mark(repo_id, record.run_id, state, is_dismissed)
        except UserError as error:
            warn("{repo_id} does not know yet that this run has ended. {error}", repo_id=repo_id, error=error)
            continue
        record.untold_repos.remove(repo_id)
        run.save_record(record)


def end(run: Run, state: State, shown: str, message: str, **figures: Any) -> None:
    """The worker's last word."""
    release_reserve(run)
    set_state(run, state)
    tell_hub(run)
    run.update_status(
        **{"eta_seconds": None, "waiting": None, "refusal": None} | figures, status=shown, message=message
    )


def release_reserve(run: Run) -> None:
    """So that a full disk has room for the last status."""
    (run.path / ".reserve").unlink(missing_ok=True)


def stop(run: Run) -> None:
    """End the run on purpose, whether or not it has a worker."""
    if status(run)["status"] in ACTIVE:
        run.stop_path.touch()
        while status(run)["status"] in ACTIVE:
            time.sleep(0.2)
    with run.locked(patience=30):  # a worker says its last word a moment before it lets go
        run.stop_path.unlink(missing_ok=True)
        if run.record().state == "unfinished":
            set_state(run, "stopped")
        tell_hub(run)
        if run.record().state == "stopped" and run.stored_status()["status"] == "Interrupted":
            message = Message("Ended on request. Resume goes on from the last checkpoint.")
            run.update_status(status="Stopped", message=message, current_step=checkpoint.last_step(run))


def delete(run: Run) -> None:
    """Remove the folder. The Hub keeps what it has, and will not start the run again."""
    check(run, "delete", status(run))
    if children := [other.name for other in runs_that_need(run)]:
        raise UserError(
            "{children} began from this run, and cannot go on without it. Delete {count:that|those} first.",
            children=children,
            count=len(children),
        )
    with run.locked():
        record = run.record()
        could_restart = record.space is not None and (record.state == "unfinished" or bool(record.untold_repos))
        set_state(run, "stopped" if record.state == "unfinished" else record.state)
        tell_hub(run, is_deleted=True)
        if could_restart and run.record().untold_repos:
            raise UserError("The Hub cannot be told, so this run would start again with the Space. Try again later.")
        for path in run.own_paths():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with suppress(OSError):
        run.path.rmdir()
