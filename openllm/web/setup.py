"""Before Start: the form, the data's preview, the estimate, settings files and the equivalent command."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

import gradio as gr
from huggingface_hub import get_token

from openllm.data.advice import CHARACTERS_PER_TOKEN, suggest
from openllm.messages import UserError
from openllm.settings import DEMO, PRESETS, Settings, make_settings
from openllm.settings.files import read_settings_file
from openllm.settings.flags import as_flags
from openllm.settings.stored import as_stored
from openllm.system import machine
from openllm.system.storage import json_bytes
from openllm.web import caretaker, markup
from openllm.web.access import Caller
from openllm.web.actions import Actions
from openllm.web.events import Values, on
from openllm.web.form import SAMPLE, Form


class Setup:
    def __init__(self, actions: Actions) -> None:
        self.actions = actions
        self.form = Form(actions.hosted, has_token=machine.in_space() or get_token() is not None)
        self.notes = gr.HTML(elem_id="notes")
        self.start_button = gr.Button("Start", variant="primary")
        with gr.Row():
            self.preview_button = gr.Button("Preview data", size="md", min_width=130)
            self.plan_button = gr.Button("Estimate", size="md", min_width=130)
        self.answer = gr.HTML(elem_id="answer")

    def add_folded(self) -> None:
        self.form.add_folded()
        with gr.Accordion("Settings file and command", open=False):
            self.command = gr.Textbox(label="The same run from the command line", interactive=False, max_lines=12)
            with gr.Row():
                self.save_button = gr.Button("Save settings")
                self.load_button = gr.UploadButton("Load settings", file_types=[".json"])
            self.saved = gr.File(label="Settings file", interactive=False, visible=False)

    def wire(self, page: gr.Blocks) -> Any:
        """Returns the event of a click on Start."""
        form = self.form
        on(
            [control.change for control in form.deciders],
            lambda _, values: form.visibility(values),
            form.deciders,
            form.everything,
            trigger_mode="always_last",
        )
        changes = [page.load, *(control.change for control in form.controls)]
        on(changes, self.describe, form.controls, [self.notes, self.command], trigger_mode="always_last")
        on(form.source.input, self.switch_data, [form.source, form.base], form.controls)
        preset = form.folded["preset"]
        on(
            preset.input,
            lambda _, values: form.showing(Settings(preset=values[preset]).model_dump(include=set(PRESETS["fast"]))),
            [preset],
            form.controls,
        )
        on([form.files.upload, form.names.blur], self.propose, form.controls, [self.answer, *form.controls])
        on(self.preview_button.click, self.preview, form.controls, [self.answer])
        on(self.plan_button.click, self.estimate, form.controls, [self.answer], concurrency_limit=1)
        on(self.save_button.click, self.save, form.controls, [self.saved])
        on(self.load_button.upload, self.load, [self.load_button], form.controls)
        return on(self.start_button.click, self.start, form.controls, [self.answer])

    def describe(self, caller: Caller, values: Values) -> Values:
        try:
            settings = self.form.settings(values)
        except UserError as error:
            return {self.notes: markup.note(str(error)), self.command: ""}
        uploads = self.form.uploads(values)
        notes = markup.sources(settings) + markup.note(caretaker.outlook(caller, settings, bool(uploads)))
        command = shlex.join(["openllm-space", "train", *as_flags(by_file_name(settings, uploads).differences())])
        return {self.notes: notes, self.command: command}

    def switch_data(self, _: Caller, values: Values) -> Values:
        """The sample comes with a base and settings that need no network and about a minute."""
        tuned = {name: value for name, value in DEMO.items() if name != "data"}
        if values[self.form.source] == SAMPLE:
            return self.form.showing(tuned | {"push_to": None})
        if values[self.form.base] == "demo":
            plain = Settings(push_to="auto" if self.form.publish.value else None)
            return self.form.showing(plain.model_dump(include={*tuned, "push_to"}))
        return {}

    def answering(self, working: str, action: Any) -> Any:
        """Updates that say what is going on, and then what came of it: an error stays on the page to be read."""
        yield {self.answer: markup.note(working)}
        try:
            yield action()
        except UserError as error:
            yield {self.answer: markup.note(str(error), "error")}

    def propose(self, caller: Caller, values: Values) -> Any:
        def action() -> Values:
            settings = self.form.settings(values)
            report = self.actions.inspect(caller, settings, self.form.uploads(values), with_base=False)
            if "suggested" not in report or settings.epochs or settings.minutes:
                return {self.answer: markup.data_report(report)}
            proposal = suggest(report.get("total_characters", report["characters"]) / CHARACTERS_PER_TOKEN, settings)
            sequences = proposal["batch_size"] * proposal["accumulation"]
            said = f"Now set to {proposal['steps']:,} steps of {sequences} sequences, which suits this much text."
            return {self.answer: markup.data_report(report, said)} | self.form.showing(proposal)

        yield from self.answering("Reading the data…", action)

    def preview(self, caller: Caller, values: Values) -> Any:
        def action() -> Values:
            report = self.actions.inspect(caller, self.form.settings(values), self.form.uploads(values), with_base=True)
            return {self.answer: markup.data_report(report)}

        yield from self.answering("Reading the data…", action)

    def estimate(self, caller: Caller, values: Values) -> Any:
        def action() -> Values:
            return {
                self.answer: markup.estimate(
                    self.actions.plan(caller, self.form.settings(values), self.form.uploads(values))
                )
            }

        yield from self.answering("Timing a few real steps…", action)

    def start(self, caller: Caller, values: Values) -> Any:
        def action() -> Values:
            self.actions.start(caller, self.form.settings(values), self.form.uploads(values))
            return {self.answer: ""}

        yield from self.answering("Starting…", action)

    def save(self, _: Caller, values: Values) -> Values:
        path = Path(tempfile.mkdtemp(dir=self.actions.downloads.name)) / "settings.json"
        path.write_bytes(json_bytes(as_stored(by_file_name(self.form.settings(values), self.form.uploads(values)))))
        return {self.saved: gr.update(value=str(path), visible=True)}

    def load(self, _: Caller, values: Values) -> Values:
        settings = make_settings(read_settings_file(Path(values[self.load_button])))
        if settings.format_file:
            raise UserError("These settings name a format file, which the page cannot open. Paste it into Row formats.")
        return self.form.showing(settings.model_dump())


def by_file_name(settings: Settings, uploads: list[str]) -> Settings:
    """With uploads under the names that they have on the user's own machine."""
    return settings.but(data=[Path(name).name for name in uploads]) if uploads else settings
