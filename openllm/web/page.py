"""The Gradio app: one element that page.js fills with the view, sign-in, and the routes for scripts."""

import os
from pathlib import Path

import gradio as gr

from openllm.system import machine
from openllm.web.actions import Actions
from openllm.web.api import add_routes

STATIC = Path(__file__).with_name("static")


def has_sign_in() -> bool:
    return machine.in_space() and bool(os.environ.get("OAUTH_CLIENT_ID"))


def head() -> str:
    """Given as `css`, the styles would be rewritten by Gradio, which splits selectors at every comma."""
    return "".join(f"<style>{path.read_text(encoding='utf-8')}</style>" for path in sorted(STATIC.glob("*.css")))


def build_page(actions: Actions) -> gr.Blocks:
    script = "\n".join((STATIC / name).read_text(encoding="utf-8") for name in ("morph.js", "page.js"))
    with gr.Blocks(title="OpenLLM Space", analytics_enabled=False, delete_cache=(3600, 3600), fill_width=True) as page:
        gr.HTML(html_template='<div id="page"></div>', js_on_load=script, apply_default_css=False)
        if has_sign_in():
            gr.LoginButton(visible=False)  # with one on the page, Gradio serves the routes that our link leads to
        add_routes(actions)
    # Idle, Gradio's queue wakes a thousand times a second, which takes 4% of a core from training.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.05, 0.1
    return page
