"""Earlier runs: their results, their curves side by side, and what can still be done with them."""

from pathlib import Path
from typing import Any

import gradio as gr

from openllm.messages import UserError
from openllm.runs.folder import Run
from openllm.settings import make_settings
from openllm.web import markup
from openllm.web.access import Caller
from openllm.web.actions import Actions
from openllm.web.events import Values, on, toast
from openllm.web.form import Form
from openllm.web.live import plot_update

COLUMNS = ["Run", "State", "Base", "Data", "Steps", "Held-out loss", "Result"]
FIRST_COMPARED = 4


def short(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name.partition("@")[0]


class History:
    def __init__(self, actions: Actions) -> None:
        self.actions = actions
        self.table = gr.HTML(elem_id="history")
        self.compared = gr.Dropdown([], multiselect=True, label="Runs to compare", allow_custom_value=True)
        self.plot = gr.LinePlot(
            x="step",
            y="value",
            color="curve",
            color_title="run",
            y_title="loss",
            label="Held-out loss",
            visible=False,
            buttons=[],
        )
        with gr.Row():
            self.run = gr.Dropdown([], label="Selected run", allow_custom_value=True, min_width=240)
            self.repo = gr.Textbox(
                label="Repo to publish it to",
                placeholder="OWNER/NAME, or blank for its own",
                max_lines=1,
                min_width=240,
            )
        with gr.Row():
            self.resume, self.publish, self.reuse = (
                gr.Button(it) for it in ("Resume run", "Publish run", "Reuse settings")
            )
            self.delete = gr.Button("Delete run", variant="stop")
        self.sure = gr.Checkbox(
            False, label="Yes, delete the selected run's folder from this machine. The Hub is not touched."
        )

    def wire(self, tab: gr.Tab, tabs: gr.Tabs, form: Form) -> Any:
        """Returns the event of a click on Resume."""

        def to_first_tab(updates: Values | None) -> Values:
            return (updates or {}) | {tabs: gr.update(selected="train")}

        def reuse(caller: Caller, values: Values) -> Values:
            run = self.actions.find(caller, values[self.run])
            settings = make_settings(run.record().asked) if run.record().asked else run.settings()
            return to_first_tab(form.showing(settings.model_dump() | {"push_to": settings.push_to and "auto"}))

        def resume(caller: Caller, values: Values) -> Values:
            self.actions.resume(caller, values[self.run])
            return to_first_tab(None)

        published = on(self.publish.click, self.send, [self.run, self.repo])
        deleted = on(self.delete.click, self.remove, [self.run, self.sure], [self.sure])
        on(tab.select, self.refresh, [], [self.table, self.compared, self.run, self.plot], after=[published, deleted])
        on(
            self.compared.input,
            lambda caller, values: self.overlay(caller, values[self.compared]),
            [self.compared],
            [self.plot],
        )
        on(self.reuse.click, reuse, [self.run], [tabs, *form.controls])
        return on(self.resume.click, resume, [self.run], [tabs])

    def row(self, run: Run) -> list[str]:
        settings, status = run.settings(), self.actions.launcher.status(run)
        losses = " → ".join(f"{status[name]:.3f}" for name in ("base_eval_loss", "eval_loss") if name in status)
        steps = f"{status['current_step']:,} of {status['total_steps']:,}"
        data = ", ".join(map(short, settings.data))
        return [
            run.name,
            status["status"],
            short(settings.base),
            data,
            steps,
            losses,
            status.get("verdict") or status.get("message", ""),
        ]

    def refresh(self, caller: Caller, _: Values) -> Values:
        runs = self.actions.runs(caller)
        names = [run.name for run in runs]
        return {
            self.table: markup.table(COLUMNS, [self.row(run) for run in runs]),
            self.compared: gr.update(choices=names, value=names[:FIRST_COMPARED]),
            self.run: gr.update(choices=names, value=names[0] if names else None),
        } | self.overlay(caller, names[:FIRST_COMPARED])

    def overlay(self, caller: Caller, names: list[str]) -> Values:
        runs = [run for run in self.actions.runs(caller) if run.name in names]
        return {self.plot: plot_update({run.name: run.curves().get("eval_loss", []) for run in runs})}

    def send(self, caller: Caller, values: Values) -> None:
        toast("Uploading the model…")
        toast(self.actions.publish(caller, values[self.run], (values[self.repo] or "").strip()))

    def remove(self, caller: Caller, values: Values) -> Values:
        if not values[self.sure]:
            raise UserError("Deleting cannot be undone. Tick the box below first.")
        self.actions.delete(caller, values[self.run])
        return {self.sure: False}
