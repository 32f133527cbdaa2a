"""Norms, projections with their LoRA, the feed-forward block, and rotary angles."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tapetum.kernels.matmul import embedding, is_skinny, linear, skinny_product
from tapetum.kernels.norm import add_rms_norm
from tapetum.kernels.swiglu import swiglu
from tapetum.kernels.types import LowRank, Projection, Scale
from tapetum.model.int4 import Packed
from tapetum.model.spec import Spec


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


class Lora(nn.Module):
    """One low-rank pair for each part of a projection, stacked so that all of them take two products.

    A part that is not `adapted` has two factors of zeros, and so gets no gradient.
    """

    blocks: Tensor

    def __init__(
        self,
        weight: Tensor,
        sizes: list[int],
        adapted: list[bool],
        rank: int,
        factor: float,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.adapted = adapted
        self.rank = rank
        self.factor = factor
        self.at_start = False  # compute what it did before training
        self.start: tuple[Tensor, Tensor] | None = None  # None where that was nothing
        bound = 1 / math.sqrt(inputs)  # as PEFT starts
        like = weight.new_empty(0, device="cpu") if weight.is_meta else weight  # ranks copy their parts from these
        down = torch.empty(len(sizes), rank, inputs).uniform_(-bound, bound, generator=generator)
        down[~torch.tensor(adapted)] = 0
        self.down = nn.Parameter(down.flatten(0, 1).to(like))
        self.up = nn.Parameter(like.new_zeros(outputs, rank))
        self.set_sizes(sizes)

    def set_sizes(self, sizes: list[int]) -> None:
        self.sizes = sizes
        blocks = torch.eye(len(sizes)).repeat_interleave(torch.tensor(sizes), 0)
        self.register_buffer("blocks", blocks[:, :, None].to(self.up), persistent=False)

    def low_rank(self) -> LowRank | None:
        factors = self.start if self.at_start else (self.down, self.up)
        return None if factors is None else LowRank(*factors, self.blocks, self.factor)

    def forward(self, x: Tensor, base: Tensor) -> Tensor:
        if (factors := self.low_rank()) is None:
            return base
        return base.addmm_(x @ factors.down.T, self._block_diagonal(factors.up).T, alpha=self.factor)

    def merged_into(self, weight: Tensor) -> Tensor:
        """In float32, since bf16 would round a small change away."""
        return torch.addmm(weight.float(), self._block_diagonal(self.up).float(), self.down.float(), alpha=self.factor)

    def _block_diagonal(self, up: Tensor) -> Tensor:
        return up if len(self.sizes) == 1 else (up[:, None] * self.blocks).flatten(1)

    def pairs(self, value: Callable[[Tensor], Tensor] = Tensor.detach) -> list[tuple[Tensor, Tensor]]:
        """PEFT's A and B for each part."""
        return list(zip(value(self.down).split(self.rank), value(self.up).split(self.sizes), strict=True))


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
            return skinny_product(x, self.projection(), "parts" if into_stream else "plain")
        out = linear(x, self.weight, self.bias) if self.packed is None else self.packed.linear(x, self.bias)
        return out if self.lora is None else self.lora(x, out)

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
