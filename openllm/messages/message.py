"""A message is its English text, and also the template and values from which the page words it in its own way."""

import string
from collections.abc import Callable, Mapping
from typing import Any, Self


def english_plural(count: float) -> int:
    return 0 if count == 1 else 1


class Wording(string.Formatter):
    """`str.format`, with two additions: `{count:file|files}` picks a plural form, and a list is sentences by commas.

    `reword` turns a template into another, and never sees the values, so a user's text stays as it is.
    """

    def __init__(self, reword: Callable[[str], str] = str, plural: Callable[[float], int] = english_plural) -> None:
        self.reword, self.plural = reword, plural

    def __call__(self, text: str) -> str:
        return self.fill(text.template, text.values) if isinstance(text, Message) else text

    def fill(self, template: str, values: Mapping[str, Any]) -> str:
        return self.vformat(self.reword(template), (), values) if values else self.reword(template)

    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" in format_spec:
            return format_spec.split("|")[self.plural(value)]
        if isinstance(value, list):
            return ", ".join(self.format_field(item, format_spec) for item in value)
        return format(self(value), format_spec)


class Message(str):
    """A template names a setting by its flag."""

    template: str
    values: dict[str, Any]

    def __new__(cls, template: str, /, **values: Any) -> Self:
        if isinstance(template, cls) and not values:
            return template
        values = {name: storable(value) for name, value in values.items()}
        message = super().__new__(cls, Wording().fill(template, values))
        message.template, message.values = template, values
        return message

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.template,), self.values

    def stored(self) -> dict[str, Any]:
        return {"template": self.template, "values": {name: as_json(value) for name, value in self.values.items()}}


def storable(value: Any) -> Any:
    if isinstance(value, BaseException) and value.args and isinstance(value.args[0], Message):
        return value.args[0]
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    return value if isinstance(value, str | int | float) else str(value)


def as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [as_json(item) for item in value]
    return value.stored() if isinstance(value, Message) else value


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if isinstance(value, dict):
        return Message(value["template"], **{name: from_json(inner) for name, inner in value["values"].items()})
    return value


def sentences(*parts: object) -> Message:
    """Sentences one after another, less the empty ones."""
    values = {f"part{at}": part for at, part in enumerate(filter(None, parts))}
    return Message(" ".join(f"{{{name}}}" for name in values), **values)


def templates_in(value: Any) -> dict[str, Any]:
    """Of the messages in some JSON, by their English text. Stored beside it, they let a reader word it anew."""
    if isinstance(value, Message):
        return {str(value): value.stored()}
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {text: stored for item in items for text, stored in templates_in(item).items()}


def with_templates(value: Any, templates: Mapping[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: with_templates(item, templates) for key, item in value.items()}
    if isinstance(value, list):
        return [with_templates(item, templates) for item in value]
    return from_json(templates[value]) if isinstance(value, str) and value in templates else value
