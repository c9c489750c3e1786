"""Text of the base's own kind, which stands in for the training data that nobody has."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import orjson
import torch

from openllm.data.conversations import request_ids, user_opening
from openllm.data.tokens import Tokens
from openllm.models.generate import Sampling, sample
from openllm.models.interface import LanguageModel
from openllm.settings import ModelSettings
from openllm.system import cluster

T = TypeVar("T")
ROWS = 32  # sampled side by side
LONGEST_QUESTION, SHORTEST_REPLY = 48, 8
SURE_OF_NEXT = 2.0  # nats; a model that is surer than this of a document's first token expects something else


class Writer:
    """It samples at temperature 1 with no truncation, so that what it writes follows the base's whole distribution."""

    def __init__(self, model: LanguageModel, settings: ModelSettings) -> None:
        self.model, self.stops = model, model.stop_tokens()
        self.vocabulary = model.tokenizer.size - model.origin.added_tokens
        self.is_chat_model = model.tokenizer.turn_end is not None and not settings.tokenizer
        self.opening = user_opening(model.tokenizer) if self.is_chat_model else []

    @cached_property
    def opener(self) -> int:
        """BOS, unless that opens a turn. The token between documents is then the one after which least is known."""
        tokenizer = self.model.tokenizer
        if not self.is_chat_model:
            return tokenizer.bos
        ends_of_text = tokenizer.encode([it for it in tokenizer.markers if "text" in it.lower()], parses_markers=True)
        tokens = [tokenizer.bos, *self.stops, *(ids[0] for ids in ends_of_text)]
        with torch.no_grad():
            logits = self.model.eval()(self.model.decoder([[token] for token in tokens], 0).first_logits)
        entropies = torch.special.entr(logits.softmax(1)).sum(1).tolist()
        return tokenizer.bos if entropies[0] > SURE_OF_NEXT else tokens[entropies.index(max(entropies))]

    def has_room_for_chat(self, length: int) -> bool:
        return self.is_chat_model and length >= len(request_ids(self.model.tokenizer, "?")) + 2 * SHORTEST_REPLY

    def documents(self, length: int, seed: int) -> list[Tokens]:
        written = self._sample([[self.opener]] * ROWS, length, seed, [*self.stops, self.opener])
        return [Tokens([self.opener], ids) for ids in written]

    def conversations(self, length: int, seed: int) -> list[Tokens]:
        """The model writes the question too. Each is given as a prompt, with the reply to be scored."""
        tokenizer = self.model.tokenizer
        room = length - len(request_ids(tokenizer, "?"))
        questions = self._sample([self.opening] * ROWS, min(LONGEST_QUESTION, room // 3), seed, self.stops)
        prompts = [
            request_ids(tokenizer, tokenizer.decode([it for it in ids if it not in self.stops])) for ids in questions
        ]
        prompts = [prompt for prompt in prompts if len(prompt) + SHORTEST_REPLY <= length]
        prompts = prompts or [request_ids(tokenizer, "?")]
        replies = self._sample(prompts, length - max(map(len, prompts)), seed + 1, self.stops)
        return [Tokens(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]

    def _sample(self, prompts: list[list[int]], most: int, seed: int, stops: list[int]) -> list[list[int]]:
        return sample(self.model, prompts, Sampling(most, temperature=1, seed=seed, vocabulary=self.vocabulary), stops)


def in_every_process(model: LanguageModel, batches: Sequence[Callable[[], T]]) -> list[T]:
    """The processes share the batches, unless each holds only a part of the model."""
    if model.is_sharded:
        return [batch() for batch in batches]
    shares = cluster.from_all([batch() for batch in batches[cluster.rank() :: cluster.size()]])
    return [shares[at % cluster.size()][at // cluster.size()] for at in range(len(batches))]


def as_file(samples: Mapping[str, list[Tokens]]) -> bytes:
    """Another machine would sample other text, so a run keeps its own."""
    return orjson.dumps({name: [[it.given, it.scored] for it in group] for name, group in samples.items()})


def from_file(content: bytes) -> dict[str, list[Tokens]]:
    return {name: [Tokens(*pair) for pair in group] for name, group in orjson.loads(content).items()}
