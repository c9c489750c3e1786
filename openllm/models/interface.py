"""What the loop, the evaluation and the export may ask of a model, whatever its kind."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from openllm.data.windows import IGNORED, Encoder, Sequence
from openllm.hub.model_files import Licence
from openllm.models import companions
from openllm.models.kernels.loss import fused_loss, fused_token_scores, token_scores
from openllm.system.device import to_device
from openllm.system.storage import Files, write_files
from openllm.tokenizers.interface import Tokenizer

ACTIVATIONS_PER_LAYER = 20  # numbers that a layer computes, per token and unit of width
LONGEST_EVALUATED = 8192  # tokens in one window, for bases whose context would not fit in memory


@dataclass
class Origin:
    """Where a model came from."""

    name: str  # an absolute path, a Hub name with its commit, scratch or demo
    family: str  # how `--push-to auto` begins
    steps: int = 0
    licence: Licence = field(default_factory=dict)
    # Whether transformers loads this very model under `name`, so that an adapter alone can stand for the result.
    takes_adapters: bool = False
    added_tokens: int = 0
    licence_files: Files = field(default_factory=dict)
    model_files: Files = field(default_factory=dict)  # of a transformers base: its configs, and any code of its own
    is_ours: bool = False  # a result of this program
    is_stored_quantized: bool = False


class LanguageModel(nn.Module, ABC):
    def __init__(self, network: Any, tokenizer: Tokenizer, origin: Origin, context: int) -> None:
        super().__init__()
        self.network, self.tokenizer, self.origin, self.context = network, tokenizer, origin, context
        self.decoder_start: int | None = None  # set for a text-to-text model
        self.packs = True  # whether documents share a sequence without seeing each other
        self.may_skip_weights = False  # in a pass, as a mixture of experts does
        self.in_place = False
        self.longest_evaluated = min(context, LONGEST_EVALUATED)

    @abstractmethod
    def states(self, sequences: list[Sequence]) -> Tensor:
        """A row for each input token, in order: what the output layer reads if `fuses()`, else its logits."""

    @abstractmethod
    def next_logits(self, ids: list[int], cache: dict[str, Any], source: list[int] | None) -> Tensor:
        """The logits after `ids`. From call to call with one `cache`, `ids` grows by one token."""

    @abstractmethod
    def embedding(self) -> nn.Embedding: ...

    @abstractmethod
    def head(self) -> nn.Linear: ...

    @abstractmethod
    def layers(self) -> list[nn.Module]: ...

    @abstractmethod
    def recompute_activations(self) -> None: ...

    @abstractmethod
    def save_weights(self, folder: Path, steps: int) -> None: ...

    @abstractmethod
    def config_changes(self, steps: int) -> dict[str, Any]:
        """How this model's config.json differs from its base's."""

    def save(self, folder: Path, steps: int, with_weights: bool = True) -> None:
        """Write the model and its tokenizer as others load them."""
        if with_weights:
            self.save_weights(folder, steps)
        write_files(folder, self.origin.model_files)
        companions.amend_config(folder, self.config_changes(steps))
        companions.amend_generation_config(folder, [self.tokenizer.eos], self.origin.is_ours)
        self.tokenizer.save(folder, self.context)

    def fuses(self) -> bool:
        return isinstance(self.head(), nn.Linear) and self.head().weight.is_floating_point()

    def scoring_bytes(self, length: int) -> int:
        """About how much memory it takes to score one window: a layer's activations, and any whole logits."""
        vocabulary, width = self.embedding().weight.shape
        return 4 * length * (ACTIVATIONS_PER_LAYER * width + (0 if self.fuses() else 3 * vocabulary))

    def place(self, device: torch.device) -> Self:
        is_quantized = getattr(self.network, "is_quantized", False)  # and so was loaded straight onto the device
        return self if is_quantized else self.to(device)

    def compile_layers(self) -> None:
        for layer in self.layers():
            layer.compile(dynamic=True)

    def accumulate_in_place(self) -> None:
        """Add the output layer's and the embedding's gradients straight into `.grad`. Not for use under DDP."""
        self.in_place = True
        if self.fuses() and self.embedding().weight is self.head().weight:
            self.embedding().sparse = True  # the rows looked up are added to the dense gradient that the loss made

    def encoder(self, length: int, chat: bool = False) -> Encoder:
        return Encoder(self.tokenizer, length, chat, self.decoder_start)

    def test_encoder(self, chat: bool = False) -> Encoder:
        return self.encoder(self.longest_evaluated, chat)

    def forward(self, sequences: list[Sequence], scale: float | None = None, accuracy: bool = False) -> Tensor:
        """`scale` times the summed loss; with no scale, each scored token's loss and whether it ranked first."""
        states = self.states(sequences)
        all_targets = np.concatenate([window.targets for sequence in sequences for window in sequence])
        scored = np.flatnonzero(all_targets != IGNORED)
        if len(scored) < len(all_targets):
            states = states.index_select(0, to_device(scored, states.device))
        targets = to_device(all_targets[scored], states.device)
        if scale is None and self.fuses():
            return fused_token_scores(states, self.head(), targets, accuracy)
        if scale is None:
            return token_scores(states, targets, accuracy)
        if self.fuses():
            return fused_loss(states, self.head(), targets, scale, self.in_place)
        return functional.cross_entropy(states.float(), targets, reduction="sum") * scale
