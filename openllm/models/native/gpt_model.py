"""OpenLLM's and GPT-2's weights in our own `GPTModel`."""

from pathlib import Path
from typing import Any

from torch import nn

from openllm.models.interface import Origin
from openllm.models.native import layouts
from openllm.models.native.gpt import GPTModel
from openllm.models.native.model import NativeModel, repeated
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

    def repeat_layers(self, order: list[int]) -> None:
        self.network.transformer.h, self.network.config.n_layer = repeated(self.layers(), order), len(order)

    def resize_vocabulary(self, size: int) -> None:
        super().resize_vocabulary(size)
        self.network.config.vocab_size = size

    def save_weights(self, folder: Path, steps: int) -> None:
        layouts.write_gpt2_weights(folder, self.network)
        if self.is_openllm:
            layouts.write_openllm_weights(folder, self.network, steps)

    def config_changes(self, steps: int) -> dict[str, Any]:
        config, dtype = self.network.config, str(self.embedding().weight.dtype).removeprefix("torch.")
        changes = {"vocab_size": config.vocab_size, "n_layer": config.n_layer, "dtype": dtype}
        if self.is_openllm:
            return layouts.openllm_config(config, steps) | layouts.special_ids(self.tokenizer) | changes
        return changes

    def save(self, folder: Path, steps: int, with_weights: bool = True) -> None:
        if self.is_openllm:
            write_json(folder / "generation_config.json", layouts.generation_config(self.tokenizer, self.context))
        super().save(folder, steps, with_weights)
