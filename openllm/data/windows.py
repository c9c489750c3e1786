"""From passages to windows of tokens, and from windows to packed sequences."""

import bisect
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from openllm.data.passages import Passage
from openllm.messages import UserError, caveat

IGNORED = -1


class Tokenizer(Protocol):
    bos: int
    eos: int
    unk: int | None

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def decode(self, ids: list[int]) -> str: ...

    def encode_turn(self, conversation: list[dict[str, str]], reply: str) -> tuple[list[int], list[int]]:
        """The tokens before the reply and those of the reply, with its end, as the chat template writes them."""

    def unknown_bytes(self, text: str) -> int:
        """How much of the text is lost in <unk>."""


class Window(NamedTuple):
    """Tokens that attend to each other, at positions counted from zero."""

    inputs: np.ndarray
    targets: np.ndarray  # IGNORED where a position is not scored
    source: np.ndarray | None = None  # what the encoder of a text-to-text model reads

    @property
    def size(self) -> int:
        return max(len(self.inputs), 0 if self.source is None else len(self.source))

    @property
    def scored(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


class Example(NamedTuple):
    """Windows that stay in one pass, such as the two responses to a prompt."""

    windows: tuple[Window, ...]
    label: bool | None = None

    @property
    def size(self) -> int:
        return sum(window.size for window in self.windows)


Pack = list[Example]  # what the settings call a sequence
Rows = list[list[Window]]  # what a model reads in one pass: each pack's windows
Sized = TypeVar("Sized", Window, Example)


class Tokens(NamedTuple):
    given: list[int]  # read but not scored: BOS, the end of the piece before, or a prompt
    scored: list[int]


@dataclass
class Encoder:
    tokenizer: Tokenizer
    length: int
    chat: bool = False
    decoder_start: int | None = None  # set for a text-to-text model
    shortened_prompts: int = 0

    def packs(self, passages: list[Passage]) -> list[Pack]:
        windows = (window for tokens in self.tokens(passages) for window in self.windows(tokens))
        return pack((Example((window,)) for window in windows), self.length)

    def tokens(self, passages: list[Passage]) -> list[Tokens]:
        tokenizer = self.tokenizer
        texts = tokenizer.encode([(passage.before or "") + passage.text for passage in passages])
        return [self._tokens(passage, ids) for passage, ids in zip(passages, texts, strict=True)]

    def _tokens(self, passage: Passage, ids: list[int]) -> Tokens:
        tokenizer, prompt = self.tokenizer, passage.prompt
        end = [tokenizer.eos] if passage.ends else []
        if prompt is None and self.decoder_start is not None:
            raise UserError(
                "A text-to-text base learns from pairs only, replay too. Give --prompt-column and --response-column."
            )
        if isinstance(prompt, list):
            return Tokens(*tokenizer.encode_turn(prompt, passage.text))
        if prompt is not None:
            if self.chat:
                return Tokens(*tokenizer.encode_turn([{"role": "user", "content": prompt}], passage.text))
            [asked] = tokenizer.encode([prompt])
            return Tokens([tokenizer.bos, *asked] if self.decoder_start is None else [*asked, tokenizer.eos], ids + end)
        if passage.before is None:
            return Tokens([tokenizer.bos], ids + end)
        # Encoded behind the end of the piece before, a piece gets the tokens that it has in the whole document.
        shared = shared_start(tokenizer.encode([passage.before])[0], ids)
        return Tokens(ids[shared - 1 : shared] or [tokenizer.bos], ids[shared:] + end)

    def windows(self, tokens: Tokens) -> list[Window]:
        """Every scored token is a target exactly once. Only a prompt is ever shortened."""
        given, scored = tokens
        source = None
        if self.decoder_start is not None:
            source = np.array(self._shorten(given, self.length, keep_end=1), dtype=np.int64)
            given = [self.decoder_start]
        else:
            room = max(self.length + 1 - len(scored), self.length // 2)
            given = self._shorten(given, room, keep_end=room - 1)
        ids = np.array(given + scored, dtype=np.int64)
        inputs, targets = ids[:-1], ids[1:].copy()
        targets[: len(given) - 1] = IGNORED
        starts = range(0, len(inputs), self.length)
        return [Window(inputs[at : at + self.length], targets[at : at + self.length], source) for at in starts]

    def _shorten(self, prompt: list[int], room: int, keep_end: int) -> list[int]:
        if len(prompt) <= room:
            return prompt
        self.shortened_prompts += 1
        if self.shortened_prompts == 1:
            caveat(
                "Some prompts do not fit {length} tokens and are shortened; every response is scored whole. Raise "
                "--seq-len to keep more of them.",
                length=self.length,
            )
        return prompt[: room - keep_end] + prompt[-keep_end:]


def shared_start(first: list[int], second: list[int]) -> int:
    """How many tokens both begin with."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def pack(items: Iterable[Sized], length: int) -> list[list[Sized]]:
    """Best fit, longest first: nothing is cut, and nearly every pack comes out full."""
    packs: list[list[Sized]] = []
    gaps: list[tuple[int, int]] = []  # room left, and in which pack
    for item in sorted(items, key=lambda item: -item.size):
        at = bisect.bisect_left(gaps, (item.size, 0))
        room, index = gaps.pop(at) if at < len(gaps) else (length, len(packs))
        if index == len(packs):
            packs.append([])
        packs[index].append(item)
        if room > item.size:
            bisect.insort(gaps, (room - item.size, index))
    return packs


def rows_of(packs: Iterable[Pack]) -> Rows:
    return [[window for example in examples for window in example.windows] for examples in packs]


def windows_in(rows: Rows) -> list[Window]:
    return [window for row in rows for window in row]


def count_scored(packs: Iterable[Pack]) -> int:
    return sum(window.scored for window in windows_in(rows_of(packs)))
