"""The architectures that our Llama computes exactly. A config with anything else in it is left to `transformers`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from openllm.models.configs import BaseConfig
from openllm.models.native.llama import LlamaShape
from openllm.models.native.rotary import ROPE_TYPES


class Family(NamedTuple):
    has_bias_options: bool = False  # whether it heeds attention_bias and mlp_bias
    qkv_bias: bool = False
    qk_norm: bool = False


FAMILIES = {
    "llama": Family(has_bias_options=True),
    "mistral": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(has_bias_options=True, qk_norm=True),
}
READ = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "attention_dropout"),
    *("sliding_window", "layer_types", "architectures", "pad_token_id"),
}
WITHOUT_EFFECT = {
    *("bos_token_id", "eos_token_id", "initializer_range", "use_cache", "dtype", "torch_dtype", "_name_or_path"),
    *("transformers_version", "transformers.js_config", "is_llama_config", "max_window_layers", "pretraining_tp"),
    *("unsloth_fixed", "unsloth_version"),
}
REQUIRED = {"hidden_act": "silu", "use_sliding_window": False, "rope_interleaved": False, "use_mrope": False}


def is_understood(stored: Mapping[str, Any], base: BaseConfig) -> bool:
    """`stored` is config.json, and `base` what transformers makes of it."""
    config = base.current
    if stored.get("model_type") not in FAMILIES or stored.keys() - READ - WITHOUT_EFFECT - REQUIRED.keys():
        return False
    rope, window = config.rope_parameters, getattr(config, "sliding_window", None)
    return (
        all(stored.get(name, value) == value for name, value in REQUIRED.items())
        and all(name.endswith("ForCausalLM") for name in config.architectures or ())
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and (window is None or window >= base.context)
        and rope.get("rope_type") in ROPE_TYPES
        and rope.get("partial_rotary_factor", 1) == 1
    )


def shape_of(config: Any) -> LlamaShape:
    family = FAMILIES[config.model_type]
    attention_bias = family.has_bias_options and config.attention_bias
    return LlamaShape(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        inner_width=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        eps=config.rms_norm_eps,
        is_tied=config.tie_word_embeddings,
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        qk_norm=family.qk_norm,
    )
