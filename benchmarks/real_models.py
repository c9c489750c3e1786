"""Train real Hub models briefly, and score each result with plain `transformers` or `peft`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks import corpora
from tests.support import fixtures

LORA = ["--method", "lora", "--learning-rate", "1e-3"]
CASES = {
    "distilgpt2": ["distilbert/distilgpt2"],
    "distilgpt2-lora": ["distilbert/distilgpt2", *LORA],
    "smollm2": ["HuggingFaceTB/SmolLM2-135M"],
    "smollm2-lora": ["HuggingFaceTB/SmolLM2-135M", *LORA],
    "smollm2-4bit": ["HuggingFaceTB/SmolLM2-135M", *LORA, "--quantize", "4bit"],
    "t5-pairs": ["google-t5/t5-small", "--prompt-column", "start", "--response-column", "end"],
}


def rows_of(texts: list[str]) -> list[dict[str, str]]:
    halves = ((words[: len(words) // 2], words[len(words) // 2 :]) for words in map(str.split, texts))
    return [{"text": " ".join(start + end), "start": " ".join(start), "end": " ".join(end)} for start, end in halves]


@torch.no_grad()
def pair_loss(folder: Path, rows: list[dict[str, str]]) -> float:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pairs = [tokenizer(row["start"], text_target=row["end"], return_tensors="pt") for row in rows]
    return sum(model(**pair).loss.item() * pair.labels.numel() for pair in pairs) / sum(
        it.labels.numel() for it in pairs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    train, held_out = corpora.split([text for text in corpora.python_manual() if 10 < len(text.split()) < 100])
    train_rows, rows = rows_of(train), rows_of(held_out[:20])
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            data, held = (
                fixtures.write_rows(Path(folder, f"{at}.jsonl"), it) for at, it in enumerate((train_rows, rows))
            )
            flags = ["--data", data, "--eval-data", held, "--output", f"{folder}/run", "--learning-rate", "1e-4"]
            flags += ["--steps", "8", "--batch-size", "2", "--accumulation", "1", "--seq-len", "256"]
            command = [sys.executable, "-m", "openllm", "train", *flags, "--base", *CASES[name]]
            done = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            model, texts = Path(folder, "run/model"), [row["text"] for row in rows]
            plain = pair_loss(model, rows) if "pairs" in name else fixtures.plain_loss(model, texts, 1024)
        print(
            f"{name}: {done['base_eval_loss']:.4f} -> {done['eval_loss']:.4f}, loaded plainly {plain:.4f}", flush=True
        )


if __name__ == "__main__":
    main()
