"""The paths of other devices, on a simulated GPU that follows CUDA's autocast rules and can forbid float64."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from openllm.models.kernels import attention
from openllm.models.pretrained import PretrainedModel
from openllm.pipeline import resources
from openllm.system import machine
from openllm.system.device import choose_dtype
from tests.support import fixtures
from tests.support.absent import without
from tests.support.commands import curve

PRECISIONS = {"ampere": "bf16", "turing": "fp16", "apple": "fp32"}
ON_GPU = Path(__file__).with_name("on_simulated_gpu.py")


def on_gpu(kind, **commands):
    arguments = json.dumps([list(map(str, words)) for words in commands.values()])
    ended = subprocess.run(
        [sys.executable, "-m", "tests.support.simulated_gpu", kind, arguments], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    results = dict(zip(commands, json.loads(ended.stdout), strict=True))
    assert not any(result["code"] for result in results.values()), ended.stderr
    return results


@pytest.mark.usefixtures("brief_samples")
@pytest.mark.parametrize("kind", PRECISIONS)
def test_steps_evaluation_sampling_saving_and_merging_follow_the_cpu(cli, job, families, notes_text, tmp_path, kind):
    fixtures.write_rows(tmp_path / "held.jsonl", notes_text[:6])
    native = [*job, "--steps", 3, "--accumulation", 1, "--eval-data", "held.jsonl"]
    adapted = [*native, "--base", families("gemma2"), "--method", "lora", "--merge", "--learning-rate", 1e-5]
    adapted += ["--study", "off"]
    precision = ["--precision", "fp32"] if kind == "apple" else []
    scoring = ["evaluate", "--base", "native", "--data", "held.jsonl"]
    sampling = ["generate", "--base", "native", "--prompt", "The", "--max-new-tokens", 5, "--top-k", 1]
    found = on_gpu(
        kind,
        native=["train", *native, *precision, "--output", "native"],
        resumed=["resume", "native", "--steps", 5],
        adapted=["train", *adapted, *precision, "--output", "adapted"],
        scoring=scoring,
        sampling=sampling,
    )
    assert json.loads(found["native"]["output"])["device"] == f"Simulated GPU, {PRECISIONS[kind]}"
    assert bool(found["native"]["flash_calls"]) == (kind == "ampere")
    assert json.loads(found["scoring"]["output"])["loss"] == pytest.approx(cli(*scoring)["loss"], abs=0.01)
    assert found["sampling"]["output"] == cli.text(*sampling)

    cli("train", *native, "--output", "native-cpu")
    cli("resume", "native-cpu", "--steps", 5)
    cli("train", *adapted, "--output", "adapted-cpu")
    for run in ("native", "adapted"):
        assert curve(run) == pytest.approx(curve(f"{run}-cpu"), abs=1e-4 if kind == "apple" else 0.02)

    # An update this small is lost if it is merged into weights in bf16.
    base, merged, expected = (
        safetensors.torch.load_file(Path(folder, "model.safetensors"))["model.layers.0.mlp.up_proj.weight"]
        for folder in (families("gemma2"), "adapted/model", "adapted-cpu/model")
    )
    assert torch.cosine_similarity((merged - base).flatten(), (expected - base).flatten(), dim=0) > 0.9


@pytest.mark.usefixtures("brief_samples")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_training_step_runs_compiled_and_nothing_else_does(cli, job, families, monkeypatch, family):
    graphs, calls = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *tensors: calls.append(torch.is_grad_enabled()) or graph(*tensors)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    flags = [
        *job,
        "--base",
        families(family),
        "--study",
        "off",
        "--steps",
        3,
        "--accumulation",
        1,
        "--eval-tokens",
        100,
    ]
    cli("train", *flags, "--compile", "on", "--output", "compiled")
    cli("train", *flags, "--output", "plain")
    assert len(graphs) == 2  # before attention and after it, for all layers and lengths
    assert calls == [True] * (3 * 2 * 2)
    assert curve("compiled") == pytest.approx(curve("plain"), abs=1e-4)


def test_what_needs_the_simulated_gpu_in_its_own_process():
    command = ["-m", "tests.support.simulated_gpu", "pytest", "-q", "-p", "no:cacheprovider", ON_GPU]
    ended = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_a_head_size_that_flash_attention_refuses_takes_the_masked_call(notes):
    shape = ["--base", "scratch", "--width", 24, "--heads", 2, "--depth", 1, "--seq-len", 32, "--vocab-size", 400]
    found = on_gpu("ampere", odd=["train", *shape, "--data", notes, "--steps", 2, "--eval-tokens", 100])
    assert found["odd"]["flash_calls"] == 0


def test_a_gpu_that_torch_cannot_use_is_named_on_the_page_and_in_the_run(cli, job, monkeypatch, tmp_path, request):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for remembered in (machine.gpu_names, machine.gpu_fault):
        remembered.cache_clear()
        request.addfinalizer(remembered.cache_clear)
    if torch.cuda.is_available():
        pytest.skip("torch can use a GPU here")
    assert machine.describe().startswith("CPU") and "torch cannot use this machine's GPU" in machine.describe()
    assert "torch cannot use this machine's GPU" in cli("train", *job, "--steps", 1)["warnings"][0]
    assert "Update its driver" in cli.fails("train", *job, "--device", "cuda")


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (["--method", "lora", "--lora-rank", 10**9], "Lower --lora-rank"),
        (["--base", "scratch", "--width", 10**6], "Lower --width"),
        (["--base", "scratch", "--depth", 10**9], "--depth"),
        (["--batch-size", 10**9], "over the limit"),
        (["--accumulation", 10**9], "over the limit"),
    ],
)
def test_an_absurd_size_is_refused(cli, job, flags, cure):
    assert cli.run("train", *job, *flags) in (1, 2) and cure in cli.err.splitlines()[-1]


def test_an_evaluation_fits_wherever_training_does(cli, job, families, notes_text, monkeypatch):
    passes, states = [], PretrainedModel.hidden

    def counting(model, sequences):
        passes.append(sum(window.size for sequence in sequences for window in sequence))
        return states(model, sequences)

    monkeypatch.setattr(PretrainedModel, "hidden", counting)
    Path("long.txt").write_text(" ".join(notes_text[:30]))
    flags = [*job, "--base", families("bloom"), "--eval-data", "long.txt", "--steps", 1, "--seq-len", 64]
    cli("train", *flags, "--batch-size", 8)
    assert max(passes) == 2048  # one window of the base's context, and not eight

    passes.clear()
    monkeypatch.setattr(resources, "free_memory_bytes", lambda _: 4 * 10**6)
    assert "windows of 256 tokens" in cli("train", *flags, "--output", "run")["warnings"][0] and max(passes) == 256
    monkeypatch.setattr(resources, "free_memory_bytes", lambda _: 10**9)
    cli("resume", "run", "--steps", 2)
    assert max(passes) == 256


def test_doctor_needs_no_network_and_no_package_of_another_feature(cli, hub):
    process = cli.spawn("doctor", **without("gradio", "datasets", "tensorboard", "trackio", "transformers", "peft"))
    assert process.wait() == 0, process.log.read_text()
    report = json.loads("{" + process.log.read_text().partition("{")[2])
    assert report["ok"] and report["device"].startswith("CPU") and report["tokens_per_second"]["fp32"] > 0
    assert len(report["checks"]) == 4 * len(report["tokens_per_second"]) and not hub.log


def test_doctor_finds_a_precision_that_computes_wrongly_and_one_that_crashes(cli, monkeypatch):
    def faulty(spans, real=attention.document_wise):
        def attend(query, key, value):
            if query.shape[-1] == 64:  # the shape that is timed
                raise RuntimeError("no kernel image is available")
            lets_documents_mix = query.dtype == torch.bfloat16
            return real(attention.spans_of([len(query)]) if lets_documents_mix else spans)(query, key, value)

        return attend

    monkeypatch.setattr("openllm.system.device.has_bf16", lambda _: True)
    monkeypatch.setattr(attention, "document_wise", faulty)
    assert "Some checks failed" in cli.fails("doctor", "--device", "cpu")
    failed = {check["name"]: check["detail"] for check in json.loads(cli.out)["checks"] if not check["ok"]}
    assert "bf16, document-wise attention: 6 steps and their evaluations match fp32 on the CPU" in failed
    assert "no kernel image" in failed["fp32: it runs without an error"]
    assert not any(name.startswith("fp32, ") for name in failed)


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True}, torch.float32),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, torch.bfloat16),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True}, torch.bfloat16),
        ({"cpu_name": "AMD EPYC"}, torch.float32),
    ],
)
def test_the_fastest_precision_follows_the_processor(monkeypatch, cpu, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert choose_dtype("fastest", torch.device("cpu")) == expected


def test_running_out_of_a_gpus_memory_outside_a_step_is_explained(cli, base, monkeypatch):
    def place(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("openllm.models.interface.LanguageModel.place", place)
    assert "The GPU ran out of memory" in cli.fails("generate", "--base", base, "--prompt", "The")


@pytest.mark.parametrize("is_recent", [True, False])
def test_an_apple_gpu_takes_bf16_from_macos_14_on(monkeypatch, is_recent):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: is_recent)
    assert choose_dtype("fastest", torch.device("mps")) == (torch.bfloat16 if is_recent else torch.float32)
