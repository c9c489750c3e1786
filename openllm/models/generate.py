"""Continuing a prompt, a token at a time, with a key-value cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from openllm.data.passages import Passage
from openllm.messages import caveat
from openllm.models.interface import LanguageModel


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 100
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    seed: int = 0


def pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    ranked, tokens = logits.cpu().double().topk(min(sampling.top_k or len(logits), len(logits)))
    chances = torch.softmax((ranked - ranked[0]) / sampling.temperature, 0)
    chances[chances.cumsum(0) - chances >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])


@torch.no_grad()
def new_tokens(model: LanguageModel, prompt: list[int], sampling: Sampling) -> Iterator[int]:
    model.eval()
    if len(prompt) > model.context:
        caveat(
            "The prompt is longer than the context, so the model reads only its last {context} tokens.",
            context=model.context,
        )
    ids, source = prompt[-model.context :], None
    if model.decoder_start is not None:
        ids, source = [model.decoder_start], ids
    cache: dict[str, Any] = {}
    generator = torch.Generator().manual_seed(sampling.seed)
    for _ in range(sampling.max_new_tokens):
        if len(ids) > model.context:  # the positions have run out: go on from the later half
            ids, cache = ids[-model.context // 2 :], {}
        token = pick(model(partial(model.next_logits, ids, cache, source))[: model.tokenizer.size], sampling, generator)
        if token == model.tokenizer.eos:
            return
        ids.append(token)
        yield token


def continuation(model: LanguageModel, prompt: Any, sampling: Sampling, chat: bool = False) -> Iterator[str]:
    """The new text, in pieces as it comes. `prompt` is a text, or a conversation's turns."""
    [(given, _)] = model.test_encoder(chat).tokens([Passage("", prompt=prompt)])
    # A token is decoded behind those before it, which decide its leading space and can share a character with it.
    ids = [] if model.decoder_start is not None or chat else given[-8:]
    shown = text = model.tokenizer.decode(ids)
    for token in new_tokens(model, given, sampling):
        ids.append(token)
        text = model.tokenizer.decode(ids)
        if not text.endswith("\ufffd"):
            yield text[len(shown) :]
            shown = text
    yield text[len(shown) :]
