"""From passages to tokens, and from tokens to windows that fit the sequence length."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from openllm.data.conversations import (
    conversation_tokens,
    is_conversation,
    last_reply_tokens,
    request_ids,
    template_ids,
)
from openllm.data.passages import Passage
from openllm.data.spans import corrupted
from openllm.data.tokens import Tokenizer, Tokens, Turn, shared_start
from openllm.data.windows import IGNORED, Example, Pack, Window, pack
from openllm.messages import Message, UserError, caveat
from openllm.settings.resolved import DEFAULT_SEQ_LEN

AnyEncoder = TypeVar("AnyEncoder", bound="Encoder")


@dataclass
class Encoder:
    tokenizer: Tokenizer
    length: int
    chat: bool = False
    decoder_start: int | None = None  # set for a text-to-text model
    parses_markers: bool = False
    said: set[Message] = field(default_factory=set)

    def packs(self, passages: list[Passage]) -> list[Pack]:
        seed = len(passages[0].text) if passages else 0  # they are shuffled, so each pass hides other spans
        windows = (window for tokens in self.tokens(passages) for window in self.windows(tokens, seed))
        return pack((Example((window,)) for window in windows), self.length)

    def tokens(self, passages: list[Passage]) -> list[Tokens]:
        texts = ["" if is_conversation(it) else (it.before or "") + it.text for it in passages]
        return [self._tokens(passage, ids) for passage, ids in zip(passages, self._encode(texts), strict=True)]

    def as_a(self, kind: type[AnyEncoder]) -> AnyEncoder:
        return kind(**vars(self))

    def prompt_ids(self, prompt: str | list[Turn], options: Mapping[str, Any] | None = None) -> list[int]:
        """What the model reads before it writes a response."""
        if isinstance(prompt, list):
            return template_ids(self.tokenizer, prompt, options or {}, opens_reply=True)
        if self.chat:
            return request_ids(self.tokenizer, prompt)
        [ids] = self._encode([prompt])
        return self._opened(ids) if self.decoder_start is None else [*ids, self.tokenizer.eos]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer.encode(texts, self.parses_markers)

    def _opened(self, ids: list[int]) -> list[int]:
        has_own_bos = self.parses_markers and ids[:1] == [self.tokenizer.bos]
        return ids if has_own_bos else [self.tokenizer.bos, *ids]

    def _tokens(self, passage: Passage, ids: list[int]) -> Tokens:
        tokenizer, prompt = self.tokenizer, passage.prompt
        if is_conversation(passage):
            tokens, left_out = conversation_tokens(passage, tokenizer)
            for part in left_out:
                self.say_once(Message("The chat template leaves out {part}, so the model never sees that.", part=part))
            return tokens._replace(images=passage.images)
        if isinstance(prompt, list):
            return last_reply_tokens(tokenizer, prompt, passage.text)
        if prompt is not None and self.chat:
            return last_reply_tokens(tokenizer, [{"role": "user", "content": prompt}], passage.text)
        if passage.ends and not (self.parses_markers and ids[-1:] == [tokenizer.eos]):
            ids = [*ids, tokenizer.eos]
        if prompt is not None:
            return Tokens(self.prompt_ids(prompt), ids)
        if passage.before is None:
            opened = self._opened(ids) if len(ids) > 1 else [tokenizer.bos, *ids]
            return Tokens(opened[:1], opened[1:], is_running_text=True)
        # Encoded behind the end of the piece before, a piece gets the tokens that it has in the whole document.
        shared = shared_start(self._encode([passage.before])[0], ids)
        return Tokens(ids[shared - 1 : shared] or [tokenizer.bos], ids[shared:], is_running_text=True)

    def windows(self, tokens: Tokens, seed: int = 0) -> list[Window]:
        """Every scored token is a target exactly once. Only a prompt is ever shortened."""
        given, source = tokens.given, None
        length = len(given) + len(tokens.scored) if tokens.images else self.length  # which stay with all their text
        if self.decoder_start is not None and tokens.is_running_text:
            return self._corrupted(tokens.scored, seed)
        if self.decoder_start is not None:
            source = np.array(self.shortened(given, self.length, keep_end=1), dtype=np.int64)
            given = [self.decoder_start]
        else:
            room = max(length + 1 - len(tokens.scored), length // 2)
            given = self.shortened(given, room, keep_end=room - 1)
        ids = np.array(given + tokens.scored, dtype=np.int64)
        inputs, targets = ids[:-1], ids[1:].copy()
        targets[: len(given) - 1] = IGNORED
        targets[[len(given) - 1 + place for place in tokens.unscored]] = IGNORED
        if tokens.unscored and len(inputs) > length:
            self.say_once(
                Message(
                    "Some conversations do not fit {length} tokens, so their later turns are trained on without the "
                    "earlier ones. Raise --seq-len to keep them whole.",
                    length=self.length,
                )
            )
        pieces = (slice(at, at + length) for at in range(0, len(inputs), length))
        windows = (Window(inputs[piece], targets[piece], source, tokens.images) for piece in pieces)
        return [window for window in windows if window.scored]

    def _corrupted(self, ids: list[int], seed: int) -> list[Window]:
        if not self.tokenizer.sentinels:
            raise UserError(
                "This text-to-text base has no <extra_id> tokens, so it learns from pairs only, replay too. "
                "Give --prompt-column and --response-column."
            )
        ids, windows = ids[:-1] if ids[-1] == self.tokenizer.eos else ids, []
        size = min(self.length, DEFAULT_SEQ_LEN) - 1  # a sentinel may stand for one token, and EOS follows
        for start in range(0, len(ids), size):
            source, target = corrupted(ids[start : start + size], self.tokenizer, seed)
            windows += self.windows(Tokens(source, target))
        return windows

    def shortened(self, prompt: list[int], room: int, keep_end: int) -> list[int]:
        if len(prompt) <= room:
            return prompt
        self.say_once(
            Message(
                "Some prompts do not fit {length} tokens and are shortened; every response is scored whole. "
                "Raise --seq-len to keep more of them.",
                length=self.length,
            )
        )
        return prompt[: room - keep_end] + prompt[-keep_end:]

    def say_once(self, message: Message) -> None:
        if message not in self.said:
            self.said.add(message)
            caveat(message)
