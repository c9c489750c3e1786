"""Take one run through random kills, wiped disks and Hub faults, and compare it with an unbroken run."""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import fixtures
from tests.support.commands import last_weights, losses, status
from tests.support.loopback_hub import Hub

REPO = "soak/model"
ROUTES = (
    "/commit/",
    "/preupload/",
    "/objects/batch",
    "/_blob/",
    "super-squash",
    "/resolve/",
    "/api/models/",
    "/api/datasets/",
)


def openllm(*arguments: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "openllm", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def kill_at_random(process: subprocess.Popen, run: Path, chance: random.Random) -> None:
    """Mostly while it trains and saves; now and then while it starts."""
    seen, while_starting = status(run), chance.random() < 0.15
    while process.poll() is None and not while_starting:
        if (now := status(run)) != seen and now.get("status") == "Training":
            break
        time.sleep(0.01)
    time.sleep(chance.uniform(0.8, 4) if while_starting else chance.uniform(0, 1.5))
    if process.poll() is not None:
        sys.exit(f"The run ended before its kill: {status(run)}")
    process.kill()
    process.wait()


def soak(folder: Path, kills: int, chance: random.Random) -> None:
    hub = Hub().start()
    os.environ |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": "write-soak", "HF_HOME": str(folder / "home")}
    os.environ |= {"HF_HUB_DISABLE_XET": "1", "OMP_NUM_THREADS": "1"}
    (folder / "base").mkdir()
    hub.add("model", "lemms/openllm-small-extended-7k", fixtures.openllm_base(folder / "base"))
    hub.add(
        "dataset",
        "lemms/openllm-training-data",
        fixtures.parquet_dataset(folder / "data", fixtures.manual_paragraphs()),
    )
    flags = [
        "--steps",
        60 * kills,
        "--accumulation",
        2,
        "--dropout",
        0.1,
        "--save-every",
        3,
        "--upload-minutes",
        0,
        "--stream-above-mb",
        0,
    ]
    run, unbroken, wipes, faults = folder / "run", folder / "unbroken", 0, 0
    openllm("train", *flags, "--output", unbroken).wait()
    arguments = ["train", *flags, "--push-to", REPO, "--output", run]
    for kill in range(1, kills + 1):
        if chance.random() < 0.6:
            hub.fail(chance.choice(ROUTES), chance.choice((0, 429, 500, 503)), chance.randint(1, 2))
            faults += 1
        kill_at_random(openllm(*arguments), run, chance)
        print(f"kill {kill}: at step {status(run).get('current_step')}", flush=True)
        if (run / "config.json").exists():
            arguments = ["resume", run]
        if chance.random() < 0.2 and any("super-squash" in line for line in hub.log):
            for wiped in (run, folder / "home"):
                shutil.rmtree(wiped, ignore_errors=True)
            arguments, wipes = ["resume", REPO, "--output", run], wipes + 1
    openllm(*arguments).wait()
    published = hub.files(REPO).get("model.safetensors") == (unbroken / "model/model.safetensors").read_bytes()
    if not (published and losses(run) == losses(unbroken) and last_weights(run) == last_weights(unbroken)):
        sys.exit(f"The run differs from the unbroken one: {status(run)}")
    print(f"{kills} kills, {wipes} wiped disks and {faults} Hub faults: the same losses, weights and published model.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), options.kills, random.Random(options.seed))


if __name__ == "__main__":
    main()
