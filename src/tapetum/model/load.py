"""Fill a model from a checkpoint, accounting for every tensor on both sides."""

from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache

import torch

from tapetum.device import GIB
from tapetum.errors import UserError
from tapetum.model.decoder import Model
from tapetum.model.features import FeatureCache
from tapetum.model.names import HEAD, Value, name_table
from tapetum.model.source import Source
from tapetum.model.vision import Tower

_TOWER_PREFIXES = ("visual.", "model.visual.", "model.vision_model.", "model.connector.")


def carried_names(model: Model, source: Source) -> list[str]:
    """Tensors that the model does not hold and an export copies: the draft head, and a tower left unloaded."""
    prefixes = ("mtp.", *(_TOWER_PREFIXES if model.tower is None and model.spec.family.tower else ()))
    return sorted(name for name in source.names if name.startswith(prefixes))


def load_model(
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    banned: Collection[int] = (),
    vision: bool = True,
    train_vision: bool = False,
) -> Model:
    with device:
        model = Model(source.spec, dtype, source.tied, vision)
    require_match(model, source)
    for name, entry in name_table(model).items():
        entry.view.copy_(source.read(name))
    model.head.banned[list(banned)] = True
    if model.tower is not None:
        model.features = feature_cache(model.tower.requires_grad_(train_vision), device)
    return model


def feature_cache(tower: Tower, device: torch.device) -> FeatureCache:
    return FeatureCache(tower, 2 * GIB if device.type == "cuda" else GIB // 16)


def frozen_values(model: Model, source: Source) -> Value:
    """Gives the checkpoint's value for a parameter of `model`, which may be a skeleton."""
    parts = defaultdict(list)
    for name, entry in name_table(model).items():
        parts[entry.parameter].append(name)
    # The parts of a stacked projection are asked for in turn, and each needs all of it.
    return lru_cache(1)(lambda weight: torch.cat([source.read(name) for name in parts[weight]]).to(weight.dtype))


def require_match(model: Model, source: Source) -> None:
    table, stored = name_table(model), source.names
    # Old Llama checkpoints store their rotary frequencies, which come from the config.
    spare = {name for name in stored if name == HEAD or name.endswith("rotary_emb.inv_freq")}
    _refuse(source, "lacks", set(table) - stored)
    _refuse(source, "has the unexpected", stored - set(table) - spare - set(carried_names(model, source)))
    for name, entry in table.items():
        if (shape := source.shape(name)) != entry.view.shape:
            shapes = f"{list(shape)}, but config.json implies {list(entry.view.shape)}"
            raise UserError(f"model.path: the tensor {name} in {source.folder} is {shapes}")


def _refuse(source: Source, fault: str, names: set[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise UserError(f"model.path: {source.folder} {fault} tensor {', '.join(sorted(names)[:5])}{more}")
