"""A `GPTModel` on disk: OpenLLM's three layouts, GPT-2's, and ours, which is OpenLLM's and GPT-2's at once."""

import dataclasses
import pickle
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from openllm.messages import UserError, first_line
from openllm.models.native.gpt import ACTIVATIONS, GPTConfig, GPTModel
from openllm.tokenizers.interface import Tokenizer

OPENLLM_WEIGHTS = ("best_model.pt", "model.pt", "pytorch_model.bin")  # in the order of OpenLLM's own scripts
OPENLLM_TOKENIZERS = ("tokenizer.model", "tokenizer/tokenizer.model")
OPENLLM_FIELDS = ("vocab_size", "n_layer", "n_head", "n_embd", "block_size", "dropout", "bias", "model_name")
TRANSPOSED_IN_GPT2 = ("c_attn.weight", "c_fc.weight", "c_proj.weight")
# The values at which GPT-2's options agree with our model.
PLAIN_GPT2 = {
    "n_inner": None,
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
    "quantization_config": None,
    "auto_map": None,
}


def is_openllm(files: Collection[str], config: dict[str, Any]) -> bool:
    return config.get("model_type", "gpt") == "gpt" or ("best_model.pt" in files and "block_size" in config)


def is_plain_gpt2(files: Collection[str], config: dict[str, Any]) -> bool:
    plain = all(config.get(option, value) == value for option, value in PLAIN_GPT2.items())
    known = config.get("activation_function", "gelu_new") in ACTIVATIONS and "model.safetensors" in files
    return config.get("model_type") == "gpt2" and plain and known


def build(config: GPTConfig, state: dict[str, Tensor], path: Path) -> GPTModel:
    embedding = state.get("transformer.wte.weight", torch.empty(0))
    if not torch.equal(state.setdefault("lm_head.weight", embedding), embedding):
        raise UserError("{path} has an output layer that is not tied to its embedding. Choose another base.", path=path)
    model = GPTModel(config)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        mismatch = " ".join(str(error).split()[6:])[:300]
        raise UserError(
            "{path} does not fit the model that its config describes: {mismatch}. Get both again.",
            path=path,
            mismatch=mismatch,
        ) from None
    return model


def read_pickled(path: Path, is_mapped: bool = False) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights in a file of torch's own, and all that it holds."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped and zipfile.is_zipfile(path))
        state = stored.get("model_state_dict", stored)
        return {name.removeprefix("_orig_mod."): it.detach() for name, it in state.items()}, stored
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, KeyError, IndexError) as error:
        raise UserError(
            "{path} is damaged, or holds code beside its weights, which is never run ({kind}). Download it again, or "
            "save it as tensors and plain values only.",
            path=path,
            kind=type(error).__name__,
        ) from None


def describe_openllm(path: Path, stored: dict[str, Any], config: dict[str, Any]) -> tuple[GPTConfig, int]:
    """The shape and the steps trained, from what a weights file holds and the config.json beside it."""
    shape = {**stored.get("config", {}), **config, **config.get("model_config", {})}
    if missing := [name for name in OPENLLM_FIELDS[:5] if name not in shape]:
        raise UserError(
            "The model's shape ({missing}) is stored neither in {path} nor in a config.json beside it.",
            missing=", ".join(missing),
            path=path,
        )
    history = config.get("training_info", {})
    fields: dict[str, Any] = {name: shape[name] for name in OPENLLM_FIELDS if name in shape}
    fields.setdefault("model_name", f"gpt-{config.get('model_size') or history.get('model_size') or 'small'}")
    return GPTConfig(**fields), int(stored.get("step") or config.get("training_steps") or history.get("step") or 0)


def read_openllm(path: Path, config: dict[str, Any], dropout: float) -> tuple[GPTModel, int]:
    state, stored = read_pickled(path)
    shape, steps = describe_openllm(path, stored, config)
    return build(dataclasses.replace(shape, dropout=dropout), state, path), steps


def swap_convention(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: (it.T if name.endswith(TRANSPOSED_IN_GPT2) else it).contiguous() for name, it in state.items()}


def read_gpt2(path: Path, config: dict[str, Any], dropout: float) -> GPTModel:
    try:
        stored = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(
            "{path} is damaged ({reason}). Download it again.", path=path, reason=first_line(error)
        ) from None
    state = {
        name if name.startswith(("transformer.", "lm_head.")) else f"transformer.{name}": it
        for name, it in stored.items()
    }
    shape = GPTConfig(
        vocab_size=config.get("vocab_size", 50257),
        n_layer=config.get("n_layer", 12),
        n_head=config.get("n_head", 12),
        n_embd=config.get("n_embd", 768),
        block_size=config.get("n_positions", 1024),
        dropout=dropout,
        activation=config.get("activation_function", "gelu_new"),
    )
    return build(shape, swap_convention(state), path)


def write_gpt2_weights(folder: Path, model: GPTModel) -> None:
    state = swap_convention({name: it.cpu() for name, it in model.state_dict().items() if name != "lm_head.weight"})
    for name, module in model.transformer.named_modules(prefix="transformer"):
        if isinstance(module, torch.nn.Linear | torch.nn.LayerNorm):  # GPT-2 always has biases
            state.setdefault(f"{name}.bias", torch.zeros(len(module.weight)))
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})


def write_openllm_weights(folder: Path, model: GPTModel, steps: int) -> None:
    config = model.config
    state = {name: it.cpu() for name, it in model.state_dict().items()}
    state["lm_head.weight"] = state["transformer.wte.weight"]
    mask = torch.ones(1, 1, config.block_size, config.block_size).tril()
    state |= {f"transformer.h.{layer}.attn.bias": mask for layer in range(config.n_layer)}
    torch.save({"model_state_dict": state, "config": openllm_shape(config), "step": steps}, folder / "best_model.pt")


def openllm_shape(config: GPTConfig) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(config).items() if name in OPENLLM_FIELDS}


def openllm_config(config: GPTConfig, steps: int) -> dict[str, Any]:
    """One config.json that both OpenLLM's scripts and transformers read."""
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "activation_function": config.activation,
        "n_positions": config.block_size,
        "tie_word_embeddings": True,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.dropout),
        **openllm_shape(config),
        "training_steps": steps,
        "model_size": config.model_name.removeprefix("gpt-"),
    }


def special_ids(tokenizer: Tokenizer) -> dict[str, int]:
    return {"pad_token_id": 0, "bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}


def generation_config(tokenizer: Tokenizer, context: int) -> dict[str, int]:
    # Without a max_length, pipeline() asks for 256 new tokens, which overruns a short context.
    return special_ids(tokenizer) | {"max_length": context}
