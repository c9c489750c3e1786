"""LoRA through `peft`, which changes a model's layers in place: the model is then called as before."""

import os
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from openllm.hub.model_files import ModelFiles
from openllm.messages import Message, UserError, first_line
from openllm.models.interface import LanguageModel
from openllm.models.native.gpt_model import NativeGpt
from openllm.settings import ModelSettings
from openllm.system.device import check_room_to_train

PREFIX = "base_model.model."
# GPT-2's adapters are the same on its Conv1D and on our Linear; peft corrects this flag for either.
warnings.filterwarnings("ignore", message="fan_in_fan_out is set")
warnings.filterwarnings("ignore", message=".*a tied layer is part of the adapter")  # which `wrap` refuses


@dataclass
class Lora:
    model: LanguageModel
    wrapped: Any  # peft's handle

    def merge(self) -> None:
        self.wrapped.merge_and_unload()
        self.model.adapter = None

    def save(self, folder: Path) -> None:
        model, wrapped = self.model, self.wrapped
        state = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        for name, parameter in model.network.named_parameters():
            if parameter.requires_grad and ".default" not in name:
                state[PREFIX + name] = parameter
        tensors = {name: tensor.detach().cpu().clone() for name, tensor in state.items()}
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        config, name = wrapped.peft_config["default"], model.origin.name
        config.base_model_name_or_path, config.revision = (name, None) if os.path.isabs(name) else name.split("@")
        config.task_type = "CAUSAL_LM" if model.decoder_start is None else "SEQ_2_SEQ_LM"
        config.fan_in_fan_out = config.fan_in_fan_out or isinstance(model, NativeGpt)
        config.inference_mode = True
        config.save_pretrained(folder)
        model.tokenizer.save(folder, model.context)


def linear_names(model: LanguageModel) -> list[str]:
    linear = ((name, it) for name, it in model.network.named_modules() if isinstance(it, nn.Linear | Conv1D))
    return sorted({name.rpartition(".")[2] for name, module in linear if module is not model.head()})


def wrap(model: LanguageModel, config: Any) -> Lora:
    # With a task type, peft would expect a transformers model; `save` writes the type for those who load it.
    config.task_type, config.base_model_name_or_path, config.inference_mode = None, None, False
    ends = model.embedding(), model.head()
    try:
        wrapped = peft.get_peft_model(model.network, config)
    except ValueError as error:
        layers = ", ".join(linear_names(model))
        raise UserError(
            "The adapter does not fit this base ({reason}). Its layers are {layers}.",
            reason=first_line(error),
            layers=layers,
        ) from None
    if ends[0].weight is ends[1].weight and ends != (model.embedding(), model.head()):
        raise UserError(
            "This base's embedding and output layer share their weights, so an adapter on either would merge into "
            "another model than the one trained. Adapt other layers, and use --lora-embeddings."
        )
    model.adapter = lora = Lora(model, wrapped)
    return lora


def create(model: LanguageModel, settings: ModelSettings) -> Lora:
    names = [name for name, _ in model.network.named_modules()]
    for target in settings.lora_targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise UserError(
                "The base has no module {target!r}. Choose --lora-targets from {names}.",
                target=target,
                names=", ".join(linear_names(model)),
            )
    targets = list(settings.lora_targets) or linear_names(model)
    layers = [it for name, it in model.network.named_modules() if name.endswith(tuple(targets))]
    sides = sum(it.in_features + it.out_features for it in layers if isinstance(it, nn.Linear))
    check_room_to_train(
        settings.lora_rank * sides,
        Message("A rank of {lora_rank:,}", lora_rank=settings.lora_rank),
        Message("Lower --lora-rank."),
    )
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
    )
    return wrap(model, config)


def attach(model: LanguageModel, adapter: ModelFiles) -> Lora:
    """Put a stored adapter on the model, ready to be trained further or merged."""
    config = adapter.json("adapter_config.json")
    if config.get("peft_type") != "LORA" or not adapter.first("adapter_model.safetensors", "adapter_model.bin"):
        raise UserError("{name} is not a LoRA adapter. Give a LoRA run's model folder, or its repo.", name=adapter.name)
    folder = str(adapter.fetch("adapter_config.json"))
    lora = wrap(model, peft.LoraConfig.from_pretrained(folder))
    try:
        weights = peft.load_peft_weights(folder, device="cpu")
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
        raise UserError(
            "The weights of {name} are damaged ({reason}). Get them again.", name=adapter.name, reason=first_line(error)
        ) from None
    try:
        result = peft.set_peft_model_state_dict(lora.wrapped, weights)
        if wrong := [*result.unexpected_keys, *(name for name in result.missing_keys if "lora_" in name)]:
            raise RuntimeError(wrong[0])
    except (RuntimeError, KeyError) as error:
        detail = str(error).strip().splitlines()[-1].strip()[:200]
        raise UserError(
            "{name} was made for another base ({detail}). Give the base that it names.",
            name=adapter.name,
            detail=detail,
        ) from None
    for name, parameter in model.network.named_parameters(remove_duplicate=False):
        if PREFIX + name in weights:  # embeddings that were trained with it
            parameter.requires_grad_()
    return lora
