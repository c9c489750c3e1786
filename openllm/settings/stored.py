"""Settings as config.json and a settings file hold them."""

from collections.abc import Mapping
from typing import Any

from openllm.messages import Message, UsageError
from openllm.settings.asked import RUN_LENGTHS, Settings, names_in_order, validated
from openllm.settings.resolved import default_warmup
from openllm.system.formats import Format


def from_version_1(values: dict[str, Any]) -> dict[str, Any]:
    values = {"as_release": "1.0", "anchor": 0} | values
    if values.get("preset") != "fast":
        values.setdefault("learning_rate", 3e-4)
    # It did not say what was derived. A warmup that is just what the steps would give most likely was.
    steps, warmup = values.get("steps"), values.get("warmup_steps")
    if isinstance(steps, int) and warmup == default_warmup(steps):
        values["derived"] = {"warmup_steps": {"from": None, "to": warmup}}
    return values


SETTINGS = Format(from_version_1)


def as_stored(settings: Settings) -> dict[str, Any]:
    values = settings.model_dump(mode="json")
    return SETTINGS.stamped({name: values[name] for name in names_in_order()} | {"derived": settings.derivations()})


def without_derivations(stored: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that were asked for, and those that were derived. One that was edited since counts as asked for."""
    values = SETTINGS.upgraded(stored, Message("The settings file"))
    try:
        derivations = {name: (it["from"], it["to"]) for name, it in values.pop("derived", {}).items()}
    except (AttributeError, KeyError, TypeError):
        raise UsageError("The entry 'derived' in the settings is damaged. Remove it.") from None
    edited = {name for name, (_, value) in derivations.items() if str(values.get(name)) != str(value)}
    if edited & set(RUN_LENGTHS):
        edited |= set(RUN_LENGTHS)
    derived = {name: value for name, (_, value) in derivations.items() if name not in edited}
    return values | {name: derivations[name][0] for name in derived}, derived


def make_settings(stored: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Settings:
    """The settings of a new run, in which `given` wins over `stored`."""
    asked, _ = without_derivations(stored)
    return validated(asked, given or {})


def settings_of_run(stored: Mapping[str, Any]) -> Settings:
    """The settings of the run that stored them, which keeps what it derived."""
    asked, derived = without_derivations(stored)
    return validated(asked, {}).deriving(**derived)
