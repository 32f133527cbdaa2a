"""Give a model LoRA: a new one, or one that goes on from an adapter."""

import re
from collections.abc import Collection

import torch

from tapetum.config.schema import LoraConfig
from tapetum.errors import UserError
from tapetum.model.adapter import Adapter
from tapetum.model.decoder import Model
from tapetum.model.layers import Lora
from tapetum.model.names import module_name, projections


def add_lora(model: Model, settings: LoraConfig, adapter: Adapter | None, seed: int) -> None:
    """Freeze the language model, and adapt its projections. Routers and routed experts get no adapter."""
    for part in (model.embedding, model.layers, model.head):
        part.requires_grad_(False)
    found = list(projections(model))
    known = [name for _, names in found for name in names]
    chosen: Collection[str]
    if adapter is None:
        rank = settings.rank
        factor = (settings.alpha or 2 * rank) / rank
        chosen = _targeted(model, known, settings.targets or ["all-linear"])
    else:
        rank = adapter.rank
        factor = adapter.scale
        chosen = {name.removesuffix(".weight") for name in adapter.trained}
        if other := sorted(set(chosen) - set(known)):
            raise UserError(f"model.lora.path: it adapts {other[0]}, which cannot have LoRA here. Merge it with PEFT.")
    generator = torch.Generator().manual_seed(seed)
    for linear, names in found:
        adapted = [name in chosen for name in names]
        if not any(adapted):
            continue
        linear.lora = Lora(linear.weight, linear.sizes, adapted, rank, factor, generator)
        for name, halves in zip(names, linear.lora.pairs(), strict=True):
            if adapter is not None and name in chosen:
                for ours, stored in zip(halves, adapter.uniform(f"{name}.weight"), strict=True):
                    ours.copy_(stored)


def _targeted(model: Model, known: list[str], targets: list[str]) -> set[str]:
    """A target is the end of a module's name, or a regular expression for all of it."""
    chosen = set()
    modules = {module_name(name, model.spec.family): name for name in known}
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
