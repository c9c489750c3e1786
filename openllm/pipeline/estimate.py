"""How long a plan takes, from real work that is then undone."""

import bisect
import math
import statistics
import time
from functools import partial
from typing import NamedTuple, Self

import torch

from openllm.data.batching.packing import count_scored
from openllm.data.batching.stream import Batches, Step
from openllm.data.splits.eval_set import EvalSet
from openllm.evaluation.evaluators.endings import REQUESTS
from openllm.evaluation.losses import loss_on
from openllm.inference import own_text
from openllm.inference.sampling import Sampling, decode
from openllm.models.interface import LanguageModel
from openllm.pipeline.baseline import recall_tokens
from openllm.pipeline.plan import Prepared
from openllm.pipeline.resources import trained_bytes
from openllm.pipeline.setup import Setup, set_up
from openllm.system import cluster
from openllm.training import lr_search
from openllm.training.objectives.anchor import SHARE, Anchored
from openllm.training.trainer import Trainer

TOKENS_IN_REPLY = 32
TIMING_SECONDS, MOST_TIMED_STEPS, TIMED_TOKENS, TIMED_SCORED_TOKENS = 5, 50, 4, 512
WARM_UP_SEQUENCES = 2  # some objectives compare one with another
TRAINING_OVER_SCORING = 3  # a forward and a backward pass
DISK_BYTES_PER_SECOND = 4e8  # assumed, since a plan may write nothing; saving is a small share of any run
EXPORT_SECONDS = 2


class Speed(NamedTuple):
    """In seconds."""

    step: float
    scored_token: float
    sampled_token: float


class Estimate:
    """From the time of a step, a scored token and a sampled token, gives that of each phase of a run of any length."""

    def __init__(self, prepared: Prepared, setup: Setup, speed: Speed) -> None:
        self.prepared, self.setup, self.speed = prepared, setup, speed
        sampler, given = setup.sampler, ["retain_loss"] if prepared.held_out.earlier else []
        self.is_chat_model = bool(sampler and sampler.is_chat_model)
        own_sets = (not given) + self.is_chat_model if sampler else 0
        self.own_tokens = own_sets * own_text.ROWS * own_text.HELD_OUT_LENGTH
        self.is_base_cached = bool(sampler and sampler.cache.has(partial(own_text.held_out_samples, sampler, given)))

    @classmethod
    def timed(cls, prepared: Prepared) -> Self:
        """With real steps, which are undone."""
        setup = set_up(prepared)
        setup.trainer.objective.use_stand_ins(prepared.plan.batching)
        sampled = seconds_per_sampled_token(prepared.model) if setup.sampler else 0
        step = seconds_per_step(setup.trainer, setup.batches)
        speed = Speed(step, seconds_per_scored_token(prepared, setup), sampled)
        return cls(prepared, setup, cluster.from_main(lambda: speed))

    def phases(self, steps: int, is_pool_cached: bool = False) -> dict[str, float]:
        """Those after `resolve`, in their order."""
        (studied, _, held_out, plan), (per_step, per_scored, per_sampled) = self.prepared, self.speed
        trainer, settings = self.setup.trainer, studied.inputs.settings
        ahead, reference = (it.work_ahead(plan.batching, steps) for it in (trainer.objective, self.setup.objective))
        quiz = studied.quizzes.count * TOKENS_IN_REPLY * per_sampled
        endings = len(REQUESTS) * self.is_chat_model * TOKENS_IN_REPLY * per_sampled
        recall = 0 if plan.is_studying else recall_tokens(steps, plan.batching) * per_scored
        validated = self.own_tokens + sum(size_of(it) for it in (held_out.new, held_out.earlier) if it)
        validation = (1 + math.ceil(steps / settings.eval_every)) * (validated * per_scored + quiz)
        validation -= self.is_base_cached * self.own_tokens * per_scored
        saves = max(
            1, steps / min(settings.save_every, settings.eval_every), steps * per_step / 60 / settings.save_minutes
        )
        weights = trained_bytes(trainer.model)
        saving = saves * (weights + trainer.optimizer.state_bytes()) / DISK_BYTES_PER_SECOND
        return {
            "base_text": 0 if self.is_base_cached else self.own_tokens * per_sampled,
            "reference": reference.steps * per_step + reference.scored * per_scored,
            "anchor": (ahead.scored - reference.scored) * per_scored
            + ahead.sampled * per_sampled * (not is_pool_cached),
            "base_scores": recall + quiz + (0 if self.is_base_cached else endings),
            "rate_search": lr_search.steps_spent(steps, plan.batching) * per_step if plan.searches_rate else 0,
            "steps": steps * per_step + validation + saving,
            "evaluation": recall + quiz + endings,
            "export": 2 * weights / DISK_BYTES_PER_SECOND + EXPORT_SECONDS,
        }

    def of_plan(self) -> dict[str, float]:
        objective, plan = self.setup.trainer.objective, self.prepared.plan
        is_cached = isinstance(objective, Anchored) and objective.is_pool_cached(plan.batching, plan.schedule.steps)
        return self.phases(plan.schedule.steps, is_cached)

    def steps_within(self, seconds: float) -> int:
        candidates = range(1, int(seconds / self.speed.step) + 2)
        return max(1, bisect.bisect_right(candidates, seconds, key=lambda steps: sum(self.phases(steps).values())))


def guess_seconds(prepared: Prepared, setup: Setup, steps_done: int) -> dict[str, float]:
    """For the time left before step 1. It takes no step, so that it costs about a second and changes nothing."""
    model, plan = prepared.model, prepared.plan
    scored = forward = seconds_per_scored_token(prepared, setup)
    if model.precision != torch.float32:
        with model.autocast():
            forward = seconds_per_scored_token(prepared, setup)
    step = TRAINING_OVER_SCORING * forward * plan.batching.tokens / cluster.size() * (1 + SHARE * bool(plan.anchor))
    speed = Speed(step, scored, seconds_per_sampled_token(model) if setup.sampler else 0)
    seconds = Estimate(prepared, setup, speed).of_plan()
    return seconds | {"steps": seconds["steps"] * (1 - steps_done / plan.schedule.steps)}


def seconds_per_scored_token(prepared: Prepared, setup: Setup) -> float:
    brief, started = prepared.held_out.new.first(TIMED_SCORED_TOKENS), time.perf_counter()
    loss_on(prepared.model, brief, setup.objective.micro_batches)
    return (time.perf_counter() - started) / size_of(brief)


def size_of(eval_set: EvalSet) -> int:
    """Prompts cost as much as what is scored."""
    return sum(window.size for window in eval_set.windows)


def seconds_per_step(trainer: Trainer, batches: Batches) -> float:
    """At a rate of zero, so the weights stay as they are."""
    started = time.perf_counter()
    times: list[float] = []
    trainer.steps_done = trainer.optimizer.heaviest_step()
    with batches.rewound():
        while len(times) < 2 or (
            len(times) < MOST_TIMED_STEPS and cluster.from_main(lambda: time.perf_counter() - started < TIMING_SECONDS)
        ):
            before = time.perf_counter()
            step = batches.next_step()
            trainer.step(step if times else warm_up_part(step), 0.0)
            times.append(time.perf_counter() - before)
    trainer.restart()
    return statistics.fmean(times[1:])  # without the warm-up


def warm_up_part(step: Step) -> Step:
    """Enough to allocate the gradients and the optimizer's state."""
    packs = [[min(examples, key=lambda it: it.size)] for examples in step.packs[:WARM_UP_SEQUENCES]]
    return Step(packs, count_scored(packs), step.epoch)


def seconds_per_sampled_token(model: LanguageModel) -> float:
    steps = decode(model, [[model.tokenizer.bos]] * own_text.ROWS, Sampling(TIMED_TOKENS, temperature=1), stops=())
    next(steps)
    started = time.perf_counter()
    count = sum(map(len, steps))
    return (time.perf_counter() - started) / count
