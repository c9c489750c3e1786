"""How often the verdict says "got better" of a run that learned nothing which holds on new text."""

import argparse
import logging
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import openllm
from benchmarks import corpora
from tests.support import fixtures, tiny_models

SHORT = {"anchor": 0, "batch_size": 4, "accumulation": 1, "seq_len": 64, "warmup_steps": 0}


def noise(chance: random.Random, count: int) -> list[str]:
    """Every word is as likely as any other, so a model that knows that has nothing left to learn."""
    words = ["".join(letters) for letters in zip("bcdfghjklmnpqrst", "aeiouaeiouaeioua", strict=True)]
    return [" ".join(chance.choices(words, k=24)) for _ in range(count)]


def with_leaks(texts: list[str], chance: random.Random) -> list[str]:
    """Each text six times, with a word changed or added, as a page is found again with another date."""
    return [f"{text[:at]}{chance.choice(texts)[:2]} {text[at:]}" for text in texts for at in range(0, 72, 12)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    logging.getLogger("openllm").disabled = True
    said = Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny_models.save_model("llama", folder=folder / "random", max_position_embeddings=64)
        data = corpora.write_rows(folder / "data.jsonl", noise(random.Random(-1), 20_000))
        base = openllm.train(
            base=folder / "random", data=data, steps=1500, learning_rate=3e-3, output=folder / "base", **SHORT
        )
        retained = fixtures.write_rows(folder / "earlier.jsonl", noise(random.Random(-2), 10))
        for seed in range(parser.parse_args().runs):
            chance, kind = random.Random(seed), ("no true change", "planted leaks")[seed % 2]
            corpora.write_rows(data, with_leaks(noise(chance, 20), chance) if seed % 2 else noise(chance, 400))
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
