"""Tokens a second and peak memory: ours and the peers', a step each in turn, so that all meet the same noise."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import corpora
from benchmarks.contenders import CONTENDERS, LENGTH, PEERS_FOLDER, VOCABULARY
from openllm.config import Settings
from openllm.machine import LEAN_ALLOCATOR
from openllm.models.gpt import SHAPES, create_model
from openllm.models.interface import Origin
from openllm.models.native import NativeModel
from openllm.models.pieces import PieceTokenizer
from openllm.models.vocabulary import learn_pieces

PEERS = ("transformers loop", "transformers Trainer", "LitGPT")
RATES = ("torch.matmul", "our matmul")
# With its dependencies, LitGPT would downgrade huggingface_hub.
LITGPT = ["litgpt==0.5.13", "lightning", "lightning-utilities", "torchmetrics", "jsonargparse==4.41.0"]
LITGPT += ["docstring_parser", "typeshed_client"]
WARMUP_TURNS = 2


def make_base(folder: Path, size: str, text: Path) -> None:
    """Random weights at full size, with a tokenizer of OpenLLM's kind learned from the text."""
    tokenizer = PieceTokenizer(learn_pieces(corpora.paragraphs(text.read_text()), VOCABULARY))
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    NativeModel(create_model(size), tokenizer, Origin("scratch", "benchmark")).save(folder, 0)


def operations_per_token(size: str) -> float:
    """Forward and backward: 6 for each weight in a product, and causal attention over half the sequence."""
    layers, width = SHAPES[size]["n_layer"], SHAPES[size]["n_embd"]
    return 6 * (12 * layers * width**2 + VOCABULARY * width) + 6 * layers * width * LENGTH


def race(names: list[str], options: list[object], rounds: int) -> dict[str, list[dict[str, float]]]:
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "bufsize": 1,
        "env": os.environ | LEAN_ALLOCATOR,
    }
    command = [sys.executable, "-m", "benchmarks.contenders"]
    processes = {name: subprocess.Popen([*command, json.dumps([name, *options])], **pipes) for name in names}
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(WARMUP_TURNS + rounds):
        for name, process in processes.items():
            process.stdin.write("go\n")
            turns[name].append(json.loads(process.stdout.readline()))
    for process in processes.values():
        process.communicate()
    return {name: results[WARMUP_TURNS:] for name, results in turns.items()}


def report(turns: dict[str, list[dict[str, float]]], size: str) -> None:
    medians = {}
    for name, results in turns.items():
        speeds = [turn["speed"] / (1e9 if name in RATES else 1) for turn in results]
        medians[name], unit = statistics.median(speeds), "GFLOP/s" if name in RATES else "tokens/s"
        memory = "" if name in RATES else f"{results[-1]['memory'] / 1e9:.2f} GB"
        print(f"{name:24} {medians[name]:9,.0f} {unit:8} ({min(speeds):,.0f} to {max(speeds):,.0f})  {memory}")
    if "ours" in medians:
        if peers := [medians[name] for name in PEERS if name in medians]:
            print(f"ours against the fastest peer: {medians['ours'] / max(peers):.2f}×")
        achieved = medians["ours"] * operations_per_token(size) / 1e9
        for name in set(RATES) & set(medians):
            print(f"ours at {achieved:,.0f} GFLOP/s, as a share of {name}: {achieved / medians[name]:.0%}")
    if {"ours on text", "baseline on text"} <= set(medians):
        print(f"real tokens against the baseline: {medians['ours on text'] / medians['baseline on text']:.1f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="passages between blank lines")
    parser.add_argument("--size", choices=SHAPES, default="small")
    parser.add_argument("--batch-size", type=int, default=Settings().batch_size)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=torch.cuda.is_available())
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    if "LitGPT" in options.only and not PEERS_FOLDER.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", PEERS_FOLDER, *LITGPT], check=True
        )
    with tempfile.TemporaryDirectory() as folder:
        make_base(base := Path(folder, "base"), options.size, options.text)
        shared = [str(base), str(options.text), options.batch_size, options.compile]
        report(race(options.only, shared, options.rounds), options.size)


if __name__ == "__main__":
    main()
