"""What our own networks share as a `LanguageModel`: flat tokens, the choice of attention, and a key-value cache."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from openllm.data.windows import IGNORED, Rows, Window, windows_in
from openllm.models.interface import Decoder, LanguageModel, only_scored
from openllm.models.kernels import attention
from openllm.models.kernels.attention import Attend
from openllm.models.kernels.blocked import Span
from openllm.system.device import to_device

FEWEST_SHARED = 8  # tokens


class NativeModel(LanguageModel):
    head_size: int
    attention_dropout: float
    is_compiled = False
    may_share_prompts = True
    shifted_group: int | None = None  # tokens that attend to each other while it trains

    @abstractmethod
    def body(self) -> Any:
        """It takes ids, their `placement` and each layer's attention, and has a switch `recompute`."""

    def placement(self, positions: Tensor, lengths: Tensor) -> Any:
        """From each token's position, and the length of its document."""
        return positions

    def hidden(self, rows: Rows) -> Tensor:
        lengths = [[len(window.inputs) for window in row] for row in rows]
        dropout = self.attention_dropout if self.training else 0
        kernel = attention.kernel_for(self.device, self.head_size, dropout, self.is_compiled)
        within = partial(attention.by_kernel, kernel, device=self.device, dropout=dropout)
        is_shifted = self.training and self.shifted_group
        attend = attention.shifted(within, lengths, self.shifted_group or 0) if is_shifted else within(lengths)
        return self.run_body([window.inputs for window in windows_in(rows)], [attend] * len(self.layers()))

    def states(self, rows: Rows) -> Tensor:
        """Windows that begin alike, as the two responses to a prompt do, have that beginning computed once."""
        is_document_wise = attention.kernel_for(self.device, self.head_size, 0, self.is_compiled) == "document-wise"
        is_altered = self.training and (self.attention_dropout or self.shifted_group)
        if not (is_document_wise and self.may_share_prompts) or is_altered:
            return super().states(rows)
        windows = windows_in(rows)
        spans = spans_sharing_prompts(windows)
        skipped = [span.prefix.stop - span.prefix.start for span in spans]
        rests = [Window(it.inputs[count:], it.targets[count:]) for it, count in zip(windows, skipped, strict=True)]
        attends = [attention.document_wise(spans)] * len(self.layers())
        return only_scored(self.run_body([window.inputs for window in rests], attends, skipped), rests)

    def run_body(self, documents: Sequence[Any], attends: Sequence[Attend], starts: Sequence[int] = ()) -> Tensor:
        ids = to_device(np.concatenate(documents), self.device)
        places = (
            start + np.arange(len(it)) for it, start in zip(documents, starts or [0] * len(documents), strict=True)
        )
        positions = to_device(np.concatenate(list(places)), self.device)
        sizes = list(map(len, documents))
        return self.body()(ids, self.placement(positions, to_device(np.repeat(sizes, sizes), self.device)), attends)

    def decoder(self, prompts: list[list[int]], room: int) -> Decoder:
        return CachedDecoder(self, prompts, room)

    def resize_vocabulary(self, size: int) -> None:
        embedding, head = self.embedding(), self.head()
        is_tied = head.weight is embedding.weight
        for module in (embedding, head):
            module.weight = nn.Parameter(pad(module.weight.detach(), (0, 0, 0, size - len(module.weight))))
        if is_tied:
            head.weight = embedding.weight
        embedding.num_embeddings = head.out_features = size

    def shift_attention(self, group: int) -> None:
        self.shifted_group = group

    def recompute_activations(self) -> None:
        self.body().recompute = True

    def compile_layers(self) -> None:
        self.is_compiled = True
        super().compile_layers()


def repeated(layers: list[nn.Module], order: list[int]) -> nn.ModuleList:
    return nn.ModuleList(deepcopy(layers[it]) if it in order[:at] else layers[it] for at, it in enumerate(order))


def spans_sharing_prompts(windows: list[Window]) -> list[Span]:
    """Only tokens that are not scored are shared, and only with the last window that is computed whole."""
    spans: list[Span] = []
    whole, whole_start, end = None, 0, 0
    for window in windows:
        shared = 0
        if whole is not None and (most := min(len(whole.inputs), int(np.argmax(window.targets != IGNORED)))):
            shared = int(np.argmin(np.append(whole.inputs[:most] == window.inputs[:most], False)))
        if shared < FEWEST_SHARED:
            whole, whole_start, shared = window, end, 0
        prefix = slice(whole_start, whole_start + shared) if shared else slice(0, 0)
        spans.append(Span(end, end := end + len(window.inputs) - shared, prefix))
    return spans


class CachedDecoder:
    """The prompts end at one column of the cache, so that every row's next key goes to the same column."""

    def __init__(self, model: NativeModel, prompts: list[list[int]], room: int) -> None:
        self.model, self.prompts = model, prompts
        lengths = [len(prompt) for prompt in prompts]
        self.column, self.columns, self.is_ragged = max(lengths), max(lengths) + room, len(set(lengths)) > 1
        self.starts = to_device(self.column - np.array(lengths), model.device)
        self.caches: list[Tensor] = []  # for each layer, (2, rows, key heads, columns, D)

    def first_logits(self) -> Tensor:
        distinct = list(dict.fromkeys(map(tuple, self.prompts)))  # which are often all the same
        lengths, device = [len(prompt) for prompt in distinct], self.model.device
        ends, which = np.cumsum(lengths), [distinct.index(tuple(prompt)) for prompt in self.prompts]
        # A column before a prompt's start gets any token's key, and is masked.
        places = to_device(np.maximum(0, ends[which, None] + np.arange(-self.column, 0)), device)
        kernel = attention.kernel_for(device, self.model.head_size, 0)
        causal = attention.by_kernel(kernel, [[length] for length in lengths], device, 0)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache = value.new_empty(2, len(self.prompts), key.shape[1], self.columns, key.shape[2])
            cache[:, :, :, : self.column] = torch.stack([key.to(value.dtype), value])[:, places].transpose(2, 3)
            self.caches.append(cache)
            return causal(query, key, value)

        hidden = self.model.run_body(distinct, [attend] * len(self.model.layers()))
        return self.model.output().logits(hidden[places[:, -1]])

    def next_logits(self, tokens: Tensor) -> Tensor:
        seen, mask = self.column + 1, None
        if self.is_ragged:
            mask = (torch.arange(seen, device=tokens.device) >= self.starts[:, None])[:, None, None]

        def attend(cache: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache[0, :, :, self.column], cache[1, :, :, self.column] = key, value
            grouped = query.to(cache.dtype).unflatten(1, (key.shape[1], -1))  # a key's heads stand for its queries
            keys, values = cache[:, :, :, :seen]
            return scaled_dot_product_attention(grouped, keys, values, mask).flatten(1, 2)

        placement = self.model.placement(self.column - self.starts, seen - self.starts)
        hidden = self.model.body()(tokens, placement, [partial(attend, it) for it in self.caches])
        self.column = seen
        return self.model.output().logits(hidden)

    def keep(self, rows: Tensor) -> None:
        self.starts = self.starts[rows]
        for at, cache in enumerate(self.caches):
            cache[:, : len(rows), :, : self.column] = cache[:, rows, :, : self.column]
            self.caches[at] = cache[:, : len(rows)]
