"""Our projections and norms, in the places of transformers' own. They keep the weights, and so their names."""

import copy
import inspect

import torch
from torch import Tensor, nn

from tapetum.kernels.matmul import is_skinny, linear, skinny_product
from tapetum.kernels.norm import add_rms_norm, eager_rms_norm
from tapetum.kernels.types import Projection, Scale
from tapetum.model.lora import Lora

_ROUTED = {"experts", "router", "gate", "shared_expert_gate"}  # as on the native path, these get no LoRA


class Linear(nn.Module):
    def __init__(self, own: nn.Linear) -> None:
        super().__init__()
        self.weight = own.weight
        self.bias = own.bias
        self.in_features = own.in_features
        self.out_features = own.out_features
        self.lora: Lora | None = None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        if self.lora is None:
            out = linear(rows, self.weight, self.bias)
        elif is_skinny(rows):
            out = skinny_product(rows, Projection(self.weight, self.bias, lora=self.lora.low_rank()), "whole")
        else:
            out = linear(rows, self.weight, self.lora(rows, self.bias))
        return out.view(*x.shape[:-1], self.out_features)


class RmsNorm(nn.Module):
    """One kernel, where transformers launches about eight and keeps float32 copies for the backward pass."""

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self.weight, self.eps, self.offset = scale

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 4 and x.stride(1) < x.stride(2):  # Gemma turns its heads first. Left so, they are never copied
            return self.forward(x.transpose(1, 2)).transpose(1, 2)
        rows = x.reshape(-1, len(self.weight))
        return add_rms_norm(rows, None, Scale(self.weight, self.eps, self.offset), x.dtype)[0].view(x.shape)


def replace_modules(layers: nn.Module) -> None:
    for name, module in list(layers.named_modules()):
        if type(module) is nn.Linear and not _ROUTED & set(name.split(".")):
            layers.set_submodule(name, Linear(module))
        elif type(module).__name__.endswith("RMSNorm") and (scale := _scale_of(module)) is not None:
            layers.set_submodule(name, RmsNorm(scale))


@torch.no_grad()
def _scale_of(norm: nn.Module) -> Scale | None:
    """None unless it computes what ours does. Some add one to their weight, and some norm in groups or take a gate."""
    eps = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    if eps is None or list(norm.state_dict()) != ["weight"] or len(inspect.signature(norm.forward).parameters) != 1:
        return None
    weight = norm.get_parameter("weight")
    if weight.dim() != 1:
        return None
    trial = copy.deepcopy(norm).to_empty(device="cpu").float()
    gain = trial.get_parameter("weight").copy_(torch.linspace(0.5, 2, len(weight)))
    x = torch.linspace(-1, 3, len(weight)) * torch.tensor([[[1.0], [eps**0.5]]])  # the second row shows the epsilon
    for offset in (0.0, 1.0):
        if torch.allclose(trial(x), eager_rms_norm(x, Scale(gain, eps, offset)), rtol=1e-4, atol=1e-6):
            return Scale(weight, eps, offset)
    return None
