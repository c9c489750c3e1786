"""The `checkpoints` branch: a run's marker, its settings and its latest checkpoint, with no history."""

import shutil
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from openllm.hub.budget import FILE as BUDGET_FILE
from openllm.hub.budget import FREED_AFTER_SECONDS, TALLY, Budget
from openllm.hub.client import call, commit, files_under
from openllm.hub.download import peek, pin
from openllm.messages import Message, UserError, tell, warn
from openllm.runs.folder import RECORD, Record, Run, State
from openllm.settings import Settings
from openllm.settings.stored import as_stored
from openllm.system.guest import OUR_THREAD
from openllm.system.storage import json_bytes

BRANCH = "checkpoints"


def read_marker(repo_id: str, token: str | None = None, patience: float = 1) -> Record | None:
    content = peek(repo_id, BRANCH, "run.json", RECORD, token, patience)
    return None if content is None else Record(**content)


class LostClaimError(UserError):
    def __init__(self, repo_id: str) -> None:
        super().__init__("Another run has taken {repo_id}, so this one leaves it alone.", repo_id=repo_id)


def check_claim(repo_id: str, run_id: str) -> None:
    if (marker := read_marker(repo_id)) and marker.run_id != run_id:
        raise LostClaimError(repo_id)


def commit_as(run_id: str, repo_id: str, files: Mapping[str, Path | bytes], title: str, **options: Any) -> None:
    """A commit that another run's claim prevents, even one that came while the files were going up."""
    commit(repo_id, files, title, last_check=partial(check_claim, repo_id, run_id), **options)


def marker_file(record: Record) -> dict[str, Path | bytes]:
    return {"run.json": RECORD.as_bytes(record.model_copy(update={"untold_repos": []}))}


def description(settings: Settings, record: Record) -> dict[str, Path | bytes]:
    return {"config.json": json_bytes(as_stored(settings.but(output=None)))} | marker_file(record)


def create_branch(repo_id: str) -> None:
    action = Message("create a branch in {repo_id}", repo_id=repo_id)
    call(action, lambda: HfApi().create_branch(repo_id, branch=BRANCH, exist_ok=True))


def claim(repo_id: str, settings: Settings, record: Record) -> None:
    """Whatever another run left on the branch is cleared."""
    create_branch(repo_id)
    is_ours = (marker := read_marker(repo_id)) is not None and marker.run_id == record.run_id
    commit(repo_id, description(settings, record), "Begin a run", branch=BRANCH, only=not is_ours)


def write_marker(repo_id: str, settings: Settings, record: Record) -> None:
    create_branch(repo_id)
    commit_as(record.run_id, repo_id, description(settings, record), "Update the run", branch=BRANCH, only=False)


def mark(repo_id: str, run_id: str, state: State, is_dismissed: bool) -> None:
    """Change the state in the marker, if that is this run's and the run was not completed elsewhere."""
    if (marker := read_marker(repo_id)) is None or marker.run_id != run_id:
        return
    changes = {"state": "completed" if marker.state == "completed" else state, "is_dismissed": is_dismissed}
    if (changed := marker.model_copy(update=changes)) != marker:
        with suppress(LostClaimError):
            commit_as(run_id, repo_id, marker_file(changed), f"Mark the run as {state}", branch=BRANCH, only=False)


def uploaded_step(repo_id: str) -> int:
    names = pin(repo_id, BRANCH).sizes if read_marker(repo_id) else {}
    return max((int(name.split("/")[0][5:]) for name in names if name.startswith("step-")), default=0)


def as_expense(repo_id: str, run: Run, checkpoint: Path) -> tuple[str, int]:
    """A checkpoint's name in the budget, and its size."""
    size = sum(path.stat().st_size for path in files_under(checkpoint).values())
    return f"{repo_id}/{run.record().run_id}/{checkpoint.name}", size


def upload_checkpoint(repo_id: str, run: Run, checkpoint: Path, budget: Budget | None = None) -> None:
    """Now, whatever the budget says. It is charged all the same."""
    budget = budget or Budget(repo_id)
    tally = budget.after(*as_expense(repo_id, run, checkpoint))
    files: dict[str, Path | bytes] = {
        f"{checkpoint.name}/{name}": path for name, path in files_under(checkpoint).items()
    }
    files |= description(run.settings(), run.record()) | {BUDGET_FILE: TALLY.as_bytes(tally)}
    commit_as(run.record().run_id, repo_id, files, f"Checkpoint {checkpoint.name}", branch=BRANCH, only=True)
    budget.keep(tally)
    # Replaced files count toward the storage quota for ever, unless the branch is squashed.
    call(Message("tidy {repo_id}", repo_id=repo_id), lambda: HfApi().super_squash_history(repo_id, branch=BRANCH))


def download_run(repo_id: str, run: Run) -> tuple[Settings, Record]:
    """Put the checkpoint in the run folder. The settings are returned, not stored, for the caller to check."""
    snapshot = pin(repo_id, BRANCH)
    fetched = run.path / ".download"
    snapshot.download(snapshot.sizes, into=fetched)
    run.checkpoints.mkdir(exist_ok=True)
    for checkpoint in fetched.glob("step-*"):
        if not (run.checkpoints / checkpoint.name).exists():
            checkpoint.rename(run.checkpoints / checkpoint.name)
    stored = Run(fetched).settings(), Run(fetched).record()
    shutil.rmtree(fetched)
    return stored


class Uploader:
    """Sends the newest checkpoint from a thread of its own, so that the Hub never holds up a step."""

    def __init__(self, repo_id: str, run: Run, gap_seconds: float, model_bytes: int) -> None:
        self.repo_id, self.run, self.gap_seconds = repo_id, run, gap_seconds
        self.budget, self.has_told_of_budget = Budget(repo_id, model_bytes), False
        self.pending: Path | None = None
        self.sending: Path | None = None
        self.closing, self.is_abandoned = threading.Event(), False
        self.changed = threading.Condition()
        self.thread = threading.Thread(target=self._work, name=OUR_THREAD, daemon=True)
        self.thread.start()

    def offer(self, checkpoint: Path) -> None:
        with self.changed:
            self.pending = checkpoint
            self.changed.notify()

    def close(self) -> None:
        """Send what is pending now, whatever the budget says, and wait for it."""
        self.hurry()
        self.thread.join()

    def abandon(self) -> None:
        """Begin no other upload, and do not wait for one that is under way."""
        self.is_abandoned = True
        self.hurry()

    def hurry(self) -> None:
        with self.changed:
            self.closing.set()
            self.changed.notify()

    def _work(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.pending or self.closing.is_set())
                self.sending, self.pending = None if self.is_abandoned else self.pending, None
            if self.sending is None:
                return
            started, last_chance = time.monotonic(), self.closing.is_set()
            next_try = self._send(self.sending, last_chance)
            if next_try is not None and not last_chance:
                with self.changed:
                    self.pending = self.pending or self.sending
            self.sending = None
            self.closing.wait(max(1, started + (next_try or self.gap_seconds) - time.monotonic()))

    def _send(self, checkpoint: Path, last_chance: bool) -> float | None:
        """None if it was sent, or else the seconds until the next try."""
        try:
            if not last_chance and (seconds := self._seconds_over_budget(checkpoint)):
                return min(seconds, FREED_AFTER_SECONDS)
            upload_checkpoint(self.repo_id, self.run, checkpoint, self.budget)
        except LostClaimError as error:
            warn("{error} Its checkpoints and its model stay on this disk.", error=error)
            return None
        except Exception as error:  # training must outlive any fault of an upload
            warn("A checkpoint did not reach the Hub, and is safe on this disk. {error}", error=error)
            return self.gap_seconds
        tell("Uploaded checkpoint {name}.", name=checkpoint.name)
        return None

    def _seconds_over_budget(self, checkpoint: Path) -> float:
        self.budget.catch_up(BRANCH)
        name, size = as_expense(self.repo_id, self.run, checkpoint)
        seconds = self.budget.seconds_until(name, size)
        if seconds and not self.has_told_of_budget:
            self.has_told_of_budget = True
            warn(self.budget.notice(size))
        return seconds
