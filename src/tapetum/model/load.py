"""Fill a model from a checkpoint, accounting for every tensor on both sides."""

from collections import defaultdict
from functools import lru_cache

import torch

from tapetum.config.schema import ModelConfig
from tapetum.errors import UserError
from tapetum.model.decoder import Model
from tapetum.model.features import FeatureCache
from tapetum.model.lora import add_lora
from tapetum.model.names import HEAD, Value, name_table, tower_entries
from tapetum.model.pretrained import Pretrained
from tapetum.model.source import Source
from tapetum.model.vision import Tower
from tapetum.utils.device import GIB

_TOWER_PREFIXES = ("visual.", "model.visual.", "model.vision_model.", "model.connector.")


def carried_names(model: Model, source: Source) -> list[str]:
    """Tensors that the model does not hold and an export copies: the draft head, and a tower left unloaded."""
    prefixes = ("mtp.", *(_TOWER_PREFIXES if model.tower is None and model.spec.family.tower else ()))
    return sorted(name for name in source.names if name.startswith(prefixes))


class ModelLoader:
    """Builds a pretrained model as the `model` settings ask: in their dtype, with or without its tower, with LoRA.

    Nothing of a `frozen` one is trained.
    """

    def __init__(self, pretrained: Pretrained, settings: ModelConfig, seed: int, frozen: bool = False) -> None:
        assert settings.dtype is not None, "the config is not resolved"
        if settings.train_vision and not pretrained.spec.family.tower:
            raise UserError(f"model.train_vision: {pretrained.name} has no vision tower")
        self.pretrained = pretrained
        self.settings = settings
        self.seed = seed
        self.frozen = frozen
        self.dtype: torch.dtype = getattr(torch, settings.dtype)

    def load(self, device: torch.device) -> Model:
        model = self._adapted(self._read(device, vision=not self.settings.text_only))
        if model.tower is not None:
            model.features = feature_cache(model.tower, device)
        return model

    def load_frozen_text(self, device: torch.device) -> Model:
        """The language model alone, as published."""
        return self._read(device, vision=False).requires_grad_(False)

    def load_frozen_tower(self, device: torch.device) -> FeatureCache | None:
        """The tower alone, as published, if this model uses one."""
        spec = self.pretrained.spec
        if self.settings.text_only or not spec.family.tower:
            return None
        with device:
            tower = Tower(spec, self.dtype).requires_grad_(False)
        for entry in tower_entries(tower, spec.family):
            entry.view.copy_(self.pretrained.source.read(entry.name))
        return feature_cache(tower, device)

    def skeleton(self, tied: bool | None = None) -> Model:
        """The model's names and shapes, without memory. If `tied` is given, the weight files are not needed."""
        vision = not self.settings.text_only
        with torch.device("meta"):
            model = Model(
                self.pretrained.spec, self.dtype, self.pretrained.source.tied if tied is None else tied, vision
            )
        if tied is None:
            require_match(model, self.pretrained.source)
        return self._adapted(model)

    def _read(self, device: torch.device, vision: bool) -> Model:
        source = self.pretrained.source
        with device:
            model = Model(source.spec, self.dtype, source.tied, vision)
        require_match(model, source)
        for name, entry in name_table(model).items():
            entry.view.copy_(source.read(name))
        model.head.banned[self.pretrained.banned] = True
        return model

    def _adapted(self, model: Model) -> Model:
        lora = self.settings.lora
        if model.tower is not None:
            model.tower.requires_grad_(self.settings.train_vision)
        if lora.enabled:
            add_lora(model, lora, self.pretrained.adapter, self.seed)
        return model.requires_grad_(False) if self.frozen else model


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
    table = name_table(model)
    stored = source.names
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
