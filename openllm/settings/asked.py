"""Every setting, declared once. The flags, the form, the API, config.json and docs/settings.md come from here."""

import codecs
import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import webencodings
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from openllm.messages import UsageError
from openllm.system.storage import FORMAT_VERSION, check_version, read_json

DEFAULT_DATA = "lemms/openllm-training-data"
SIZES = ("small", "medium", "large")
DATA_SETTINGS = ("data", "eval_data", "replay_data", "retain_data")
MODEL_SETTINGS = ("base", "tokenizer", "adapter")
READING_SETTINGS = ("data", "split_on", "text_column", "encoding", "max_documents", "dedupe", "stream_above_mb")
PAIR_SETTINGS = ("prompt_column", "response_column", "chat_template", "row_formats", "format_file")
MOST_SEQUENCES = 2**16  # in one step of one process
RUN_LENGTHS = ("steps", "epochs", "minutes")
PRESETS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fast": {"learning_rate": "auto", "batch_size": 2, "accumulation": 1, "schedule": "linear", "precision": "fastest"},
}
# The `demo` command, and the page's built-in sample.
DEMO: dict[str, Any] = {
    "base": "demo",
    "data": ["sample"],
    "replay_data": ["sample-earlier"],
    "steps": 200,
    "learning_rate": 1e-3,
    "batch_size": 8,
    "accumulation": 1,
    "eval_every": 50,
}

Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names or [])]


@dataclass(frozen=True)
class Placement:
    """Where the form and the help show a setting."""

    group: str
    when: Mapping[str, str] = field(default_factory=dict)  # the other settings' values under which it applies
    on_page: bool = True


def setting(placement: Placement, default: Any, description: str, **limits: Any) -> Any:
    declared = Field(default, description=description, **limits)
    declared.metadata.append(placement)
    return declared


base_ = partial(setting, Placement("Base"))
scratch = partial(setting, Placement("New model", when={"base": "scratch"}))
data_ = partial(setting, Placement("Data"))
pairs = partial(setting, Placement("Pairs and templates"))
held_out = partial(setting, Placement("Evaluation and forgetting"))
method_ = partial(setting, Placement("Method"))
freeze = partial(setting, Placement("Method", when={"method": "freeze"}))
lora = partial(setting, Placement("Method", when={"method": "lora"}))
training = partial(setting, Placement("Training"))
saving = partial(setting, Placement("Saving and publishing"))
hardware = partial(setting, Placement("Hardware"))
command_line = partial(setting, Placement("Command line only", on_page=False))


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    base: str = base_("small", "small, medium, large, OWNER/NAME[@REVISION], a folder, scratch or demo", min_length=1)
    tokenizer: str | None = base_(None, "Another repo or folder to take the tokenizer from")
    add_tokens: int = base_(0, "Pieces to learn from the data and add to an OpenLLM base's vocabulary", ge=0, le=10**6)
    rope_scaling: Literal["none", "linear", "yarn"] = base_("none", "Stretch a base's rotary positions")
    rope_factor: float = base_(2.0, "How many times longer RoPE scaling makes the context", gt=1)

    size: Literal["small", "medium", "large"] = scratch("small", "The shape of a new model")
    vocab_size: int = scratch(32_000, "Tokens of a new tokenizer; fewer if the text supports no more", ge=300, le=10**6)
    width: int | None = scratch(None, "Embedding width, in place of the size's", ge=1)
    depth: int | None = scratch(None, "Number of layers, in place of the size's", ge=1)
    heads: int | None = scratch(None, "Attention heads, in place of the size's", ge=1)
    context: int | None = scratch(None, "Longest sequence, in place of the size's", ge=8)

    data: Names = data_(
        (DEFAULT_DATA,), "Files, folders, sample, or Hub datasets as OWNER/NAME[:CONFIG[:SPLIT]][@REVISION]"
    )
    data_weights: tuple[PositiveFloat, ...] = data_((), "Each source's weight in tokens; by default, its size")
    split_on: Literal["file", "paragraph", "line"] = data_("file", "What a document is in a text file")
    text_column: str = data_("text", "The column that holds the text in a table")
    encoding: str = data_("utf-8", "Encoding of files that have no byte-order mark")
    max_documents: int | None = data_(None, "Read no more documents than this", ge=1)
    dedupe: bool = data_(False, "Remove exact repeats of a document")
    stream_above_mb: float = data_(64, "A larger Hub dataset is streamed; a smaller one is read whole first", ge=0)

    prompt_column: str | None = pairs(None, "The column of prompts, which are read but not scored")
    response_column: str | None = pairs(None, "The column of responses, which are scored")
    chat_template: bool = pairs(False, "Render pairs, or a messages column, with the tokenizer's chat template")
    row_formats: dict[str, str] = pairs({}, 'Templates for rows, as JSON: {"question,answer": "%question% %answer%"}')

    eval_data: Names = held_out((), "Held-out text, never trained on; by default it is cut from the data")
    eval_fraction: float | None = held_out(
        None, "Share to hold out; by default 5%, down to 1% of large data", gt=0, lt=1
    )
    eval_tokens: int | None = held_out(None, "Most tokens that an evaluation scores of each set", ge=1)
    eval_every: int = held_out(100, "Steps between evaluations", ge=1)
    patience: int | None = held_out(None, "End early after this many evaluations without a new best", ge=1)
    replay_data: Names = held_out((), "Earlier material to mix in, so that the model keeps what it knew")
    replay_fraction: float | None = held_out(None, "Share of the tokens that is replay; by default 0.25", ge=0, lt=1)
    retain_data: Names = held_out((), "Text on which forgetting is measured; by default it is cut from the replay")

    method: Literal["full", "freeze", "lora"] = method_("full", "Train every weight, some layers, or an adapter")
    train_layers: int = freeze(2, "Train this many of the last layers", ge=1)
    train_modules: Names = freeze((), "Train the modules with these names instead, such as mlp or ln_f")
    lora_rank: int = lora(16, "Rank of the adapter", ge=1)
    lora_alpha: float = lora(32, "The adapter's output is scaled by alpha over the rank", gt=0)
    lora_dropout: float = lora(0.0, "Dropout on the adapter's input", ge=0, lt=1)
    lora_targets: Names = lora((), "Names of the modules to adapt; by default every linear layer but the output")
    lora_embeddings: bool = lora(False, "Train the token embeddings and the output layer too")
    rslora: bool = lora(False, "Scale by alpha over the square root of the rank (rsLoRA)")
    dora: bool = lora(False, "Learn each weight's magnitude apart from its direction (DoRA)")
    loraplus_ratio: float = lora(1.0, "Learning rate of the B matrices over that of the A matrices (LoRA+)", gt=0)
    adapter: str | None = lora(None, "An earlier adapter to train further; it keeps its own shape")
    merge: bool = lora(False, "Publish the merged model in place of the adapter")
    quantize: Literal["none", "8bit", "4bit"] = lora("none", "Hold the frozen base in fewer bits")
    neftune_alpha: float = method_(0.0, "Strength of the noise on the embeddings (NEFTune); 5 is usual", ge=0)

    preset: Literal["plain", "fast"] = training("plain", "fast sets whatever you leave unset for a good model soonest")
    steps: int = training(1000, "Optimizer steps", ge=1)
    epochs: float | None = training(None, "Passes over the data, in place of steps", gt=0)
    minutes: float | None = training(None, "Time budget, in place of steps", gt=0)
    learning_rate: PositiveFloat | Literal["auto"] = training(3e-4, "Peak rate, or auto to pick it by short trials")
    batch_size: int = training(4, "Sequences per pass, in each process", ge=1)
    accumulation: int = training(4, "Passes per step", ge=1)
    seq_len: int | None = training(None, "Tokens per sequence; by default 512, or the base's context if less", ge=8)
    warmup_steps: int | None = training(None, "By default 50, or a tenth of a run under 500 steps", ge=0)
    schedule: Literal["cosine", "linear", "constant", "wsd"] = training("cosine", "How the rate falls after warmup")
    optimizer: Literal["adamw", "adafactor"] = training("adamw", "adafactor keeps almost no state, to save memory")
    weight_decay: float = training(0.01, "Decay, on matrices only", ge=0)
    clip: float = training(1.0, "Largest gradient norm; 0 turns clipping off", ge=0)
    dropout: float = training(0.0, "Dropout in the model", ge=0, lt=1)
    seed: int = training(0, "Seed of the data order and of all randomness", ge=0, lt=2**32)

    push_to: str | None = saving(None, "OWNER/NAME, or auto; by default nothing is uploaded")
    public: bool = saving(False, "Make a new repo public")
    overwrite: bool = saving(False, "Replace another model that the repo holds")
    backup_data: bool = saving(False, "Keep local data in a private dataset repo, so that the Hub alone can resume")
    save_every: int = saving(100, "Steps between checkpoints", ge=1)
    save_minutes: float = saving(5, "Longest time between checkpoints", gt=0)
    upload_minutes: float = saving(3, "Shortest time between checkpoint uploads", ge=0)
    log_every: int = saving(10, "Steps between lines of train.log", ge=1)
    report_to: Literal["none", "tensorboard", "trackio"] = saving("none", "Send the metrics to a tracker too")

    device: str = hardware("auto", "auto, cpu, mps, cuda or cuda:N", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    precision: Literal["auto", "fastest", "fp32", "bf16", "fp16"] = hardware(
        "auto", "auto is bf16 or else fp16 on CUDA, and fp32 elsewhere; fastest also takes bf16 on a CPU that has it"
    )
    gradient_checkpointing: bool = hardware(False, "Recompute activations: less memory, more time")
    compile: Literal["auto", "on", "off"] = hardware("auto", "auto compiles the layers for long runs on CUDA")
    parallel: Literal["ddp", "fsdp"] = hardware("ddp", "With several processes, copy the model to each or shard it")

    output: str | None = command_line(None, "The run folder; by default a new one under runs/")
    format_file: str | None = command_line(None, "A JSON file of row formats")
    trust_remote_code: bool = command_line(False, "Let the base's repo run its own Python code")

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return PRESETS.get(str(values.get("preset")), {}) | values

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        templated = self.row_formats or self.format_file
        contradictions = {
            "--data names nothing. Give a file, a folder or a Hub dataset": not self.data or not all(self.data),
            "--epochs and --minutes each set the run's length. Give one": self.epochs and self.minutes,
            "--data-weights needs one weight for each --data source": len(self.data_weights) not in (0, len(self.data)),
            "--replay-fraction needs --replay-data to draw from": self.replay_fraction and not self.replay_data,
            "--prompt-column and --response-column go together": bool(self.prompt_column) != bool(self.response_column),
            "Row formats replace pairs and chat templates. Give one": templated and self.has_pairs,
            "--base scratch has no trained weights to keep. Use --method full": self.is_new and self.method != "full",
            "--base scratch learns its own tokenizer. Use --vocab-size": self.is_new
            and (self.add_tokens or self.tokenizer),
            "--add-tokens cannot resize a quantized base. Drop --quantize": self.add_tokens and self.quantize != "none",
            "--parallel fsdp needs --optimizer adamw and no --quantize": self.parallel == "fsdp"
            and (self.quantize != "none" or self.optimizer != "adamw"),
            f"--batch-size times --accumulation is over the limit of {MOST_SEQUENCES:,}. Lower one": self.batch_size
            * self.accumulation
            > MOST_SEQUENCES,
            "--backup-data needs --push-to": self.backup_data and not self.push_to,
            f"--encoding {self.encoding} is unknown. Try utf-8, utf-16, windows-1252 or shift_jis": not self.codec,
        }
        for name, value in self:
            if value != Settings.model_fields[name].default and not applies(name, dict(self)):
                contradictions[f"{flag(name)} needs {' '.join(as_flags(placement_of(name).when))}"] = True
        if found := [message for message, holds in contradictions.items() if holds]:
            raise ValueError(found[0])
        return self

    @property
    def is_new(self) -> bool:
        return self.base == "scratch"

    @property
    def has_pairs(self) -> bool:
        return bool(self.prompt_column or self.chat_template)

    @property
    def codec(self) -> Any:
        try:
            b" ".decode(self.encoding, "ignore")
        except LookupError:  # unknown to Python, or not an encoding of text
            return None
        return webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))

    def but(self, **changes: Any) -> "Settings":
        return make_settings(self.model_dump(), changes)

    def differences(self) -> dict[str, Any]:
        """The fewest values that give these settings again."""
        defaults = Settings(preset=self.preset).model_dump(mode="json") | {"preset": "plain"}
        return {name: value for name, value in self.model_dump(mode="json").items() if value != defaults[name]}


def repo_of_size(size: str) -> str:
    return f"lemms/openllm-{size}-extended-7k"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(name: str) -> Literal["switch", "list", "mapping", "choice", "number", "text"]:
    """Which sort of flag, or of control, a setting needs."""
    annotation = Settings.model_fields[name].annotation
    origin, members = get_origin(annotation), {annotation, *get_args(annotation)}
    if origin in (tuple, dict, Literal):
        return "list" if origin is tuple else "mapping" if origin is dict else "choice"
    return "switch" if annotation is bool else "number" if members & {int, float} else "text"


def placement_of(name: str) -> Placement:
    return next(item for item in Settings.model_fields[name].metadata if isinstance(item, Placement))


def applies(name: str, values: Mapping[str, Any]) -> bool:
    """Whether a setting has any effect beside these values."""
    return all(values.get(other) == wanted for other, wanted in placement_of(name).when.items())


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The command-line arguments that give these settings."""
    arguments = []
    for name, value in values.items():
        items = value if isinstance(value, list | tuple) else [json.dumps(value) if isinstance(value, dict) else value]
        words = [str(item) for item in items if item is not None]
        if isinstance(value, bool):
            arguments.append(flag(name if value else f"no_{name}"))
        elif any(word.startswith("-") for word in words):
            arguments += [f"{flag(name)}={word}" for word in words]
        elif words:
            arguments += [flag(name), *words]
    return arguments


def make_settings(stored: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Settings:
    """Validated settings, in which `given` wins over `stored`."""
    values, given = dict(stored), dict(given or {})
    check_version(values.pop("format_version", FORMAT_VERSION), "The settings file")
    if len(given.keys() & RUN_LENGTHS) > 1:
        raise UsageError("--steps, --epochs and --minutes each set the run's length. Give one.")
    # What was stored for one method or kind of base lapses when another is given.
    known = values.keys() & Settings.model_fields
    for lapsed in [name for name in known if applies(name, values) and not applies(name, values | given)]:
        del values[lapsed]
    if given.keys() & RUN_LENGTHS:
        values |= {"epochs": None, "minutes": None}
    try:
        return Settings.model_validate(values | PRESETS.get(str(given.get("preset")), {}) | given)
    except ValidationError as error:
        raise UsageError(describe(error.errors()[0])) from None


def describe(problem: Mapping[str, Any]) -> str:
    if not problem["loc"]:
        return problem["msg"].removeprefix("Value error, ") + "."
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, Settings.model_fields, n=1)
        return f"There is no setting {name!r}. " + (f"Did you mean {close[0]!r}?" if close else "See docs/settings.md.")
    return f"{flag(name)} cannot be {problem['input']!r}: {problem['msg'].replace('Input should', 'it should')}."


def read_settings_file(path: Path) -> dict[str, Any]:
    """A settings file's values, less those that a file must not decide."""
    values = read_json(path)
    if path.with_name("run.json").exists():
        values.pop("output", None)  # a run's settings, used again, make a new run
    values.pop("trust_remote_code", None)
    return values
