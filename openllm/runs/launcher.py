"""Starts, watches and stops the worker, which is the same command that a user types. It never imports torch."""

import codecs
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import openllm
from openllm.messages import Message, UserError
from openllm.runs import hosting
from openllm.runs.folder import ACTIVE, Run
from openllm.settings.asked import Settings
from openllm.system import machine

SECRETS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "OAUTH_CLIENT_SECRET", "OPENLLM_PASSWORD")
BUSY = Message("A run is already in progress, and only one can run at a time. Wait for it, or stop it first.")
OUT_OF_MEMORY = Message(
    "The worker was killed, most likely for lack of memory: lower the batch size or the sequence length."
)
EXIT_SECONDS = 25


def complaint(errors: IO[bytes]) -> str | None:
    """The sentence with which a command failed."""
    errors.seek(0)
    lines = errors.read().decode(errors="replace").splitlines()
    return next((line.removeprefix("Error: ") for line in reversed(lines) if line.startswith("Error: ")), None)


def program(settings: Settings | None) -> list[str]:
    """Python's arguments to run a command; with settings that train, on every GPU."""
    spreads = settings is not None and settings.device in ("auto", "cuda") and settings.base != "demo"
    gpus = len(machine.usable_gpus()) if spreads else 1
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"] if gpus > 1 else []
    return [*launcher, "-m", "openllm"]


class Launcher:
    def __init__(self, hosted: bool, after_run: Callable[[Run, str | None], None]) -> None:
        self.hosted, self.after_run = hosted, after_run
        self.run: Run | None = None
        self.worker: subprocess.Popen | None = None
        self.helpers: set[subprocess.Popen] = set()
        self.mutex = threading.RLock()
        self.watched = threading.Event()  # set once the worker's end has been dealt with
        self.watched.set()
        # In an empty folder, a Hub name cannot turn out to be a relative path.
        self.empty_folder = tempfile.TemporaryDirectory()

    def current(self) -> Run | None:
        """The run in progress, or else the last."""
        if self.run and not self.watched.is_set():
            return self.run
        runs = Run.all()
        if self.run and self.run.exists() and self.run.path not in [run.path for run in runs]:
            runs.insert(0, self.run)  # started with an output folder elsewhere
        return next((run for run in runs[:10] if run.status()["status"] in ACTIVE), runs[0] if runs else None)

    def status(self, run: Run) -> dict[str, Any]:
        # Our own worker counts as alive from its start, a moment before it takes the folder's lock.
        ours = self.run and self.run.path == run.path and not self.watched.is_set()
        return run.stored_status() if ours else run.status()

    def is_busy(self) -> bool:
        return (run := self.current()) is not None and self.status(run)["status"] in ACTIVE

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Within this, no run is in progress and no other can start."""
        with self.mutex:
            if self.is_busy() or not self.watched.wait(EXIT_SECONDS):
                raise UserError(BUSY)
            yield

    def launch(self, run: Run, arguments: list[str], token: str | None, settings: Settings) -> None:
        """Call this within `idle`."""
        for helper in list(self.helpers):  # training must not share the cores
            helper.terminate()
        run.stop_path.unlink(missing_ok=True)
        errors = (run.path / "stderr.log").open("w+b")
        # In this order, no poll can take the run for dead before its worker exists.
        self.run = run
        self.watched.clear()
        try:
            run.update_status(status="Preparing", message="Starting the worker.", total_steps=settings.steps)
            self.worker = self._spawn([*program(settings), *arguments], token, subprocess.DEVNULL, errors)
        except OSError:
            self.watched.set()
            raise
        threading.Thread(target=self._watch, args=(run, self.worker, errors, token), daemon=True).start()

    def _watch(self, run: Run, worker: subprocess.Popen, errors: IO[bytes], token: str | None) -> None:
        try:
            code = worker.wait()
            if run.stored_status()["status"] in ACTIVE and (message := complaint(errors)):
                run.update_status(status="Failed", message=message)
            cause = Message(
                "The worker crashed with exit status {code}; stderr.log in the run folder may say why.", code=code
            )
            run.status(OUT_OF_MEMORY if code == -signal.SIGKILL else cause)
        finally:
            errors.close()
            self.watched.set()
        self.after_run(run, token)

    def shut_down(self) -> None:
        """Let the worker save, as the machine is about to go."""
        if self.worker and not self.watched.is_set():
            self.worker.terminate()
            self.watched.wait(EXIT_SECONDS)

    def _spawn(
        self, arguments: list[str], token: str | None, output: Any, errors: IO[bytes], **extra: str
    ) -> subprocess.Popen:
        environment = {name: value for name, value in os.environ.items() if name not in SECRETS} | extra
        paths = [str(Path(openllm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"}
        environment |= {"HF_TOKEN": token} if token else {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        environment |= {hosting.HOSTED: "1"} if self.hosted else {}
        return subprocess.Popen(
            [sys.executable, "-P", *arguments],
            env=environment,
            cwd=self.empty_folder.name if self.hosted else None,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,  # a run outlives the page
        )

    def ask(self, arguments: list[str], token: str | None, settings: Settings | None = None) -> str:
        """A short command's output."""
        *_, [output] = self.stream([arguments], token, settings)
        return output

    def stream(
        self, commands: list[list[str]], token: str | None, settings: Settings | None = None
    ) -> Iterator[list[str]]:
        """Run short commands side by side, and yield their outputs so far whenever one grows."""
        threads = {"OMP_NUM_THREADS": str(max(1, machine.cpu_cores() // len(commands)))} if len(commands) > 1 else {}
        outputs = [""] * len(commands)
        with ExitStack() as stack:
            selector = stack.enter_context(selectors.DefaultSelector())
            for at, arguments in enumerate(commands):
                errors = stack.enter_context(tempfile.TemporaryFile())
                helper = stack.enter_context(
                    self._spawn([*program(settings), *arguments], token, subprocess.PIPE, errors, **threads)
                )
                if arguments[0] != "publish":  # which needs no cores, and may be saving hours of work
                    self.helpers.add(helper)
                stack.callback(self.helpers.discard, helper)
                stack.callback(helper.terminate)
                selector.register(
                    helper.stdout or 0,
                    selectors.EVENT_READ,
                    (at, helper, errors, codecs.getincrementaldecoder("utf-8")()),
                )
            while selector.get_map():
                for key, _ in selector.select():
                    at, helper, errors, decoder = key.data
                    if chunk := os.read(key.fd, 2**16):
                        outputs[at] += decoder.decode(chunk)
                        continue
                    selector.unregister(key.fd)
                    if helper.wait():
                        raise UserError(
                            complaint(errors) or "This was cut short: a run started, or memory ran out. Try again."
                        )
                yield outputs
