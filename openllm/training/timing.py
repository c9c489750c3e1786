"""Real work that is then undone, to learn how long a run takes."""

import math
import statistics
import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from openllm.data.stream import Batches
from openllm.models import own_text
from openllm.models.generate import Sampling, decode
from openllm.models.interface import LanguageModel
from openllm.models.own_text import Writer
from openllm.settings import Batching, Settings
from openllm.system import cluster
from openllm.training import trials
from openllm.training.evaluator import OWN_TEXT_LENGTH, Evaluator
from openllm.training.learner import Learner

TIMING_SECONDS, MOST_TIMED_STEPS, TIMED_TOKENS = 5, 50, 8


class Timing(NamedTuple):
    """In seconds."""

    step: float
    scored_token: float
    sampled_token: float


@dataclass
class Estimate:
    settings: Settings
    learner: Learner
    batches: Batches
    evaluator: Evaluator
    batching: Batching
    writer: Writer | None

    @cached_property
    def timing(self) -> Timing:
        self.learner.objective.use_stand_ins(self.batching)
        sampled = seconds_per_sampled_token(self.learner.model) if self.writer else 0
        found = Timing(seconds_per_step(self.learner, self.batches), seconds_per_scored_token(self.evaluator), sampled)
        return cluster.from_main(lambda: found)

    def seconds_for(self, steps: int) -> float:
        own_sets = (
            len({"retain_loss"} - self.evaluator.earlier.keys()) + self.writer.is_chat_model if self.writer else 0
        )
        own_tokens = own_sets * own_text.ROWS * OWN_TEXT_LENGTH
        ahead = self.learner.objective.work_ahead(self.batching, steps)
        evaluations = 1 + math.ceil(steps / self.settings.eval_every)
        scored = evaluations * (self.evaluator.token_count + own_tokens) + 2 * recall_tokens(steps, self.batching)
        tried = trials.USUAL_SHARE if self.settings.learning_rate == "auto" else 0
        return (
            (steps * (1 + tried) + ahead.steps) * self.timing.step
            + (scored + ahead.scored) * self.timing.scored_token
            + (own_tokens + ahead.sampled) * self.timing.sampled_token
        )


def recall_tokens(steps: int, batching: Batching) -> int:
    return min(16_384, max(2048, steps * batching.tokens // 20))


def seconds_per_step(learner: Learner, batches: Batches) -> float:
    """At a rate of zero, so the weights stay as they are."""
    started = time.perf_counter()
    times: list[float] = []
    learner.steps_done = learner.optimizer.heaviest_step()
    with batches.rewound():
        while len(times) < 2 or (
            len(times) < MOST_TIMED_STEPS and cluster.from_main(lambda: time.perf_counter() - started < TIMING_SECONDS)
        ):
            before = time.perf_counter()
            learner.step(batches.next_step(), 0.0)
            times.append(time.perf_counter() - before)
    learner.restart()
    return statistics.fmean(times[1:])  # the first pays for memory that the rest reuse


def seconds_per_scored_token(evaluator: Evaluator) -> float:
    brief, started = evaluator.briefer(1024), time.perf_counter()
    brief.evaluate(0)
    return (time.perf_counter() - started) / brief.token_count


def seconds_per_sampled_token(model: LanguageModel) -> float:
    steps = decode(model, [[model.tokenizer.bos]] * own_text.ROWS, Sampling(TIMED_TOKENS, temperature=1), stops=())
    next(steps)
    started = time.perf_counter()
    count = sum(map(len, steps))
    return (time.perf_counter() - started) / count
