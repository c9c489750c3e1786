"""The form's text and quiz, as `inspect` reads them."""

import os
from functools import cached_property, partial
from typing import Any

from openllm.messages import UserError
from openllm.settings import Settings, make_settings
from openllm.web import names
from openllm.web.actions import INSPECTED_SETTINGS
from openllm.web.background import Job, Jobs
from openllm.web.form.fields import NAMES, data_of, has_own_text, typed_values
from openllm.web.visit import Visit

LONGEST_PATH = 4096


class Preview:
    def __init__(self, visit: Visit) -> None:
        self.visit, self.form = visit, visit.state.form
        self.reading: Settings | None = None
        self.job: Job | None = None
        self.quiz_job: Job | None = None

    def read(self, waits: bool) -> list[str]:
        """Returns the names of the data."""
        visit, form = self.visit, self.form
        data = data_of(form, visit.uploads_of(form))
        if visit.caller.may_start:
            typed = typed_values(form, set(INSPECTED_SETTINGS) & set(NAMES))
            if typed.get("stage") == "ppo":  # it needs one named, though reading never opens it
                typed["reward_model"] = "small"
            reading = make_settings({}, typed | {"data": data})
            visit.check_is_here(reading)
            self.reading, self.job = (
                reading,
                self._inspect(visit.background.previews, reading, waits and has_own_text(form)),
            )
        return data

    def read_quiz(self, settings: Settings, waits: bool) -> None:
        """Raises what the run would, once it had fetched its base."""
        reading = Settings(data=settings.quiz, encoding=settings.encoding, keep_junk=True, keep_secrets=True)
        self.quiz_job = job = self._inspect(self.visit.background.quizzes, reading, waits)
        if job and job.error:
            raise UserError(job.error)
        if job and job.result and job.result.get("stage") != "sft":
            raise UserError(
                "{label} is no quiz. Give a table with the columns question and answer.",
                label=names.of_data(settings.quiz),
            )

    def _inspect(self, jobs: Jobs, reading: Settings, waits: bool) -> Job | None:
        visit = self.visit
        visit.actions.admit(visit.caller, reading)
        job = visit.want(jobs, reading.model_dump_json(), partial(visit.actions.inspect, visit.caller, reading))
        if job and waits:
            job.ended.wait()
        return job

    @property
    def report(self) -> dict[str, Any]:
        return (self.job and self.job.result) or {}

    @property
    def error(self) -> str | None:
        return self.job.error if self.job else None

    @property
    def is_awaited(self) -> bool:
        """Whether the stage and the length are yet to come from the data."""
        return self.reading is not None and has_own_text(self.form) and not self.report and not self.error

    @property
    def stage(self) -> str:
        return self.report.get("stage", "pretrain")

    @property
    def characters(self) -> int:
        return self.report.get("total_characters", self.report.get("characters", 0))

    @property
    def characters_to_study(self) -> int:
        return self.report.get("characters_to_study", self.characters)

    @property
    def has_documents(self) -> bool:
        """Perhaps beside conversations. Until the text has been read, it is taken to."""
        return self.stage == "pretrain" or (self.stage == "sft" and not all(self.report["example_prompts"]))

    @property
    def is_own_files(self) -> bool:
        if self.form.source == "named" and self.reading:
            return all(os.path.exists(os.path.expanduser(name)) for name in self.reading.data)
        return self.form.source in ("upload", "earlier")

    @cached_property
    def shown_file(self) -> Job | None:
        """The text of the one file that the user has asked to read."""
        visit, name = self.visit, self.visit.state.shown_file.replace("\0", "").strip()[:LONGEST_PATH]
        if not (name and self.reading and self.report):
            return None
        work = partial(visit.actions.inspect, visit.caller, self.reading, file=name)
        return visit.want(visit.background.shown_files, (self.reading.model_dump_json(), name), work)
