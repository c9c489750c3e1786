"""Failures that a user can cause. Their text names the cause and the cure, and is shown with no traceback."""

import errno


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
    return None


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to stand inside one of our sentences."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")
