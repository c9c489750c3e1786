"""Our Llama against transformers', family by family."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from openllm.data.windows import Window
from openllm.models.kernels import matmul
from openllm.models.kernels.lookup import add_gradient_by_rows
from openllm.models.load import load_base
from openllm.models.methods.choice import apply_method, trained_weights
from openllm.models.native.llama_model import NativeLlama
from openllm.settings import Settings
from tests.support import fixtures

SHAPE = {"vocab_size": 416, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "smollm2": lambda: transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True, pad_token_id=7),
    "llama 3": lambda: transformers.LlamaConfig(**SHAPE, rope_parameters=LLAMA_3, attention_bias=True, mlp_bias=True),
    "mistral": lambda: transformers.MistralConfig(**SHAPE, sliding_window=None, head_dim=16),
    "qwen2": lambda: transformers.Qwen2Config(**SHAPE, rope_parameters=YARN),
    "qwen3": lambda: transformers.Qwen3Config(**SHAPE, head_dim=16, tie_word_embeddings=True),
}


def saved(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # biases and norms too
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained("base", max_shard_size="40kB")
    fixtures.byte_tokenizer(bos_token="<s>", eos_token="</s>").save_pretrained("base")
    return "base"


def assert_same_loss_and_gradients(model, plain, name_in_plain):
    rows = [[np.random.default_rng(size).integers(2, 30, size) for size in row] for row in ([30, 2, 20], [64])]
    (ours := model.train().loss([[Window(ids[:-1], ids[1:]) for ids in row] for row in rows], 1.0)).backward()
    documents = [torch.tensor(ids)[None] for row in rows for ids in row]
    (theirs := sum(plain(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in documents)).backward()
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for name, weight in trained_weights(model).items():
        expected = plain.get_parameter(name_in_plain(name)).grad
        assert (weight.grad - expected).norm() <= 1e-4 * expected.norm() + 1e-5, name


@pytest.mark.parametrize("way", ["fused", "onednn", "recomputed", "modules"])
@pytest.mark.parametrize("family", CONFIGS)
def test_loss_and_gradients_are_those_of_transformers(family, way, monkeypatch):
    model = load_base(Settings(base=saved(CONFIGS[family]())))
    assert isinstance(model, NativeLlama)
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", way == "onednn")
    monkeypatch.setattr(matmul, "SMALLEST_SIDE", 1)
    add_gradient_by_rows(model.embedding())
    if way == "recomputed":
        model.recompute_activations()
    if way == "modules":  # as on a GPU
        monkeypatch.setattr("openllm.models.kernels.projection.fused", lambda *_: None)
        model.is_compiled = True
    Path("result").mkdir()
    model.save(Path("result"), 0)
    assert_same_loss_and_gradients(model, fixtures.plain_model(Path("result")), str)


@pytest.mark.parametrize("options", [{}, {"rslora": True, "lora_targets": ["v_proj", "down_proj"]}, {"dora": True}])
def test_lora_is_pefts_and_forms_no_gradient_for_a_frozen_weight(options):
    import peft

    settings = Settings(base=saved(CONFIGS["qwen2"]()), method="lora", lora_rank=4, **options)
    apply_method(model := load_base(settings), settings)
    for weight in trained_weights(model).values():
        weight.data += 0.1 * torch.randn_like(weight)
    Path("adapter").mkdir()
    model.adapter.save(Path("adapter"))
    plain = peft.PeftModel.from_pretrained(fixtures.plain_model(Path("base")), "adapter", is_trainable=True)
    assert_same_loss_and_gradients(model, plain, "base_model.model.{}".format)
    assert all(weight.grad is None for weight in model.parameters() if not weight.requires_grad)


@pytest.mark.parametrize("change", [{"hidden_act": "gelu"}, {"sliding_window": 8}, {"a_new_option": True}])
def test_a_config_that_is_not_fully_understood_is_left_to_transformers(change):
    path = Path(saved(CONFIGS["mistral"]()), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    model = load_base(Settings(base="base"))
    assert not isinstance(model, NativeLlama)
    assert_same_loss_and_gradients(model, fixtures.plain_model(Path("base")), str)
