"""The one table between published tensor names and our decoder's parameters. Loading and export both use it."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from tapetum.model.architecture.families import Family
from tapetum.model.int4 import Packed
from tapetum.model.lora import Lora
from tapetum.model.names import Entry
from tapetum.model.native.experts import Experts
from tapetum.model.native.layers import Linear
from tapetum.model.vision.towers import Tower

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


def _projection_names(model: Any, index: str, path: str) -> list[str]:
    mixer = "linear_attn.out_proj" if int(index) in model.spec.delta_layers else "self_attn.o_proj"
    return [f"{model.spec.family.text_prefix}layers.{index}.{name.format(mixer=mixer)}" for name in _PROJECTIONS[path]]


def projections(model: Any) -> Iterator[tuple[Linear, list[str]]]:
    """Each stacked projection, with the published names of its parts."""
    for index, layer in model.layers.items():
        for path, module in layer.named_modules():
            if isinstance(module, Linear):
                yield module, _projection_names(model, index, path)


def entries(model: Any) -> Iterator[Entry]:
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
        yield Entry(family.published_name(f"model.{name}") if family.opaque else encoder_prefix + name, weight)
    if tower.connector is not None:
        for name, weight in tower.connector.named_parameters():
            yield Entry(f"{family.vision_prefix}connector.{name}", weight)


def _parts(linear: Linear, names: list[str]) -> Iterator[Entry]:
    for part, (name, size, end) in enumerate(zip(names, linear.sizes, accumulate(linear.sizes), strict=True)):
        yield Entry(f"{name}.weight", linear.weight, slice(end - size, end), linear.lora, part, packed=linear.packed)
        if linear.bias is not None:
            yield Entry(f"{name}.bias", linear.bias, slice(end - size, end))
