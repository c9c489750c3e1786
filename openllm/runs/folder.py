"""The run folder: the only protocol between the page, the commands and the worker."""

import os
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from openllm.messages import Message, UserError
from openllm.settings.asked import Settings, make_settings
from openllm.system.storage import read_json, read_versioned, write_json, write_versioned

ACTIVE = ("Preparing", "Training", "Uploading")
READY: dict[str, Any] = {"status": "Ready", "current_step": 0, "total_steps": 0, "loss": None, "learning_rate": None}
DEAD_WORKER = Message("The worker ended without a word: it was killed, ran out of memory, or the machine restarted.")


class Record(BaseModel):
    """What a run knows of itself beside its settings. It is also the run's marker on the Hub."""

    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    starter: str | None = None  # the Hub user who clicked Start in a Space
    space: str | None = None
    asked: dict[str, Any] = {}  # the settings before they were resolved, for using them again
    state: Literal["unfinished", "stopped", "failed", "completed"] = "unfinished"
    fruitless_resumes: int = 0  # since the last new checkpoint
    sequences_per_step: int = 0  # over all processes; 0 until the settings are resolved
    fingerprints: dict[str, list[tuple[str, str]]] = {}  # for each data setting, its files' names and digests
    local_data: list[str] = []
    data_repo: str | None = None  # holds a copy of `local_data`
    awaits_download: bool = False  # the folder stands for a run that is still only on the Hub

    @property
    def resolved(self) -> bool:
        return self.sequences_per_step > 0


def runs_folder() -> Path:
    return Path(os.environ.get("OPENLLM_RUNS_DIR") or "runs").resolve()


class Run:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.name = self.path.name
        self.config_path = self.path / "config.json"
        self.record_path = self.path / "run.json"
        self.status_path = self.path / "status.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self.curves_path = self.path / "curves.json"
        self.result_path = self.path / "result.json"
        self.log_path = self.path / "train.log"
        self.stop_path = self.path / "STOP"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.uploads = self.path / "uploads"

    @classmethod
    def new(cls) -> "Run":
        return cls(runs_folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")

    @classmethod
    def existing(cls, path: Path | str) -> "Run":
        run = cls(path)
        if not run.exists():
            raise UserError(
                "{path} is not a run folder. Give the folder that `train` printed, which holds run.json.", path=path
            )
        return run

    @classmethod
    def all(cls) -> list["Run"]:
        """The runs under the runs folder, the latest to change first."""
        runs = [cls(path.parent) for path in runs_folder().glob("*/status.json")]
        return sorted(filter(cls.exists, runs), key=lambda run: run.status_path.stat().st_mtime, reverse=True)

    def exists(self) -> bool:
        return self.record_path.is_file() and self.config_path.is_file()

    def check_unused(self) -> None:
        if self.exists() and self.record().resolved:
            resume = shlex.join(["openllm-space", "resume", str(self.path)])
            raise UserError(
                "{path} already holds a run. Choose another --output, or go on with: {resume}",
                path=self.path,
                resume=resume,
            )
        if not self.exists() and any(path.exists() for path in (self.config_path, self.model, self.checkpoints)):
            raise UserError(
                "{path} holds files that a run would replace. Choose a new or empty --output.", path=self.path
            )

    def settings(self) -> Settings:
        return make_settings(read_json(self.config_path))

    def record(self) -> Record:
        return Record(**read_versioned(self.record_path))

    def save(self, settings: Settings, record: Record) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # Whichever of the two a kill leaves stale, the record never calls unresolved settings resolved.
        if not self.record_path.exists():
            self.save_record(record)
        write_versioned(self.config_path, settings.model_dump(mode="json") | {"output": str(self.path)})
        self.save_record(record)

    def save_record(self, record: Record) -> None:
        write_versioned(self.record_path, record.model_dump(mode="json"))

    def stored_status(self) -> dict[str, Any]:
        return read_json(self.status_path) if self.status_path.exists() else dict(READY)

    def status(self, cause_of_death: str = DEAD_WORKER) -> dict[str, Any]:
        """The stored status, first corrected if it claims a worker that is gone."""
        if self.stored_status()["status"] in ACTIVE:
            try:
                with self._lock().acquire(timeout=0):
                    if self.stored_status()["status"] in ACTIVE:
                        message = Message(
                            "{cause_of_death} Resume goes on from the last checkpoint.", cause_of_death=cause_of_death
                        )
                        self.update_status(status="Interrupted", message=message, eta_seconds=None, waiting=None)
            except Timeout:
                pass
        return self.stored_status()

    def update_status(self, **changes: Any) -> None:
        self.write_status(self.stored_status() | changes)

    def write_status(self, status: dict[str, Any]) -> None:
        known = [(key, value) for key, value in status.items() if value is not None or key in READY]
        # The figures come first, so that the panel shows them without scrolling.
        write_json(
            self.status_path, dict(sorted(known, key=lambda it: it[0] != "status" and isinstance(it[1], str | list)))
        )

    def curves(self) -> dict[str, list[list[float]]]:
        return read_json(self.curves_path) if self.curves_path.exists() else {}

    def log_tail(self, size: int = 4000) -> str:
        if not self.log_path.exists():
            return ""
        with self.log_path.open("rb") as log:
            start = log.seek(max(0, self.log_path.stat().st_size - size))
            tail = log.read().decode(errors="replace")
        return tail.partition("\n")[2] if start else tail

    def _lock(self) -> FileLock:
        return FileLock(self.path / ".lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Exclusive use of the folder. The system frees the lock when its holder dies, however it dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._lock()
        try:
            lock.acquire(timeout=1)  # `status` holds it for an instant
        except Timeout:
            raise UserError(
                "Another process is using {path}. Wait for it, end it with `stop`, or choose another --output.",
                path=self.path,
            ) from None
        try:
            yield
        finally:
            lock.release()
