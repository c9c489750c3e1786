"""The families of model that we write: from a config to llama.cpp's options, and to the tensors that it expects."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from openllm.messages import Message, UserError, first_line
from openllm.models.native.layouts import TRANSPOSED_IN_GPT2
from openllm.results.llama_cpp.refusal import UnsupportedError
from openllm.results.stored.weights import HEAD, Shape, Weight, Weights

ROTARY_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # with llama.cpp's names
GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")  # llama.cpp has the tanh form, within 0.0005 of each
PLAIN_GPT2 = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
PLAIN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
ROPE_FACTORS = "rope_freqs.weight"


@dataclass
class Architecture:
    name: str  # llama.cpp's
    layers: int
    width: int
    context: int
    is_tied: bool
    embedding: str
    shapes: dict[str, Shape]  # of all the other weights but the output layer, as transformers names and stores them
    options: dict[str, int | float | str]  # by their GGUF keys, less the architecture's name
    head_size: int = 0
    rope_factors: Tensor | None = None
    differences: list[Message] = field(default_factory=list)


def architecture_of(config: dict[str, Any]) -> Architecture:
    family = config["model_type"]
    if "vision_config" in config:
        raise UnsupportedError(Message("it is an image model ({family})", family=family))
    if family != "gpt2" and family not in ROTARY_FAMILIES:
        raise UnsupportedError(
            Message("it is of the family {family}, not OpenLLM, GPT-2, Llama, Mistral, Qwen 2 or Qwen 3", family=family)
        )
    for kind in config.get("architectures") or []:
        if "Classification" in kind:
            raise UnsupportedError(Message("it is a classifier ({kind}), which writes no text", kind=kind))
    if "auto_map" in config:
        raise UnsupportedError(Message("it runs code of its own"))
    return gpt2(config) if family == "gpt2" else rotary(config)


def require(option: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise UnsupportedError(Message("its {option} is {value}", option=option, value=str(value)))


def in_each_layer(prefix: str, count: int, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{prefix}.{layer}.{name}": shape for layer in range(count) for name, shape in shapes.items()}


def gpt2(config: dict[str, Any]) -> Architecture:
    require("activation_function", config.get("activation_function", "gelu_new"), *GELUS)
    for option, plain in PLAIN_GPT2.items():
        require(option, config.get(option, plain), plain)
    width, layers, context = config.get("n_embd", 768), config.get("n_layer", 12), config.get("n_positions", 1024)
    inner = config.get("n_inner") or 4 * width
    layer: dict[str, Shape] = {
        "ln_1.weight": (width,),
        "attn.c_attn.weight": (width, 3 * width),
        "attn.c_proj.weight": (width, width),
        "ln_2.weight": (width,),
        "mlp.c_fc.weight": (width, inner),
        "mlp.c_proj.weight": (inner, width),
    }
    layer |= {name.replace("weight", "bias"): shape[-1:] for name, shape in layer.items()}
    ends: dict[str, Shape] = {
        "transformer.wpe.weight": (context, width),
        "transformer.ln_f.weight": (width,),
        "transformer.ln_f.bias": (width,),
    }
    options = {
        "feed_forward_length": inner,
        "attention.head_count": config.get("n_head", 12),
        "attention.layer_norm_epsilon": float(config.get("layer_norm_epsilon", 1e-5)),
    }
    shapes, is_tied = ends | in_each_layer("transformer.h", layers, layer), config.get("tie_word_embeddings", True)
    return Architecture("gpt2", layers, width, context, is_tied, "transformer.wte.weight", shapes, options)


def rotary(stated: dict[str, Any]) -> Architecture:
    import transformers

    try:  # for each family's defaults, and the older names of the rotary options
        config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated))
    except Exception as error:  # transformers has no one type for this
        raise UserError(
            "The model's config.json is not valid ({reason}). Correct it.", reason=first_line(error)
        ) from None
    require("hidden_act", config.hidden_act, "silu")
    name, width, heads = ROTARY_FAMILIES[config.model_type], config.hidden_size, config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or width // heads
    if name == "qwen2":
        require("head_dim", head_size, width // heads)
    if name == "qwen3":
        require("attention_bias", config.attention_bias, False)
    layers = in_each_layer("model.layers", config.num_hidden_layers, rotary_layer(config, head_size))
    architecture = Architecture(
        name=name,
        layers=config.num_hidden_layers,
        width=width,
        context=config.max_position_embeddings,
        is_tied=config.tie_word_embeddings,
        embedding="model.embed_tokens.weight",
        shapes=layers | {"model.norm.weight": (width,)},
        options={
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": head_size,
            "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        },
        head_size=head_size,
    )
    add_rope_scaling(architecture, config.rope_parameters)
    keep_within_window(architecture, config)
    return architecture


def rotary_layer(config: Any, head_size: int) -> dict[str, Shape]:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    inward = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
    }
    attention = inward | {"self_attn.o_proj": (width, queries)}
    mlp = {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    norms = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    biased = {}
    if config.model_type == "llama":
        biased = (attention if config.attention_bias else {}) | (mlp if config.mlp_bias else {})
    if config.model_type == "qwen2":
        biased = inward
    if config.model_type == "qwen3":
        norms |= {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}
    shapes: dict[str, Shape] = {f"{name}.weight": shape for name, shape in (attention | mlp | norms).items()}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def add_rope_scaling(architecture: Architecture, rope: dict[str, Any]) -> None:
    kind = rope.get("rope_type", "default")
    require("partial_rotary_factor", rope.get("partial_rotary_factor"), None, 1)
    if kind == "llama3" and architecture.name == "llama":
        architecture.rope_factors = llama3_factors(rope, architecture.head_size)
    elif kind == "linear":
        architecture.options |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    elif kind == "yarn":
        for option, plain in PLAIN_YARN.items():
            require(option, rope.get(option), None, plain)
        original = rope["original_max_position_embeddings"]
        architecture.options |= {
            "rope.scaling.type": kind,
            "rope.scaling.factor": float(rope.get("factor") or architecture.context / original),
            "rope.scaling.original_context_length": original,
        }
    elif kind != "default":
        raise UnsupportedError(Message("its RoPE scaling is {kind}", kind=kind))


def llama3_factors(rope: dict[str, Any], head_size: int) -> Tensor:
    """What each frequency is divided by: 1 if it turns often within the first context, and the factor if seldom."""
    frequencies = float(rope["rope_theta"]) ** -(torch.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])


def keep_within_window(architecture: Architecture, config: Any) -> None:
    window = getattr(config, "sliding_window", None)
    slides = config.model_type == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or [])
    if window and slides and window < architecture.context:
        architecture.context = window
        architecture.differences.append(
            Message(
                "llama.cpp has no sliding attention for this family, so the GGUF file's context is the window of "
                "{window:,} tokens.",
                window=window,
            )
        )


def arranged(architecture: Architecture, stored: Weights) -> Weights:
    """The weights with their numbers in llama.cpp's order, and still under their own names."""
    rows = stored[architecture.embedding].shape[0] if architecture.embedding in stored else 0
    ends = [architecture.embedding, HEAD] if HEAD in stored or not architecture.is_tied else [architecture.embedding]
    shapes = dict.fromkeys(ends, (rows, architecture.width)) | architecture.shapes
    for name in stored:
        if name not in shapes and not name.endswith("rotary_emb.inv_freq"):
            raise UnsupportedError(Message("llama.cpp has no place for its weight {name}", name=name))
    weights = {}
    for name, shape in shapes.items():
        if name not in stored or stored[name].shape != shape:
            raise UserError(
                "The weight {name} is missing, or does not fit the model that the config describes. Get both again.",
                name=name,
            )
        weights[name] = stored[name]
        if architecture.name == "gpt2" and name.endswith(TRANSPOSED_IN_GPT2):
            weights[name] = stored[name].transposed()
        if architecture.name == "llama" and (".q_proj." in name or ".k_proj." in name):
            weights[name] = with_pairs_adjacent(stored[name], architecture.head_size)
    if architecture.rope_factors is not None:
        weights[ROPE_FACTORS] = Weight.held(architecture.rope_factors)
    return weights


def with_pairs_adjacent(weight: Weight, head_size: int) -> Weight:
    """transformers rotates each head's first half against its second, and llama.cpp's Llama rotates neighbours."""
    order = torch.arange(weight.shape[0]).view(-1, 2, head_size // 2).transpose(1, 2).flatten()
    return Weight.computed(weight.shape, lambda: weight.whole()[order])
