"""The model as others load it."""

import importlib.util
import tempfile
from pathlib import Path

import torch

from openllm.hub.model_files import LINEAGE, LINEAGE_FILE, locate
from openllm.messages import Message, UserError, first_line
from openllm.models import classifier
from openllm.models.interface import LanguageModel
from openllm.models.load import load_base
from openllm.settings import ModelSettings
from openllm.system.device import check_room_to_train
from openllm.system.storage import atomic_folder, check_is_empty, write_files

LARGEST_REHEARSED = 2 * 10**8  # weights


def stays_adapter(model: LanguageModel, settings: ModelSettings) -> bool:
    changes_base = settings.add_tokens or settings.add_layers or settings.folded_adapters or settings.train_vision
    return settings.method == "lora" and not (settings.merge or changes_base) and model.origin.takes_adapters


def check_storable(model: LanguageModel, stays_adapter: bool) -> None:
    if model.origin.is_stored_quantized and not (stays_adapter and model.network.hf_quantizer.is_trainable):
        raise UserError(
            "The weights of {name} are stored quantized, so they can be neither trained nor merged into. Give the "
            "base that they were made from, or use --method lora without --merge on a bitsandbytes base.",
            name=model.origin.name,
        )


def rehearse(model: LanguageModel, settings: ModelSettings) -> None:
    """Export the base, so that whatever would fail after the last step fails before the first."""
    is_adapter = stays_adapter(model, settings)
    check_storable(model, is_adapter)
    size = sum(weight.numel() for weight in model.parameters())
    if settings.method == "lora" and needs_reloading(model) and not is_adapter:
        check_room_to_train(
            size, Message("Merging the adapter in full precision"), Message("Drop --merge, to keep the adapter apart.")
        )
    # Our own way of writing weights cannot fail, and a large model's are written as a small one's are.
    tries_weights = (
        hasattr(model.network, "save_pretrained") and size < LARGEST_REHEARSED and not needs_reloading(model)
    )
    with tempfile.TemporaryDirectory() as draft:
        try:
            model.save(Path(draft), steps=0, with_weights=tries_weights)
        except (ValueError, TypeError, RuntimeError, NotImplementedError) as error:
            raise UserError(
                "{name} loads, but cannot be saved again ({reason}). Choose another base.",
                name=model.origin.name,
                reason=first_line(error),
            ) from error
    if not importlib.util.find_spec("matplotlib"):  # for the card; importing it takes a second
        raise ModuleNotFoundError(name="matplotlib")


def needs_reloading(model: LanguageModel) -> bool:
    """Whether the base is held in fewer bits than a merged adapter needs to survive."""
    return any(weight.dtype != torch.float32 for weight in model.parameters())


def write_model(folder: Path, model: LanguageModel, steps: int) -> None:
    """An adapter alone, if the model has one."""
    write_files(folder, model.origin.licence_files)
    if model.adapter:
        model.adapter.save(folder)
    else:
        model.save(folder, steps)
    if classifier.HEAD in model.heads:
        classifier.turn_into_classifier(folder, model)
    LINEAGE.write(folder / LINEAGE_FILE, {"family": model.origin.family, "steps": steps, "chain": model.origin.chain})


def merge(settings: ModelSettings, adapter_names: list[str], output: Path) -> None:
    """Fold adapters into the base, in order."""
    from huggingface_hub import metadata_save

    from openllm.models.methods import adapters

    check_is_empty(output)
    model = load_base(settings, adapters=adapter_names)
    check_storable(model, stays_adapter=False)
    steps = model.origin.steps
    for adapter in map(locate, adapter_names):
        adapters.attach(model, adapter).merge()
        steps += max(0, adapter.lineage().get("steps", 0) - model.origin.steps)
    with atomic_folder(output.resolve()) as draft:
        write_model(draft, model, steps)
        if model.origin.licence:
            metadata_save(draft / "README.md", model.origin.licence)
