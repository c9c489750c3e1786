"""Text of the base's own kind, which stands in for the training data that nobody has."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TypeVar

import orjson
import torch

from openllm.data.batching.conversations import request_ids, user_opening, without_thinking
from openllm.data.batching.tokens import Tokens
from openllm.inference.base_cache import BaseCache
from openllm.inference.sampling import Sampling, ready_to_sample, rows_at_once, sample
from openllm.messages.phases import counted
from openllm.models.interface import LanguageModel
from openllm.settings import ModelSettings
from openllm.system import cluster

T = TypeVar("T")
ROWS = 32  # sampled side by side
FILE, HELD_OUT_LENGTH = "own-text.json", 96
LONGEST_QUESTION, SHORTEST_REPLY = 48, 8
SHORT_QUESTION, SHORT_REPLY = 14, 14
QUIZ_OPENING = "General knowledge quiz\n\n1. Which bird lays the biggest eggs?\n2. Who built the Panama Canal?\n3. "
OPENERS = ("What is the", "What", "Who", "Who", "Which", "In which", "Where", "When", "How many", "In what year")
SURE_OF_NEXT = 2.0  # nats; a model that is surer than this of a document's first token expects something else


def cached(write: Callable[..., list[Tokens]]) -> Callable[..., list[Tokens]]:
    def from_cache(sampler: "OwnTextSampler", *arguments: int, **named: int) -> list[Tokens]:
        def pairs() -> list[tuple[list[int], list[int]]]:
            return [(it.given, it.scored) for it in write(sampler, *arguments, **named)]

        return [Tokens(*pair) for pair in sampler.cache.get(pairs, write.__name__, arguments, named)]

    return from_cache


class OwnTextSampler:
    """It samples at temperature 1 with no truncation, so that what it writes follows the base's whole distribution."""

    def __init__(
        self,
        model: LanguageModel,
        settings: ModelSettings,
        asks_for_facts: bool = False,
        cache: BaseCache | None = None,
    ) -> None:
        self.asks_for_facts, self.cache = asks_for_facts, cache or BaseCache()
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

    def batches_at_once(self, length: int) -> int:
        """How many of the usual batches the device samples as one. That is `times` below."""
        if self.model.device.type == "cpu":
            return 1
        return max(1, min(cluster.from_all(rows_at_once(self.model, length // 2, length))) // ROWS)

    @cached
    def documents(self, length: int, seed: int, times: int = 1) -> list[Tokens]:
        written = self._sample([[self.opener]] * ROWS * times, length, seed, [*self.stops, self.opener])
        return [Tokens([self.opener], ids) for ids in written]

    @cached
    def conversations(self, length: int, seed: int, times: int = 1) -> list[Tokens]:
        """The model writes the question too. Each is given as a prompt, with the reply to be scored."""
        tokenizer = self.model.tokenizer
        room = length - len(request_ids(tokenizer, "?"))
        questions = self._sample([self.opening] * ROWS * times, min(LONGEST_QUESTION, room // 3), seed, self.stops)
        prompts = [
            request_ids(tokenizer, tokenizer.decode([it for it in ids if it not in self.stops])) for ids in questions
        ]
        prompts = [prompt for prompt in prompts if len(prompt) + SHORTEST_REPLY <= length]
        prompts = prompts or [request_ids(tokenizer, "?")]
        replies = self._sample(prompts, length - max(map(len, prompts)), seed + 1, self.stops)
        return [Tokens(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]

    @cached
    def short_questions(self, seed: int, times: int = 1) -> list[Tokens]:
        """Such as a studied model is asked, but on anything. Without these, it would answer all from its documents."""
        tokenizer, chance = self.model.tokenizer, random.Random(seed)
        opened = [f"{QUIZ_OPENING}{opener}" for opener in chance.choices(OPENERS, k=2 * ROWS * times)]
        given = [[self.opener, *ids] for ids in tokenizer.encode(opened)]
        stops = [*self.stops, *(ids[-1] for ids in tokenizer.encode(["Why?", "Why?\n", "Why\n"]))]
        sampling = Sampling(SHORT_QUESTION, temperature=1, top_k=100, seed=seed, vocabulary=self.vocabulary)
        written = zip(given, sample(self.model, given, sampling, stops), strict=True)
        texts = (tokenizer.decode(ids[1:] + rest).removeprefix(QUIZ_OPENING).strip() for ids, rest in written)
        prompts = [without_thinking(tokenizer, text) for text in dict.fromkeys(texts)]
        replies = sample(self.model, prompts, Sampling(SHORT_REPLY, vocabulary=self.vocabulary), self.stops)
        return [Tokens(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]

    def _sample(self, prompts: list[list[int]], most: int, seed: int, stops: list[int]) -> list[list[int]]:
        return sample(self.model, prompts, Sampling(most, temperature=1, seed=seed, vocabulary=self.vocabulary), stops)


def in_every_process(model: LanguageModel, batches: Sequence[Callable[[], T]]) -> list[T]:
    """The processes share the batches, unless each holds only a part of the model."""
    if model.is_sharded:
        return [batch() for batch in counted(batches)]
    shares = cluster.from_all([batch() for batch in counted(batches[cluster.rank() :: cluster.size()])])
    return [shares[at % cluster.size()][at // cluster.size()] for at in range(len(batches))]


def as_file(samples: Mapping[str, list[Tokens]]) -> bytes:
    """Another machine would sample other text, so a run keeps its own."""
    return orjson.dumps({name: [[it.given, it.scored] for it in group] for name, group in samples.items()})


def from_file(content: bytes) -> dict[str, list[Tokens]]:
    return {name: [Tokens(*pair) for pair in group] for name, group in orjson.loads(content).items()}


def held_out_samples(sampler: OwnTextSampler, without: Collection[str] = ()) -> dict[str, list[Tokens]]:
    """To measure forgetting on, by the name of its loss. It depends on the base alone, so any two runs compare."""
    context = sampler.model.context
    chat_length = min(context, len(sampler.opening) + HELD_OUT_LENGTH + LONGEST_QUESTION // 2)
    kinds = {"retain_loss": partial(sampler.documents, min(context, HELD_OUT_LENGTH), seed=0)}
    if sampler.has_room_for_chat(chat_length):
        kinds["chat_loss"] = partial(sampler.conversations, chat_length, seed=0)
    wanted = {name: write for name, write in kinds.items() if name not in without}
    with ready_to_sample(sampler.model, ROWS) if wanted else nullcontext():
        return dict(zip(wanted, in_every_process(sampler.model, list(wanted.values())), strict=True))
