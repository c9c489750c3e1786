"""On a real NVIDIA GPU, short runs give what the CPU gives. Without one, these skip."""

import itertools
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from openllm.training.trainer import Trainer
from tests.support import fixtures
from tests.support.commands import curve, die_at

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.usefixtures("brief_samples"),
]
TOLERANCE = 0.03
FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3", "phi3", "gpt2", "neox", "opt", "bloom", "mixtral"]


@pytest.fixture
def short(job, notes_text):
    held_out = fixtures.write_rows(Path("held.jsonl"), notes_text[:6])
    return [*job, "--steps", 4, "--accumulation", 1, "--learning-rate", 1e-3, "--eval-data", held_out, "--study", "off"]


def assert_follows_cpu(cli, flags, on_gpu=()):
    done = cli("train", *flags, *on_gpu, "--device", "cuda", "--output", "gpu")
    cli("train", *flags, "--device", "cpu", "--output", "cpu")
    assert done["device"].startswith(torch.cuda.get_device_name())
    assert not [it for it in done.get("warnings", []) if "kernel" in it]
    assert curve("gpu") == pytest.approx(curve("cpu"), abs=TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains(cli, short, families, family):
    assert_follows_cpu(cli, [*short, "--base", families(family)])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "pure-bf16"])
def test_a_precision_trains(cli, short, precision):
    assert_follows_cpu(cli, short, ["--precision", precision])


@pytest.mark.parametrize(
    "flags",
    [
        ["--method", "lora", "--merge"],
        ["--optimizer", "adafactor"],
        ["--optimizer", "badam"],
        ["--optimizer", "galore"],
        ["--gradient-checkpointing"],
        ["--add-layers", 1],
        ["--add-tokens", 20],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_a_method_trains(cli, short, families, flags):
    assert_follows_cpu(cli, [*short, "--base", families("llama"), *flags])


def test_compiled_layers_train(cli, short, families):
    assert_follows_cpu(cli, [*short, "--base", families("llama")], ["--compile", "on"])


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_a_4_bit_base_trains(cli, short, families):
    assert_follows_cpu(cli, [*short, "--base", families("llama"), "--method", "lora", "--quantize", "4bit"])


@pytest.mark.parametrize("stage", ["sft", "dpo", "kto", "reward"])
def test_a_stage_trains(cli, families, stage):
    pairs = [{"prompt": f"Number {at}:", "chosen": " the value", "rejected": " not this"} for at in range(200)]
    sides = itertools.product(pairs, ["chosen"] if stage == "sft" else ["chosen", "rejected"])
    singles = [
        {"prompt": it["prompt"], "completion": it[side]} | ({"label": side == "chosen"} if stage == "kto" else {})
        for it, side in sides
    ]
    data = fixtures.write_rows(Path("rows.jsonl"), singles if stage in ("sft", "kto") else pairs)
    flags = ["--steps", 4, "--batch-size", 4, "--accumulation", 1, "--learning-rate", 1e-4, "--anchor", 0]
    assert_follows_cpu(cli, ["--base", families("llama"), "--data", data, "--stage", stage, *flags])


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_killed_run_with_an_anchor_goes_on_with_or_without_the_gpu(cli, short, families, monkeypatch, device):
    flags = [*short, "--base", families("llama"), "--anchor", 1, "--save-every", 2, "--device", "cuda"]
    cli("train", *flags, "--output", "unbroken")
    die_at(cli, monkeypatch, 3, "train", *flags, "--output", "run")
    cli("resume", "run", "--device", device)
    assert curve("run") == pytest.approx(curve("unbroken"), abs=TOLERANCE)


def test_a_micro_batch_that_runs_out_of_memory_is_halved(cli, short, monkeypatch):
    def greedy(trainer, terms, real=Trainer._gradients):
        if trainer.model.device.type == "cuda" and trainer.micro_batches.sequences > 1:
            torch.empty(10**13, device="cuda")
        return real(trainer, terms)

    monkeypatch.setattr(Trainer, "_gradients", greedy)
    assert_follows_cpu(cli, short)
    assert "Memory ran out" in Path("gpu/train.log").read_text()


def test_doctor_passes(cli):
    assert cli("doctor", "--device", "cuda")["ok"]
