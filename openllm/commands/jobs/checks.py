"""All that can be checked before anything is rented. No weights are loaded: they may not fit on this machine."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlparse

from openllm.commands.demo import make_base_if_named
from openllm.commands.inspect import CHARACTERS_PER_TOKEN
from openllm.commands.jobs.quote import seconds_to_study
from openllm.data.corpus import Corpus, with_row_formats
from openllm.data.sources.copies import files_to_keep
from openllm.data.sources.source import is_local
from openllm.hub.jobs import Flavor
from openllm.hub.model_files import ADAPTER_CONFIG, WEIGHT_FILES, ModelFiles, locate, locate_base_of
from openllm.messages import UsageError, UserError, warn, wording
from openllm.models.load import load_encoder
from openllm.pipeline.ingest import check_data, check_fits_context, pin_models
from openllm.runs import hosting
from openllm.runs.fingerprints import Fingerprints, check_unchanged
from openllm.runs.record import Record
from openllm.runs.remote import outbound
from openllm.runs.remote.parcel import Contents
from openllm.settings import Settings, length
from openllm.settings.flags import MODEL_SETTINGS
from openllm.settings.groups import is_address
from openllm.settings.resolved import DEFAULT_SEQ_LEN
from openllm.study.documents import MOST_ON_CPU, MOST_ON_GPU, characters_to_study, has_documents

# Assumed and slow, in operations a second. They only set the default limit.
GPU_SPEED, CPU_SPEED = 5e12, 1e11
BYTES_PER_TRAINED_WEIGHT = 16  # in fp32, with its gradient and AdamW's two moments


class Checked(NamedTuple):
    settings: Settings  # with every name pinned to a path or a commit
    fingerprints: Fingerprints
    local_data: list[str]
    inputs: dict[str, Contents]  # the files to send, for each local name
    expected_seconds: float

    @property
    def upload_bytes(self) -> int:
        contents = (it for files in self.inputs.values() for it in files.values())
        return sum(len(it) if isinstance(it, bytes) else it.stat().st_size for it in contents)


@contextmanager
def checked(asked: Settings, flavor: Flavor, record: Record, earlier: Fingerprints) -> Iterator[Checked]:
    """Some of the files to send are written anew, and last as long as this block."""
    check_settings(asked, flavor)
    make_base_if_named(asked)
    settings, fingerprints = pin_models(with_row_formats(asked))
    pack_length, weights, can_chat = settings.seq_len or DEFAULT_SEQ_LEN, 0, False
    if not settings.is_new:
        base = locate(settings.base)
        base = locate_base_of(base) if ADAPTER_CONFIG in base.files else base
        encoder, weights = load_encoder(settings.but(base=base.name, seq_len=None)), weights_in(base)
        if settings.rope_scaling == "none":
            check_fits_context(settings, encoder.length)
        check_memory(settings, flavor, weights)
        pack_length, can_chat = min(pack_length, encoder.length), encoder.tokenizer.has_chat_template
    corpus = Corpus.open(settings, record.pack_length or pack_length, record.adapts_split)
    check_data(settings, corpus)
    check_unchanged(earlier, fingerprints := corpus.fingerprints() | fingerprints)
    corpus.report()
    settings = settings.but(**corpus.pinned_names())
    if settings.push_to not in (None, "auto"):
        outbound.check_keeps_checkpoints(str(settings.push_to), any(it.is_private for it in corpus.trained_on))
    models = [name for role, name in hosting.named_things(settings) if role in MODEL_SETTINGS and is_local(name)]
    inputs: dict[str, Contents] = {name: files_of_model(locate(name), settings) for name in models}
    sources = [source for group in corpus.sources.values() for source in group]
    with TemporaryDirectory() as scratch:
        for name in corpus.local_paths():
            inputs[name] = {**inputs.get(name, {}), **files_to_keep(sources, name, Path(scratch))} or {".empty": b""}
        seconds = expected_seconds(settings, flavor, corpus, weights, pack_length, can_chat)
        yield Checked(settings, fingerprints, corpus.local_paths(), inputs, seconds)


def check_settings(settings: Settings, flavor: Flavor) -> None:
    if settings.device != "auto" and not settings.device.startswith("cuda" if flavor.gpus else "cpu"):
        raise UsageError(
            "--device {device} does not suit {name}. Give --device auto.", device=settings.device, name=flavor.name
        )
    if flavor.name.startswith("t4") and settings.precision in ("bf16", "pure-bf16"):
        raise UsageError("A T4 has no bf16. Give --precision auto, or choose other hardware.")
    if settings.also_gguf and settings.gguf_dtype == "q4_k_m":
        raise UsageError("A Job has no llama.cpp. Give --gguf-dtype q8_0, or `export` the model here afterwards.")
    if settings.report_to == "trackio":
        raise UsageError("Trackio's files would be lost with the Job. Give --report-to tensorboard.")
    if is_address(settings.teacher) and not is_nearby(urlparse(settings.teacher).hostname or ""):
        return
    if not hosting.names_no_place(settings.teacher):
        raise UsageError(
            "A Job cannot reach this --teacher. Name one on the Hub, or run `study` here and give its file as --data."
        )
    if settings.teacher not in ("auto", "none", "self"):
        locate(settings.teacher)


def is_nearby(host: str) -> bool:
    """On this machine or its network."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".localhost", ".internal", ".lan"))


def weights_in(files: ModelFiles) -> int:
    """From the files' size."""
    config, names = files.json("config.json"), files.matching("*.safetensors") or files.matching(*WEIGHT_FILES)[:1]
    is_half = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    return sum(files.files[name] for name in names) // (2 if is_half else 4)


def check_memory(settings: Settings, flavor: Flavor, weights: int) -> None:
    room = flavor.memory_bytes * (max(1, flavor.gpus) if settings.parallel == "fsdp" else 1)
    if room and (least := weights * {"none": 2, "8bit": 1, "4bit": 0.5}[settings.quantize]) > room:
        raise UserError(
            "The base alone takes {size}, and {name} has {room}. Choose larger hardware, or use --method lora with "
            "--quantize 4bit.",
            size=wording.size(least),
            name=flavor.name,
            room=wording.size(room),
        )
    is_plain = settings.optimizer in ("auto", "adamw") and settings.precision != "pure-bf16" and not settings.add_layers
    if room and settings.method == "full" and is_plain and (needed := weights * BYTES_PER_TRAINED_WEIGHT) > room:
        warn(
            "Training every weight takes about {size}, and {name} has {room}. Choose larger hardware, or use "
            "--method lora.",
            size=wording.size(needed),
            name=flavor.name,
            room=wording.size(room),
        )


def files_of_model(files: ModelFiles, settings: Settings) -> dict[str, Path]:
    if os.path.isabs(files.json(ADAPTER_CONFIG).get("base_model_name_or_path") or ""):
        raise UserError(
            "The adapter {name} needs a base on this machine, which a Job cannot follow. `merge` the two first.",
            name=files.name,
        )
    return outbound.files_of_base(files, with_code=settings.trust_remote_code)


def expected_seconds(
    settings: Settings, flavor: Flavor, corpus: Corpus, weights: int, pack_length: int, can_chat: bool
) -> float:
    sizes = [source.size_in_all for source in corpus.sources["data"]]
    characters = sum(filter(None, sizes))
    sequences = characters / CHARACTERS_PER_TOKEN / pack_length if all(sizes) else None
    derived = length.derive(settings, length.Workload(sequences, length.GPU if flavor.gpus else length.CPU))
    tokens = derived["steps"] * derived["batch_size"] * derived["accumulation"] * pack_length
    seconds = 6 * weights * tokens / (flavor.gpus * GPU_SPEED or CPU_SPEED)
    most = MOST_ON_GPU if flavor.gpus else MOST_ON_CPU
    passages = corpus.sources["data"][0].in_order
    may_study = settings.study == "auto" and can_chat and all(map(is_local, settings.data))
    would_study = may_study and has_documents(passages()) and characters_to_study(passages()) <= most
    studies = settings.study == "on" or would_study
    return seconds + studies * seconds_to_study(characters, flavor)
