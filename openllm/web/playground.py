"""Trying models out: the playground, and evaluation on chosen text."""

import secrets
from collections.abc import Iterator
from typing import Any

import gradio as gr

from openllm.messages import UserError
from openllm.settings import make_settings
from openllm.web import markup
from openllm.web.access import Caller
from openllm.web.actions import EVALUATED_TOKENS, Actions
from openllm.web.controls import from_control, make_control
from openllm.web.events import Values, on
from openllm.web.form import BASES


class Playground:
    def __init__(self, actions: Actions, tab: gr.Tab) -> None:
        self.actions = actions
        self.run = gr.Dropdown(
            [], label="Run", info="Its base and its model continue the same prompt", allow_custom_value=True
        )
        self.prompt = gr.Textbox("The most important", label="Prompt", lines=2, max_length=20_000)
        with gr.Row(elem_classes="settings"):
            self.sampling = {
                "temperature": gr.Slider(0, 2, 0.7, step=0.05, label="Temperature", buttons=[]),
                "top_k": gr.Slider(0, 200, 40, step=1, label="Top-k", buttons=[]),
                "top_p": gr.Slider(0.05, 1, 1, step=0.05, label="Top-p", buttons=[]),
                "max_new_tokens": gr.Slider(10, 500, 80, step=10, label="New tokens", buttons=[]),
            }
        button = gr.Button("Generate", variant="primary")
        with gr.Row():
            self.outputs = [
                gr.Textbox(label=label, lines=8, interactive=False, min_width=260) for label in ("Base", "New model")
            ]
        on(tab.select, self.list_runs, outputs=[self.run])
        on(
            button.click,
            self.generate,
            [self.run, self.prompt, *self.sampling.values()],
            self.outputs,
            concurrency_limit=1,
        )

    def list_runs(self, caller: Caller, _: Values) -> Values:
        names = [run.name for run in self.actions.runs(caller) if run.model.is_dir()]
        return {self.run: gr.update(choices=names, value=names[0] if names else None)}

    def generate(self, caller: Caller, values: Values) -> Iterator[Values]:
        sampling = {name: values[slider] for name, slider in self.sampling.items()} | {"seed": secrets.randbelow(2**31)}
        texts = self.actions.compare(caller, values[self.run], values[self.prompt], sampling)
        for pair in texts:
            yield dict(zip(self.outputs, pair, strict=True))


class Evaluator:
    def __init__(self, actions: Actions, tab: gr.Tab) -> None:
        self.actions = actions
        self.model = gr.Dropdown(
            [], label="Model", info="A run's model, a size, or any Hub repo", allow_custom_value=True
        )
        with gr.Row():
            self.names = gr.Textbox(
                "sample",
                label="Text to score",
                info="Hub datasets or sample, one to a line; files, if given, are used instead",
                max_lines=5,
            )
            self.files = gr.File(label="Files to score", file_count="multiple", height=130)
        with gr.Accordion("How to read the text", open=False), gr.Row(elem_classes="settings"):
            names = ("split_on", "text_column", "encoding", "prompt_column", "response_column", "chat_template")
            self.reading = {name: make_control(name) for name in names}
        button = gr.Button("Score the model", variant="primary")
        self.answer = gr.HTML(elem_id="score")
        on(tab.select, self.list_models, outputs=[self.model])
        on(
            button.click,
            self.evaluate,
            [self.model, self.names, self.files, *self.reading.values()],
            [self.answer],
            concurrency_limit=1,
        )

    def list_models(self, caller: Caller, _: Values) -> Values:
        runs = [(f"Run {run.name}", str(run.model)) for run in self.actions.runs(caller) if run.model.is_dir()]
        choices = runs + [choice for choice in BASES if choice[1] != "scratch"]
        return {self.model: gr.update(choices=choices, value=choices[0][1])}

    def evaluate(self, caller: Caller, values: Values) -> Iterator[Values]:
        yield {self.answer: markup.note("Scoring…")}
        uploads = list(map(str, values[self.files] or []))
        try:
            chosen: dict[str, Any] = {
                name: from_control(name, values[control]) for name, control in self.reading.items()
            }
            chosen |= {"base": values[self.model], "data": uploads or from_control("data", values[self.names])}
            answer = markup.score(self.actions.evaluate(caller, make_settings(chosen), uploads), EVALUATED_TOKENS)
        except UserError as error:
            answer = markup.note(str(error), "error")
        yield {self.answer: answer}
