"""Real steps that are then undone: to time a run, and to choose its learning rate."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from openllm.data.stream import Batches
from openllm.messages import tell
from openllm.settings.asked import Settings
from openllm.system import cluster
from openllm.system.device import autocast
from openllm.training.evaluator import Evaluator
from openllm.training.learner import Learner
from openllm.training.optimizers import learning_rate_at

TIMING_SECONDS, MOST_TIMED_STEPS = 5, 50
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
FIRST_RATE_TIMES_WIDTH = 0.1  # wider models take lower rates
TRIAL_SHARE, FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS = 0.05, 4, 40
LEAST_EARLIER_SHARE = 0.25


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
    position, started = batches.state_dict(), time.perf_counter()
    times: list[float] = []
    while len(times) < 2 or (
        len(times) < MOST_TIMED_STEPS and cluster.from_main(lambda: time.perf_counter() - started < TIMING_SECONDS)
    ):
        before = time.perf_counter()
        learner.step(batches.next_step(), 0.0)
        times.append(time.perf_counter() - before)
    learner.restart()
    batches.load_state_dict(position)
    return cluster.from_main(lambda: statistics.fmean(times[1:]))  # the first pays for memory that the rest reuse


def seconds_per_evaluation(learner: Learner, evaluator: Evaluator) -> float:
    brief = briefer(evaluator, 4096)
    started = time.perf_counter()
    brief.evaluate(learner.model, 0)
    whole, part = (sum(it.token_count for it in which.sets.values()) for which in (evaluator, brief))
    return cluster.from_main(lambda: (time.perf_counter() - started) * whole / part)


def briefer(evaluator: Evaluator, tokens: int) -> Evaluator:
    return replace(evaluator, sets={name: test_set.first(tokens) for name, test_set in evaluator.sets.items()})


def trial_steps(settings: Settings) -> int:
    return min(MOST_TRIAL_STEPS, max(FEWEST_TRIAL_STEPS, round(TRIAL_SHARE * settings.steps)))


def choose_rate(learner: Learner, batches: Batches, evaluator: Evaluator, settings: Settings) -> float:
    """Walk the ladder of rates while the trials improve, judged on new and earlier text as the run mixes them."""
    steps = trial_steps(settings)
    judge = briefer(evaluator, max(1024, steps * batches.sequences_per_step * (settings.seq_len or 0) // 4))
    share = max(LEAST_EARLIER_SHARE, settings.replay_fraction or 0)
    with rehearsal(learner, batches) as rewind:

        @cache
        def cost(rung: int) -> float:
            if not 0 <= rung < len(RATES):
                return math.inf
            rewind()
            trial = settings.but(learning_rate=RATES[rung], steps=steps, warmup_steps=steps // 4, schedule="linear")
            for step in range(steps):
                learner.step(batches.next_step(), learning_rate_at(step, trial))
            with autocast(learner.device, learner.dtype):
                found = judge.evaluate(learner.model, steps)
            mixed = (1 - share) * found.new.loss + share * (found.earlier or found.new).loss
            tell(
                "A trial of {steps} steps at a rate of {rates:g} ends at a loss of {mixed:.4f}.",
                steps=steps,
                rates=RATES[rung],
                mixed=mixed,
            )
            return mixed if found.is_finite else math.inf

        guess = FIRST_RATE_TIMES_WIDTH / learner.model.embedding().weight.shape[1]
        rung = min(range(len(RATES)), key=lambda at: abs(math.log(RATES[at] / guess)))
        direction = 1 if cost(rung) > cost(rung + 1) else -1
        while cost(rung + direction) < cost(rung):
            rung += direction
    tell("The learning rate is {rates:g}.", rates=RATES[rung])
    return RATES[rung]
