"""The two rivals of `time_to_quality`: how good the baseline gets, and how soon `Trainer` gets as good."""

import time
from typing import Any

import transformers

from benchmarks import recipes
from benchmarks.recipes import Document


def steps_that_fit(folder: str, train: list[Document], minutes: float) -> int:
    baseline = recipes.Baseline(folder, train, steps=1)
    started = time.perf_counter()
    baseline.step()
    return int(minutes * 60 / (time.perf_counter() - started))


def run_baseline(folder: str, train: list[Document], new: list[Document], old: list[Document], steps: int) -> dict:
    baseline = recipes.Baseline(folder, train, steps)
    before = {"base_loss": recipes.loss_on(baseline.model, new), "base_retain": recipes.loss_on(baseline.model, old)}
    started = time.perf_counter()
    for _ in range(steps):
        baseline.step()
    seconds = time.perf_counter() - started
    after = {"loss": recipes.loss_on(baseline.model, new), "retain": recipes.loss_on(baseline.model, old)}
    return {"steps": steps, "seconds": seconds, **before, **after}


class StopAtLoss(transformers.TrainerCallback):
    """Times the steps alone, so that watching the held-out loss costs `Trainer` nothing."""

    def __init__(self, new: list[Document], target: float, every: int) -> None:
        self.new, self.target, self.every = new, target, every
        self.seconds, self.loss = 0.0, float("inf")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        self.seconds += time.perf_counter() - self.started
        if state.global_step % self.every == 0:
            self.loss = recipes.loss_on(model, self.new)
            control.should_training_stop |= self.loss <= self.target


def run_trainer(folder: str, train: list[Document], new: list[Document], old: list[Document], baseline: dict) -> dict:
    watch = StopAtLoss(new, baseline["loss"], every=max(2, baseline["steps"] // 100))
    trainer = recipes.trainer(recipes.load(folder), train, watch)
    steps = trainer.train().global_step
    return {"steps": steps, "seconds": watch.seconds, "loss": watch.loss, "retain": recipes.loss_on(trainer.model, old)}
