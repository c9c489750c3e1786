"""The settings form: a simple first screen, and every other setting in folded groups."""

import itertools
import os
from typing import Any

import gradio as gr

from openllm.messages import UserError
from openllm.settings import DEFAULT_DATA, SIZES, Settings, make_settings
from openllm.settings.asked import applies, declared, names_in_order
from openllm.web.controls import from_control, make_control, to_control
from openllm.web.events import Values

DEFAULT, SAMPLE, UPLOAD, NAMED = "default", "sample", "upload", "named"
BASES = [
    *((f"OpenLLM {size}", size) for size in SIZES),
    ("distilbert/distilgpt2", "distilbert/distilgpt2"),
    ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M"),
    ("Tiny demo base", "demo"),
    ("New model, from random weights", "scratch"),
]
SLIDERS = {
    "steps": ("Steps", 100, 10_000, 10),
    "learning_rate": ("Learning rate", 1e-5, 1e-3, 1e-5),
    "batch_size": ("Batch size", 1, 16, 1),
}
NO_TOKEN = "Needs a token: set HF_TOKEN and restart the page. Without it, you can download the model."
FIRST_SCREEN = ("base", "data", "push_to", "public", "backup_data", *SLIDERS)
FOLDED = [name for name in names_in_order() if name not in FIRST_SCREEN and declared(name).on_page]


class Form:
    def __init__(self, hosted: bool, has_token: bool) -> None:
        """Lays out the first screen. `add_folded` lays out the rest, further down."""
        self.hosted = hosted
        defaults, typed = Settings(), "a Hub repo" if hosted else "a Hub repo or a folder"
        self.base = gr.Dropdown(
            BASES, value="small", label="Base model", info=f"Choose a size, or type {typed}", allow_custom_value=True
        )
        choices = [("OpenLLM's Wikipedia text", DEFAULT), ("Built-in sample", SAMPLE), ("Upload files", UPLOAD)]
        self.source = gr.Radio(
            [*choices, ("Hub dataset" if hosted else "Hub dataset or path", NAMED)], value=DEFAULT, label="Data"
        )
        self.files = gr.File(
            label="Documents, tables or zips",
            file_count="multiple",
            visible=False,
            height=130,
            elem_id="files",
        )
        self.names = gr.Textbox(
            label="Datasets", info="OWNER/NAME[:CONFIG[:SPLIT]][@REVISION], one to a line", max_lines=5, visible=False
        )
        self.replay = gr.Checkbox(
            True,
            label="Replay the base's original text",
            info="A quarter of the tokens, so that it forgets less",
            visible=False,
        )
        self.sliders = {
            name: gr.Slider(low, high, getattr(defaults, name) or 3e-4, step=step, label=label, buttons=[])
            for name, (label, low, high, step) in SLIDERS.items()
        }
        with gr.Group():
            self.publish = gr.Checkbox(has_token, label="Publish to the Hub", info=None if has_token else NO_TOKEN)
            self.repo = gr.Textbox(
                label="Repo", placeholder="OWNER/NAME, or blank for auto", max_lines=1, visible=has_token
            )
            self.public = gr.Checkbox(False, label="Make it public", visible=has_token)
            self.backup = gr.Checkbox(
                hosted,
                label="Keep the uploaded text in a private dataset",
                info="So that the run survives a restart",
                visible=False,
            )
        self.folded: dict[str, Any] = {}
        self.groups: dict[str, gr.Accordion] = {}

    def add_folded(self) -> None:
        defaults = Settings().model_dump()
        for title, group in itertools.groupby(FOLDED, lambda name: declared(name).section):
            names = list(group)
            with gr.Accordion(title, open=False, visible=any(applies(name, defaults) for name in names)) as accordion:
                if title == "Training":
                    self.other_rate = gr.Textbox(
                        label="Other learning rate",
                        info="auto to pick it by short trials, or any number; in place of the slider",
                        max_lines=1,
                    )
                with gr.Row(elem_classes="settings"):
                    self.folded |= {name: make_control(name, applies(name, defaults)) for name in names}
            self.groups[title] = accordion

    @property
    def controls(self) -> list[Any]:
        text = [self.source, self.files, self.names, self.replay]
        destination = [self.publish, self.repo, self.public, self.backup]
        return [self.base, *text, *self.sliders.values(), *destination, self.other_rate, *self.folded.values()]

    @property
    def deciders(self) -> list[Any]:
        """The controls that decide which others are shown."""
        folded = [self.folded[name] for name in ("method", "epochs", "minutes")]
        return [self.base, self.source, self.names, self.publish, self.other_rate, *folded]

    @property
    def everything(self) -> list[Any]:
        return [*self.controls, *self.groups.values()]

    def offers_replay(self, values: Values) -> bool:
        base = str(values[self.base])
        return values[self.source] in (UPLOAD, NAMED) and (base in SIZES or "/openllm-" in base)

    def offers_backup(self, values: Values) -> bool:
        earlier_upload = values[self.source] == NAMED and any(
            map(os.path.isabs, (values[self.names] or "").splitlines())
        )
        return self.hosted and values[self.publish] and (values[self.source] == UPLOAD or earlier_upload)

    def uploads(self, values: Values) -> list[str]:
        return list(map(str, values[self.files] or [])) if values[self.source] == UPLOAD else []

    def settings(self, values: Values) -> Settings:
        deciding = {"base": values[self.base], "method": values[self.folded["method"]]}
        chosen = {name: from_control(name, values[it]) for name, it in self.folded.items() if applies(name, deciding)}
        chosen |= {name: values[slider] for name, slider in self.sliders.items()}
        if chosen["epochs"] or chosen["minutes"]:
            del chosen["steps"]
        named = from_control("data", values[self.names]) if (values[self.names] or "").strip() else []
        sources = {DEFAULT: [DEFAULT_DATA], SAMPLE: ["sample"], UPLOAD: self.uploads(values), NAMED: named}
        if not (data := sources[values[self.source]]):
            raise UserError("There is no text yet. Upload files or name a dataset, or choose other data.")
        if self.offers_replay(values) and values[self.replay] and not chosen["replay_data"]:
            chosen["replay_data"] = [DEFAULT_DATA]
        chosen["learning_rate"] = (values[self.other_rate] or "").strip() or chosen["learning_rate"]
        if values[self.publish]:
            chosen |= {"push_to": (values[self.repo] or "").strip() or "auto", "public": values[self.public]}
            chosen["backup_data"] = values[self.backup] and self.offers_backup(values)
        return make_settings(chosen | {"base": (values[self.base] or "").strip(), "data": data})

    def visibility(self, values: Values) -> Values:
        deciding = {"base": values[self.base], "method": values[self.folded["method"]]}
        source, publishes = values[self.source], values[self.publish]
        shown = {control: applies(name, deciding) for name, control in self.folded.items() if declared(name).when}
        shown |= {self.files: source == UPLOAD, self.names: source == NAMED, self.replay: self.offers_replay(values)}
        shown |= {self.repo: publishes, self.public: publishes, self.groups["New model"]: deciding["base"] == "scratch"}
        shown[self.backup] = self.offers_backup(values)
        replaced = {"steps": [self.folded["epochs"], self.folded["minutes"]], "learning_rate": [self.other_rate]}
        usable = {self.sliders[name]: not any(values[it] for it in others) for name, others in replaced.items()}
        updates = {control: gr.update(visible=visible) for control, visible in shown.items()}
        return updates | {slider: gr.update(interactive=is_usable) for slider, is_usable in usable.items()}

    def showing(self, changes: dict[str, Any]) -> Values:
        """The updates that put these settings into the form."""
        updates: Values = {
            self.folded[name]: to_control(name, value) for name, value in changes.items() if name in self.folded
        }
        if "learning_rate" in changes:
            updates[self.other_rate] = "auto" if changes["learning_rate"] == "auto" else ""
        for name, (_, low, high, _) in SLIDERS.items():
            if (value := changes.get(name)) not in (None, "auto"):  # a stored value outside the usual range widens it
                updates[self.sliders[name]] = gr.update(value=value, minimum=min(low, value), maximum=max(high, value))
        if "base" in changes:
            updates[self.base] = changes["base"]
        if "data" in changes:
            names = list(changes["data"])
            source = DEFAULT if names == [DEFAULT_DATA] else SAMPLE if names == ["sample"] else NAMED
            updates |= {self.source: source, self.names: to_control("data", names) if source == NAMED else ""}
            updates[self.replay] = source != NAMED  # for named data, the settings say what to replay
        if "push_to" in changes:
            updates |= {
                self.publish: bool(changes["push_to"]),
                self.repo: "" if changes["push_to"] in (None, "auto") else changes["push_to"],
            }
        switches = {"public": self.public, "backup_data": self.backup}
        # Settings without local data say nothing of whether to keep it.
        said = changes.keys() - ([] if any(map(os.path.isabs, changes.get("data", ()))) else ["backup_data"])
        return updates | {control: changes[name] for name, control in switches.items() if name in said}
