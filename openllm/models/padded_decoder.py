"""Decoding with a `transformers` model's own cache."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openllm.models.interface import LanguageModel
from openllm.system.device import to_device

# A model takes its cache back under the name that it gave it, which varies by architecture and release.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class PaddedDecoder:
    """Prompts are padded on the left. Not every cache can drop a row, so one that has ended is carried along."""

    def __init__(
        self,
        model: LanguageModel,
        prompts: list[list[int]],
        takes_positions: bool,
        options: dict[str, Any],
        first_options: dict[str, Any] | None = None,
    ) -> None:
        """`options` go to every call of the network, and `first_options` with the prompts alone."""
        self.options, self.first_options = options, first_options or {}
        self.model, self.takes_positions, longest = model, takes_positions, max(map(len, prompts))
        self.ids = self._tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        self.mask = self._tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self.is_ragged = any(len(prompt) < longest for prompt in prompts)
        self.rows = torch.arange(len(prompts), device=model.device)
        self.cache: dict[str, Any] = {}
        self.source: dict[str, Any] = {}
        if model.decoder_start is not None:
            self.source = {"input_ids": self.ids, "attention_mask": self.mask}
            self.ids = self._tensor([[model.decoder_start]] * len(prompts))

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return to_device(np.array(rows), self.model.device)

    def first_logits(self) -> Tensor:
        new = self.ids[:, -1:] if self.cache else self.ids
        inputs = self.source | {"decoder_input_ids": new} if self.source else {"input_ids": new}
        if self.is_ragged and not self.source:
            inputs["attention_mask"] = self.mask
            if self.takes_positions:
                inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
        if not self.cache:
            inputs |= self.first_options
        with ExitStack() as stack:
            if (head := self.model.head()) is not None:  # only the last position's logits are wanted
                stack.enter_context(head.register_forward_pre_hook(lambda _, states: states[0][:, -1:]))
            output = self.model.network(**inputs, **self.cache, **self.options, use_cache=True)
        self.cache = {name: value for name, value in output.items() if name in CACHE_NAMES}
        if self.source:
            self.source["encoder_outputs"] = (output.encoder_last_hidden_state,)
        return output.logits[self.rows, -1].float()

    def next_logits(self, tokens: Tensor) -> Tensor:
        column = self.ids.new_zeros(len(self.ids), 1).index_copy(0, self.rows, tokens[:, None])
        self.ids, self.mask = torch.cat([self.ids, column], 1), torch.cat([self.mask, torch.ones_like(column)], 1)
        return self.first_logits()

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[rows]
