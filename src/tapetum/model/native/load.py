"""Fill our decoder from a checkpoint, accounting for every tensor on both sides."""

from collections import defaultdict
from functools import lru_cache

import torch
from torch import Tensor

from tapetum.errors import UserError
from tapetum.model.base import TrainableModel
from tapetum.model.files.source import Source
from tapetum.model.int4 import pack
from tapetum.model.loader import ModelLoader
from tapetum.model.lora import Lora, lora_choice, start_from
from tapetum.model.names import Value
from tapetum.model.native.decoder import Layer, Model
from tapetum.model.native.experts import Experts
from tapetum.model.native.layers import Linear
from tapetum.model.native.names import projections, tower_entries
from tapetum.model.vision.features import FeatureCache
from tapetum.model.vision.towers import build_tower


class NativeLoader(ModelLoader):
    def load(self, device: torch.device, feature_bytes: int = 0) -> Model:
        model = self._adapted(self._read(device, vision=not self.settings.text_only))
        if model.tower is not None:
            model.features = FeatureCache(model.tower, feature_bytes)
        return model

    def load_frozen_text(self, device: torch.device) -> Model:
        return self._read(device, vision=False).requires_grad_(False)

    def load_frozen_tower(self, device: torch.device, feature_bytes: int = 0) -> FeatureCache | None:
        if self.settings.text_only or not self.spec.family.tower:
            return None
        with device:
            tower = build_tower(self.spec, self.dtype).requires_grad_(False)
        for entry in tower_entries(tower, self.spec.family):
            entry.view.copy_(self.pretrained.source.read(entry.name))
        return FeatureCache(tower, feature_bytes)

    def skeleton(self, from_config: bool = False) -> Model:
        # Not the text config's claim, which may be only its default.
        tied = getattr(self.spec.config, "tie_word_embeddings", False) if from_config else self.pretrained.source.tied
        with torch.device("meta"):
            model = Model(self.spec, self.dtype, tied, vision=not self.settings.text_only)
        if not from_config:
            _require_match(model, self.pretrained.source)
        return self._adapted(model)

    def for_export(self) -> tuple[TrainableModel, Value]:
        """Tensors are read one at a time, unless they have to be quantised first."""
        if self.settings.quantize:
            return super().for_export()
        model = self.skeleton()
        parts = defaultdict(list)
        for name, entry in model.name_table().items():
            parts[entry.parameter].append(name)

        @lru_cache(1)  # the parts of a stacked projection are asked for in turn, and each needs all of it
        def value(weight: Tensor) -> Tensor:
            if not weight.is_meta:  # a skeleton holds its LoRA
                return weight.detach()
            return torch.cat([self.pretrained.source.read(name) for name in parts[weight]]).to(weight.dtype)

        return model, value

    def _read(self, device: torch.device, vision: bool) -> Model:
        source = self.pretrained.source
        if self.settings.quantize:
            model = self._read_in_four_bits(device, vision)
        else:
            with device:
                model = Model(source.spec, self.dtype, source.tied, vision)
            _require_match(model, source)
            self._fill(model)
        model.head.banned[self.pretrained.banned] = True
        return model

    def _fill(self, model: Model, prefix: str = "") -> None:
        for name, entry in model.name_table().items():
            if name.startswith(prefix):
                entry.view.copy_(self.pretrained.source.read(name))

    def _read_in_four_bits(self, device: torch.device, vision: bool) -> Model:
        """A layer at a time, so that no more than one exists at its full size."""
        source = self.pretrained.source
        spec = source.spec
        self.skeleton()  # which checks the tensors' names and shapes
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
        if self.settings.lora.enabled:
            self._add_lora(model)
        return self._set_trained(model, model.tower)

    def _add_lora(self, model: Model) -> None:
        """Freezes the language model, and adapts its projections. Routers and routed experts get no adapter."""
        for part in (model.embedding, model.layers, model.head):
            part.requires_grad_(False)
        adapter = self.pretrained.adapter
        found = list(projections(model))
        known = [name for _, names in found for name in names]
        rank, factor, chosen = lora_choice(self.spec.family, known, self.settings.lora, adapter)
        generator = torch.Generator().manual_seed(self.seed)
        for linear, names in found:
            if any(adapted := [name in chosen for name in names]):
                linear.lora = Lora(linear.weight, linear.sizes, adapted, rank, factor, generator)
                for name, halves in zip(names, linear.lora.pairs(), strict=True):
                    if adapter is not None and name in chosen:
                        start_from(adapter, name, halves)


def _require_match(model: Model, source: Source) -> None:
    table = model.name_table()
    stored = source.names
    # Old Llama checkpoints store their rotary frequencies, which come from the config.
    spare = {name for name in stored if name == model.spec.family.head or name.endswith("rotary_emb.inv_freq")}
    _refuse(source, "lacks", set(table) - stored)
    _refuse(source, "has the unexpected", stored - set(table) - spare - set(model.carried_names(source)))
    for name, entry in table.items():
        if (shape := source.shape(name)) != entry.view.shape:
            shapes = f"{list(shape)}, but config.json implies {list(entry.view.shape)}"
            raise UserError(f"model.path: the tensor {name} in {source.folder} is {shapes}")


def _refuse(source: Source, fault: str, names: set[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise UserError(f"model.path: {source.folder} {fault} tensor {', '.join(sorted(names)[:5])}{more}")
