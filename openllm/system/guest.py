"""Working inside someone else's program, and leaving it as it was."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from huggingface_hub.utils import are_progress_bars_disabled

from openllm.messages import UserError, explain
from openllm.messages.terminal import on_terminal
from openllm.system import machine

OUR_THREAD, THREAD_SECONDS = "openllm", 2
ONE_AT_A_TIME = threading.RLock()  # threads share torch's random numbers, and the log
OWNS_PROCESS = ContextVar("owns_process", default=False)  # as the command line does


@contextmanager
def as_guest() -> Iterator[None]:
    with ONE_AT_A_TIME, on_terminal(), keeping_torch_settings(), keeping_progress_bars():
        threads, loggers = set(threading.enumerate()), logging.root.manager.loggerDict.values()
        levels = {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError) or (message := explain(error)) is None:
                raise
            raise UserError(message) from error
        finally:
            for logger, level in levels.items():
                if logger.level != level:  # each call visits every logger
                    logger.setLevel(level)
            deadline = time.monotonic() + THREAD_SECONDS
            for thread in set(threading.enumerate()) - threads:
                if thread.name == OUR_THREAD:
                    thread.join(max(0, deadline - time.monotonic()))
            machine.release_freed_memory()


@contextmanager
def keeping_torch_settings() -> Iterator[None]:
    if (torch := sys.modules.get("torch")) is None:  # the caller has none yet
        yield
        return
    threads = torch.get_num_threads()
    precision = torch.get_float32_matmul_precision()
    random_state = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        torch.set_rng_state(random_state)
        torch.set_flush_denormal(False)


@contextmanager
def keeping_progress_bars() -> Iterator[None]:
    """transformers' switch sets the Hub's too."""
    were_off = are_progress_bars_disabled()
    try:
        yield
    finally:
        if not were_off and (transformers := sys.modules.get("transformers")):
            transformers.logging.enable_progress_bar()
