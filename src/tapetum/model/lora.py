"""Give a model LoRA: a new one, or one that goes on from an adapter."""

import re

import torch
from torch import Tensor

from tapetum.config.schema import LoraConfig
from tapetum.errors import UserError
from tapetum.model.adapter import Adapter
from tapetum.model.decoder import Model
from tapetum.model.families import Family
from tapetum.model.layers import Lora
from tapetum.model.names import module_name, projections


def add_lora(model: Model, settings: LoraConfig, adapter: Adapter | None, seed: int) -> None:
    """Freeze the language model, and adapt its projections. Routers and routed experts get no adapter."""
    for part in (model.embedding, model.layers, model.head):
        part.requires_grad_(False)
    found = list(projections(model))
    rank, factor, chosen = lora_choice(model.spec.family, [n for _, names in found for n in names], settings, adapter)
    generator = torch.Generator().manual_seed(seed)
    for linear, names in found:
        adapted = [name in chosen for name in names]
        if not any(adapted):
            continue
        linear.lora = Lora(linear.weight, linear.sizes, adapted, rank, factor, generator)
        for name, halves in zip(names, linear.lora.pairs(), strict=True):
            if adapter is not None and name in chosen:
                start_from(adapter, name, halves)


def lora_choice(
    family: Family, known: list[str], settings: LoraConfig, adapter: Adapter | None
) -> tuple[int, float, set[str]]:
    """The rank, the scale, and which of the `known` projections are adapted."""
    if adapter is None:
        factor = (settings.alpha or 2 * settings.rank) / settings.rank
        return settings.rank, factor, _targeted(family, known, settings.targets or ["all-linear"])
    chosen = {name.removesuffix(".weight") for name in adapter.trained}
    if other := sorted(chosen - set(known)):
        raise UserError(f"model.lora.path: it adapts {other[0]}, which cannot have LoRA here. Merge it with PEFT.")
    return adapter.rank, adapter.scale, chosen


def start_from(adapter: Adapter, name: str, halves: tuple[Tensor, Tensor]) -> None:
    for ours, stored in zip(halves, adapter.uniform(f"{name}.weight"), strict=True):
        if ours.shape != stored.shape:
            raise UserError(f"model.lora.path: its factors of {name} do not fit. Was it trained on another model?")
        ours.copy_(stored)


def _targeted(family: Family, known: list[str], targets: list[str]) -> set[str]:
    """A target is the end of a module's name, or a regular expression for all of it."""
    chosen = set()
    modules = {module_name(name, family): name for name in known}
    for target in targets:
        try:
            pattern = re.compile(".*" if target == "all-linear" else rf"(.*\.)?({target})")
        except re.error as error:
            raise UserError(f"model.lora.targets: cannot read {target!r}: {error}") from error
        matches = {name for module, name in modules.items() if pattern.fullmatch(module)}
        if not matches:
            ends = ", ".join(sorted({name.rpartition(".")[2] for name in known}))
            raise UserError(f"model.lora.targets: {target} is no projection of the language model's layers: {ends}")
        chosen |= matches
    return chosen
