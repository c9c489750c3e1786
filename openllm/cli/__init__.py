"""The command line: parse, call down, print. Results go to stdout, everything else to stderr."""

import logging
import os
import sys

from tqdm import tqdm

from openllm.cli.parser import make_parser
from openllm.messages import explain
from openllm.messages.notices import heard_by, kind_of_notice
from openllm.runs import reply
from openllm.system import machine


class Console(logging.Handler):
    """Writes above the progress bar, and leaves out what the bar already shows."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() and kind_of_notice(record) != "in bar":
            tqdm.write(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage(), sys.stderr)


def run(arguments: list[str] | None = None) -> int:
    """Returns the exit status."""
    options = vars(make_parser().parse_args(arguments))
    console = Console(logging.INFO) if os.environ.get("RANK", "0") == "0" else logging.NullHandler()
    try:
        with heard_by(console):
            options.pop("command")(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        reply.write(error=message)
        print(f"Error: {message}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    return 0


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if sys.argv[1:2] not in (["train"], ["resume"], ["plan"]):
        sys.exit(run())
    machine.restart_with_lean_allocator()
    status = run()
    sys.stdout.flush()
    os._exit(status)  # all is saved, and a thread that reads ahead may be deep in a library or waiting for the Hub
