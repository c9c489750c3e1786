"""How long the run will be and take: from `plan`, and until that has answered, from the size of the text."""

import os
from functools import cached_property, partial
from typing import Any, NamedTuple

from openllm.data.report import dominant_file
from openllm.messages import Message
from openllm.settings import SIZES, length
from openllm.system import machine
from openllm.web.background import Job
from openllm.web.form.bases import LISTED, Base
from openllm.web.views.setup.choices import Choices

FOLLOW_THE_DATA = ("steps", "batch_size", "accumulation")
NOT_PLANNED = {"push_to": None, "public": False, "overwrite": False, "backup_data": False}
# From the runs of docs/performance.md: for each character, with 135M weights on two cores.
# Studying takes a third less for long sentences, and a third more for a handbook's short ones.
SECONDS_STUDYING, SECONDS_READING, MEASURED_WEIGHTS, MEASURED_CORES = 0.18, 0.012, 135 * 10**6, 2
SECONDS_BESIDE, MOST_USEFUL_CORES = 180, 8  # sampling and scoring take some time, however short the text
MOST_CHARACTERS_READ = 11 * 10**6  # three times over, in a default run on a CPU


class Key(NamedTuple):
    others: str
    base: str
    steps: int | None


class Estimate:
    def __init__(self, choices: Choices) -> None:
        self.choices, self.visit, self.settings = choices, choices.visit, choices.settings

    @property
    def can_be_made(self) -> bool:
        """Steps on this machine say nothing of a rented one."""
        choices = self.choices
        return bool(self.settings and self.visit.caller.may_start and choices.preview.report and not choices.offer)

    @property
    def is_automatic(self) -> bool:
        return os.environ.get("OPENLLM_AUTO_ESTIMATE") != "0"

    def ask(self) -> Job | None:
        assert self.settings
        visit, planned = self.visit, self.settings.but(**NOT_PLANNED)
        return visit.want(visit.background.estimates, self._key, partial(visit.actions.plan, visit.caller, planned))

    @cached_property
    def _key(self) -> Key:
        assert self.settings
        others = self.settings.but(**NOT_PLANNED).model_dump_json(exclude={"base", "steps"})
        return Key(others, self.settings.base, self.settings.steps)

    @cached_property
    def job(self) -> Job | None:
        visit, jobs = self.visit, self.visit.background.estimates
        if visit.is_busy:
            jobs.forget_failure(visit.page)  # the run's start cut it short
        if not self.can_be_made:
            return None
        if self.is_automatic and not visit.is_busy:
            return self.ask()
        return visit.watch(jobs.known(visit.page, (visit.caller.name, self._key)))

    @cached_property
    def plan(self) -> dict[str, Any]:
        return (self.job and self.job.result) or {}

    @property
    def studies(self) -> bool:
        return bool(self.plan["study"]) if self.plan else self.choices.may_study

    @property
    def data_warnings(self) -> list[Message]:
        """Studying asks for every fact equally often, so no file outweighs the others."""
        idle = [dominant_file().template] if self.studies else []
        found = self.choices.preview.report.get("warnings", [])
        return [it for it in found if getattr(it, "template", it) not in idle]

    @cached_property
    def derived(self) -> dict[str, int]:
        """The length and the step's size."""
        choices = self.choices
        if self.settings is None or (self.studies and not self.plan):
            return {}
        if choices.form.source in (None, "default") and choices.base in SIZES:
            work = length.Workload(None, length.CPU, is_openllms_own_job=True)
        elif sequences := choices.preview.report.get("sequences"):
            work = length.Workload(sequences, length.GPU if choices.hardware.has_gpu else length.CPU)
        else:
            return {}
        return length.derive(self.settings, work) | {name: self.plan[name] for name in FOLLOW_THE_DATA if self.plan}

    def _earlier_plans(self) -> list[tuple[Key, dict[str, Any]]]:
        """Those that differ at most in the base and the steps, the latest first."""
        found = self.visit.background.estimates.results()
        return [
            (key, it) for (name, key), it in found if (name, key.others) == (self.visit.caller.name, self._key.others)
        ]

    @property
    def seconds(self) -> float | None:
        """Until this length is timed, another length of the same run says about as much."""
        if self.plan or not (self.settings and self.settings.steps) or self.choices.preview.is_awaited:
            return self.plan.get("seconds")
        other = next((plan for key, plan in self._earlier_plans() if key.base == self.settings.base), None)
        if other is None:
            return None
        return max(1, other["seconds"] + (self.settings.steps - other["steps"]) * other["seconds_per_step"])

    def rough_seconds(self, base: Base) -> float | None:
        """With that base: in proportion to the weights of one that was timed here, or else on other CPUs."""
        settings, choices = self.settings, self.choices
        if settings is None or settings.minutes or choices.offer or not choices.preview.report:
            return None
        timed = [
            (LISTED[key.base], it)
            for key, it in self._earlier_plans()
            if key.base in LISTED and key.steps == settings.steps
        ]
        if timed:
            other, plan = min(timed, key=lambda pair: abs(pair[0].weights - base.weights))
            writing = (plan["study"] and plan["study"]["seconds"]) or 0
            return writing + (plan["seconds"] - writing) * base.weights / other.weights
        if choices.hardware.has_gpu or settings.steps or settings.epochs:
            return None
        characters, cores = choices.preview.characters, min(machine.cpu_cores(), MOST_USEFUL_CORES)
        studies = choices.wish == "answer" and choices.preview.has_documents
        seconds = characters * SECONDS_STUDYING if studies else min(characters, MOST_CHARACTERS_READ) * SECONDS_READING
        return (SECONDS_BESIDE + seconds) * base.weights / MEASURED_WEIGHTS * MEASURED_CORES / cores
