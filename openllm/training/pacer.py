"""The learning rate of each step, and the watch on a run's first tenth that may lower it."""

from dataclasses import replace
from typing import Any

from openllm.messages import caveat, warn
from openllm.settings import Batching, Schedule, Settings
from openllm.system.shelf import ShelvedWeights
from openllm.training.evaluator import Evaluator
from openllm.training.learner import Learner

WRECKED_BY = 0.1  # nats of cost above the base's
MOST_RETREATS, RETREAT = 3, 4
FEWEST_WATCHED, MOST_WATCHED = 512, 4096  # tokens of each held-out set


class Pacer:
    def __init__(self, learner: Learner, evaluator: Evaluator) -> None:
        self.learner, self.evaluator = learner, evaluator
        self.first_step = self.retreats = 0
        self.start: ShelvedWeights | None = None

    def begin(self, schedule: Schedule, batching: Batching, start: ShelvedWeights | None) -> None:
        """`start` is the weights of step 0, if the run may go back to them."""
        self.schedule, self.start = schedule, start
        self.watched_tokens = min(MOST_WATCHED, max(FEWEST_WATCHED, schedule.steps * batching.tokens // 200))

    def rate(self) -> float:
        """After a retreat, the schedule is drawn anew over the steps that are left."""
        left = replace(self.schedule, steps=self.schedule.steps - self.first_step)
        return left.rate_after(self.learner.steps_done - self.first_step)

    def watch(self) -> bool:
        """Returns whether the weights went back to the base's."""
        since, tenth = self.learner.steps_done - self.first_step, max(1, self.schedule.steps // 10)
        if (
            since not in (tenth // 2, tenth)
            or self.learner.steps_done == self.schedule.steps
            or not self._is_wrecking()
        ):
            return False
        step, rate = self.learner.steps_done, self.schedule.peak_rate
        if self.start is None or self.retreats == MOST_RETREATS:
            warn(
                "At step {step:,} the model is clearly worse than its base. Stop, and start again with a "
                "--learning-rate below {rate:g}, or with auto.",
                step=step,
                rate=rate,
            )
            return False
        self.schedule = replace(self.schedule, peak_rate=float(f"{rate / RETREAT:.2g}"))
        caveat(
            "At step {step:,} the model was clearly worse than its base, so the run went back to the base's weights, "
            "with a rate of {lower:g} in place of {rate:g}.",
            step=step,
            lower=self.schedule.peak_rate,
            rate=rate,
        )
        self.start.restore()
        self.learner.restart()
        self.learner.steps_done = self.first_step = step
        self.retreats += 1
        return True

    def _is_wrecking(self) -> bool:
        base, brief = self.evaluator.scorecard.base, self.evaluator.briefer(self.watched_tokens)
        if base is None or not self.evaluator.objective.teaches_text:
            return False
        found = brief.evaluate(self.learner.steps_done)
        base_cost = base.scores["eval_loss"].first(len(brief.held_out.passages)).mean
        return not self.evaluator.cost(found) <= base_cost + WRECKED_BY  # which a NaN is not either

    def state_dict(self) -> dict[str, Any]:
        return {"first_step": self.first_step, "retreats": self.retreats, "peak_rate": self.schedule.peak_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_step, self.retreats = state.get("first_step", 0), state.get("retreats", 0)
        if self.retreats:
            self.schedule = replace(self.schedule, peak_rate=state["peak_rate"])


def schedule_of(settings: Settings) -> Schedule:
    """Once the length and the rate are derived."""
    assert settings.warmup_steps is not None and isinstance(settings.learning_rate, float)
    return Schedule(settings.steps, settings.warmup_steps, settings.learning_rate, settings.schedule)
