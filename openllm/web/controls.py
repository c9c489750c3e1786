"""A control for any setting, and the way from its value to the setting's and back."""

import json
from typing import Any, get_args

import gradio as gr

from openllm.messages import UserError
from openllm.settings import Settings, flag
from openllm.settings.flags import DATA_SETTINGS, kind_of

SPELLINGS = {
    "lora": "LoRA",
    "rslora": "rsLoRA",
    "dora": "DoRA",
    "loraplus": "LoRA+",
    "rope": "RoPE",
    "neftune": "NEFTune",
    "mb": "MB",
}


def label_of(name: str) -> str:
    first, *rest = name.split("_")
    return " ".join([SPELLINGS.get(first, first.capitalize()), *(SPELLINGS.get(word, word) for word in rest)])


def make_control(name: str, visible: bool = True) -> Any:
    field, kind = Settings.model_fields[name], kind_of(name)
    shared = {"label": label_of(name), "info": field.description, "value": to_control(name, field.default)}
    shared |= {"visible": visible, "min_width": 220, "interactive": True}
    if kind == "switch":
        return gr.Checkbox(**shared)
    if kind == "choice":
        return gr.Dropdown(list(get_args(field.annotation)), filterable=False, **shared)
    if kind == "list":
        return gr.Textbox(
            lines=1, max_lines=5, placeholder="One to a line" if name in DATA_SETTINGS else "a, b", **shared
        )
    # Numbers are typed as text too, so that one can be left blank, and 1e-4 can be written.
    return gr.Textbox(max_lines=5 if kind == "mapping" else 1, **shared)


def to_control(name: str, value: Any) -> Any:
    kind = kind_of(name)
    if kind == "list":
        return ("\n" if name in DATA_SETTINGS else ", ").join(map(str, value))
    if kind == "mapping":
        return json.dumps(value, ensure_ascii=False) if value else ""
    return value if kind in ("switch", "choice") else "" if value is None else str(value)


def from_control(name: str, value: Any) -> Any:
    kind = kind_of(name)
    if kind in ("switch", "choice"):
        return value
    if not (text := (value or "").strip()):
        return Settings.model_fields[name].default
    if kind == "list":
        lines = (text if name in DATA_SETTINGS else text.replace(",", "\n")).splitlines()
        return [line.strip() for line in lines if line.strip()]
    try:
        return json.loads(text) if kind == "mapping" else text
    except ValueError as error:
        raise UserError(
            "{flag} is not valid JSON ({error}). Correct it, or leave it blank.", flag=flag(name), error=error
        ) from None
