"""Failures that a user can cause. Their text names the cause and the cure, and is shown with no traceback."""

import errno
import shlex

# What pip calls each module that is imported only when a feature needs it.
PACKAGES = {
    "accelerate": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "datasets": "datasets",
    "docx": "python-docx",
    "gradio": "gradio[oauth]",
    "ijson": "ijson",
    "matplotlib": "matplotlib",
    "pandas": "pandas",
    "peft": "peft",
    "pyarrow": "pyarrow",
    "pypdf": "pypdf",
    "pyzstd": "pyzstd",
    "rouge_score": "rouge-score",
    "tensorboard": "tensorboard",
    "tokenizers": "tokenizers",
    "trackio": "trackio",
    "transformers": "transformers",
}


class UserError(Exception):
    exit_status = 1


class UsageError(UserError):
    """The settings are wrong in themselves, whatever the files or the Hub hold."""

    exit_status = 2


def explain(error: BaseException) -> str | None:
    """The sentence for a failure that a user can cure, or None for a fault of the program."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space, then try again or resume the run."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be used ({error.strerror}). Check the path and its permissions."
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Lower --batch-size or --seq-len, or choose a smaller base."
    if isinstance(error, ImportError):
        return explain_import(error)
    return None


def explain_import(error: ImportError) -> str | None:
    module = error.name or ""
    if module.partition(".")[0] == "openllm":
        return None
    if isinstance(error, ModuleNotFoundError) and module in PACKAGES:
        package = PACKAGES[module]
        return f"This needs {package}, which is not installed. Install it with: pip install {shlex.quote(package)}"
    # No command is guessed: a module's name on PyPI may be a stranger's package.
    return f"A package that this needs is missing or does not load ({first_line(error)}). Install or upgrade it."


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to stand inside one of our sentences."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")
