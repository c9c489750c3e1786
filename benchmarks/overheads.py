"""What a run costs beside its steps, how close `plan` comes, and what an open page takes from training."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.throughput import make_base
from openllm.settings import Settings
from tests.support.commands import metrics, status, wait_for

OPENLLM = [sys.executable, "-m", "openllm"]
PORT, WATCHED_SECONDS = 7869, 25


def timed(*arguments: object) -> tuple[dict, float]:
    started = time.perf_counter()
    output = subprocess.run([*OPENLLM, *map(str, arguments)], capture_output=True, check=True).stdout
    return json.loads(output), time.perf_counter() - started


def seconds_between(run: Path, first: str, second: str) -> float:
    lines = (run / "train.log").read_text().splitlines()
    start, end = (next(datetime.fromisoformat(it[:19]) for it in lines if mark in it) for mark in (first, second))
    return (end - start).total_seconds() + 1  # rounded up, as the log counts whole seconds


def plan_and_run(flags: list[object], run: Path, steps: int) -> None:
    plan, _ = timed("plan", *flags, "--steps", steps)
    done, seconds = timed("train", *flags, "--steps", steps, "--output", run)
    print(f"plan: {plan['seconds']:.0f} s, {plan['peak_memory_bytes'] / 1e9:.2f} GB")
    print(f"run:  {seconds:.0f} s, {done['peak_memory_bytes'] / 1e9:.2f} GB")
    step, defaults = sum(line.get("seconds", 0) for line in metrics(run)) / steps, Settings()
    evaluation = seconds_between(run, "Training.", "step 0:")
    save = seconds_between(run, f"step {steps}: eval", "Saved checkpoint")
    evaluations = defaults.steps // defaults.eval_every + 1
    saves = evaluations + defaults.steps * step / 60 / defaults.save_minutes
    outside = seconds - steps * step + (evaluations - 2) * evaluation + saves * save
    print(f"a step takes {step:.1f} s, an evaluation {evaluation:.0f} s and a save {save:.0f} s at most")
    print(f"so a default run spends {outside / (outside + defaults.steps * step):.1%} of its time outside steps")


def open_page(flags: list[object], runs: Path) -> None:
    """The server's own processor time, since two percent is far below the noise in a run's speed."""
    environment = os.environ | {"OPENLLM_RUNS_DIR": str(runs), "GRADIO_SERVER_PORT": str(PORT)}
    quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = psutil.Popen([*OPENLLM, "serve"], **quiet)
    worker = subprocess.Popen([*OPENLLM, "train", *map(str, flags), "--output", runs / "watched"], **quiet)
    try:
        wait_for(lambda: status(runs / "watched").get("current_step"), 600)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort())
            for label in ("no tab", "one tab"):
                server.cpu_percent()
                page.wait_for_timeout(1000 * WATCHED_SECONDS)
                print(f"the page's server, with {label} open: {server.cpu_percent():.1f}% of one core")
                page.goto(f"http://127.0.0.1:{PORT}")
                page.wait_for_selector("progress", timeout=120_000)
                page.wait_for_timeout(8000)
    finally:
        server.kill()
        worker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="passages between blank lines")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make_base(base := Path(folder, "base"), "small", options.text)
        flags = ["--base", base, "--data", options.text, "--split-on", "paragraph"]
        plan_and_run(flags, Path(folder, "run"), options.steps)
        open_page([*flags, "--eval-tokens", 500], Path(folder, "runs"))


if __name__ == "__main__":
    main()
