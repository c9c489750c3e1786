"""How soon `--preset fast` gets as good as the baseline does, and how soon `Trainer` with packing does.

Our time is the whole command's, with start-up, trials, evaluations and export; the rivals' is their steps alone.
All losses are measured by plain `transformers`. The rivals' results are kept in --work, as they take longest.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import corpora, race, recipes
from openllm.models.load import load_base
from openllm.settings import Settings


def kept(path: Path, measure: Callable[[], dict]) -> dict:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def run_ours(options: argparse.Namespace, steps: int, new: list, old: list) -> dict:
    output = options.work / f"ours-{time.time_ns()}"
    flags = ["--base", options.base, "--data", options.work / "train.jsonl", "--steps", steps, "--output", output]
    flags += ["--replay-data", options.earlier, "--split-on", "paragraph", "--preset", "fast", "--anchor", 0]
    flags += options.flags
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "openllm", "train", *map(str, flags)], check=True, capture_output=True)
    seconds, model = time.perf_counter() - started, recipes.load(str(output / "model"))
    rate = json.loads((output / "config.json").read_text())["learning_rate"]
    losses = {"loss": recipes.loss_on(model, new), "retain": recipes.loss_on(model, old)}
    return {"steps": steps, "seconds": seconds, "rate": rate, **losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", required=True)
    parser.add_argument("--text", type=Path, help="passages between blank lines; by default Python's reference manual")
    parser.add_argument("--earlier", type=Path, required=True, help="passages like the base's own, to replay")
    parser.add_argument("--retain", type=Path, required=True, help="more of them, to measure forgetting on")
    parser.add_argument("--baseline-steps", type=int, help="by default as many as fit in half an hour")
    parser.add_argument("--steps", type=int, nargs="*", required=True, help="the lengths of our runs")
    parser.add_argument("--work", type=Path, required=True)
    options, flags = parser.parse_known_args()
    options.flags = flags  # passed on to `train`
    options.work.mkdir(parents=True, exist_ok=True)
    if not (folder := options.work / "base").exists():
        folder.mkdir()
        load_base(Settings(base=options.base)).save(folder, 0)
    train, held_out = corpora.split(
        corpora.paragraphs(options.text.read_text()) if options.text else corpora.python_manual()
    )
    corpora.write_rows(options.work / "train.jsonl", train)
    base, retained = str(folder), corpora.paragraphs(options.retain.read_text())
    documents, new, old = (recipes.encode(base, texts) for texts in (train, held_out, retained))

    def run_baseline() -> dict:
        return race.run_baseline(
            base, documents, new, old, options.baseline_steps or race.steps_that_fit(base, documents, 30)
        )

    print("baseline", baseline := kept(options.work / "baseline.json", run_baseline))
    print(
        "Trainer ",
        trainer := kept(options.work / "trainer.json", lambda: race.run_trainer(base, documents, new, old, baseline)),
    )
    for steps in options.steps:
        ours = run_ours(options, steps, new, old)
        as_good = ours["loss"] <= baseline["loss"] and ours["retain"] <= baseline["retain"]
        shares = [ours["seconds"] / rival["seconds"] for rival in (baseline, trainer)]
        verdict = "{}as good, in {:.1%} of the baseline's time and {:.1%} of Trainer's"
        print("ours    ", ours, verdict.format("" if as_good else "NOT ", *shares))


if __name__ == "__main__":
    main()
