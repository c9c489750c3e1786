"""During and after a run: the panel that every tab shows alike. A poll reads only a few files of bounded size."""

from typing import Any

import gradio as gr
import pandas as pd

from openllm.results.card import CURVE_LABELS
from openllm.results.result import Result
from openllm.runs import lifecycle
from openllm.runs.folder import ACTIVE, READY, Run
from openllm.web import markup
from openllm.web.access import Caller
from openllm.web.actions import Actions
from openllm.web.events import Values, on, toast
from openllm.web.form import Form

POLL_SECONDS = 2
COLOURS = {"training": "#94a3b8", "held-out": "#2563eb", "earlier text": "#ea580c"}


def curve_table(curves: dict[str, list[list[float]]]) -> pd.DataFrame:
    rows = [(step, value, label) for label, points in curves.items() for step, value in points]
    return pd.DataFrame(rows, columns=["step", "value", "curve"])


def plot_update(curves: dict[str, list[list[float]]]) -> Any:
    table = curve_table(curves)
    if table.empty:
        return gr.update(visible=False)
    low, high = float(table["value"].min()), float(table["value"].max())
    margin = (high - low) / 20 or high / 20
    return gr.update(value=table, visible=True, y_lim=[max(0, low - margin), high + margin])


class Live:
    def __init__(self, actions: Actions) -> None:
        self.actions = actions
        self.shown = gr.State({})  # what this tab last got, so that a poll sends only what is new
        self.status = gr.HTML(markup.status_line(READY, None), elem_id="status")
        with gr.Row(elem_id="actions"):
            self.stop = gr.Button("Stop", variant="stop", interactive=False, min_width=90)
            self.resume = gr.Button("Resume", variant="primary", visible=False, min_width=100)
            self.publish = gr.Button("Publish", visible=False, min_width=100)
        self.verdict = gr.HTML(elem_id="verdict")
        with gr.Column(visible=False) as self.after:
            with gr.Row():
                self.download = gr.Button("Download the model", min_width=190)
                self.go_on = gr.Button("Continue from this model", min_width=220)
            self.archive = gr.File(label="The model", interactive=False, visible=False)
            self.snippet = gr.Code(
                language="python", label="Load it", interactive=False, wrap_lines=True, show_line_numbers=False
            )
        axes: dict[str, Any] = {"x": "step", "y": "value", "visible": False, "buttons": []}
        self.losses = gr.LinePlot(
            color="curve", color_map=COLOURS, color_title="", y_title="loss", label="Loss", **axes
        )
        self.panel = gr.JSON(READY, label="Progress", elem_id="panel", max_height=330)
        self.rate = gr.LinePlot(y_title="rate", y_axis_format=".1e", label="Learning rate", height=170, **axes)
        self.log = gr.HTML(elem_id="log")

    def wire(self, page: gr.Blocks, form: Form, events: list[Any]) -> None:
        """`events` are those after which the panel should not wait for its timer."""
        own = [
            on(self.stop.click, lambda caller, _: toast(self.actions.stop(caller))),
            on(
                self.resume.click,
                lambda caller, values: self.actions.resume(caller, self.run_name(values)),
                [self.shown],
            ),
            on(
                self.publish.click,
                lambda caller, values: self.send(caller, values, form),
                [self.shown, form.repo, form.public],
            ),
        ]
        on(self.download.click, self.offer_archive, [self.shown], [self.archive], show_progress="minimal")
        on(
            self.go_on.click,
            lambda caller, values: self.continue_from(caller, values, form),
            [self.shown],
            form.controls,
        )
        outputs = [self.shown, self.status, self.panel, self.stop, self.resume, self.publish, self.verdict, self.after]
        outputs += [self.archive, self.snippet, self.losses, self.rate, self.log]
        on([page.load, gr.Timer(POLL_SECONDS).tick], self.poll, [self.shown], outputs, after=[*events, *own])

    def run_name(self, values: Values) -> str | None:
        return values[self.shown].get("run")

    def poll(self, caller: Caller, values: Values) -> Values:
        run, status = self.actions.progress(caller)
        before, now = values[self.shown], {"run": run and run.name, "status": status}
        if now == before:
            return {}
        updates = {
            self.shown: now,
            self.panel: status,
            self.status: markup.status_line(status, run.settings() if run else None),
        }
        curves = run.curves() if run else {}
        updates[self.losses] = plot_update({label: curves.get(name, []) for name, label in CURVE_LABELS.items()})
        updates[self.rate] = plot_update({"rate": curves.get("learning_rate", [])})
        updates[self.log] = markup.log(run.log_tail() if run else "")
        is_same_phase = before.get("run") == now["run"] and before.get("status", {}).get("status") == status["status"]
        return updates if is_same_phase and status["status"] in ACTIVE else updates | self.buttons(run, status)

    def buttons(self, run: Run | None, status: dict[str, Any]) -> Values:
        is_active = status["status"] in ACTIVE
        result = Result.of(run) if run and not is_active else None
        repo_id = status.get("repo_id") if status.get("published") else None
        possible = lifecycle.actions(run, status) if run else set()
        return {
            self.stop: gr.update(interactive="stop" in possible, visible="stop" in possible or run is None),
            self.resume: gr.update(visible="resume" in possible),
            self.publish: gr.update(visible=result is not None and not repo_id),
            self.verdict: markup.outcome(result, repo_id) if result else "",
            self.after: gr.update(visible=result is not None),
            self.archive: gr.update(value=None, visible=False),
            self.snippet: result.snippet(repo_id or str(run.model)) if result and run else "",
        }

    def send(self, caller: Caller, values: Values, form: Form) -> None:
        toast("Uploading the model…")
        toast(
            self.actions.publish(caller, self.run_name(values), (values[form.repo] or "").strip(), values[form.public])
        )

    def offer_archive(self, caller: Caller, values: Values) -> Values:
        return {self.archive: gr.update(value=self.actions.archive(caller, self.run_name(values)), visible=True)}

    def continue_from(self, caller: Caller, values: Values, form: Form) -> Values:
        run = self.actions.find(caller, self.run_name(values))
        status = lifecycle.status(run)
        toast("This model is now the base. Choose the text, and click Start.")
        return form.showing({"base": status["repo_id"] if status.get("published") else str(run.model)}) | {
            form.repo: ""
        }
