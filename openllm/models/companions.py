"""The files beside a model's weights. What training did not change is published as the base's own bytes.

What it did change is written for transformers 4 and 5 at once: version 5 saves names that 4 misreads in silence.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm.system.storage import amend_json, merged


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that `merged` needs to turn one config into the other."""
    changes = {}
    for key, value in after.items():
        if value != before.get(key):
            is_inner_config = key.endswith("_config") and isinstance(value, dict) and isinstance(before.get(key), dict)
            changes[key] = differences(before[key], value) if is_inner_config else value
    return changes


def amend_config(folder: Path, changes: Mapping[str, Any]) -> None:
    path = folder / "config.json"
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    amend_json(path, with_older_names(merged(stored, changes)))


def with_older_names(config: dict[str, Any]) -> dict[str, Any]:
    inner = {key: it for key, it in config.items() if key.endswith("_config") and isinstance(it, dict)}
    config = config | {key: with_older_names(it) for key, it in inner.items()}
    if "torch_dtype" in config and "dtype" in config:
        config["torch_dtype"] = config.pop("dtype")  # both versions read this name
    rope = config.get("rope_parameters") or {}
    if "full_attention" in rope:  # each kind of layer has its own
        config["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
        rope = rope["full_attention"]
    if "rope_theta" in rope:
        is_neox = config.get("model_type") == "gpt_neox"
        config["rotary_emb_base" if is_neox else "rope_theta"] = rope["rope_theta"]
        if "partial_rotary_factor" in rope:
            config["rotary_pct" if is_neox else "partial_rotary_factor"] = rope["partial_rotary_factor"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    return config


def amend_generation_config(folder: Path, stop_tokens: list[int], base_is_ours: bool) -> None:
    """Make `generate` stop where the model was taught to."""
    path = folder / "generation_config.json"
    stored = json.loads((path if path.exists() else folder / "config.json").read_bytes())
    known = as_list(stored.get("eos_token_id"))
    missing = [token for token in stop_tokens if token not in known]
    # Release 1.0.0 wrote a max_new_tokens, which vLLM takes as a limit on every reply.
    amend_json(path, {"eos_token_id": missing + known} if missing else {}, ("max_new_tokens",) if base_is_ours else ())


def as_list(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or [])
