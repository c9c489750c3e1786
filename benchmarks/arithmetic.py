"""Held-out loss on Python's manual with another β2 for Adam, or another precision, at each of some rates.

python -m benchmarks.arithmetic --base BASE [--beta2 0.95 0.999] [--precisions fp32 bf16] [any flag of train]
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks import corpora
from openllm import cli
from openllm.training.optimizers.interface import BETAS


def losses(beta2, flags):
    """On the new text, and on the base's own."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        data = corpora.write_rows(Path(folder, "new.jsonl"), corpora.python_manual())
        with patch("openllm.training.optimizers.adamw.BETAS", (BETAS[0], beta2)):
            if status := cli.run(["train", "--data", str(data), "--study", "off", "--output", f"{folder}/run", *flags]):
                raise SystemExit(status)
    done = json.loads(printed.getvalue())
    return done["eval_loss"], done["retain_loss"]


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--beta2", type=float, nargs="+", default=[BETAS[1]])
    parser.add_argument("--precisions", nargs="+", default=["fp32"])
    parser.add_argument("--rates", nargs="+", default=["3e-4"])
    parser.add_argument("--seeds", type=int, default=2)
    options, flags = parser.parse_known_args()
    for rate, beta2, precision in itertools.product(options.rates, options.beta2, options.precisions):
        own = [*flags, "--learning-rate", rate, "--precision", precision]
        runs = [losses(beta2, [*own, "--seed", str(seed)]) for seed in range(options.seeds)]
        new, earlier = map(statistics.fmean, zip(*runs, strict=True))
        print(f"rate {rate}, β2 {beta2}, {precision}: {new:.4f} on the new text, {earlier:.4f} on its own", flush=True)


if __name__ == "__main__":
    main()
