"""The fast path: OpenLLM and GPT-2 weights in our own `GPTModel`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from openllm.data.windows import Rows, windows_in
from openllm.models.interface import LanguageModel, Origin
from openllm.models.kernels import attention
from openllm.models.native import layouts
from openllm.models.native.gpt import GPTModel
from openllm.system.device import to_device
from openllm.system.storage import write_json
from openllm.tokenizers.interface import Tokenizer


class NativeModel(LanguageModel):
    network: GPTModel

    def __init__(self, network: GPTModel, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(network, tokenizer, origin, network.config.block_size)
        self.is_openllm = "config.json" not in origin.model_files  # else it is GPT-2
        self.compiled = False

    def hidden(self, rows: Rows) -> Tensor:
        config, inputs = self.network.config, [window.inputs for window in windows_in(rows)]
        ids = to_device(np.concatenate(inputs), self.device)
        positions = to_device(np.concatenate([np.arange(len(document)) for document in inputs]), self.device)
        lengths = [[len(window.inputs) for window in row] for row in rows]
        dropout = config.dropout if self.training else 0
        attend = attention.for_device(lengths, self.device, config.n_embd // config.n_head, dropout, self.compiled)
        return self.network.transformer(ids, positions, [attend] * config.n_layer)

    def next_logits(self, ids: list[int], cache: dict[str, Any], source: list[int] | None) -> Tensor:
        start = len(ids) - 1 if cache else 0
        layers = cache.setdefault("layers", [attention.Remembering() for _ in self.layers()])
        device = self.network.transformer.ln_f.weight.device
        new, positions = torch.tensor(ids[start:], device=device), torch.arange(start, len(ids), device=device)
        return self.head()(self.network.transformer(new, positions, layers)[-1:])[0]

    def embedding(self) -> nn.Embedding:
        return self.network.transformer.wte

    def head(self) -> nn.Linear:
        return self.network.lm_head

    def layers(self) -> list[nn.Module]:
        return list(self.network.transformer.h)

    def recompute_activations(self) -> None:
        self.network.transformer.recompute = True

    def compile_layers(self) -> None:
        self.compiled = True
        super().compile_layers()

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
