"""The model that decodes with `rollout.precision=fp8`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tapetum.kernels import fp8
from tapetum.kernels.matmul import is_skinny, skinny_product
from tapetum.kernels.swiglu import swiglu
from tapetum.kernels.types import Projection
from tapetum.model.base import TrainableModel
from tapetum.model.native.decoder import Model
from tapetum.model.native.layers import Linear


class Fp8Linear(nn.Module):
    """Stands in for `source`, with its LoRA merged in. Eight bits round far more coarsely than that merge does."""

    def __init__(self, source: Linear) -> None:
        super().__init__()
        self.source = source
        self.sizes = source.sizes
        self.codes, self.scales = self._quantized()

    @torch.no_grad()
    def _quantized(self) -> tuple[Tensor, Tensor]:
        weight = self.source.weight
        return fp8.quantize(weight if self.source.lora is None else self.source.lora.merged_into(weight))

    def refresh(self) -> None:
        """In place, so that the CUDA graphs see it."""
        codes, scales = self._quantized()
        self.codes.copy_(codes)
        self.scales.copy_(scales)

    def forward(self, x: Tensor, into_stream: bool = False) -> Tensor:
        if is_skinny(x):
            return skinny_product(x, self._projection(), "parts" if into_stream else "whole")
        out = fp8.linear(x, self.codes, self.scales)
        return out if self.source.bias is None else out + self.source.bias

    def gated(self, x: Tensor) -> Tensor:
        return skinny_product(x, self._projection(), "gated") if is_skinny(x) else swiglu(self(x))

    def _projection(self) -> Projection:
        return Projection(self.codes, self.source.bias, self.scales)


def _projections(model: Any) -> list[Linear]:
    """Those whose sizes the tensor cores take. Routed experts and the output head keep their precision.

    So does the first layer: it adds far more than the embeddings hold, and every later one amplifies its rounding.
    """
    later_layers = list(model.layers.values())[1:]
    linears = [module for layer in later_layers for module in layer.modules() if isinstance(module, Linear)]
    return [linear for linear in linears if all(size % 16 == 0 for size in linear.weight.shape)]


def fp8_bytes(model: TrainableModel) -> int:
    return sum(linear.weight.numel() for linear in _projections(model))


def fp8_model(model: Model) -> Model:
    """It shares every tensor with `model`, and adds a copy of the projections."""
    shared = [model.spec, model.tower, model.features, *model.parameters(), *model.buffers()]
    replaced: dict[int, object] = {id(linear): Fp8Linear(linear) for linear in _projections(model)}
    return copy.deepcopy(model, {id(part): part for part in shared} | replaced)


def refresh_fp8(model: Model) -> None:
    for module in model.modules():
        if isinstance(module, Fp8Linear):
            module.refresh()
