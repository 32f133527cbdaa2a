"""A tensor under its published name, and where a model holds it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tapetum.model.int4 import Packed
from tapetum.model.lora import Lora
from tapetum.model.rounding import round_unbiased

Value = Callable[[Tensor], Tensor]  # a parameter's whole value, which may have to be gathered from other ranks
_MERGED_AT_ONCE = {"cuda": 2**26, "other": 2**16}  # values; bounds the float32 temporaries


@dataclass(frozen=True)
class Entry:
    name: str  # as published
    parameter: Tensor
    rows: slice | None = None
    lora: Lora | None = None
    part: int = 0
    transposed: bool = False  # published with the last two axes swapped
    packed: Packed | None = None  # holds the parameter's value

    @property
    def view(self) -> Tensor:
        """Our storage for this tensor, in our axis order."""
        return self.parameter.detach()[self.rows or slice(None)]

    @property
    def trained(self) -> bool:
        """Or otherwise no longer what the checkpoint has."""
        return self.parameter.requires_grad or self.lora is not None or self.packed is not None

    def published(self, value: Value = Tensor.detach) -> Tensor:
        """The current value in the published order, with LoRA merged into a copy."""
        tensor = (value(self.parameter) if self.packed is None else self.packed.unpack())[self.rows or slice(None)]
        if self.lora is not None:
            down, up = (half.float() for half in self.lora.pairs(value)[self.part])
            rows = max(1, _MERGED_AT_ONCE["cuda" if tensor.is_cuda else "other"] // tensor.shape[1])
            base = tensor
            tensor = torch.empty_like(tensor)
            for row in range(0, len(base), rows):
                own = slice(row, row + rows)
                merged = torch.addmm(base[own].float(), up[own], down, alpha=self.lora.factor)
                tensor[own] = round_unbiased(merged, tensor.dtype, self.name, row)
        return tensor.mT if self.transposed else tensor
