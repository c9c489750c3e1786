"""The `checkpoints` branch: a run's marker, its settings and its latest checkpoint, with no history."""

import logging
import shutil
import threading
import time
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi

from openllm.config import Settings
from openllm.errors import UserError
from openllm.hub.client import HubError, call, commit, files_under, whoami
from openllm.hub.download import pin
from openllm.run import Record, Run
from openllm.storage import read_versioned, versioned_bytes

log = logging.getLogger(__name__)
BRANCH = "checkpoints"
RECENT_REPOS = 30  # how many of a user's models are searched for an unfinished run


def read_marker(repo_id: str, token: str | None = None) -> Record | None:
    def fetch() -> str:
        # Pinned first, because a download by branch name falls back on a stale cached copy without a word.
        info = HfApi(token=token).model_info(repo_id, revision=BRANCH)
        return HfApi(token=token).hf_hub_download(repo_id, "run.json", revision=info.sha)

    try:
        return Record(**read_versioned(Path(call(f"look for a run in {repo_id}", fetch))))
    except HubError as error:
        if error.not_found:
            return None
        raise


def unfinished_runs(token: str) -> dict[str, Record]:
    """The user's runs on the Hub that have steps left or no published model, by repo, the latest first."""
    user, found = whoami(token), {}
    for author in (user["name"], *(org["name"] for org in user.get("orgs", []))):
        for repo_id in call("list your models", partial(recent_models, author, token)):
            try:
                marker = read_marker(repo_id, token)
            except (UserError, ValueError) as error:
                if isinstance(error, HubError) and error.passing:
                    raise
                log.info(f"Passed over {repo_id}: {error}")
                continue
            if marker and marker.state != "completed" and user["name"] in (author, marker.starter):
                found[repo_id] = marker
    return found


def recent_models(author: str, token: str) -> list[str]:
    return [
        model.id for model in HfApi(token=token).list_models(author=author, sort="last_modified", limit=RECENT_REPOS)
    ]


def description(settings: Settings, record: Record) -> dict[str, Path | bytes]:
    return {"config.json": versioned_bytes(settings.but(output=None)), "run.json": versioned_bytes(record)}


def write_marker(repo_id: str, settings: Settings, record: Record, claim: bool = False) -> None:
    """A claim also clears whatever another run left on the branch."""
    call(f"create a branch in {repo_id}", lambda: HfApi().create_branch(repo_id, branch=BRANCH, exist_ok=True))
    commit(repo_id, description(settings, record), "Update the run's state", branch=BRANCH, only=claim)


def mark(repo_id: str, run_id: str, state: str) -> None:
    """Change the state in the Hub's marker, if the marker is this run's. Nothing depends on that succeeding."""
    try:
        if (marker := read_marker(repo_id)) and marker.run_id == run_id and marker.state != state:
            content = versioned_bytes(marker.model_copy(update={"state": state}))
            commit(repo_id, {"run.json": content}, f"Mark the run as {state}", branch=BRANCH, only=False)
    except UserError as error:
        log.warning(f"The Hub does not know that this run is {state}. {error}")


def uploaded_step(repo_id: str) -> int:
    return max(
        (int(name.split("/")[0][5:]) for name in pin(repo_id, BRANCH).sizes if name.startswith("step-")), default=0
    )


def upload_checkpoint(repo_id: str, run: Run, checkpoint: Path) -> None:
    files: dict[str, Path | bytes] = {
        f"{checkpoint.name}/{name}": path for name, path in files_under(checkpoint).items()
    }
    files |= description(run.settings(), run.record())
    commit(repo_id, files, f"Checkpoint {checkpoint.name}", branch=BRANCH, only=True)
    # Replaced files count toward the storage quota until the branch is squashed.
    call(f"tidy {repo_id}", lambda: HfApi().super_squash_history(repo_id, branch=BRANCH))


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

    def __init__(self, repo_id: str, run: Run, gap_seconds: float) -> None:
        self.repo_id, self.run, self.gap_seconds = repo_id, run, gap_seconds
        self.pending: Path | None = None
        self.sending: Path | None = None
        self.sent: Path | None = None
        self.closing = threading.Event()
        self.changed = threading.Condition()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def offer(self, checkpoint: Path) -> None:
        with self.changed:
            self.pending = checkpoint
            self.changed.notify()

    def close(self) -> None:
        """Send what is pending now, and wait for it."""
        self.hurry()
        self.thread.join()

    def hurry(self) -> None:
        with self.changed:
            self.closing.set()
            self.changed.notify()

    def _work(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.pending or self.closing.is_set())
                self.sending, self.pending = self.pending, None
            if self.sending is None:
                return
            started, last_chance = time.monotonic(), self.closing.is_set()
            if not self._send(self.sending) and not last_chance:
                with self.changed:
                    self.pending = self.pending or self.sending
            self.sending = None
            self.closing.wait(max(1, started + self.gap_seconds - time.monotonic()))

    def _send(self, checkpoint: Path) -> bool:
        try:
            upload_checkpoint(self.repo_id, self.run, checkpoint)
        except Exception as error:  # training must outlive any fault of an upload
            log.warning(f"A checkpoint did not reach the Hub, and is safe on this disk. {error}")
            return False
        log.info(f"Uploaded checkpoint {checkpoint.name}.")
        self.sent = checkpoint
        return True
