"""Wiring a control to a handler, the same way everywhere."""

import functools
import html
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gradio as gr

from openllm.messages import explain
from openllm.web.access import Caller, identify

Values = dict[Any, Any]  # by control
Handler = Callable[[Caller, Values], Any]


def caller_of(token: gr.OAuthToken | None) -> Caller:
    return identify(token.token if token else None)


@contextmanager
def shown_as_message() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        # Gradio shows the text as HTML.
        raise gr.Error(html.escape(message, quote=False), duration=20, print_exception=False) from None


def explained(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        with shown_as_message():
            return function(*arguments, **options)

    return wrapper


def toast(message: str) -> None:
    gr.Info(html.escape(message))


def on(
    triggers: Any,
    handler: Handler,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    after: Sequence[Any] = (),
    **options: Any,
) -> Any:
    """The handler gets the caller and the inputs' values, and returns the outputs' updates by control.

    It also runs when any of the events in `after` has ended.
    """

    def call(token: gr.OAuthToken | None, *values: Any) -> Any:
        with shown_as_message():
            return handler(caller_of(token), dict(zip(inputs, values, strict=True))) or (gr.skip() if outputs else None)

    def stream(token: gr.OAuthToken | None, *values: Any) -> Iterator[Any]:
        with shown_as_message():
            yield from handler(caller_of(token), dict(zip(inputs, values, strict=True)))

    function = stream if inspect.isgeneratorfunction(handler) else call
    options = {"show_progress": "hidden", "concurrency_limit": 8, "api_visibility": "private"} | options
    for event in after:
        event.then(function, list(inputs), list(outputs), **options)
    return gr.on(triggers, function, list(inputs), list(outputs), **options)
