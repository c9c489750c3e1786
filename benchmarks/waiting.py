"""What a user waits for in a short default run: the share of the steps, `plan`, and a machine that is busy.

    python -m benchmarks.waiting [--base M] [--data D | --paragraphs 700] [--steps 20] [--busy]

Run it from another release's checkout, with this file copied there, for that release's figures.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import corpora

BUSY_STEPS = 6


def timed(*arguments):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "openllm", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout), time.perf_counter() - started


def step_seconds(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["seconds"] for line in lines if "seconds" in line]


def whole_command(flags, run):
    plan, planning = timed("plan", *flags)
    _, seconds = timed("train", *flags, "--output", run)
    steps, size = step_seconds(run), sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    print(f"{run.name}: {seconds:.0f} s, {sum(steps) / seconds:.0%} in steps; it leaves {size / 1e9:.1f} GB")
    as_steps = planning / statistics.fmean(steps)
    print(f"  a step has {plan['batch_size'] * plan['accumulation']} sequences")
    print(f"  plan said {plan['seconds']:.0f} s, and took {planning:.0f} s, as {as_steps:.1f} steps do")
    print("  expected:", plan.get("phases"))
    print("  found:", *re.findall(r"\d (\D+ took [\d.]+ s)", (run / "train.log").read_text()), sep="\n    ", flush=True)


def beside_busy_process(flags, folder):
    flags = [*flags, "--steps", BUSY_STEPS, "--anchor", 0, "--learning-rate", 1e-4, "--eval-tokens", 100]
    timed("train", *flags, "--output", folder / "alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            timed("train", *flags, "--output", folder / "busy")
        finally:
            busy.kill()
    alone, slowed = (statistics.median(step_seconds(folder / name)) for name in ("alone", "busy"))
    print(
        f"a step takes {alone:.2f} s alone and {slowed:.2f} s beside a busy process: {alone / slowed:.0%} of its speed"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", help="by default, the first --paragraphs of Python's manual")
    parser.add_argument("--paragraphs", type=int, default=700, help="more make the default step larger")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--busy", action="store_true", help="only compare a step's time with and without a busy process"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["HF_ASSETS_CACHE"] = str(folder / "cache")
        data = options.data or corpora.write_rows(
            folder / "manual.jsonl", corpora.python_manual()[: options.paragraphs]
        )
        flags = ["--base", options.base, "--data", data, "--stage", "pretrain"]
        if options.busy:
            return beside_busy_process(flags, folder)
        for run in ("first", "cached"):
            whole_command([*flags, "--steps", options.steps], folder / run)
    return None


if __name__ == "__main__":
    main()
