"""Flags made from the settings object."""

import argparse
import json
from collections.abc import Iterable
from typing import Any, get_args

from openllm.settings import Settings, flag
from openllm.settings.asked import declared
from openllm.settings.flags import kind_of


def json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not JSON ({error})") from None


OPTIONS: dict[str, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "list": {"action": "extend", "nargs": "+", "metavar": "X"},
    "mapping": {"type": json_object, "metavar": "JSON"},
    "number": {"metavar": "N"},
    "text": {"metavar": "X"},
}


def add_settings(
    parser: argparse.ArgumentParser, names: Iterable[str], required: Iterable[str] = (), title: str = "settings"
) -> Any:
    """Only the flags that are given show up in the result, as text: the settings object converts and checks them."""
    names, groups = list(names), {}
    for name in names:
        field, kind = Settings.model_fields[name], kind_of(name)
        options = OPTIONS.get(kind, {"choices": get_args(field.annotation)})
        shown = " ".join(map(str, field.default)) if kind == "list" else field.default
        default = f" (default: {shown})" if shown and name not in required else ""
        heading = declared(name).section if len(names) > 25 else title
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        description = f"{field.description}{default}".replace("%", "%%")
        groups[heading].add_argument(
            flag(name), default=argparse.SUPPRESS, required=name in required, help=description, **options
        )
    return groups.get(title)
