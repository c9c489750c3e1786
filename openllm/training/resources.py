"""Whether the memory and the disk will last, checked before step 1."""

import shutil
from pathlib import Path

from openllm.messages import UserError, warn, wording
from openllm.models.interface import ACTIVATIONS_PER_LAYER, LanguageModel
from openllm.models.kernels.loss import CPU_ROWS
from openllm.models.methods.choice import trained_weights
from openllm.models.passes import Passes
from openllm.runs.checkpoint import RECENT_KEPT
from openllm.settings import OptimizerSettings, Settings
from openllm.system import cluster
from openllm.system.device import free_memory_bytes
from openllm.training.optimizers.interface import Optimizer, make_optimizer

# On a CPU a pass gains no speed beyond the larger of these, and only takes more memory.
CPU_PASS_TOKENS, CPU_PASS_NUMBERS = 1024, 2**19


def trained_bytes(model: LanguageModel) -> int:
    return sum(weight.nbytes for weight in trained_weights(model).values())


def optimizer_of(model: LanguageModel, settings: OptimizerSettings) -> Optimizer:
    """To ask it what it will need."""
    return make_optimizer(trained_weights(model), settings)


def fitting_passes(model: LanguageModel, settings: Settings, length: int) -> Passes:
    """Estimated, since a CPU that runs out of memory kills without warning, and a cluster cannot redo a step."""
    (vocabulary, width), device, optimizer = model.embedding().weight.shape, model.device, optimizer_of(model, settings)
    fixed = optimizer.gradient_bytes() + optimizer.state_bytes() + 4 * CPU_ROWS * vocabulary
    fixed //= cluster.size() if settings.parallel == "fsdp" else 1
    layers = len(model.layers())
    per_token = layers + ACTIVATIONS_PER_LAYER if settings.gradient_checkpointing else layers * ACTIVATIONS_PER_LAYER
    per_sequence = model.precision.itemsize * width * per_token * length
    free = free_memory_bytes(device)
    if (needed := fixed + per_sequence) > free:
        raise UserError(
            "This run needs about {needed} more memory, and {free} is free. Lower --seq-len, or use "
            "--gradient-checkpointing, --optimizer adafactor, --method lora or a smaller base.",
            needed=wording.size(needed),
            free=wording.size(max(free, 0)),
        )
    wanted = settings.batch_size
    if device.type == "cpu":
        tokens = max(CPU_PASS_TOKENS, CPU_PASS_NUMBERS // width)
        if settings.method == "lora" and not settings.is_as_first_release:  # whose gradients cost nothing to add up
            tokens //= 2
        wanted = min(wanted, max(1, tokens // length))
    size = min(cluster.from_all(min(wanted, (free - fixed) // per_sequence)))
    if size < wanted:
        warn(
            "To fit in memory, each pass has {size} sequences, not {wanted}. The update is the same.",
            size=size,
            wanted=wanted,
        )
    return Passes(length, size)


def fitting_window(model: LanguageModel, settings: OptimizerSettings, trained: int) -> int:
    """The longest window that an evaluation can score beside the optimizer's state, and at least the trained one."""
    free = free_memory_bytes(model.device) - optimizer_of(model, settings).state_bytes()
    length = model.longest_evaluated
    while length > trained and model.scoring_bytes(length) > free:
        length = max(length // 2, trained)
    if (length := min(cluster.from_all(length))) < model.longest_evaluated:
        warn("To fit in memory, held-out text is scored in windows of {length:,} tokens.", length=length)
    return length


def check_disk(folder: Path, model: LanguageModel, settings: Settings) -> None:
    one_checkpoint = 2 * trained_bytes(model) + optimizer_of(model, settings).state_bytes()
    saves = settings.steps // min(settings.save_every, settings.eval_every) + 1
    exported = 2 * sum(weight.nbytes for weight in model.parameters())
    held = sum(path.stat().st_size for path in folder.glob("checkpoints/step-*/*"))
    needed, free = min(saves, RECENT_KEPT + 2) * one_checkpoint + exported - held, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            "The checkpoints and the model need about {needed} of disk, and {free} is free. Free some space, choose "
            "another --output, or use --method lora.",
            needed=wording.size(needed),
            free=wording.size(free),
        )
