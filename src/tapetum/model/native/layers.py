"""Norms, projections with their LoRA, the feed-forward block, and rotary angles."""

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tapetum.kernels.matmul import embedding, is_skinny, linear, skinny_product
from tapetum.kernels.norm import add_rms_norm
from tapetum.kernels.swiglu import swiglu
from tapetum.kernels.types import Projection, Scale
from tapetum.model.architecture.spec import Spec
from tapetum.model.int4 import Packed
from tapetum.model.lora import Lora


def parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Left unset: every value comes from a checkpoint."""
    return nn.Parameter(torch.empty(shape, dtype=dtype))


class Embedding(nn.Module):
    def __init__(self, spec: Spec, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = parameter(spec.vocab, spec.hidden, dtype=dtype)

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float, zero_centred: bool, dtype: torch.dtype, wide: bool = False) -> None:
        super().__init__()
        self.weight = parameter(width, dtype=torch.float32 if wide else dtype)
        self.eps = eps
        self.offset = float(zero_centred)
        self.dtype = dtype

    @property
    def scale(self) -> Scale:
        return Scale(self.weight, self.eps, self.offset)

    def forward(self, x: Tensor, stream: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return add_rms_norm(x, stream, self.scale, self.dtype)


class Linear(nn.Module):
    """Several projections of one input, stacked. `sizes` are their widths."""

    def __init__(self, inputs: int, sizes: list[int], dtype: torch.dtype, bias: bool = False) -> None:
        super().__init__()
        self.sizes = sizes
        self.weight = parameter(sum(sizes), inputs, dtype=dtype)
        self.bias = parameter(sum(sizes), dtype=dtype) if bias else None
        self.lora: Lora | None = None
        self.packed: Packed | None = None  # in place of `weight`

    def projection(self) -> Projection:
        base = Projection(self.weight) if self.packed is None else self.packed.projection()
        return base._replace(bias=self.bias, lora=None if self.lora is None else self.lora.low_rank())

    def forward(self, x: Tensor, into_stream: bool = False) -> Tensor:
        """What goes `into_stream` is summed by the next norm, so it may come in parts."""
        if is_skinny(x):
            return skinny_product(x, self.projection(), "parts" if into_stream else "whole")
        bias = self.bias if self.lora is None else self.lora(x, self.bias)
        return linear(x, self.weight, bias) if self.packed is None else self.packed.linear(x, bias)

    def gated(self, x: Tensor) -> Tensor:
        return skinny_product(x, self.projection(), "gated") if is_skinny(x) else swiglu(self(x))


class Mlp(nn.Module):
    def __init__(self, hidden: int, width: int, dtype: torch.dtype, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = Linear(hidden, [width, width], dtype, bias)
        self.down = Linear(width, [hidden], dtype, bias)

    def forward(self, x: Tensor, into_stream: bool = False) -> Tensor:
        return self.down(self.gate_up.gated(x), into_stream)


class Rotary(nn.Module):
    """Each frequency turns with one of a token's three positions: time, height or width."""

    frequencies: Tensor
    axes: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        rope = spec.text.rope_parameters
        size = int(spec.head_size * rope.get("partial_rotary_factor", 1.0))
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        self.gain = 1.0
        if rope.get("rope_type", "default") not in ("default", "dynamic"):  # which starts past the context
            frequencies, self.gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.text)
        axes = [0] * (size // 2)
        if spec.family.mrope == "sections":
            axes = [axis for axis, count in enumerate(rope["mrope_section"]) for _ in range(count)]
        elif spec.family.mrope == "interleaved":
            axes = [i % 3 if i < 3 * rope["mrope_section"][i % 3] else 0 for i in range(size // 2)]
        self.register_buffer("frequencies", frequencies.repeat(2), persistent=False)
        self.register_buffer("axes", torch.tensor(axes * 2), persistent=False)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines for positions that are [3, tokens]."""
        angles = positions.T.index_select(1, self.axes) * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)
