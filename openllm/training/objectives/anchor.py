"""Keeping what a base knew without its data, by a pull toward its own predictions on text that it wrote.

The base's hidden states on that text are computed before step 1 and kept on the disk. With its output layer they give
its whole distribution for each token, so no second model is needed.
"""

import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openllm.data.batching.packing import Example, Pack, Window, count_scored, pack, rows_of, windows_in
from openllm.data.batching.stream import Step
from openllm.data.batching.tokens import Tokens
from openllm.inference import own_text
from openllm.inference.own_text import OwnTextSampler
from openllm.inference.sampling import ready_to_sample
from openllm.messages import caveat
from openllm.messages.notices import unheard
from openllm.messages.phases import counted, part, phase
from openllm.models.interface import LanguageModel
from openllm.models.kernels.loss import TokenLoss
from openllm.models.kernels.matmul import Linear
from openllm.models.methods.editing import measuring_inputs
from openllm.models.output import OutputLayer
from openllm.settings import Batching
from openllm.settings.resolved import DEFAULT_SEQ_LEN
from openllm.system import cluster
from openllm.system.device import seed_for, to_device
from openllm.system.offload import DiskTensors
from openllm.training.objectives.interface import Ahead, Objective, Term, Update, Work

POOL_FILE = "anchor.json"
AUTOMATIC_WEIGHT = 6.0
SHARE = 1 / 3  # of sampled tokens, for each new one
USES = 4  # of each sample in a run. More save sampling, and keep less
LONGEST_SAMPLE, SHORTEST_SAMPLE, SHORTEST_CHAT = 192, 32, 64
FEWEST_POOLED, MOST_POOLED, MOST_STORED_BYTES = 4096, 2**19, 2 * 10**9
SHORT_QUESTION_BATCHES = 6  # for each of documents and of conversations
SAMPLING_SHARE = 0.75  # of the time before step 1; the rest is for the hidden states
ROWS_AT_ONCE = 32  # few enough to stay in the processor's cache


class Divergence(TokenLoss):
    """KL from the base's distribution. The base gives no chance to a token that was added since."""

    def __init__(self, base: OutputLayer, states: Tensor, vocabulary: int) -> None:
        self.base, self.states, self.vocabulary = base, states, vocabulary

    def _base_logits(self, tokens: slice) -> Tensor:
        with torch.no_grad():
            return self.base.logits(self.states[tokens].to(self.base.module.weight.dtype))[:, : self.vocabulary]

    def of(self, logits: Tensor, tokens: slice) -> Tensor:
        wanted, found = self._base_logits(tokens).log_softmax(1), logits.log_softmax(1)[:, : self.vocabulary]
        return (wanted.exp() * (wanted - found)).sum(1)

    def with_gradient(self, logits: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        """The gradient is the model's probabilities less the base's."""
        logits, losses = logits.float(), []
        size = ROWS_AT_ONCE if logits.is_cpu else len(logits)
        for ours, theirs in zip(logits.split(size), self._base_logits(tokens).split(size), strict=True):
            wanted, found = theirs.log_softmax(1), ours.log_softmax(1)
            chances = wanted.exp()
            losses.append(wanted.sub_(found[:, : self.vocabulary]).mul_(chances).sum(1))
            torch.exp(found, out=ours)[:, : self.vocabulary].sub_(chances)
        return torch.cat(losses), logits


class Anchored(Objective):
    """Another objective, with the anchor as one more term."""

    def __init__(self, inner: Objective, weight: float, sampler: OwnTextSampler, has_room_for_head: bool) -> None:
        super().__init__(inner.model, inner.settings, inner.micro_batches)
        self.inner, self.weight, self.sampler = inner, weight, sampler
        is_head_trained = self.model.output().fuses and self.model.head().weight.requires_grad
        self.is_replay = not self.model.output().fuses or (is_head_trained and not has_room_for_head)
        self.pool: list[Window] = []

    def updates(self, step: Step, steps_done: int) -> Iterator[Update]:
        new_tokens = sum(example.size for examples in step.packs for example in examples)
        drawn = self.drawn(steps_done, max(1, round(SHARE * new_tokens / self.mean_size)))
        packs = pack((Example((window,)) for window in drawn), self.micro_batches.length)
        count = count_scored(packs)

        def share(packs: list[Pack]) -> Tensor:
            rows = rows_of(packs)
            if self.is_replay:
                return self.model.loss(rows, 1 / count)
            states = torch.cat([self.on_disk.get(id(window)) for window in windows_in(rows)])
            states = to_device(states, self.model.device)
            return self.model.loss(rows, 1 / count, Divergence(self.base_output, states, self.vocabulary))

        term = Term("anchor_loss", packs, share, SHARE * (min(1, self.weight) if self.is_replay else self.weight))
        for update in self.inner.updates(step, steps_done):
            yield update._replace(terms=[*update.terms, term])

    def drawn(self, steps_done: int, count: int) -> list[Window]:
        """The pool is gone through again and again, each time in another order."""
        places = [divmod(steps_done * count + at, len(self.pool)) for at in range(count)]
        turns = {turn for turn, _ in places}
        orders = {turn: np.random.default_rng([self.settings.seed, turn]).permutation(len(self.pool)) for turn in turns}
        return [self.pool[orders[turn][place]] for turn, place in places]

    def pool_tokens(self, batching: Batching, steps: int) -> int:
        needed, width = SHARE * batching.tokens * steps, self.model.embedding().weight.shape[1]
        return int(min(max(needed / USES, min(needed, FEWEST_POOLED)), MOST_POOLED, MOST_STORED_BYTES / 4 / width))

    def look_ahead(self, ahead: Ahead) -> None:
        self.inner.look_ahead(ahead)
        batching, steps, artifacts = ahead.batching, ahead.steps, ahead.artifacts
        with phase("anchor"):
            if POOL_FILE not in artifacts:
                with part(0, SAMPLING_SHARE):
                    pool = self.sample_pool(batching, self.pool_tokens(batching, steps))
                artifacts[POOL_FILE] = own_text.as_file({"replayed" if self.is_replay else "pool": pool})
            [(name, pool)] = own_text.from_file(artifacts[POOL_FILE]).items()
            self.is_replay = name == "replayed"
            with part(SAMPLING_SHARE, 1):
                self.take_pool(pool, batching)

    def sample_pool(self, batching: Batching, wanted: int) -> list[Tokens]:
        """Half of a chat model's are conversations. In rounds, so that no number of processes changes it."""
        length = sample_length(batching)
        preamble, kinds = len(self.sampler.opening), 1 + self.sampler.is_chat_model
        length = min(length, 96 * max(1, wanted // own_text.ROWS // kinds // 96))  # few lengths, for the cache
        writers: list[Callable[[int, int], list[Tokens]]] = [partial(self.sampler.documents, length)]
        if self.sampler.has_room_for_chat(
            chat_length := min(batching.pack_length, max(length, preamble + SHORTEST_CHAT))
        ):
            writers.append(partial(self.sampler.conversations, chat_length))
            writers += [self.sampler.short_questions] * SHORT_QUESTION_BATCHES * self.sampler.asks_for_facts
        elif self.model.tokenizer.has_chat_template:
            caveat(
                "The anchor has no conversations: this chat template's turns have no end token or need a longer "
                "--seq-len. Check afterwards that the model still chats."
            )
        pool: list[Tokens] = []
        at_once = self.sampler.batches_at_once(max(length, chat_length))
        with self.model.autocast(), ready_to_sample(self.sampler.model, own_text.ROWS):
            while (done := sum(len(it.given) + it.count for it in pool)) < 0.9 * wanted:
                portion = min(wanted - done, MOST_POOLED / 16 * at_once)
                rounds = math.ceil(portion / (own_text.ROWS * length * len(writers)) / 2)
                times = min(at_once, max(1, rounds // cluster.size()))
                seeds = (seed_for(self.settings.seed, "anchor", len(pool), at) for at in itertools.count())
                turns = zip(writers * (rounds // times), seeds, strict=False)
                batches = [partial(write, seed, times) for write, seed in turns]
                with part(done / wanted, (done + portion / 2) / wanted):
                    pool += itertools.chain(*own_text.in_every_process(self.sampler.model, list(batches)))
        return pool

    def take_pool(self, pool: list[Tokens], batching: Batching) -> None:
        encoder = self.model.encoder(length=batching.pack_length)
        # A question is the model's own too, and a template's words cost little.
        # Around a short question, though, they would outweigh the reply.
        starts = [len(it.given) if self.sampler.asks_for_facts else 1 for it in pool]
        self.pool = [
            encoder.windows(Tokens(it.given[:start], it.given[start:] + it.scored))[0]
            for it, start in zip(pool, starts, strict=True)
        ]
        self.mean_size = statistics.fmean(window.size for window in self.pool)
        if self.is_replay:
            caveat("The anchor takes a cheaper form here, which keeps less: the base's samples are replayed as text.")
            return
        base = self.sampler.model.eval()
        self.on_disk, self.vocabulary = (
            DiskTensors(),
            self.sampler.vocabulary if self.model.origin.added_tokens else sys.maxsize,
        )
        with measuring_inputs(self.model), torch.no_grad(), self.model.autocast():
            for row in counted(pack(self.pool, max(batching.pack_length, DEFAULT_SEQ_LEN) if self.model.packs else 1)):
                states = base(partial(base.states, [row]))
                for window, own in zip(row, states.split([window.scored for window in row]), strict=True):
                    self.on_disk.put(id(window), own)
            self.base_output = frozen_output(self.model)

    def work_ahead(self, batching: Batching, steps: int) -> Work:
        tokens, inner = self.pool_tokens(batching, steps), self.inner.work_ahead(batching, steps)
        stored = 4 * tokens * self.model.embedding().weight.shape[1]
        return Work(inner.sampled + tokens, inner.scored + tokens, inner.steps, inner.stored_bytes + stored)

    def is_pool_cached(self, batching: Batching, steps: int) -> bool:
        with unheard():
            return self.sampler.cache.has(partial(self.sample_pool, batching, self.pool_tokens(batching, steps)))

    def use_stand_ins(self, batching: Batching) -> None:
        self.inner.use_stand_ins(batching)
        ids = list(range(sample_length(batching)))
        self.take_pool([Tokens([self.model.tokenizer.bos], ids)], batching)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)


def sample_length(batching: Batching) -> int:
    return min(batching.pack_length, LONGEST_SAMPLE, max(SHORTEST_SAMPLE, int(SHARE * batching.tokens)))


def frozen_output(model: LanguageModel) -> OutputLayer:
    """The model's own if that is not trained, and else a copy."""
    output, head = model.output(), model.head()
    if not any(weight.requires_grad for weight in head.parameters()):
        return output
    with torch.device("meta"):
        copy = Linear(head.in_features, head.out_features, head.bias is not None)
    copy.load_state_dict({name: cluster.whole(it).clone() for name, it in head.state_dict().items()}, assign=True)
    return output._replace(module=copy.requires_grad_(False))
