"""Tokens a second and peak memory: ours and the peers', a step each in turn, so that all meet the same noise."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import corpora
from benchmarks.contenders import CONTENDERS, LENGTH, PEERS_FOLDER, VOCABULARY
from openllm.hub.model_files import locate
from openllm.models.interface import Origin
from openllm.models.load import load_base
from openllm.models.native.gpt import SHAPES, create_model
from openllm.models.native.gpt_model import NativeGpt
from openllm.settings import Settings
from openllm.settings.length import OPENLLM_BATCH_SIZE
from openllm.system.machine import LEAN_ALLOCATOR
from openllm.tokenizers.pieces import PieceTokenizer
from openllm.tokenizers.vocabulary import learn_pieces

PEERS = ("transformers loop", "transformers Trainer", "LitGPT")
CUDA_PEERS = {"transformers with Liger": "liger_kernel", "Unsloth": "unsloth"}  # with the package that each needs
OTHER_PAIRS = (
    ("ours on text", "baseline on text"),
    ("ours sampling", "transformers sampling"),
    ("ours DPO", "TRL DPO"),
    ("shifted attention", "full attention"),
)
RATES = ("torch.matmul", "our matmul")
# With its dependencies, LitGPT would downgrade huggingface_hub.
LITGPT = ["litgpt==0.5.13", "lightning", "lightning-utilities", "torchmetrics", "jsonargparse==4.41.0"]
LITGPT += ["docstring_parser", "typeshed_client"]
WARMUP_TURNS = 2
RELEASE = "in 1.1.0"


def make_base(folder: Path, size: str, text: Path) -> None:
    """Random weights at full size, with a tokenizer of OpenLLM's kind learned from the text."""
    tokenizer = PieceTokenizer(learn_pieces(corpora.paragraphs(text.read_text()), VOCABULARY))
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    NativeGpt(create_model(size), tokenizer, Origin("scratch", "benchmark")).save(folder, 0)


def operations_per_token(base: Path, method: str) -> float:
    """For each weight in a product 6, or 4 if it is frozen; and causal attention over half the sequence."""
    model = load_base(Settings(base=str(base)))
    weights = sum(it.weight.numel() for it in model.modules() if isinstance(it, torch.nn.Linear))
    return (4 if method == "lora" else 6) * weights + 6 * len(model.layers()) * model.head().in_features * LENGTH


def race(
    names: list[str], options: list[object], rounds: int, release: Path | None
) -> dict[str, list[dict[str, float]]]:
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "bufsize": 1,
        "env": os.environ | LEAN_ALLOCATOR,
    }
    command = [sys.executable, "-m", "benchmarks.contenders"]
    processes = {name: subprocess.Popen([*command, json.dumps([name, *options])], **pipes) for name in names}
    for name in (it for it in names if release and it.startswith(("ours", "shifted"))):
        arguments = json.dumps([name, *options[:-1]])  # it takes no device
        processes[f"{name} {RELEASE}"] = subprocess.Popen([*command, arguments], cwd=release, **pipes)
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in processes}
    for _ in range(WARMUP_TURNS + rounds):
        for name, process in processes.items():
            process.stdin.write("go\n")
            # Some peers print a banner.
            if not (line := next((it for it in process.stdout if it.startswith('{"speed"')), None)):
                sys.exit(f"{name} has failed. Leave it out with --only.")
            turns[name].append(json.loads(line))
    for process in processes.values():
        process.communicate()
    return {name: results[WARMUP_TURNS:] for name, results in turns.items()}


def spread(values: list[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def report(turns: dict[str, list[dict[str, float]]], operations: float) -> None:
    speeds = {name: [turn["speed"] for turn in results] for name, results in turns.items()}
    for name, results in turns.items():
        if name in RATES:
            print(f"{name:24} {spread([speed / 1e9 for speed in speeds[name]], ',.0f')} GFLOP/s")
        else:
            style, unit = (".2f", "pairs") if "DPO" in name else (",.0f", "tokens")
            print(f"{name:24} {spread(speeds[name], style)} {unit}/s, {results[-1]['memory'] / 1e9:.2f} GB")
    # Round by round, since a shared machine's speed drifts between rounds more than within one.
    pairs = [("ours", name) for name in (*PEERS, *CUDA_PEERS, *RATES)] + [(it, f"{it} {RELEASE}") for it in speeds]
    for ours, other in [*pairs, *OTHER_PAIRS]:
        if ours in speeds and other in speeds:
            work = operations if other in RATES else 1
            ratios = [work * mine / theirs for mine, theirs in zip(speeds[ours], speeds[other], strict=True)]
            print(f"{ours} over {other}: {spread(ratios, '.2f')}")


def usual_contenders(device: str, is_llama: bool) -> list[str]:
    """On a GPU all hold their memory at once, so there are fewer."""
    if not (device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())):
        return ["ours", *PEERS, *RATES]
    peers = [name for name, package in CUDA_PEERS.items() if is_llama and find_spec(package)]
    for name in CUDA_PEERS.keys() - peers:
        print(f"{name} is left out: it needs a --base of the Llama family, and the package {CUDA_PEERS[name]}.")
    return ["ours", "transformers loop", *peers, "torch.matmul"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="passages between blank lines")
    parser.add_argument("--size", choices=SHAPES, default="small")
    parser.add_argument("--base", help="a model of the Llama family, in place of random weights of that size")
    parser.add_argument("--method", choices=("full", "lora"), default="full")
    parser.add_argument("--batch-size", type=int, default=OPENLLM_BATCH_SIZE)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    parser.add_argument("--release", type=Path, help="a checkout of 1.1.0, to step beside ours")
    options = parser.parse_args()
    options.only = options.only or usual_contenders(options.device, is_llama=bool(options.base))
    if "LitGPT" in options.only and not PEERS_FOLDER.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", PEERS_FOLDER, *LITGPT], check=True
        )
    with tempfile.TemporaryDirectory() as folder:
        if options.base:
            base = locate(options.base).fetch("*.json", "*.txt", "*.safetensors")
        else:
            make_base(base := Path(folder, "base"), options.size, options.text)
        text = options.text.resolve()
        shared = [str(base), str(text), options.batch_size, options.compile, options.method, options.device]
        report(race(options.only, shared, options.rounds, options.release), operations_per_token(base, options.method))


if __name__ == "__main__":
    main()
