"""The Llama family, with its parameter names in `transformers`. A batch is a flat list of N tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from openllm.models.kernels.attention import Attend
from openllm.models.kernels.matmul import Linear
from openllm.models.kernels.projection import added_to, gated_and_added_to, norm_then
from openllm.models.native.rotary import Rotation


@dataclass
class LlamaShape:
    vocab_size: int
    width: int
    inner_width: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    eps: float
    is_tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


class Rotate(torch.autograd.Function):
    """Without temporaries. The gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.rotation, halves = (cos, sin), x.unflatten(2, (2, -1))
        rotated = halves * cos[:, None]
        rotated[:, :, 0].addcmul_(halves[:, :, 1], sin, value=-1)
        rotated[:, :, 1].addcmul_(halves[:, :, 0], sin)
        return rotated.flatten(2).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.rotation
        return Rotate.apply(grad, cos, -sin), None, None


class Attention(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.q_proj = Linear(shape.width, shape.heads * shape.head_size, shape.qkv_bias)
        self.k_proj = Linear(shape.width, shape.key_heads * shape.head_size, shape.qkv_bias)
        self.v_proj = Linear(shape.width, shape.key_heads * shape.head_size, shape.qkv_bias)
        self.o_proj = Linear(shape.heads * shape.head_size, shape.width, shape.output_bias)
        self.q_norm = RMSNorm(shape.head_size, shape.eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_size, shape.eps) if shape.qk_norm else nn.Identity()


class MLP(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.width, shape.inner_width, shape.mlp_bias)
        self.up_proj = Linear(shape.width, shape.inner_width, shape.mlp_bias)
        self.down_proj = Linear(shape.inner_width, shape.width, shape.mlp_bias)


class Layer(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.self_attn, self.mlp = Attention(shape), MLP(shape)
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        attention, mlp = self.self_attn, self.mlp
        projected = norm_then([attention.q_proj, attention.k_proj, attention.v_proj], self.input_layernorm, x)
        query, key, value = (it.unflatten(1, (-1, self.head_size)) for it in projected)  # (N, heads, D)
        query, key = Rotate.apply(attention.q_norm(query), *rotation), Rotate.apply(attention.k_norm(key), *rotation)
        x = added_to(x, attention.o_proj, attend(query, key, value).flatten(1))
        gate, up = norm_then([mlp.gate_proj, mlp.up_proj], self.post_attention_layernorm, x)  # (N, inner width)
        return gated_and_added_to(x, mlp.down_proj, gate, up)


class Body(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(shape.vocab_size, shape.width), freeze=False)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.eps)
        self.recompute = False  # gradient checkpointing

    def forward(self, ids: Tensor, rotation: Rotation, attends: Sequence[Attend]) -> Tensor:
        x = self.embed_tokens(ids)  # (N, width)
        for layer, attend in zip(self.layers, attends, strict=True):
            if self.recompute and self.training:
                x = checkpoint(layer, x, rotation, attend, use_reentrant=False)
            else:
                x = layer(x, rotation, attend)
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.shape = shape
        self.model = Body(shape)
        self.lm_head = Linear(shape.width, shape.vocab_size, bias=False)
        self.tie()

    def tie(self) -> None:
        if self.shape.is_tied:
            self.lm_head.weight = self.model.embed_tokens.weight
