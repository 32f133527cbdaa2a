"""Find the parts of a model that transformers runs, from its config alone."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tapetum.errors import UserError
from tapetum.model.architecture.delta_kernels import offered_to_transformers
from tapetum.model.architecture.families import FAMILIES, Family

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Where adapters from before transformers 4.52 or 5 have what it now holds under the first name.
_OLD_NAMES = (
    ("model.language_model.", "language_model.model."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.vision_tower.", "model.vision_tower.vision_model."),
)


def auto_class(config: Any) -> Any:
    remote = getattr(config, "auto_map", {})
    sees = type(config) in AutoModelForImageTextToText._model_mapping or "AutoModelForImageTextToText" in remote
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def meta_model(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    try:
        with offered_to_transformers(config.get_text_config()), torch.device("meta"):
            return auto_class(config).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:  # building a model runs its own code
        raise UserError(
            f"model.path: transformers cannot build a {config.model_type} that writes text: {error}"
        ) from error


def cache_name(model: Any) -> str | None:
    """Of the argument, and of the output's field."""
    taken = inspect.signature(model.base_model.forward).parameters
    return next((name for name in _CACHE_NAMES if name in taken), None)


def hf_family(config: Any, trust_remote_code: bool) -> Family:
    """Its names are those of the modules. What cannot be run is refused here."""
    model = meta_model(config, torch.float32, trust_remote_code)
    base = model.base_model
    sees = auto_class(config) is AutoModelForImageTextToText
    decoder = base.get_decoder() if sees else base
    lists = {name: child for name, child in decoder.named_children() if isinstance(child, nn.ModuleList)}
    faults = {
        "is an encoder-decoder": getattr(config, "is_encoder_decoder", False),
        "reads images by cross-attention": getattr(config.get_text_config(), "cross_attention_layers", None),
        "has no get_image_features": sees and not hasattr(base, "get_image_features"),
        "has no image_token_id": sees and getattr(config, "image_token_id", None) is None,
        "has no list of layers": base is model or not lists or (sees and decoder not in base.children()),
        "has no cache": cache_name(model) is None,
        "has no linear output head": not isinstance(model.get_output_embeddings(), nn.Linear),
    }
    if fault := next((text for text, present in faults.items() if present), None):
        raise UserError(f"model.path: a {config.model_type} model {fault}, so it is not supported")
    paths = {module: name for name, module in model.named_modules()}
    towers = [name for name, child in base.named_children() if sees and child is not decoder and "audio" not in name]
    prefix = f"{paths[decoder]}."
    return replace(
        FAMILIES.get(config.model_type, Family()),  # which knows how its images are sized
        text_prefix=prefix,
        layer_list=max(lists, key=lambda name: len(lists[name])) + ".",
        head=f"{paths[model.get_output_embeddings()]}.weight",
        renamed=(*((now, now) for now, _ in _OLD_NAMES), *_OLD_NAMES),
        hf=True,
        tower=type(base).__name__ if sees else None,
        tower_modules=tuple(towers),
        tiled=False,
        opaque=sees,
        experts_transposed=False,
    )
