"""Working inside someone else's program, and leaving it as it was."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from openllm.messages import UserError, explain
from openllm.messages.terminal import on_terminal
from openllm.system import machine

READER_THREAD, THREAD_SECONDS = "openllm reader", 2


@contextmanager
def as_guest() -> Iterator[None]:
    threads, loggers = set(threading.enumerate()), logging.root.manager.loggerDict.values()
    levels = {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
    with on_terminal(), keeping_torch_settings():
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError) or (message := explain(error)) is None:
                raise
            raise UserError(message) from error
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
            deadline = time.monotonic() + THREAD_SECONDS
            for thread in set(threading.enumerate()) - threads:
                if thread.name == READER_THREAD:
                    thread.join(max(0, deadline - time.monotonic()))
            machine.release_freed_memory()


@contextmanager
def keeping_torch_settings() -> Iterator[None]:
    if (torch := sys.modules.get("torch")) is None:  # the caller has none yet
        yield
        return
    threads, precision, random_state = (
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.get_rng_state(),
    )
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        torch.set_rng_state(random_state)
        torch.set_flush_denormal(False)
