"""The model as others load it."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from openllm.config import Settings
from openllm.errors import UserError
from openllm.models.interface import LanguageModel
from openllm.models.load import load_base
from openllm.models.locate import LINEAGE_FILE, locate
from openllm.models.methods import trained_weights
from openllm.storage import atomic_folder, write_versioned


def stays_adapter(model: LanguageModel, settings: Settings) -> bool:
    return settings.method == "lora" and not settings.merge and model.origin.takes_adapters


@torch.no_grad()
def load_trained(model: LanguageModel, path: Path) -> None:
    with safetensors.safe_open(path, "pt") as stored:
        for name, weight in trained_weights(model).items():
            weight.copy_(stored.get_tensor(name))


def write_model(folder: Path, model: LanguageModel, adapter: Any, steps: int) -> None:
    """With `adapter`, that alone; else the whole model."""
    if adapter:
        from openllm.models import adapters

        adapters.save(model, adapter, folder)
    else:
        model.save(folder, steps)
    write_versioned(folder / LINEAGE_FILE, {"family": model.origin.family, "steps": steps})


def merge(settings: Settings, adapter_names: list[str], output: Path) -> None:
    """Fold adapters into the base, in order."""
    from huggingface_hub import metadata_save

    from openllm.models import adapters

    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is not an empty folder, and would be replaced. Choose another --output.")
    model = load_base(settings)
    steps = model.origin.steps
    for adapter in map(locate, adapter_names):
        adapters.attach(model, adapter).merge_and_unload()
        steps += max(0, adapter.lineage().get("steps", 0) - model.origin.steps)
    with atomic_folder(output.resolve()) as draft:
        write_model(draft, model, None, steps)
        if model.origin.licence:
            metadata_save(draft / "README.md", model.origin.licence)
