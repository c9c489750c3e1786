"""The routes for scripts."""

import functools
import html
import time
from collections.abc import Callable
from typing import Any

import gradio as gr

from openllm.messages import UserError, explain
from openllm.runs.folder import ACTIVE
from openllm.settings import SIZES, make_settings
from openllm.web.access import Caller, identify
from openllm.web.actions import Actions


def caller_of(token: gr.OAuthToken | None) -> Caller:
    return identify(token.token if token else None)


def explained(route: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(route)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:
            return route(*arguments, **options)
        except Exception as error:
            if (message := explain(error)) is None:
                raise
            # Gradio shows the text as HTML.
            raise gr.Error(html.escape(message, quote=False), print_exception=False) from None

    return wrapper


def add_routes(actions: Actions) -> None:
    def start_complete_training(
        model_size: str = "small",
        max_steps: float = 1000,
        learning_rate: float = 3e-4,
        batch_size: float = 4,
        token: gr.OAuthToken | None = None,
    ) -> str:
        """Train on the default data, upload, and return the closing message. The run outlives the call."""
        caller = caller_of(token)
        values = {"base": model_size, "steps": max_steps, "learning_rate": learning_rate, "batch_size": batch_size}
        try:
            if model_size not in SIZES:
                raise UserError(
                    "There is no size {model_size!r}. Choose from {sizes}.",
                    model_size=model_size,
                    sizes=", ".join(SIZES),
                )
            run = actions.start(caller, make_settings(values | {"push_to": "auto" if caller.token else None}))
        except UserError as error:
            return str(error)
        while (status := actions.launcher.status(run))["status"] in ACTIVE:
            time.sleep(0.5)
        return f"{status['status']}: {status['message']}"

    def start_run(settings: dict, token: gr.OAuthToken | None = None) -> dict:
        """Start a run with the keys of config.json, and return its first status at once."""
        if not isinstance(settings, dict):
            raise UserError("The settings must be a dict with the keys of config.json.")
        run = actions.start(caller_of(token), make_settings(settings))
        return actions.launcher.status(run) | {"run": run.name}

    def update_progress(token: gr.OAuthToken | None = None) -> dict:
        """The content of status.json."""
        return actions.progress(caller_of(token))[1]

    def stop_training(token: gr.OAuthToken | None = None) -> str:
        """End the run after its current step, with a checkpoint and a model."""
        return actions.stop(caller_of(token))

    routes: tuple[Any, ...] = (start_complete_training, start_run, update_progress, stop_training)
    for route in routes:
        gr.api(explained(route), api_name=route.__name__, concurrency_limit=None)
