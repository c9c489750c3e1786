"""The page's layout."""

import os
from typing import Any

import gradio as gr

from openllm.messages import UserError
from openllm.system import machine
from openllm.web import markup
from openllm.web.access import OWN_TRAINER, Caller
from openllm.web.actions import Actions
from openllm.web.api import add_routes
from openllm.web.events import Values, on
from openllm.web.history import History
from openllm.web.live import Live
from openllm.web.playground import Evaluator, Playground
from openllm.web.setup import Setup

HOUR = 3600
# On a narrow screen the panel is below the form.
SHOW_THE_PANEL = """() => setTimeout(() => {
    if (!document.querySelector('#answer .error')) document.querySelector('#status').scrollIntoView({block: 'center'})
}, 300)"""


def build_page(actions: Actions) -> gr.Blocks:
    with gr.Blocks(title="OpenLLM Space", analytics_enabled=False, delete_cache=(HOUR, 12 * HOUR)) as page:
        gr.HTML(markup.header(machine.describe()), elem_id="header")
        resumed_from_hub = add_welcome(page, actions)
        with gr.Tabs() as tabs:
            with gr.Tab("Train", id="train"), gr.Row():
                with gr.Column(scale=5, min_width=300):
                    setup = Setup(actions)
                    setup.add_folded()
                with gr.Column(scale=6, min_width=300, elem_id="live"):
                    live = Live(actions)
            with gr.Tab("Playground") as tab:
                Playground(actions, tab)
            with gr.Tab("Evaluate") as tab:
                Evaluator(actions, tab)
            with gr.Tab("History") as tab:
                history = History(actions)
        started = setup.wire(page)
        started.then(None, js=SHOW_THE_PANEL, api_visibility="private")
        live.wire(page, setup.form, [started, resumed_from_hub, history.wire(tab, tabs, setup.form)])
        add_routes(actions)
    # Idle, Gradio's queue wakes a thousand times a second, which takes 4% of a core from training.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.05, 0.1
    return page


def add_welcome(page: gr.Blocks, actions: Actions) -> Any:
    """Signing in, and the visitor's unfinished runs on the Hub. Returns the event of resuming one."""
    if machine.in_space() and os.environ.get("OAUTH_CLIENT_ID"):
        gr.LoginButton(size="md", elem_id="sign-in")
    notice = gr.HTML(visible=False, elem_id="notice")
    with gr.Row(visible=False, equal_height=True) as offer:
        repo = gr.Dropdown([], label="You have an unfinished run on the Hub", allow_custom_value=True, scale=3)
        button = gr.Button("Resume from the Hub", variant="primary")

    def greet(caller: Caller, _: Values) -> Values:
        if not caller.may_start:
            reason = caller.refusal if caller.name else f"Sign in to start a run. {OWN_TRAINER}"
            return {notice: gr.update(value=markup.duplicate_offer(reason, os.environ["SPACE_ID"]), visible=True)}
        try:
            names = list(actions.runs_on_hub(caller))
        except UserError as error:
            return {notice: gr.update(value=markup.warnings([str(error)]), visible=True)}
        return {offer: gr.update(visible=True), repo: gr.update(choices=names, value=names[0])} if names else {}

    def resume(caller: Caller, values: Values) -> Values:
        actions.resume_from_hub(caller, values[repo] or "")
        return {offer: gr.update(visible=False)}

    on(page.load, greet, outputs=[notice, offer, repo])
    return on(button.click, resume, [repo], [offer])
