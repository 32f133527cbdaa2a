"""The one table between published tensor names and our parameters. Loading and export both go through it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from tapetum.model.base import TrainableModel
from tapetum.model.decoder import Model
from tapetum.model.experts import Experts
from tapetum.model.families import Family
from tapetum.model.int4 import Packed
from tapetum.model.layers import Linear, Lora
from tapetum.model.rounding import round_unbiased
from tapetum.model.vision import Tower

Value = Callable[[Tensor], Tensor]  # a parameter's whole value, which may have to be gathered from other ranks
_MERGED_AT_ONCE = {"cuda": 2**26, "other": 2**16}  # values; bounds the float32 temporaries

# Ours, inside a layer -> published. A stacked projection has a name for each of its parts.
_PROJECTIONS = {
    "mixer.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mixer.inputs": [f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")],
    "mixer.out": ["{mixer}"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
    "mlp.shared.gate_up": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
    "mlp.shared.down": ["mlp.shared_expert.down_proj"],
}
_TENSORS = {
    "mixer_norm.weight": "input_layernorm.weight",
    "mlp_norm.weight": "post_attention_layernorm.weight",
    "mixer.q_norm.weight": "self_attn.q_norm.weight",
    "mixer.k_norm.weight": "self_attn.k_norm.weight",
    "mixer.convolution": "linear_attn.conv1d.weight",
    "mixer.log_rate": "linear_attn.A_log",
    "mixer.a_bias": "linear_attn.dt_bias",
    "mixer.norm.weight": "linear_attn.norm.weight",
    "mlp.router": "mlp.gate.weight",
    "mlp.gate_up": "mlp.experts.gate_up_proj",
    "mlp.down": "mlp.experts.down_proj",
    "mlp.shared_gate": "mlp.shared_expert_gate.weight",
}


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


def published_name(name: str, family: Family) -> str:
    """From a module's name in transformers, under which some releases also saved it, and PEFT always does."""
    for published, in_memory in sorted(family.renamed, key=lambda pair: -len(pair[1])):
        if name.startswith(in_memory):
            return published + name.removeprefix(in_memory)
    return name


def module_name(name: str, family: Family) -> str:
    """The reverse of `published_name`."""
    for published, in_memory in family.renamed:
        if name.startswith(published):
            return in_memory + name.removeprefix(published)
    return name


def name_table(model: TrainableModel) -> dict[str, Entry]:
    """Where transformers runs the model, the names are its modules', and it knows the published ones."""
    entries = _entries(model) if isinstance(model, Model) else _module_entries(model.get_submodule("inner"))
    return {entry.name: entry for entry in entries}


def _module_entries(inner: nn.Module) -> Iterator[Entry]:
    for name, weight in inner.named_parameters():
        path, _, leaf = name.rpartition(".")
        if not isinstance(module := inner.get_submodule(path), Lora):
            yield Entry(name, weight, lora=getattr(module, "lora", None) if leaf == "weight" else None)


def _projection_names(model: Model, index: str, path: str) -> list[str]:
    mixer = "linear_attn.out_proj" if int(index) in model.spec.delta_layers else "self_attn.o_proj"
    return [f"{model.spec.family.text_prefix}layers.{index}.{name.format(mixer=mixer)}" for name in _PROJECTIONS[path]]


def projections(model: Model) -> Iterator[tuple[Linear, list[str]]]:
    """Each stacked projection, with the published names of its parts."""
    for index, layer in model.layers.items():
        for path, module in layer.named_modules():
            if isinstance(module, Linear):
                yield module, _projection_names(model, index, path)


def _entries(model: Model) -> Iterator[Entry]:
    family = model.spec.family
    yield Entry(f"{family.text_prefix}embed_tokens.weight", model.embedding.weight)
    for index, layer in model.layers.items():
        prefix = f"{family.text_prefix}layers.{index}."
        for path, module in layer.named_modules():
            if isinstance(module, Linear):
                yield from _parts(module, _projection_names(model, index, path))
            elif not isinstance(module, Lora | Packed):
                packed: dict[str, Any] = dict(module.packed) if isinstance(module, Experts) else {}
                for name, weight in module.named_parameters(recurse=False):
                    transposed = family.experts_transposed and weight.dim() == 3
                    yield Entry(
                        prefix + _TENSORS[f"{path}.{name}"], weight, transposed=transposed, packed=packed.get(name)
                    )
    yield Entry(f"{family.text_prefix}norm.weight", model.head.norm.weight)
    if not model.tied:
        yield Entry(family.head, model.head.weight)
    if model.tower is not None:
        yield from tower_entries(model.tower, family)


def tower_entries(tower: Tower, family: Family) -> Iterator[Entry]:
    encoder_prefix = family.vision_prefix + ("vision_model." if family.tiled else "")
    for name, weight in tower.encoder.named_parameters():
        yield Entry(published_name(f"model.{name}", family) if family.opaque else encoder_prefix + name, weight)
    if tower.connector is not None:
        for name, weight in tower.connector.named_parameters():
            yield Entry(f"{family.vision_prefix}connector.{name}", weight)


def _parts(linear: Linear, names: list[str]) -> Iterator[Entry]:
    for part, (name, size, end) in enumerate(zip(names, linear.sizes, accumulate(linear.sizes), strict=True)):
        yield Entry(f"{name}.weight", linear.weight, slice(end - size, end), linear.lora, part, packed=linear.packed)
        if linear.bias is not None:
            yield Entry(f"{name}.bias", linear.bias, slice(end - size, end))
