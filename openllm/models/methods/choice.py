"""Which weights a run trains, and the noise that it trains under."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from openllm.hub.model_files import locate
from openllm.messages import UserError
from openllm.models.interface import LanguageModel
from openllm.settings import ModelSettings


def apply_method(model: LanguageModel, settings: ModelSettings) -> None:
    """Leaves `requires_grad` on the weights to train."""
    if settings.method == "freeze":
        trained = named_modules(model, settings.train_modules) or last_layers(model, settings.train_layers)
        model.requires_grad_(False)
        for module in trained:
            module.requires_grad_()
    if settings.method == "lora":
        from openllm.models.methods import adapters

        torch.manual_seed(settings.seed)
        if settings.adapter:
            adapters.attach(model, locate(settings.adapter))
        else:
            adapters.create(model, settings)
    if model.origin.added_tokens or (settings.method == "lora" and settings.lora_embeddings):
        model.embedding().requires_grad_()
        model.head().requires_grad_()


def trained_weights(model: LanguageModel) -> dict[str, nn.Parameter]:
    named = (*model.network.named_parameters(), *model.heads.named_parameters(prefix="heads"))
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def last_layers(model: LanguageModel, count: int) -> list[nn.Module]:
    layers = model.layers()
    if count > len(layers):
        raise UserError("The base has {count} layers. Lower --train-layers, or use --method full.", count=len(layers))
    return layers[-count:]


def named_modules(model: LanguageModel, wanted: tuple[str, ...]) -> list[nn.Module]:
    modules = {name: it for name, it in model.network.named_modules() if name and list(it.parameters())}
    found = []
    for target in wanted:
        if not (matches := [module for name, module in modules.items() if f".{name}".endswith(f".{target}")]):
            names = sorted({last for name in modules if not (last := name.rpartition(".")[2]).isdigit()})
            raise UserError(
                "The base has no module {target!r}. Choose --train-modules from {names}.",
                target=target,
                names=", ".join(names),
            )
        found += matches
    return found


def add_embedding_noise(model: LanguageModel, alpha: float, length: int) -> None:
    """NEFTune. The scale follows the sequence length, so that it does not depend on how a step is split."""

    def add_noise(module: nn.Module, _: Any, embedded: Tensor) -> Tensor:
        bound = alpha / math.sqrt(length * embedded.shape[-1])
        return embedded + torch.empty_like(embedded).uniform_(-bound, bound) if module.training else embedded

    for module in model.modules():  # a text-to-text model looks its tokens up in two places
        if isinstance(module, nn.Embedding) and module.weight is model.embedding().weight:
            module.register_forward_hook(add_noise)
