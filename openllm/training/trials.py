"""Real steps that are then undone: to time a run, and to choose its learning rate."""

import math
import statistics
import time
from functools import cache
from typing import NamedTuple

from openllm.data.stream import Batches
from openllm.messages import tell
from openllm.settings import Batching, Schedule, Settings
from openllm.system import cluster
from openllm.training.evaluator import Evaluator
from openllm.training.learner import Learner

TIMING_SECONDS, MOST_TIMED_STEPS = 5, 50
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
FIRST_RATE_TIMES_WIDTH = 0.1  # wider models take lower rates
TRIAL_SHARE, FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS = 0.05, 4, 40
LEAST_EARLIER_SHARE = 0.25


USUAL_TRIALS = 3.5


class Timing(NamedTuple):
    """In seconds."""

    step: float
    evaluation: float
    looking_ahead: float  # for each step

    def seconds_for(self, steps: int, settings: Settings) -> float:
        tried = USUAL_TRIALS * trial_steps(steps) if settings.learning_rate == "auto" else 0
        evaluations = 1 + math.ceil(steps / settings.eval_every)
        return (steps + tried) * self.step + steps * self.looking_ahead + evaluations * self.evaluation


def time_parts(learner: Learner, batches: Batches, evaluator: Evaluator, steps: int) -> Timing:
    looking_ahead = learner.objective.rehearse(batches, steps) / steps
    timing = Timing(seconds_per_step(learner, batches), seconds_per_evaluation(evaluator), looking_ahead)
    return cluster.from_main(lambda: timing)


def seconds_per_step(learner: Learner, batches: Batches) -> float:
    """At a rate of zero, so the weights stay as they are."""
    started = time.perf_counter()
    times: list[float] = []
    with batches.rewound():
        while len(times) < 2 or (
            len(times) < MOST_TIMED_STEPS and cluster.from_main(lambda: time.perf_counter() - started < TIMING_SECONDS)
        ):
            before = time.perf_counter()
            learner.step(batches.next_step(), 0.0)
            times.append(time.perf_counter() - before)
    learner.restart()
    return statistics.fmean(times[1:])  # the first pays for memory that the rest reuse


def seconds_per_evaluation(evaluator: Evaluator) -> float:
    brief, started = evaluator.briefer(2048), time.perf_counter()
    brief.evaluate(0)
    return (time.perf_counter() - started) * evaluator.token_count / brief.token_count


def trial_steps(steps: int) -> int:
    return min(MOST_TRIAL_STEPS, max(FEWEST_TRIAL_STEPS, round(TRIAL_SHARE * steps)))


def choose_rate(learner: Learner, batches: Batches, evaluator: Evaluator, run_steps: int, batching: Batching) -> float:
    """Walk the ladder of rates while the trials improve, judged on new and earlier text as the run mixes them."""
    steps = trial_steps(run_steps)
    judge = evaluator.briefer(max(1024, steps * batching.tokens // 4))
    share = max(LEAST_EARLIER_SHARE, batching.replay_fraction)
    start = {name: weight.detach().to("cpu", copy=True) for name, weight in learner.weights.items()}

    @cache
    def cost(rung: int) -> float:
        if not 0 <= rung < len(RATES):
            return math.inf
        schedule = Schedule(steps, steps // 4, RATES[rung], "linear")
        with batches.rewound():
            for step in range(steps):
                learner.step(batches.next_step(), schedule.rate_after(step))
        with learner.model.autocast():
            found = judge.evaluate(steps)
        learner.restart()
        for name, weight in learner.weights.items():
            weight.detach().copy_(start[name])
        new = found.scores["eval_loss"]
        mixed = (1 - share) * new.mean + share * found.scores.get("retain_loss", new).mean
        tell(
            "A trial of {steps} steps at a rate of {rate:g} ends at {loss:.4f}.",
            steps=steps,
            rate=RATES[rung],
            loss=mixed,
        )
        return mixed if found.is_finite else math.inf

    guess = FIRST_RATE_TIMES_WIDTH / learner.model.embedding().weight.shape[1]
    rung = min(range(len(RATES)), key=lambda at: abs(math.log(RATES[at] / guess)))
    direction = 1 if cost(rung) > cost(rung + 1) else -1
    while cost(rung + direction) < cost(rung):
        rung += direction
    tell("The learning rate is {rate:g}.", rate=RATES[rung])
    return RATES[rung]
