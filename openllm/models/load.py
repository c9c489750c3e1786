"""Loading a base: the one place that asks which kind it is."""

import fnmatch
import gc
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from openllm.data.batching.encoder import Encoder
from openllm.hub.model_files import SMALL_FILES, Licence, ModelFiles, locate, locate_base_of
from openllm.messages import Message, UserError, caveat
from openllm.models import companions
from openllm.models.configs import (
    CONTEXT_NAMES,
    UNSTATED_CONTEXT,
    BaseConfig,
    loading_device,
    loading_dtype,
    weight_dtype,
)
from openllm.models.device_checks import check_kernels, give_up_fp16, overflows_fp16
from openllm.models.interface import LanguageModel, Origin
from openllm.models.native import families, layouts
from openllm.models.native.gpt import SHAPES, GPTConfig, GPTModel
from openllm.models.native.gpt_model import NativeGpt
from openllm.models.native.llama_model import NativeLlama, read_llama
from openllm.models.suitability import check_chat_template, check_room_to_load
from openllm.settings import ModelSettings, Settings
from openllm.system.device import check_room_to_train, choose_dtype
from openllm.tokenizers.auto import AutoTokenizer
from openllm.tokenizers.interface import Tokenizer
from openllm.tokenizers.pieces import PieceTokenizer
from openllm.tokenizers.vision import VisionTokenizer

CPU = torch.device("cpu")
OPENLLM_LICENCE: Licence = {"license": "gpl-3.0"}


def new_model(settings: ModelSettings, tokenizer: PieceTokenizer) -> NativeGpt:
    given = {
        "n_embd": settings.width,
        "n_layer": settings.depth,
        "n_head": settings.heads,
        "block_size": settings.context,
    }
    shape: dict[str, Any] = SHAPES[settings.size] | {name: value for name, value in given.items() if value}
    if shape["n_embd"] % shape["n_head"]:
        raise UserError(
            "A width of {n_embd} does not divide among {n_head} heads. Change --heads.",
            n_embd=shape["n_embd"],
            n_head=shape["n_head"],
        )
    width = shape["n_embd"]
    count = width * (12 * shape["n_layer"] * width + tokenizer.size + shape["block_size"])
    check_room_to_train(count, Message("This shape"), Message("Lower --width, --depth or --context."))
    size = settings.size if shape == SHAPES[settings.size] else "custom"
    torch.manual_seed(settings.seed)
    network = GPTModel(GPTConfig(tokenizer.size, **shape, dropout=settings.dropout, model_name=f"gpt-{size}"))
    return NativeGpt(network, tokenizer, Origin("scratch", f"openllm-{size}"))


def load_base(
    settings: ModelSettings, device: torch.device = CPU, adapters: Sequence[str] = (), for_use: bool = False
) -> LanguageModel:
    """The base with its trained weights, ready for those adapters. On CUDA it is on the device, unless it is to be
    sharded. With `for_use` none of its weights will train, so there they are held in the type that it computes in."""
    wanted = settings.model_copy(update={"method": "lora"}) if for_use else settings
    adapters = [*adapters, *settings.adapter]
    model = read_base(wanted, device, adapters, for_use)
    if device.type != "cpu":
        model.precision = choose_dtype(settings.precision, device)
    if loading_device(settings, device).type == "cuda" and overflows_fp16(model.place(device)):
        give_up_fp16(settings)
        if weight_dtype(wanted, device) == torch.float16:
            del model
            gc.collect()
            model = read_base(wanted.but(precision="fp32"), device, adapters, for_use).place(device)
        model.overflows_fp16 = True
    check_kernels(model)
    if model.origin.added_tokens:
        caveat(
            "The tokenizer has {missing:,} more tokens than the base, so their embeddings start untrained.",
            missing=model.origin.added_tokens,
        )
    return model


def read_base(
    settings: ModelSettings, device: torch.device, adapters: Sequence[str], for_use: bool = False
) -> LanguageModel:
    if settings.is_new:
        raise UserError("scratch is only a start for `train`. Name a trained model here.")
    found = locate(settings.base)
    kinds = [
        *(found.json("config.json").get("architectures") or ()),
        found.json("adapter_config.json").get("task_type"),
    ]
    if any(kind and kind.endswith(("SequenceClassification", "SEQ_CLS")) for kind in kinds):
        raise UserError("{base} scores text, and writes none. Give it as --reward-model.", base=settings.base)
    if "adapter_config.json" in found.files:
        return load_adapted(found, settings, device, adapters, for_use)
    config = found.json("config.json")
    torch.manual_seed(settings.seed)  # for the embeddings of tokens that the base lacks
    if layouts.is_openllm(found.files, config):
        model: LanguageModel = load_openllm(found, config, settings)
    else:
        # Another program's adapter may use anything that peft can do to a transformers model.
        may_be_native = all(locate(name).lineage() for name in adapters)
        model = load_other(found, config, settings, device, may_be_native)
    if settings.whole_images and not model.takes_images:
        raise UserError("{base} cannot read images. Drop --whole-images.", base=settings.base)
    if settings.rope_scaling != "none" and isinstance(model, NativeGpt):
        raise UserError("{base} has learned positions, not rotary ones. Drop --rope-scaling.", base=settings.base)
    if settings.quantize != "none" and isinstance(model, NativeGpt):
        with tempfile.TemporaryDirectory() as folder:  # only transformers quantizes, and it loads from files
            model.save(Path(folder), steps=0)
            return load_pretrained(
                Path(folder), BaseConfig(Path(folder), settings), model.tokenizer, model.origin, settings, device
            )
    return model


def load_openllm(found: ModelFiles, config: dict[str, Any], settings: ModelSettings) -> NativeGpt:
    weights = found.first(*layouts.OPENLLM_WEIGHTS)
    if weights is None:
        raise UserError(
            "{base} holds no model: there is neither {openllm_weights} nor a config.json for transformers. Choose "
            "another base, or start from random weights with --base scratch.",
            base=settings.base,
            openllm_weights=", ".join(layouts.OPENLLM_WEIGHTS),
        )
    tokenizer = load_tokenizer(found, settings)
    network, steps = layouts.read_openllm(weights, config, settings.dropout)
    if tokenizer.size > network.config.vocab_size:
        raise UserError(
            "The tokenizer has more tokens than {base} has embeddings. Use the base's own tokenizer.",
            base=settings.base,
        )
    ours = found.lineage()
    family = "openllm-" + network.config.model_name.removeprefix("gpt-")
    licence = found.licence() or ({} if ours else OPENLLM_LICENCE)
    takes_adapters = config.get("model_type") == "gpt2" and network.config.bias and found.name != "demo"
    origin = Origin(
        found.name,
        family,
        steps,
        licence,
        takes_adapters,
        licence_files=found.licence_files(),
        chain=ours.get("chain", []),
    )
    return NativeGpt(network, tokenizer, origin)


def load_tokenizer(found: ModelFiles, settings: ModelSettings) -> Tokenizer:
    if "adapter_config.json" not in found.files and layouts.is_openllm(found.files, found.json("config.json")):
        holder = locate(settings.tokenizer) if settings.tokenizer else found
        if (path := holder.first(*layouts.OPENLLM_TOKENIZERS)) is None:
            raise UserError(
                "{name} has no tokenizer.model. Name a folder or repo that has with --tokenizer.", name=holder.name
            )
        return PieceTokenizer.read(path)
    has_tower = "vision_config" in found.json("config.json") or found.matching(
        "preprocessor_config.json", "processor_config.json"
    )
    kind = VisionTokenizer if has_tower else AutoTokenizer
    return kind(locate(settings.tokenizer) if settings.tokenizer else found, settings.trust_remote_code)


def load_encoder(settings: Settings) -> Encoder:
    """How the base would see text, without loading its weights."""
    found = locate(settings.base)
    tokenizer = load_tokenizer(found, settings)
    check_chat_template(tokenizer, settings)
    text_to_text = found.json("config.json").get("is_encoder_decoder")
    config = found.json("config.json")
    stated = (it.get(name) for it in (config, config.get("text_config", {})) for name in (*CONTEXT_NAMES, "block_size"))
    return Encoder(
        tokenizer,
        settings.seq_len or next(filter(None, stated), UNSTATED_CONTEXT),
        settings.chat_template,
        tokenizer.bos if text_to_text else None,
        settings.special_tokens == "parse",
    )


def load_other(
    found: ModelFiles, config: dict[str, Any], settings: ModelSettings, device: torch.device, may_be_native: bool
) -> LanguageModel:
    ours, tokenizer = found.lineage(), load_tokenizer(found, settings)
    origin = Origin(
        name=found.name,
        family=ours.get("family", found.short_name),
        steps=ours.get("steps", 0),
        licence=found.licence(),
        takes_adapters=settings.rope_scaling == "none",
        licence_files=found.licence_files(),
        model_files=companions.files_of(found, with_code="auto_map" in config and settings.trust_remote_code),
        chain=ours.get("chain", []),
        is_stored_quantized=bool(config.get("quantization_config")),
    )
    safe = any(name.endswith(".safetensors") and "/" not in name for name in found.files)
    weights = "model*.safetensors" if safe else "pytorch_model*.bin"
    check_room_to_load(
        sum(map(found.files.__getitem__, fnmatch.filter(found.files, weights))), config, settings, device
    )
    folder = found.fetch(*SMALL_FILES, weights)
    may_be_native &= tokenizer.size <= config.get("vocab_size", 50257) and settings.quantize == "none"
    if may_be_native and layouts.is_plain_gpt2(found.files, config):
        network = layouts.read_gpt2(folder / "model.safetensors", config, settings.dropout)
        return NativeGpt(network, tokenizer, origin)
    base_config = BaseConfig(folder, settings)
    is_native = may_be_native and safe and families.is_understood(config, base_config)
    dtype, place = loading_dtype(settings, device), loading_device(settings, device)
    if is_native and (llama := read_llama(folder, base_config.current, dtype, place)):
        return NativeLlama(llama, base_config, tokenizer, origin)
    return load_pretrained(folder, base_config, tokenizer, origin, settings, device)


def load_pretrained(
    folder: Path,
    config: BaseConfig,
    tokenizer: Tokenizer,
    origin: Origin,
    settings: ModelSettings,
    device: torch.device,
) -> LanguageModel:
    from openllm.models import pretrained

    network = pretrained.load_network(folder, config, settings, device)
    if (missing := tokenizer.size - len(network.get_input_embeddings().weight)) > 0:
        network.resize_token_embeddings(tokenizer.size)
        origin = replace(origin, takes_adapters=False, added_tokens=missing)
    if not pretrained.reads_images(config):
        return pretrained.PretrainedModel(network, config, tokenizer, origin)
    from openllm.models.vision import VisionModel

    model = VisionModel(network, config, tokenizer, origin)
    if settings.whole_images:
        model.show_images_whole()
    return model


def load_adapted(
    adapter: ModelFiles, settings: ModelSettings, device: torch.device, later: Sequence[str], for_use: bool
) -> LanguageModel:
    """An adapter named as a base stands for its own base with the adapter folded in."""
    from openllm.models.methods import adapters

    base = locate_base_of(adapter).name
    if settings.quantize != "none":
        raise UserError(
            "{base} is an adapter. To quantize, give {own_base} as --base and this as --adapter.",
            base=settings.base,
            own_base=base,
        )
    own_tokenizer = adapter.name if "tokenizer_config.json" in adapter.files else None
    own = settings.but(base=base, tokenizer=settings.tokenizer or own_tokenizer, parallel="ddp")
    model = read_base(own, device, [adapter.name, *later])
    if for_use and not later and model.embedding().weight.itemsize == 2:  # merging would round its update away
        adapters.attach(model, adapter, keeps_tokenizer=True)
    else:
        adapters.fold_in(model, adapter, keeps_tokenizer=True)
    model.origin.name = adapter.name
    return model
