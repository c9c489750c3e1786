"""Whether a base suits the machine and the settings, as far as that is known without running it."""

from typing import Any

import torch

from openllm.messages import Message, UserError, wording
from openllm.models.configs import loading_device, loading_dtype
from openllm.models.interface import LanguageModel
from openllm.settings import DataSettings, ModelSettings, Settings
from openllm.settings.flags import as_flags
from openllm.system.device import LIBRARY_BYTES, free_memory_bytes, has_bf16
from openllm.tokenizers.interface import Tokenizer, no_chat_template

ROOM_FOR_WEIGHTS = 0.8  # of the memory; the rest is for an adapter and its activations


def check_room_to_load(
    stored_bytes: int, config: dict[str, Any], settings: ModelSettings, device: torch.device
) -> None:
    is_half = "16" in str(config.get("dtype") or config.get("torch_dtype"))
    count, free = stored_bytes // (2 if is_half else 4), free_memory_bytes(loading_device(settings, device))
    size = count * dtype.itemsize if (dtype := loading_dtype(settings, device)) else 0
    if size <= free or settings.quantize != "none":
        return
    cure, room = Message("Choose a smaller base."), ROOM_FOR_WEIGHTS * (free - LIBRARY_BYTES)
    if device.type == "cuda" and settings.precision != "fp32" and 2 * count < room:
        cure = Message("It would fit with {flags}.", flags=Message(" ".join(as_flags({"method": "lora"}))))
    elif has_bf16(device) and 2 * count < room:
        cure = Message("It would fit with --precision pure-bf16 --method lora.")
    elif count < room:
        cure = Message("It would fit with --method lora --quantize 4bit.")
    raise UserError(
        "The weights of {base} take {size}, and {free} of memory is free. {cure}",
        base=settings.base,
        size=wording.size(size),
        free=wording.size(max(free, 0)),
        cure=cure,
    )


def check_takes_images(model: LanguageModel | None, settings: Settings) -> None:
    if settings.image_column and not (model and model.takes_images):
        raise UserError(
            "{base} cannot read images. Choose a vision-language base, or drop --image-column.", base=settings.base
        )


def check_chat_template(tokenizer: Tokenizer, settings: DataSettings) -> None:
    if settings.chat_template and not tokenizer.has_chat_template:
        raise no_chat_template()
