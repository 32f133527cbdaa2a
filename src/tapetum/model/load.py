"""Fill a model from a checkpoint, accounting for every tensor on both sides."""

from collections.abc import Collection

import torch

from tapetum.device import GIB
from tapetum.errors import UserError
from tapetum.model.decoder import Model
from tapetum.model.features import FeatureCache
from tapetum.model.names import HEAD, name_table
from tapetum.model.source import Source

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
    table, stored = name_table(model), source.names
    # Old Llama checkpoints store their rotary frequencies, which come from the config.
    spare = {name for name in stored if name == HEAD or name.endswith("rotary_emb.inv_freq")}
    _refuse(source, "lacks", set(table) - stored)
    _refuse(source, "has the unexpected", stored - set(table) - spare - set(carried_names(model, source)))
    for name, entry in table.items():
        tensor = source.read(name)
        if tensor.shape != entry.view.shape:
            shapes = f"{list(tensor.shape)}, but config.json implies {list(entry.view.shape)}"
            raise UserError(f"model.path: the tensor {name} in {source.folder} is {shapes}")
        entry.view.copy_(tensor)
    model.head.banned[list(banned)] = True
    if model.tower is not None:
        model.tower.requires_grad_(train_vision)
        model.features = FeatureCache(model.tower, 2 * GIB if device.type == "cuda" else GIB // 16)
    return model


def _refuse(source: Source, fault: str, names: set[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise UserError(f"model.path: {source.folder} {fault} tensor {', '.join(sorted(names)[:5])}{more}")
