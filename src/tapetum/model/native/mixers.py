"""The two layers that mix tokens. They own the projections; a `AttentionBackend` knows which tokens may see which."""

from typing import Protocol

import torch
from torch import Tensor, nn

from tapetum.kernels.swiglu import swiglu
from tapetum.kernels.types import DeltaInputs, Rule, Scale
from tapetum.model.architecture.spec import Spec
from tapetum.model.native.layers import Linear, Norm, parameter


class AttentionBackend(Protocol):
    """A packed row of trees in training and prefill; a cache in decoding. `index` counts layers of one kind."""

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor: ...

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor: ...

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor: ...


class RotatedBackend(Protocol):
    """For transformers' layers, which rotate their own queries and keys."""

    @property
    def positions(self) -> Tensor:
        """[3, tokens]"""

    def attend_rotated(self, index: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule, stores: bool) -> Tensor:
        """A layer that shares an earlier one's keys and values has that one's `index`, and `stores` nothing."""


class Attention(nn.Module):
    def __init__(self, spec: Spec, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        family = spec.family
        size = spec.head_size
        self.index = index
        self.size = size
        self.gated = family.output_gate
        sizes = [spec.heads * size * (2 if self.gated else 1), spec.kv_heads * size, spec.kv_heads * size]
        self.qkv = Linear(spec.hidden, sizes, dtype, family.qkv_bias or spec.attention_bias)
        self.out = Linear(spec.heads * size, [spec.hidden], dtype, spec.attention_bias)
        self.q_norm = Norm(size, spec.eps, family.zero_centred, dtype) if family.qk_norm else None
        self.k_norm = Norm(size, spec.eps, family.zero_centred, dtype) if family.qk_norm else None

    def forward(self, x: Tensor, backend: AttentionBackend) -> Tensor:
        q, k, v = (part.unflatten(1, (-1, self.size)) for part in self.qkv(x).split(self.qkv.sizes, 1))
        if self.gated:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        scales = (self.q_norm.scale, self.k_norm.scale) if self.q_norm and self.k_norm else None
        out = backend.attend(self.index, q, k, v, scales)
        return self.out((out * gate.sigmoid() if self.gated else out).flatten(1), into_stream=True)


class DeltaNet(nn.Module):
    def __init__(self, spec: Spec, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        assert spec.delta is not None
        self.index = index
        self.shape = spec.delta
        heads = spec.delta.value_heads
        size = spec.delta.value_size
        self.inputs = Linear(spec.hidden, [spec.delta.channels, heads * size, heads, heads], dtype)
        self.convolution = parameter(spec.delta.channels, 1, spec.delta.width, dtype=dtype)
        self.a_bias = parameter(heads, dtype=dtype)
        # Qwen3.5 publishes these two in float32.
        self.log_rate = parameter(heads, dtype=torch.float32)
        self.norm = Norm(size, spec.eps, False, dtype, wide=True)
        self.out = Linear(heads * size, [spec.hidden], dtype)

    def forward(self, x: Tensor, backend: AttentionBackend) -> Tensor:
        mixed, gate, b, a = self.inputs(x).split(self.inputs.sizes, 1)
        keys = (mixed.shape[1] - gate.shape[1]) // 2
        q, k, v = backend.convolve(self.index, mixed, self.convolution).split([keys, keys, gate.shape[1]], 1)
        q, k = (part.unflatten(1, (-1, self.shape.key_size)) for part in (q, k))
        v = v.unflatten(1, (-1, self.shape.value_size))
        out = backend.recur(self.index, DeltaInputs(q, k, v, a, b, self.log_rate, self.a_bias))
        normed, _ = self.norm(out.flatten(0, 1))
        return self.out(swiglu(gate, normed.view(gate.shape)), into_stream=True)
