"""Checking this machine with tiny real runs, against the same runs in fp32 on the CPU."""

import json
import logging
import math
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import openllm
from openllm.config import Settings
from openllm.errors import explain, first_line
from openllm.generate import Sampling, new_tokens
from openllm.models import attention, device
from openllm.models.load import load_base
from openllm.run import Record, Run
from openllm.training import trials
from openllm.training.prepare import prepare
from openllm.training.resume import resume
from openllm.training.start import start

log = logging.getLogger(__name__)
STEPS = 6
# A constant rate, so that a run which is lengthened takes the steps of one that was long from the start.
TINY = Settings(
    base="scratch",
    data=("sample",),
    max_documents=300,
    vocab_size=400,
    depth=2,
    heads=2,
    context=64,
    steps=STEPS,
    batch_size=4,
    accumulation=1,
    learning_rate=3e-3,
    schedule="constant",
    warmup_steps=0,
    eval_every=STEPS // 2,
    eval_tokens=500,
)
TIMED = Settings(base="scratch", data=("sample",), vocab_size=4000, accumulation=1)
HEAD_SIZES = (16, 12)  # FlashAttention takes the first and refuses the second
TOLERANCES = {"fp32": 0.005, "bf16": 0.05, "fp16": 0.01}  # fp32 on CUDA is TF32
LIBRARIES = ("torch", "transformers", "peft", "huggingface_hub")


def doctor(device_name: str) -> dict[str, Any]:
    chosen, checks = device.choose_device(device_name), []
    if device_name == "auto" and (fault := device.cuda_fault()):
        checks.append({"name": "torch can use the GPU", "ok": False, "detail": fault})
    with tempfile.TemporaryDirectory() as folder:
        for precision, kernel, head_size in paths_of(chosen):
            log.info(f"Checking {precision} with {kernel} attention.")
            settings = TINY.but(width=2 * head_size, device=str(chosen), precision=precision)
            with quietly():
                checks += [
                    check | {"name": f"{precision}, {kernel} attention: {check['name']}"}
                    for check in attempted(check_run(settings, Path(folder, precision, kernel)))
                ]
    speeds = {}
    for precision in precisions_of(chosen):
        log.info(f"Timing {precision}.")
        with quietly():
            for check in attempted(check_speed(TIMED.but(device=str(chosen), precision=precision))):
                speeds[precision] = check.pop("tokens_per_second", None)
                checks.append(check | {"name": f"{precision}: {check['name']}"})
    return {
        "device": device.describe(chosen, device.choose_dtype("auto", chosen)),
        "ok": all(check["ok"] for check in checks),
        "checks": checks,
        "tokens_per_second": speeds,
        "versions": versions(),
    }


def precisions_of(chosen: torch.device) -> list[str]:
    usable = {"fp32": True, "bf16": device.has_bf16(chosen), "fp16": chosen.type == "cuda"}
    return [precision for precision, is_usable in usable.items() if is_usable]


def paths_of(chosen: torch.device) -> Iterator[tuple[str, str, int]]:
    """Each precision with each attention kernel, and a head size that leads to that kernel."""
    for precision in precisions_of(chosen):
        with device.autocast(chosen, device.DTYPES[precision]):
            kernels = {attention.kernel_for(chosen, size, dropout=0): size for size in HEAD_SIZES}
        yield from ((precision, kernel, size) for kernel, size in kernels.items())


def check_run(settings: Settings, folder: Path) -> Iterator[dict[str, Any]]:
    tolerance = TOLERANCES[settings.precision]
    on_cpu = start(settings.but(device="cpu", precision="fp32", output=str(folder / "cpu")))
    unbroken = start(settings.but(output=str(folder / "unbroken")))
    yield compared(f"{STEPS} steps and their evaluations match fp32 on the CPU", unbroken, on_cpu, tolerance)

    start(settings.but(steps=STEPS // 2, output=str(folder / "resumed")))
    resumed = resume(str(folder / "resumed"), None, {"steps": STEPS})
    exact = settings.device == "cpu"  # a GPU sums in no fixed order
    yield compared("a saved run resumes as an unbroken one goes on", resumed, unbroken, 0 if exact else tolerance)

    model = load_base(Settings(base=str(folder / "unbroken")))
    prompt, sampling = [model.tokenizer.bos], Sampling(max_new_tokens=8, temperature=1)
    expected = list(new_tokens(model, prompt, sampling))
    found = list(new_tokens(model.place(torch.device(settings.device)), prompt, sampling))
    yield {"name": "the saved model samples as on the CPU", "ok": found == expected, "detail": f"tokens {found}"}


def compared(name: str, run: Run | None, other: Run | None, tolerance: float) -> dict[str, Any]:
    gaps = [abs(ours - theirs) for ours, theirs in zip(figures_of(run), figures_of(other), strict=True)]
    detail = f"losses and log gradient norms differ by {max(gaps):.2g}; {tolerance:g} is allowed"
    return {"name": name, "ok": all(gap <= tolerance for gap in gaps), "detail": detail}


def figures_of(run: Run | None) -> Iterator[float]:
    """A wrong kernel shows in the gradient long before it shows in the loss. A skipped step has neither."""
    assert run
    for line in map(json.loads, run.metrics_path.read_text().splitlines()):
        if "eval_loss" in line:
            yield line["eval_loss"]
        else:
            yield line["loss"] or math.inf
            yield math.log(line["grad_norm"] or math.inf)


def check_speed(settings: Settings) -> Iterator[dict[str, Any]]:
    parts = prepare(settings.but(batch_size=2 if settings.device == "cpu" else 32), Record())
    speed = round(parts.batches.next_step().tokens / trials.seconds_per_step(parts.learner, parts.batches))
    weights = sum(weight.numel() for weight in parts.learner.model.parameters())
    name = f"a model of {weights / 1e6:.0f} million weights trains"
    yield {"name": name, "ok": True, "detail": f"{speed:,} tokens/s", "tokens_per_second": speed}


def attempted(checks: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A crash is a finding too, and must not hide the other checks."""
    try:
        yield from checks
    except Exception as error:
        detail = explain(error) or f"{type(error).__name__}: {first_line(error)}"
        yield {"name": "it runs without an error", "ok": False, "detail": detail}


@contextmanager
def quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def versions() -> dict[str, str]:
    installed = {found.name.replace("-", "_"): found.version for found in metadata.distributions()}
    return {
        "openllm-space": openllm.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": str(torch.cpu.get_capabilities().get("cpu_name", platform.machine())),
        **{name: installed[name] for name in LIBRARIES if name in installed},
    }
