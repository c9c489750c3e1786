"""Real bases with no flag but the length: whether each ends better on Python's manual, and what it forgets."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import corpora
from benchmarks.forgetting import openllm

BASES = [
    "EleutherAI/pythia-70m",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bases", nargs="+", default=BASES)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    for base in options.bases:
        with tempfile.TemporaryDirectory() as folder:
            data, run = corpora.write_rows(Path(folder, "new.jsonl"), corpora.python_manual()), Path(folder, "run")
            done = openllm("train", "--base", base, "--data", data, "--steps", options.steps, "--output", run)
            rate = json.loads((run / "config.json").read_text())["learning_rate"]
        losses = (f"{done[f'base_{name}']:.3f} to {done[name]:.3f}" for name in ("eval_loss", "retain_loss"))
        print(base, f"at {rate:.1e}: new text {next(losses)}, own samples {next(losses)}.", done["message"], flush=True)


if __name__ == "__main__":
    main()
