"""Real steps that are then undone: to time a run, and to choose its learning rate."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from openllm import cluster
from openllm.config import Settings
from openllm.data.stream import Batches
from openllm.models.device import autocast
from openllm.optim import learning_rate_at
from openllm.training.examiner import Examiner
from openllm.training.learner import Learner

log = logging.getLogger(__name__)
TIMING_SECONDS, MOST_TIMED_STEPS = 5, 50
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
FIRST_RATE = 3e-4
TRIAL_SHARE, FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS = 0.05, 4, 40
FORGETTING_WEIGHT = 1.0  # a nat lost on the earlier text against a nat gained on the new


@contextmanager
def rehearsal(learner: Learner, batches: Batches) -> Iterator[Callable[[], None]]:
    """Yields a function that goes back to the start, which also happens at the end."""
    position = batches.state_dict()
    start = {name: weight.detach().to("cpu", copy=True) for name, weight in learner.weights.items()}

    def rewind() -> None:
        learner.restart()
        for name, weight in learner.weights.items():
            weight.detach().copy_(start[name])
        batches.load_state_dict(position)

    yield rewind
    rewind()


def seconds_per_step(learner: Learner, batches: Batches) -> float:
    """At a rate of zero, so the weights stay as they are."""
    position, started, times = batches.state_dict(), time.perf_counter(), []
    while len(times) < 2 or (
        len(times) < MOST_TIMED_STEPS and cluster.from_main(lambda: time.perf_counter() - started < TIMING_SECONDS)
    ):
        before = time.perf_counter()
        learner.step(batches.next_step(), 0.0)
        times.append(time.perf_counter() - before)
    learner.restart()
    batches.load_state_dict(position)
    return cluster.from_main(lambda: statistics.fmean(times[1:]))  # the first pays for memory that the rest reuse


def seconds_per_evaluation(learner: Learner, examiner: Examiner) -> float:
    brief = briefer(examiner, 4096)
    started = time.perf_counter()
    brief.evaluate(learner.model, 0)
    whole, part = (sum(it.token_count for it in which.sets.values()) for which in (examiner, brief))
    return cluster.from_main(lambda: (time.perf_counter() - started) * whole / part)


def briefer(examiner: Examiner, tokens: int) -> Examiner:
    return replace(examiner, sets={name: test_set.first(tokens) for name, test_set in examiner.sets.items()})


def trial_steps(settings: Settings) -> int:
    return min(MOST_TRIAL_STEPS, max(FEWEST_TRIAL_STEPS, round(TRIAL_SHARE * settings.steps)))


def choose_rate(learner: Learner, batches: Batches, examiner: Examiner, settings: Settings) -> float:
    """Climb the ladder of rates, in the direction that helps, while the held-out and retained losses fall."""
    steps = trial_steps(settings)
    judge = briefer(examiner, max(1024, steps * batches.sequences_per_step * (settings.seq_len or 0) // 4))
    costs: dict[int, float] = {}
    with rehearsal(learner, batches) as rewind:

        def cost(rung: int) -> float:
            if rung not in costs and 0 <= rung < len(RATES):
                rewind()
                trial = settings.but(
                    learning_rate=RATES[rung], steps=steps, warmup_steps=steps // 10, schedule="linear"
                )
                for step in range(steps):
                    learner.step(batches.next_step(), learning_rate_at(step, trial))
                with autocast(learner.device, learner.dtype):
                    found = judge.evaluate(learner.model, steps)
                retained = found.earlier.loss if found.earlier else 0
                costs[rung] = found.new.loss + FORGETTING_WEIGHT * retained if found.is_finite else math.inf
                figures = ", ".join(
                    f"{name} {value or math.nan:.4f}" for name, value in list(found.metrics_line().items())[1:]
                )
                log.info(f"Trial of {steps} steps at a rate of {RATES[rung]:g}: {figures}")
            return costs.get(rung, math.inf)

        rung = RATES.index(FIRST_RATE)
        direction = 1 if cost(rung) > cost(rung + 1) else -1
        while cost(rung + direction) < cost(rung):
            rung += direction
    log.info(f"The learning rate is {RATES[rung]:g}.")
    return RATES[rung]
