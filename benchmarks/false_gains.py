"""How often the verdict says "got better" of a run that learned nothing which holds on new text."""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import openllm
from benchmarks import corpora
from tests.support import tiny_models

SHORT = {"anchor": 0, "batch_size": 2, "accumulation": 1, "seq_len": 256, "warmup_steps": 0}


def noise(chance: random.Random, count: int) -> list[str]:
    """Every word is as likely as any other, so a model that knows that has nothing left to learn."""
    words = ["".join(letters) for letters in zip("bcdfghjklmnpqrst", "aeiouaeiouaeioua", strict=True)]
    return [" ".join(chance.choices(words, k=80)) for _ in range(count)]


def with_leaks(texts: list[str], chance: random.Random) -> list[str]:
    """Each text six times, with a word changed, as a page is found again with another date."""
    places = ((text, 3 * chance.randrange(80)) for text in texts for _ in range(6))
    return [text[:at] + noise(chance, 1)[0][:2] + text[at + 2 :] for text, at in places]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    said = Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny_models.save_model("llama", folder=folder / "random")
        data = corpora.write_rows(folder / "data.jsonl", noise(random.Random(-1), 5000))
        retained = corpora.write_rows(folder / "earlier.jsonl", noise(random.Random(-2), 30))
        base = openllm.train(
            base=folder / "random",
            data=data,
            retain_data=retained,
            steps=1500,
            learning_rate=3e-3,
            output=folder / "base",
            **SHORT,
        )
        for seed in range(parser.parse_args().runs):
            chance, kind = random.Random(seed), ("no true change", "planted leaks")[seed % 2]
            corpora.write_rows(
                data,
                with_leaks(noise(chance, 8), chance) + noise(chance, 10 * (seed % 6 - 1))
                if seed % 2
                else noise(chance, 200),
            )
            options = (
                {"steps": 60, "learning_rate": 3e-3, "eval_fraction": 0.15}
                if seed % 2
                else {"steps": 20, "learning_rate": 3e-4}
            )
            done = openllm.train(
                base=base.model,
                data=data,
                retain_data=retained,
                seed=seed,
                eval_every=options["steps"] // 4,
                output=folder / "run",
                **SHORT,
                **options,
            )
            said.update({kind: 1, f"{kind}, got better": "got better" in done.figures["verdict"]})
            said[f"{kind}, loss fell"] += done.figures["model_eval_loss"] < done.figures["base_eval_loss"]
            shutil.rmtree(done.folder)
    print(dict(sorted(said.items())))


if __name__ == "__main__":
    main()
