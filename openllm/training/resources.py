"""Whether the memory and the disk will last, checked before step 1."""

import shutil
from pathlib import Path

import torch

from openllm.messages import UserError, warn, wording
from openllm.models.interface import ACTIVATIONS_PER_LAYER, LanguageModel
from openllm.models.kernels.loss import CPU_ROWS
from openllm.models.methods.choice import trained_weights
from openllm.runs.checkpoint import KEPT
from openllm.settings.asked import Settings
from openllm.system import cluster
from openllm.system.device import choose_dtype, free_memory_bytes

# On a CPU a pass gains no speed beyond the larger of these, and only takes more memory.
CPU_PASS_TOKENS, CPU_PASS_NUMBERS = 1024, 2**19


def trained_bytes(model: LanguageModel) -> int:
    return sum(weight.nbytes for weight in trained_weights(model).values())


def state_copies(settings: Settings) -> int:
    """How many tensors of a weight's size the optimizer keeps."""
    return 2 if settings.optimizer == "adamw" else 0


def fitting_pass_size(model: LanguageModel, settings: Settings, device: torch.device) -> int:
    """Estimated, since a CPU that runs out of memory kills without warning, and a cluster cannot redo a step."""
    vocabulary, width = model.embedding().weight.shape
    fixed = trained_bytes(model) * (1 + state_copies(settings)) + 4 * CPU_ROWS * vocabulary
    fixed //= cluster.size() if settings.parallel == "fsdp" else 1
    layers, length = len(model.layers()), settings.seq_len or 1
    per_token = layers + ACTIVATIONS_PER_LAYER if settings.gradient_checkpointing else layers * ACTIVATIONS_PER_LAYER
    per_sequence = choose_dtype(settings.precision, device).itemsize * width * per_token * length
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
        wanted = min(wanted, max(1, max(CPU_PASS_TOKENS, CPU_PASS_NUMBERS // width) // length))
    size = min(cluster.from_all(min(wanted, (free - fixed) // per_sequence)))
    if size < wanted:
        warn(
            "To fit in memory, each pass has {size} sequences, not {wanted}. The update is the same.",
            size=size,
            wanted=wanted,
        )
    return size


def fitting_window(model: LanguageModel, settings: Settings, device: torch.device) -> int:
    """The longest window that an evaluation can score beside the optimizer's state."""
    free = free_memory_bytes(device) - trained_bytes(model) * state_copies(settings)
    length, trained = model.longest_evaluated, settings.seq_len or 0
    while length > trained and model.scoring_bytes(length) > free:
        length = max(length // 2, trained)
    if (length := min(cluster.from_all(length))) < model.longest_evaluated:
        warn("To fit in memory, held-out text is scored in windows of {length:,} tokens.", length=length)
    return length


def check_disk(folder: Path, model: LanguageModel, settings: Settings) -> None:
    one_checkpoint = trained_bytes(model) * (2 + state_copies(settings))
    saves = settings.steps // min(settings.save_every, settings.eval_every) + 1
    exported = 2 * sum(weight.nbytes for weight in model.parameters())
    held = sum(path.stat().st_size for path in folder.glob("checkpoints/step-*/*"))
    needed, free = min(saves, KEPT + 2) * one_checkpoint + exported - held, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            "The checkpoints and the model need about {needed} of disk, and {free} is free. Free some space, choose "
            "another --output, or use --method lora.",
            needed=wording.size(needed),
            free=wording.size(free),
        )
