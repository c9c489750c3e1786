"""Tests that run inside the simulated GPU's process, which test_devices.py starts."""

import gc
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from openllm.data.batching.packing import Example, Window
from openllm.data.batching.stream import Step
from openllm.evaluation import samples
from openllm.inference.loading import load_for_use
from openllm.inference.own_text import OwnTextSampler
from openllm.inference.sampling import rows_at_once
from openllm.models import load
from openllm.models.kernels import fused
from openllm.models.methods.assembly import assemble
from openllm.models.methods.new_tokens import adopt_tokenizer
from openllm.models.micro_batches import MicroBatches
from openllm.pipeline import resources
from openllm.runs import checkpoint
from openllm.runs.folder import Run
from openllm.settings import Batching, Settings
from openllm.system import device
from openllm.training.objectives.anchor import Anchored
from openllm.training.objectives.next_token import NextToken
from openllm.training.trainer import Trainer
from tests.support import fixtures, tiny_models
from tests.support.commands import curve, metrics
from tests.support.runs import before_step
from tests.support.simulated_gpu import GPU, KINDS, MEMORY, RULES
from tests.support.stand_in_kernels import liger  # noqa: F401

pytestmark = pytest.mark.usefixtures("brief_samples")


@pytest.fixture
def gpu(monkeypatch):
    """Changes the device."""

    def become(kind, **changes):
        gc.collect()
        monkeypatch.setattr(RULES, "kind", KINDS[kind]._replace(**changes))
        MEMORY.reserved = MEMORY.allocated
        device.gpu_memory_bytes.cache_clear()

    yield become
    device.gpu_memory_bytes.cache_clear()


@pytest.fixture
def short(notes_text, monkeypatch):
    """The flags of a run that samples next to nothing, since each of its operations is slow here."""
    monkeypatch.setattr("openllm.inference.own_text.HELD_OUT_LENGTH", 3)
    monkeypatch.setattr("openllm.evaluation.samples.SAMPLE_TOKENS", 1)
    monkeypatch.setattr("openllm.pipeline.baseline.first_windows", lambda *_: [])
    fixtures.write_rows(Path("notes.jsonl"), [text[:200] for text in notes_text[:20]])
    fixtures.write_rows(Path("held.jsonl"), [text[:50] for text in notes_text[20:22]])
    flags = ["--data", "notes.jsonl", "--eval-data", "held.jsonl", "--steps", 1, "--batch-size", 1, "--accumulation", 1]
    return [*flags, "--learning-rate", 1e-3, "--anchor", 0, "--seq-len", 64]


def small_base(family, **options):
    return tiny_models.save_model(family, **{"num_hidden_layers": 1, "head_dim": 16, "pad_token_id": None} | options)


def trainer_of(base, **values):
    settings = Settings(base=str(base), **values)
    model = assemble(load.load_base(settings, GPU), settings, {})
    if settings.gradient_checkpointing:
        model.recompute_activations()
    return Trainer(NextToken(model, settings, MicroBatches(64, 64)), settings), settings


def step_of(sequences, length=64):
    ids = np.random.default_rng(0).integers(4, 400, (sequences, length + 1))
    return Step([[Example((Window(row[:-1], row[1:]),))] for row in ids], sequences * length, 0)


def test_what_torch_has_cached_counts_as_free(gpu):
    gpu("ampere", memory=10**8)
    before = device.free_memory_bytes(GPU)
    held = torch.empty(10**7, device=GPU)
    assert device.free_memory_bytes(GPU) == before - held.nbytes
    del held
    assert torch.cuda.mem_get_info()[0] < before == device.free_memory_bytes(GPU)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(("kind", "dtype"), [("turing", torch.float16), ("ampere", torch.bfloat16)])
def test_a_base_that_will_not_train_is_read_onto_the_device_in_its_type(gpu, families, family, kind, dtype):
    gpu(kind)
    settings = Settings(base=str(families(family)))
    for model in (load.read_base(settings.but(method="lora"), GPU, ()), load_for_use(settings)):
        assert {(weight.device, weight.dtype) for weight in model.parameters()} == {(GPU, dtype)}
    trained = load.load_base(settings, GPU)
    assert {weight.dtype for weight in trained.parameters()} == {torch.float32}
    assert trained(lambda: trained.head()(trained.embedding().weight)).dtype == dtype


def test_4_bit_layers_compute_in_fp16_where_there_is_no_bf16(gpu):
    from openllm.models.pretrained import weight_options

    gpu("turing")
    options = weight_options(Settings(method="lora", quantize="4bit"), GPU)
    assert options["quantization_config"].bnb_4bit_compute_dtype == options["dtype"] == torch.float16


def test_an_adapter_in_use_is_not_rounded_into_its_base(families):
    adapter = tiny_models.save_adapter(families("llama"))
    assert load_for_use(Settings(base=str(adapter))).adapter


def test_a_frozen_base_in_fp16_can_grow(gpu):
    gpu("turing")
    settings = Settings(base=str(small_base("gemma2")), method="lora", add_layers=1)
    base = load.load_base(settings, GPU)
    adopt_tokenizer(base, SimpleNamespace(size=base.tokenizer.size + 30), [[5, 6]] * 30)
    trainer = Trainer(NextToken(model := assemble(base, settings, {}), settings, MicroBatches(64, 1)), settings)
    before = model.embedding().weight.clone()
    assert trainer.step(step_of(1), 1e-3)["loss"] > 0 and not torch.equal(model.embedding().weight, before)
    assert {weight.dtype for weight in model.parameters() if not weight.requires_grad} == {torch.float16}
    assert not model.network.use_kernels  # which it would fetch from the Hub


@pytest.mark.parametrize(("family", "method"), [("llama", "lora"), ("gemma2", "full")])
def test_a_base_that_overflows_fp16_trains_in_fp32(cli, gpu, short, family, method):
    gpu("turing")
    path = small_base(family) / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    for name in ("up_proj", "down_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"] *= 500
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    flags = [*short, "--base", "model", "--method", method]
    done = cli("train", *flags, "--output", "run")
    assert done["device"].endswith("fp32") and any("too large for fp16" in it for it in done["warnings"])
    cli("train", *flags, "--device", "cpu", "--output", "cpu")
    assert curve("run") == pytest.approx(curve("cpu"), abs=1e-3)
    assert "Use --precision auto" in cli.fails("train", *flags, "--precision", "fp16", "--output", "refused")
    assert not Path("refused/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("kind", "family", "values"),
    [
        ("turing", "llama", {}),
        ("turing", "qwen3", {"method": "lora"}),
        ("ampere", "llama", {"gradient_checkpointing": True}),
        ("ampere", "gemma2", {}),
    ],
)
def test_the_memory_estimate_errs_high(gpu, monkeypatch, kind, family, values):
    gpu(kind, memory=2 * 10**9)
    monkeypatch.setattr(resources, "GPU_SLACK", 0)
    monkeypatch.setattr("openllm.models.kernels.loss.GPU_SHARE", 0)  # a tiny vocabulary would take the most rows
    base = small_base(family, intermediate_size=352, num_hidden_layers=2)
    trainer, settings = trainer_of(base, **values)
    estimate = resources.fixed_bytes(trainer.model, settings) + 4 * resources.sequence_bytes(
        trainer.model, settings, 64
    )
    MEMORY.peak = before = MEMORY.allocated
    for _ in range(2):
        trainer.step(step_of(4), 1e-3)
    assert 1 <= estimate / (MEMORY.peak - before) <= 3


def test_a_base_that_does_not_fit_is_refused_with_a_setting_that_does(cli, gpu, short, monkeypatch):
    monkeypatch.setattr("openllm.models.suitability.LIBRARY_BYTES", 0)
    size = (tiny_models.save_model("llama") / "model.safetensors").stat().st_size
    gpu("turing")
    gpu("turing", memory=MEMORY.allocated + int(0.9 * size))
    assert "It would fit with --method lora." in cli.fails("train", *short, "--base", "model")


def test_sampling_and_scoring_take_batches_that_the_memory_allows(gpu, families):
    model, found = load_for_use(Settings(base=str(families("llama")))), []
    for free in (10**6, 10**8, 10**10):
        gpu("ampere", memory=MEMORY.allocated + free)
        found.append((rows_at_once(model, 20, 40), MicroBatches(64, 2).scored_at_once(model)))
    assert found[0][0] < found[1][0] < found[2][0] == 1024 and 2 == found[0][1] < found[1][1] < found[2][1]


@pytest.mark.parametrize("kind", ["turing", "ampere"])
def test_the_host_waits_once_in_a_step_with_the_update_already_queued(gpu, families, monkeypatch, kind):
    gpu(kind)
    trainer, _ = trainer_of(families("llama"))
    trainer.micro_batches.sequences = 1
    trainer.step(step_of(2), 1e-3)
    trainer.optimizer.inner.register_step_post_hook(lambda *_: RULES.waits.append("the update is queued"))
    RULES.waits.clear()
    trainer.step(step_of(2), 1e-3)
    assert RULES.waits == ["the update is queued", "event"]


def test_a_run_uses_the_kernels_that_agree_and_never_one_that_does_not(cli, short, liger):  # noqa: F811
    flags = [*short, "--base", small_base("qwen3")]
    liger.break_backward(fused.GATE)
    done = cli("train", *flags, "--output", "run")
    [warning] = [it for it in done["warnings"] if "kernel" in it]
    assert "SwiGLU of liger_kernel failed its check" in warning
    assert set(liger.used) == {"RMSNorm", "RoPE", "cross-entropy"}
    liger.used.clear()
    cli("train", *flags, "--device", "cpu", "--output", "cpu")
    assert not liger.used and curve("run") == pytest.approx(curve("cpu"), abs=0.02)


def test_a_checkpoint_is_sealed_beside_the_next_step_and_holds_its_own(cli, short, monkeypatch):
    has_stepped, digests = threading.Event(), checkpoint.digests_in

    def slowly(folder):
        assert has_stepped.wait(600)
        return digests(folder)

    monkeypatch.setattr(checkpoint, "digests_in", slowly)
    before_step(monkeypatch, 1, has_stepped.set)
    cli("train", *short, "--base", small_base("llama"), "--steps", 2, "--save-every", 1, "--output", "run")
    folder = Path("run/checkpoints/step-00000002")
    assert not checkpoint.damaged_file(folder) and metrics(folder) == metrics("run")
    assert Run("run").log_path.read_text().count("Saved checkpoint") == 2


def test_the_anchor_samples_in_batches_that_fill_the_device_and_never_makes_a_step_wait(monkeypatch):
    trainer, settings = trainer_of(small_base("llama"))
    rows, batching = [], Batching(64, 64, 2, 2)

    def sample(_, prompts, most, *__):
        rows.append(len(prompts))
        return [[5] * most] * len(prompts)

    monkeypatch.setattr(OwnTextSampler, "_sample", sample)
    anchored = Anchored(trainer.objective, 1, OwnTextSampler(trainer.model, settings), has_room_for_head=True)
    pool = anchored.sample_pool(batching, 100_000)
    assert rows[0] >= 512 and 90_000 <= sum(1 + it.count for it in pool) <= 110_000
    anchored.take_pool(pool[:2], batching)
    (trainer := Trainer(anchored, settings)).step(step_of(1), 1e-3)
    RULES.waits.clear()
    trainer.step(step_of(1), 1e-3)
    assert RULES.waits == ["event"]


def test_a_merged_model_is_scored_on_the_device(cli, short, monkeypatch):
    seen, real = [], samples.continuations
    monkeypatch.setattr(samples, "continuations", lambda model, *rest: seen.append(model.device) or real(model, *rest))
    cli("train", *short, "--base", small_base("llama"), "--method", "lora", "--merge", "--output", "run")
    assert seen == [GPU, GPU]
    assert {it.dtype for it in safetensors.torch.load_file("run/model/model.safetensors").values()} == {torch.float32}
