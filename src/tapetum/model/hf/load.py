"""Load a model through transformers, and give it LoRA."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tapetum.config.schema import LoraConfig
from tapetum.errors import UserError
from tapetum.model.architecture.spec import Spec
from tapetum.model.architecture.structure import auto_class, meta_model
from tapetum.model.files.adapter import Adapter
from tapetum.model.hf.model import HfModel
from tapetum.model.hf.modules import Linear, replace_modules
from tapetum.model.hf.probe import NotPackable, packed
from tapetum.model.loader import ModelLoader
from tapetum.model.lora import Lora, lora_choice, start_from
from tapetum.model.rounding import round_unbiased
from tapetum.model.vision.features import FeatureCache

log = logging.getLogger("tapetum")


class HfLoader(ModelLoader):
    _told = False

    def load(self, device: torch.device, feature_bytes: int = 0) -> HfModel:
        model = self._packed(self._adapted(self._read()).to(device))
        if (tower := model.tower()) is not None:
            model.features = FeatureCache(tower, feature_bytes)
        return model

    def load_frozen_text(self, device: torch.device) -> HfModel:
        return self._packed(self._read().to(device).requires_grad_(False))

    def load_frozen_tower(self, device: torch.device, feature_bytes: int = 0) -> FeatureCache | None:
        tower = self._read().tower() if self.spec.family.tower else None
        return None if tower is None else FeatureCache(tower.requires_grad_(False).to(device), feature_bytes)

    def skeleton(self, from_config: bool = False) -> HfModel:
        inner = meta_model(self.spec.config, self.dtype, self.spec.trust_remote_code)
        return self._adapted(self._wrapped(inner))

    def _packed(self, model: HfModel) -> HfModel:
        """Where that can be."""
        wanted = self.settings.packed
        if wanted is False:
            return model
        try:
            return packed(model)
        except NotPackable as reason:
            if wanted:
                raise UserError(f"model.packed: this {self.spec.config.model_type} has {reason}") from None
            if not self._told:
                log.info("This model has %s, so it runs on padded rows, which is slower.", reason)
            self._told = True
            return model

    def _read(self) -> HfModel:
        inner = _read_weights(self.pretrained.source.folder, self.spec, self.dtype)
        if self.pretrained.adapter is not None:
            _apply_fixed(inner, self.spec, self.pretrained.adapter)
        return self._wrapped(inner)

    def _wrapped(self, inner: Any) -> HfModel:
        model = HfModel(inner, self.spec, self.dtype, self.pretrained.banned)
        replace_modules(model.layers)
        return model

    def _adapted(self, model: HfModel) -> HfModel:
        """Whatever is neither tower nor language model, such as an audio encoder, stays frozen."""
        lora = self.settings.lora
        family = self.spec.family
        for name, weight in model.inner.named_parameters():
            weight.requires_grad_(not lora.enabled and name.startswith((family.text_prefix, family.head)))
        if lora.enabled:
            _add_lora(model, lora, self.pretrained.adapter, self.seed)
        return self._set_trained(model, model.tower())


def _read_weights(folder: Path, spec: Spec, dtype: torch.dtype) -> Any:
    """On the CPU. transformers would fill a missing tensor with noise."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, and each token has another
    capped = getattr(spec.text, "attn_logit_softcapping", None)  # which SDPA silently leaves out
    try:
        inner, found = auto_class(spec.config).from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            trust_remote_code=spec.trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # which it would fetch from the hub
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"model.path: cannot read the weights in {folder}: {error}") from error
    for fault, names in (("lacks", found["missing_keys"]), ("has the unexpected", found["unexpected_keys"])):
        if names:
            raise UserError(f"model.path: {folder} {fault} tensor {', '.join(sorted(names)[:5])}")
    return inner


@torch.no_grad()
def _apply_fixed(inner: Any, spec: Spec, adapter: Adapter) -> None:
    """An adapter's changes outside the layers that it goes on training."""
    head = inner.get_output_embeddings()
    weights = inner.state_dict(keep_vars=True)  # a saved module brings its buffers too
    if unknown := sorted((adapter.pairs.keys() | adapter.replaced.keys()) - weights.keys()):
        raise UserError(f"model.lora.path: it changes {unknown[0]}, which the model lacks. Was it trained on another?")
    if any(weights[name] is head.weight for name in adapter.fixed):  # PEFT changes one end of a tied pair alone
        weights[spec.family.head] = head.weight = nn.Parameter(head.weight.clone())
    for name in sorted(adapter.fixed):
        weight = weights[name]
        value = adapter.replaced.get(name, weight).float()
        pair = adapter.pairs.get(name)
        if value.shape != weight.shape or (pair and len(pair.up) * pair.down.shape[1] != weight.numel()):
            raise UserError(f"model.lora.path: its {name} has another shape than the model's {list(weight.shape)}")
        weight.copy_(round_unbiased(value if pair is None else pair.added_to(value), weight.dtype, name))


def _add_lora(model: HfModel, settings: LoraConfig, adapter: Adapter | None, seed: int) -> None:
    modules = model.layers.named_modules(prefix=model.spec.family.layer_prefix.removesuffix("."))
    linears = {name: module for name, module in modules if isinstance(module, Linear)}
    rank, factor, chosen = lora_choice(model.spec.family, list(linears), settings, adapter)
    generator = torch.Generator().manual_seed(seed)
    for name, linear in linears.items():
        if name in chosen:
            linear.lora = lora = Lora(linear.weight, [linear.out_features], [True], rank, factor, generator)
            if adapter is not None:
                start_from(adapter, name, lora.pairs()[0])


def without_weights(model: HfModel) -> HfModel:
    """Its names, shapes and buffers."""
    replaced: dict[int, Any] = {id(model.spec): model.spec, id(model.features): None}
    for weight in model.parameters():
        replaced[id(weight)] = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
    return copy.deepcopy(model, replaced)
