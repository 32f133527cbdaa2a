"""Fill a model from a checkpoint, accounting for every tensor on both sides."""

from collections import defaultdict
from functools import lru_cache

import torch

from tapetum.config.schema import ModelConfig
from tapetum.errors import UserError
from tapetum.model.base import TrainableModel
from tapetum.model.decoder import Layer, Model
from tapetum.model.experts import Experts
from tapetum.model.features import FeatureCache
from tapetum.model.int4 import pack
from tapetum.model.layers import Linear
from tapetum.model.lora import add_lora
from tapetum.model.names import Value, name_table, tower_entries
from tapetum.model.plain import PlainModel
from tapetum.model.plain_load import add_plain_lora, apply_fixed, read_weights
from tapetum.model.pretrained import Pretrained
from tapetum.model.source import Source
from tapetum.model.structure import meta_model
from tapetum.model.vision import OpaqueTower, Tower, build_tower
from tapetum.utils.device import GIB


def carried_names(model: Model, source: Source) -> list[str]:
    """Tensors that the model does not hold and an export copies: the draft head, and a tower left unloaded."""
    family = model.spec.family
    unloaded = model.tower is None and family.tower
    text = (family.text_prefix, family.head)
    return sorted(n for n in source.names if n.startswith("mtp.") or (unloaded and not n.startswith(text)))


class ModelLoader:
    """Builds a pretrained model as the `model` settings ask: in their dtype, with or without its tower, with LoRA.

    Nothing of a `frozen` one is trained.
    """

    def __init__(self, pretrained: Pretrained, settings: ModelConfig, seed: int, frozen: bool = False) -> None:
        assert settings.dtype is not None, "the config is not resolved"
        if settings.train_vision and not pretrained.spec.family.tower:
            raise UserError(f"model.train_vision: {pretrained.name} has no vision tower")
        if settings.text_only and pretrained.spec.family.plain and pretrained.spec.family.tower:
            raise UserError("model.text_only needs the native path; transformers loads the whole model")
        if settings.quantize and pretrained.spec.family.plain:
            raise UserError("model.quantize needs the native path, and transformers runs this model")
        self.plain = pretrained.spec.family.plain
        self.pretrained = pretrained
        self.settings = settings
        self.seed = seed
        self.frozen = frozen
        self.dtype: torch.dtype = getattr(torch, settings.dtype)

    def load(self, device: torch.device) -> TrainableModel:
        if self.plain:
            return self.load_plain(device)
        model = self._adapted(self._read(device, vision=not self.settings.text_only))
        if model.tower is not None:
            model.features = feature_cache(model.tower, device)
        return model

    def load_plain(self, device: torch.device) -> PlainModel:
        model = self._adapted_plain(self._read_plain()).to(device)
        if (tower := model.tower()) is not None:
            model.features = feature_cache(tower, device)
        return model

    def load_frozen_text(self, device: torch.device) -> TrainableModel:
        """The language model as published, alone where it can be."""
        model = self._read_plain().to(device) if self.plain else self._read(device, vision=False)
        return model.requires_grad_(False)

    def load_frozen_tower(self, device: torch.device) -> FeatureCache | None:
        """The tower alone, as published, if this model uses one."""
        spec = self.pretrained.spec
        if self.settings.text_only or not spec.family.tower:
            return None
        if self.plain:
            whole = self._read_plain().tower()
            assert whole is not None
            return feature_cache(whole.requires_grad_(False).to(device), device)
        with device:
            tower = build_tower(spec, self.dtype).requires_grad_(False)
        for entry in tower_entries(tower, spec.family):
            entry.view.copy_(self.pretrained.source.read(entry.name))
        return feature_cache(tower, device)

    def skeleton(self, tied: bool | None = None) -> TrainableModel:
        """The model's names and shapes, without memory. If `tied` is given, the weight files are not needed."""
        if self.plain:
            spec = self.pretrained.spec
            inner = meta_model(spec.config, self.dtype, spec.trust_remote_code)
            return self._adapted_plain(PlainModel(inner, spec, self.dtype, self.pretrained.banned))
        return self.native_skeleton(tied)

    def native_skeleton(self, tied: bool | None = None) -> Model:
        vision = not self.settings.text_only
        with torch.device("meta"):
            model = Model(
                self.pretrained.spec, self.dtype, self.pretrained.source.tied if tied is None else tied, vision
            )
        if tied is None:
            require_match(model, self.pretrained.source)
        return self._adapted(model)

    def _read_plain(self) -> PlainModel:
        pretrained = self.pretrained
        inner = read_weights(pretrained.source.folder, pretrained.spec, self.dtype)
        if pretrained.adapter is not None:
            apply_fixed(inner, pretrained.spec, pretrained.adapter)
        return PlainModel(inner, pretrained.spec, self.dtype, pretrained.banned)

    def _adapted_plain(self, model: PlainModel) -> PlainModel:
        """Whatever is neither tower nor language model, such as an audio encoder, stays frozen."""
        lora = self.settings.lora
        family = model.spec.family
        for name, weight in model.inner.named_parameters():
            weight.requires_grad_(not lora.enabled and name.startswith((family.text_prefix, family.head)))
        self._set_tower(model.tower())
        if lora.enabled:
            add_plain_lora(model, lora, self.pretrained.adapter, self.seed)
        return model.requires_grad_(False) if self.frozen else model

    def _set_tower(self, tower: Tower | None) -> None:
        if tower is not None:
            tower.requires_grad_(self.settings.train_vision)
        if isinstance(tower, OpaqueTower) and self.settings.lora.enabled:  # PEFT saves modules, and no bare weight
            for weight in tower.encoder.parameters(recurse=False):
                weight.requires_grad_(False)

    def _read(self, device: torch.device, vision: bool) -> Model:
        source = self.pretrained.source
        if self.settings.quantize:
            model = self._read_in_four_bits(device, vision)
        else:
            with device:
                model = Model(source.spec, self.dtype, source.tied, vision)
            require_match(model, source)
            self._fill(model)
        model.head.banned[self.pretrained.banned] = True
        return model

    def _fill(self, model: Model, prefix: str = "") -> None:
        for name, entry in name_table(model).items():
            if name.startswith(prefix):
                entry.view.copy_(self.pretrained.source.read(name))

    def _read_in_four_bits(self, device: torch.device, vision: bool) -> Model:
        """A layer at a time, so that no more than one exists at its full size."""
        source = self.pretrained.source
        spec = source.spec
        self.native_skeleton()  # which checks the tensors' names and shapes
        with device:
            model = Model(spec, self.dtype, source.tied, vision, layers=0)
        self._fill(model)
        for index in range(spec.layers):
            with device:
                model.layers[str(index)] = layer = Layer(spec, index, self.dtype)
            self._fill(model, f"{spec.family.layer_prefix}{index}.")
            for module in list(layer.modules()):
                if isinstance(module, Linear):
                    module.packed = pack(module, "weight")
                elif isinstance(module, Experts):
                    module.packed.update({name: pack(module, name) for name in ("gate_up", "down")})
        return model

    def _adapted(self, model: Model) -> Model:
        lora = self.settings.lora
        self._set_tower(model.tower)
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
    spare = {name for name in stored if name == model.spec.family.head or name.endswith("rotary_emb.inv_freq")}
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
