"""Causal attention within each document of a flat list of N tokens, in the way that suits the device.

Each way takes queries, keys and values as (N, 3, heads, D) and returns (N, heads, D).
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from openllm.system.device import to_device

Attend = Callable[[Tensor, float], Tensor]  # the second argument is the dropout


def one_by_one(lengths: list[int]) -> Attend:
    """A call for each document, which on a CPU beats any mask: no position is computed in vain."""

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        queries, keys, values = (part.transpose(0, 1)[None].split(lengths, dim=2) for part in qkv.float().unbind(1))
        with torch.autocast("cpu", enabled=False):  # the CPU's kernel is slower in half precision
            outputs = [
                scaled_dot_product_attention(*document, dropout_p=dropout, is_causal=True)[0].transpose(0, 1)
                for document in zip(queries, keys, values, strict=True)
            ]
        return torch.cat(outputs).to(qkv.dtype)

    return attend


def variable_length(lengths: list[int], device: torch.device) -> Attend:
    """One FlashAttention call, where `takes_flash`."""
    from torch.nn.attention import varlen

    starts, longest = to_device(np.cumsum([0, *lengths], dtype=np.int32), device), max(lengths)

    def attend(qkv: Tensor, _: float) -> Tensor:
        query, key, value = qkv.unbind(1)
        output = varlen.varlen_attn(query, key, value, starts, starts, longest, longest, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output

    return attend


def masked(rows: list[list[int]], device: torch.device) -> Attend:
    """One call on any device: the sequences side by side, with a mask between their documents."""
    width = max(map(sum, rows))
    places = np.concatenate([row * width + np.arange(sum(lengths)) for row, lengths in enumerate(rows)])
    lengths = np.concatenate(rows)
    owners = np.full(len(rows) * width, -1)
    owners[places] = np.repeat(np.arange(len(lengths)), lengths)
    index, owner = to_device(places, device), to_device(owners, device).view(len(rows), 1, width)
    mask = (owner[..., None] == owner[..., None, :]).tril()

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        padded = qkv.new_zeros(len(owners), *qkv.shape[1:]).index_copy(0, index, qkv)
        query, key, value = padded.unflatten(0, (-1, width)).permute(2, 0, 3, 1, 4)
        output = scaled_dot_product_attention(query, key, value, mask, dropout_p=dropout)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, index)

    return attend


def takes_flash(device: torch.device, head_size: int, dropout: float) -> bool:
    return (
        device.type == "cuda"
        and torch.is_autocast_enabled("cuda")
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and head_size % 8 == 0
        and head_size <= 256
        and not dropout
    )


def kernel_for(device: torch.device, head_size: int, dropout: float, compiled: bool = False) -> str:
    if device.type == "cpu" and not compiled:
        return "document-wise"
    return "flash" if takes_flash(device, head_size, dropout) else "masked"


def for_device(rows: list[list[int]], device: torch.device, head_size: int, dropout: float, compiled: bool) -> Attend:
    """`rows` holds the lengths of each sequence's documents."""
    lengths, kernel = [length for row in rows for length in row], kernel_for(device, head_size, dropout, compiled)
    if kernel == "document-wise":
        return one_by_one(lengths)
    return variable_length(lengths, device) if kernel == "flash" else masked(rows, device)


class Remembering:
    """One layer's attention while generating: first a whole prompt, then a token at a time."""

    def __init__(self) -> None:
        self.keys_and_values: Tensor | None = None

    def __call__(self, qkv: Tensor, _: float) -> Tensor:
        heads_first = qkv.permute(1, 2, 0, 3)[:, None]  # (3, 1, heads, N, D)
        earlier = self.keys_and_values
        self.keys_and_values = heads_first[1:] if earlier is None else torch.cat([earlier, heads_first[1:]], dim=3)
        keys, values = self.keys_and_values
        return scaled_dot_product_attention(heads_first[0], keys, values, is_causal=earlier is None)[0].transpose(0, 1)
