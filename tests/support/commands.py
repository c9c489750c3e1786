"""Running the command line: in this process, which is quick, or as a process that can be signalled."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from openllm import cli
from openllm.training.trainer import Trainer


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def read(path):
    return json.loads(Path(path).read_text()) if Path(path).exists() else {}


def status(run):
    return read(Path(run) / "status.json")


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    """All of metrics.jsonl that does not depend on the clock."""
    return [{name: value for name, value in line.items() if name != "seconds"} for line in metrics(run)]


def curve(run):
    """The loss of each step and evaluation."""
    return [line.get("loss", line.get("eval_loss")) for line in metrics(run)]


def measures(run):
    """The verdict's, by name."""
    return {it["name"]: it["change"] for it in read(Path(run) / "result.json")["verdict"]["measures"]}


def last_weights(run):
    return (max(Path(run).glob("checkpoints/step-*")) / "weights.safetensors").read_bytes()


def wait_for_step(run, step):
    wait_for(lambda: status(run).get("current_step", 0) >= step or status(run).get("status") == "Failed")
    assert status(run)["status"] != "Failed", status(run)


def kill_tree(pid):
    try:
        parent = psutil.Process(pid)
        family = [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for member in family:
        try:
            member.send_signal(signal.SIGKILL)
        except psutil.NoSuchProcess:
            continue


class Commands:
    def __init__(self, capfd):
        self.capfd, self.processes = capfd, []

    def run(self, *arguments):
        self.capfd.readouterr()
        try:
            code = cli.run(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        self.out, self.err = self.capfd.readouterr()
        return code

    def text(self, *arguments):
        assert self.run(*arguments) == 0, self.err
        return self.out

    def __call__(self, *arguments):
        return json.loads(self.text(*arguments))

    def fails(self, *arguments, code=1):
        assert self.run(*arguments) == code, self.err
        assert "Traceback" not in self.err
        return self.err.strip().splitlines()[-1]

    def documents(self, *arguments):
        return [
            json.loads(line)["text"] for line in self.text("inspect", "--dump", "--data", *arguments).split("\n")[:-1]
        ]

    def spawn(self, *arguments, launcher=(), **environment):
        log = Path(f"process-{len(self.processes)}.log")
        command = [sys.executable, *launcher, "-m", "openllm", *map(str, arguments)]
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
        process.log = log.resolve()
        self.processes.append(process)
        return process

    def end_processes(self):
        for process in self.processes:
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()


class Killed(BaseException):
    """Like a kill, nothing handles it."""


def die_at(cli, monkeypatch, step, *arguments):
    real = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, *rest: real(self, *rest) if self.steps_done < step else throw())
        with pytest.raises(Killed):
            cli.run(*arguments)


def throw():
    raise Killed


def assert_same(run, other):
    assert losses(run) == losses(other) and last_weights(run) == last_weights(other)
    [ours], [theirs] = (list(Path(it).glob("model/*.safetensors")) for it in (run, other))
    assert ours.read_bytes() == theirs.read_bytes()


def train_twice(cli, monkeypatch, step, *flags):
    """As `unbroken`, and as `run` with a kill at that step, which must change nothing. Returns the status."""
    done = cli("train", *flags, "--output", "unbroken")
    die_at(cli, monkeypatch, step, "train", *flags, "--output", "run")
    assert list(Path("run/checkpoints").glob("step-*"))
    cli("resume", "run")
    assert_same("run", "unbroken")
    return done
