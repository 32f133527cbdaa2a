"""Faster layers for Qwen's towers. They keep transformers' weights under their names."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tapetum.kernels.attention import block_attention
from tapetum.kernels.forest import Runs
from tapetum.kernels.matmul import linear, linear_gelu
from tapetum.kernels.norm import add_rms_norm, layer_norm
from tapetum.kernels.rotary import rotate_packed
from tapetum.kernels.swiglu import swiglu
from tapetum.kernels.types import Scale

_ALIGNMENT = 8  # values, for the tensor cores' fast kernels


def _project(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


class _PatchEmbedding(nn.Module):
    """A convolution whose stride is its size is a matrix product, and on some releases far slower than one."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class _LayerNorm(nn.Module):
    """PyTorch's kernels reach half of a GPU's bandwidth at a tower's width."""

    def __init__(self, original: nn.LayerNorm) -> None:
        super().__init__()
        self.weight = original.weight
        self.bias = original.bias
        self.eps = original.eps

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class _RmsNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight = original.weight
        self.eps = original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return add_rms_norm(x, None, Scale(self.weight, self.eps, 0.0), x.dtype)[0]


class _PackedAttention(nn.Module):
    """The tower's own projections, with one attention call for all images where it would loop over them."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv = original.qkv
        self.proj = original.proj
        self.heads = original.num_heads

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        runs_of: Callable[[Tensor], Runs],
        **_: Any,
    ) -> Tensor:
        qkv = _project(self.qkv, x).unflatten(1, (3, self.heads, -1))
        cos, sin = position_embeddings
        q, k, v = rotate_packed(qkv, cos.float(), sin.float())
        return _project(self.proj, block_attention(q, k, v, runs_of(cu_seqlens)).flatten(1))


class _GeluMlp(nn.Module):
    """The tower's own projections. Where no gradient is needed, the first one's kernel takes the activation too."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.linear_fc1 = original.linear_fc1
        self.linear_fc2 = original.linear_fc2

    def forward(self, x: Tensor) -> Tensor:
        return _project(self.linear_fc2, linear_gelu(x, self.linear_fc1.weight, self.linear_fc1.bias))


class _GatedMlp(nn.Module):
    """Qwen2.5-VL's width of 3,420 is misaligned for a GPU's fast products, so each call pads it with zeros."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_proj = original.gate_proj
        self.up_proj = original.up_proj
        self.down_proj = original.down_proj

    def forward(self, x: Tensor) -> Tensor:
        extra = -self.gate_proj.out_features % _ALIGNMENT if x.is_cuda else 0
        gate, up = (
            F.linear(x, F.pad(layer.weight, (0, 0, 0, extra)), F.pad(layer.bias, (0, extra)))
            for layer in (self.gate_proj, self.up_proj)
        )
        return F.linear(swiglu(gate, up), F.pad(self.down_proj.weight, (0, extra)), self.down_proj.bias)


def replace_layers(encoder: Any) -> None:
    """The encoder then takes `runs_of`, which gives the runs for a layer's bounds."""
    encoder.patch_embed = _PatchEmbedding(encoder.patch_embed.proj)
    activation = encoder.config.hidden_act
    for block in encoder.blocks:
        block.attn = _PackedAttention(block.attn)
        norm = _LayerNorm if isinstance(block.norm1, nn.LayerNorm) else _RmsNorm
        block.norm1 = norm(block.norm1)
        block.norm2 = norm(block.norm2)
        if activation == "gelu_pytorch_tanh" and hasattr(block.mlp, "linear_fc1"):
            block.mlp = _GeluMlp(block.mlp)
        elif activation == "silu" and hasattr(block.mlp, "gate_proj"):
            block.mlp = _GatedMlp(block.mlp)
