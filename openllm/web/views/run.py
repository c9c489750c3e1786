"""One run: how far it is, what came of it, and what can be done with it now."""

from functools import cached_property
from typing import Any

from openllm.messages import Message, UserError
from openllm.results.changes import Finding
from openllm.results.result import Result
from openllm.results.usage import Section, ways_to_run
from openllm.runs import checkpoint, lifecycle
from openllm.runs.folder import ACTIVE, Run
from openllm.settings import Settings
from openllm.web import names
from openllm.web.actions import has_written_model
from openllm.web.controls import label_of, to_control
from openllm.web.state import Dialog
from openllm.web.views.charts import Bars, Chart, bars_of, chart, charts_of_run
from openllm.web.views.destination import Destination
from openllm.web.visit import Visit

PHASES = {
    "Ready": Message("Ready"),
    "Preparing": Message("Preparing"),
    "Training": Message("Training"),
    "Uploading": Message("Uploading"),
    "Completed": Message("Completed"),
    "Stopped": Message("Stopped"),
    "Interrupted": Message("Interrupted"),
    "Failed": Message("Failed"),
}
NEXT_STAGES = {
    "pretrain": ("sft", Message("Next: teach it to answer")),
    "sft": ("dpo", Message("Next: teach it preferences")),
    "reward": ("ppo", Message("Next: train its base against it")),
}


class RunView:
    def __init__(self, visit: Visit, run: Run, status: dict[str, Any] | None = None) -> None:
        self.visit, self.run, self.name, self.title = visit, run, names.key_of(run), names.title_of(run)
        self.status = status or visit.actions.launcher.status(run)
        self.is_active = self.status["status"] in ACTIVE
        self.record = run.record()

    @cached_property
    def settings(self) -> Settings:
        return self.run.settings()

    @cached_property
    def result(self) -> Result | None:
        return None if self.is_active else Result.of(self.run)

    @property
    def is_stopping(self) -> bool:
        return self.is_active and self.run.stop_path.exists()

    @property
    def other_starter(self) -> str | None:
        caller = self.visit.caller
        return self.record.starter if caller.name and self.record.starter != caller.name else None

    @property
    def message(self) -> str:
        """Less what the phase or the verdict says already."""
        words = self.visit.words
        text = words(self.visit.with_titles(self.status.get("waiting") or self.status.get("message", "")))
        if self.result:
            text = text.replace(words(self.result.verdict.headline), "")
        return "" if text == words(Message("Training.")) else text.strip()

    @property
    def repo_id(self) -> str | None:
        return self.status.get("repo_id") if self.status.get("published") else None

    @cached_property
    def possible(self) -> set[str]:
        """Only what can work, for this caller and at this moment."""
        caller, possible = self.visit.caller, set[str](lifecycle.actions(self.run, self.status))
        if has_written_model(self.run, self.status):
            possible.add("use")
        if self.other_starter or not caller.may_start:
            possible -= {"resume", "publish"}
        if self.visit.is_busy:
            possible -= {"resume"}
        if not caller.token:
            possible -= {"publish"}
        if caller.may_start and not self.record.awaits_download:
            possible.add("reuse")
        has_weights = checkpoint.last_step(self.run) > 0 if self.is_active else "use" in possible
        if caller.may_start and has_weights and self.settings.stage != "reward":  # which scores, and does not write
            possible |= {"try"} if self.is_active else {"try", "continue"}
        return possible

    @property
    def next_stage(self) -> Message | None:
        if self.result and "reuse" in self.possible and self.settings.stage in NEXT_STAGES:
            return NEXT_STAGES[self.settings.stage][1]
        return None

    @property
    def dialog(self) -> Dialog | None:
        dialog = self.visit.state.dialog
        is_own = dialog is not None and dialog.run == self.name
        return dialog if dialog and is_own and dialog.kind in {"rename", *self.possible} else None

    @property
    def publish_dialog(self) -> dict[str, Any]:
        """It opens on this run's own visibility, whatever the form says."""
        return {"kind": "publish", "run": self.name, "public": self.settings.public}

    @cached_property
    def destination(self) -> Destination:
        if not (self.result and self.dialog):
            raise UserError("This run has no model yet. Resume it, and let it finish or stop it.")
        return Destination.of_run(self.visit, self.run, self.result, self.dialog)

    def charts(self) -> list[Chart]:
        return charts_of_run(self.run.curves(), self.status["total_steps"] if self.is_active else 0)

    def rate_chart(self) -> Chart | None:
        return chart(label_of("learning_rate"), [("", "faint", self.run.curves().get("learning_rate", []))])

    def bars(self) -> list[Bars]:
        return list(bars_of(self.result.verdict)) if self.result else []

    def changes(self) -> list[tuple[Message, str]]:
        """From the base to the saved model, which need not be the last step's."""
        if self.result is None:
            return []
        verdict = self.result.verdict
        new = {"share": Message("Preferences"), "reward": Message("Reward"), "bits per byte": Message("Bits per byte")}
        measures = (
            (new.get(verdict.new.unit, Message("Loss on new text")), verdict.new),
            (Message("Loss on what it knew"), verdict.earlier),
            (Message("Recall"), verdict.recall),
        )
        return [(label, f"{it.figure(it.before)} → {it.figure(it.after)}") for label, it in measures if it]

    def advice_label(self, finding: Finding) -> Message:
        changes = [
            Message("{setting}: {value}", setting=label_of(name), value=to_control(name, value))
            for name, value in finding.settings.items()
        ]
        return Message("Prepare the next run ({changes})", changes=changes)

    def ways_to_run(self) -> list[Section]:
        assert self.result
        local = "./model" if self.visit.actions.hosted else str(self.run.model)
        return ways_to_run(self.result, self.repo_id or local)
