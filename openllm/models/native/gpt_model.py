"""OpenLLM's and GPT-2's weights in our own `GPTModel`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from openllm.models.interface import Origin
from openllm.models.native import layouts
from openllm.models.native.gpt import GPTModel
from openllm.models.native.model import NativeModel
from openllm.system.storage import write_json
from openllm.tokenizers.interface import Tokenizer


class NativeGpt(NativeModel):
    network: GPTModel

    def __init__(self, network: GPTModel, tokenizer: Tokenizer, origin: Origin) -> None:
        config = network.config
        super().__init__(network, tokenizer, origin, config.block_size)
        self.head_size, self.attention_dropout = config.n_embd // config.n_head, config.dropout
        self.is_openllm = "config.json" not in origin.model_files  # else it is GPT-2

    def body(self) -> Any:
        return self.network.transformer

    def embedding(self) -> nn.Embedding:
        return self.network.transformer.wte

    def head(self) -> nn.Linear:
        return self.network.lm_head

    def layers(self) -> list[nn.Module]:
        return list(self.network.transformer.h)

    def append_embeddings(self, rows: Tensor) -> None:
        weight = nn.Parameter(torch.cat([self.embedding().weight.detach(), rows]))
        self.embedding().weight = self.head().weight = weight
        self.network.config.vocab_size = self.embedding().num_embeddings = self.head().out_features = len(weight)

    def save_weights(self, folder: Path, steps: int) -> None:
        layouts.write_gpt2_weights(folder, self.network)
        if self.is_openllm:
            layouts.write_openllm_weights(folder, self.network, steps)

    def config_changes(self, steps: int) -> dict[str, Any]:
        changes = {"vocab_size": self.network.config.vocab_size, "dtype": "float32"}
        if self.is_openllm:
            return layouts.openllm_config(self.network.config, self.tokenizer, steps) | changes
        return changes

    def save(self, folder: Path, steps: int, with_weights: bool = True) -> None:
        if self.is_openllm:
            write_json(folder / "generation_config.json", layouts.generation_config(self.tokenizer, self.context))
        super().save(folder, steps, with_weights)
