"""Learning facts with little harm to the rest, as model editing does (Meng et al., 2023).

An MLP's output matrix maps features to what is recalled, so only those matrices train. Their inputs are whitened by
how they vary on the base's own text. A step then changes what the rare features of a fact recall, and spares the
features that all text has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from openllm.models.interface import LanguageModel
from openllm.models.kernels.matmul import matmul

OUTPUT_NAMES = ("down_proj", "output_linear", "w2")
FROZEN_SHARE = 1 / 3  # of the layers, from the first; the backward pass stops above them
WIDEST = 5000  # features, beyond which whitening costs more than the step itself
DAMPING = 0.3  # of a usual feature's variance
OUTLIER = 8  # times the usual norm, as a first token has; in bf16 it would drown all the others


def editable(model: LanguageModel) -> list[nn.Linear]:
    """Empty if the base has no plain, narrow MLPs."""
    layers = model.layers()[int(FROZEN_SHARE * len(model.layers())) :]
    found = [it for layer in layers for name, it in layer.named_modules() if name.rpartition(".")[2] in OUTPUT_NAMES]
    is_plain = len(found) == len(layers) and all(isinstance(it, nn.Linear) and it.in_features <= WIDEST for it in found)
    return [it for it in found if isinstance(it, nn.Linear)] if is_plain else []


def train_by_editing(model: LanguageModel) -> None:
    modules = editable(model)
    model.requires_grad_(False)
    for module in modules:
        vars(module.weight.requires_grad_())["whitener"] = None  # until it has been measured


def is_edited(weight: Tensor) -> bool:
    return "whitener" in vars(weight)


@contextmanager
def measuring_inputs(model: LanguageModel) -> Iterator[None]:
    """What the model reads within this gives each edited matrix its whitener. Each keeps its weights of now, too."""
    modules: list[Any] = [it for it in model.modules() if isinstance(it, nn.Linear) and is_edited(it.weight)]
    moments = {it: it.weight.new_zeros(it.in_features, it.in_features, dtype=torch.float32) for it in modules}

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].flatten(0, -2)
        norms = features.norm(dim=1)
        is_outlier = norms > OUTLIER * norms.median()
        with torch.autocast(features.device.type, enabled=False):
            for part in (features[~is_outlier].to(product_type(model)), features[is_outlier].float()):
                moments[module] += matmul(part.T.contiguous(), part)

    hooks = [module.register_forward_pre_hook(note) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
    for module in modules:
        module.weight.whitener = whitener_of(moments.pop(module)).to(module.weight.device, product_type(model))
        module.weight.unedited = module.weight.detach().clone()


def product_type(model: LanguageModel) -> torch.dtype:
    return torch.bfloat16 if model.precision == torch.bfloat16 else torch.float32


def whitener_of(moment: Tensor) -> Tensor:
    """The inverse of the damped covariance's Cholesky factor."""
    moment = (moment.cpu() if moment.is_mps else moment).double()
    moment /= moment.diagonal().median().clamp(min=1e-30)
    identity, damping = torch.eye(len(moment), device=moment.device), DAMPING
    # Rounding can leave the matrix slightly indefinite, and more damping mends that.
    while (factor := torch.linalg.cholesky_ex(moment.nan_to_num() + damping * identity)).info:
        damping *= 2
    return torch.linalg.solve_triangular(factor.L.float(), identity, upper=False).contiguous()
