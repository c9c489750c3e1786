"""Failures that a user can cause. Their text names the cause and the cure, and is shown with no traceback."""

import errno
import shlex
from typing import Any

from openllm.messages.message import Message

# What pip calls each module that is imported only when a feature needs it.
PACKAGES = {
    "accelerate": "accelerate",
    "authlib": "authlib",
    "babel": "babel",
    "bitsandbytes": "bitsandbytes",
    "datasets": "datasets",
    "docx": "python-docx",
    "fastapi": "fastapi",
    "gguf": "gguf",
    "gradio": "gradio[oauth]",
    "ijson": "ijson",
    "lxml": "lxml",
    "matplotlib": "matplotlib",
    "pandas": "pandas",
    "peft": "peft",
    "pyarrow": "pyarrow",
    "pypdf": "pypdf",
    "pysubs2": "pysubs2",
    "python_calamine": "python-calamine",
    "pyzstd": "pyzstd",
    "rensa": "rensa",
    "rouge_score": "rouge-score",
    "tensorboard": "tensorboard",
    "tokenizers": "tokenizers",
    "trackio": "trackio",
    "transformers": "transformers",
}


class UserError(Exception):
    exit_status = 1

    def __init__(self, template: str, /, **values: Any) -> None:
        self.message = Message(template, **values)
        super().__init__(self.message)


class UsageError(UserError):
    """The settings are wrong in themselves, whatever the files or the Hub hold."""

    exit_status = 2


def explain(error: BaseException) -> Message | None:
    """The sentence for a failure that a user can cure, or None for a fault of the program."""
    if isinstance(error, UserError):
        return error.message
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Message("The disk is full. Free some space, then try again or resume the run.")
    if isinstance(error, OSError) and error.filename:
        return Message(
            "{filename} cannot be used ({strerror}). Check the path and its permissions.",
            filename=error.filename,
            strerror=error.strerror,
        )
    if isinstance(error, MemoryError):
        return Message("The machine ran out of memory. Lower --batch-size or --seq-len, or choose a smaller base.")
    if isinstance(error, ImportError):
        return explain_import(error)
    return None


def explain_import(error: ImportError) -> Message | None:
    module = error.name or ""
    if module.partition(".")[0] == "openllm":
        return None
    if isinstance(error, ModuleNotFoundError) and module in PACKAGES:
        package = PACKAGES[module]
        return Message(
            "This needs {package}, which is not installed. Install it with: pip install {quoted}",
            package=package,
            quoted=shlex.quote(package),
        )
    # No command is guessed: a module's name on PyPI may be a stranger's package.
    return Message(
        "A package that this needs is missing or does not load ({reason}). Install or upgrade it.",
        reason=first_line(error),
    )


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to stand inside one of our sentences."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")
