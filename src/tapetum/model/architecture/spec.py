"""A family and a `config.json`, read into the numbers that build a model."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from tapetum.errors import UserError
from tapetum.model.architecture.families import FAMILIES, Family
from tapetum.model.architecture.structure import hf_family
from tapetum.utils.files import read_json

_QUANTIZED_NAME = re.compile(r"([-_](awq|gptq|int[48]|(nv)?fp[48]|dynamic|unsloth|bnb|[48]bit|w\d+a\d+))+/?$", re.I)
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the batch


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    width: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class ExpertShape:
    count: int
    active: int
    width: int
    shared_width: int


@dataclass(frozen=True)
class Spec:
    family: Family
    config: Any  # transformers' config
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    eps: float
    attention_bias: bool
    mlp_bias: bool
    delta: DeltaShape | None
    delta_layers: tuple[int, ...]
    experts: ExpertShape | None
    expert_layers: tuple[int, ...]
    trust_remote_code: bool = False
    not_native: str | None = None  # why transformers runs it, where that was not asked for

    @property
    def text(self) -> Any:
        return self.config.get_text_config()

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(index for index in range(self.layers) if index not in self.delta_layers)

    @cached_property
    def context(self) -> int:
        return getattr(self.text, "max_position_embeddings", None) or 2**31

    @property
    def deepstack(self) -> int:
        """The levels of image features that are added after the first layers."""
        vision = getattr(self.config, "vision_config", None)
        return len(getattr(vision, "deepstack_visual_indexes", None) or ())

    @property
    def drops_unread(self) -> bool:
        """Whether the last layer may drop tokens. Experts record every token's route, and images may yet be added."""
        return not self.family.hf and self.layers - 1 not in self.expert_layers and self.layers > self.deepstack

    @property
    def placeholders(self) -> list[int]:
        """The ids whose embeddings the vision tower supplies."""
        if self.family.tower is None:
            return []
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video"))
        return [index for index in ids if index is not None]


def read_spec(folder: Path, implementation: str = "auto", trust_remote_code: bool = False, name: str = "") -> Spec:
    """`name` is the user's for the folder."""
    config = _read_config(folder, trust_remote_code)
    if getattr(config, "quantization_config", None):
        original = _QUANTIZED_NAME.sub("", name or folder.name)
        use = "the model that it was made from" if original == (name or folder.name) else original
        raise UserError(f"model.path: this checkpoint uses quantized weights. Give {use}, with model.quantize=int4.")
    lacking = _native_lacks(config)
    if implementation == "native" and lacking:
        raise UserError(f"model.implementation=native does not have {lacking}. Leave it at auto.")
    if implementation == "transformers":
        return _hf_spec(config, trust_remote_code)
    if lacking:
        return replace(_hf_spec(config, trust_remote_code), not_native=lacking)
    return replace(_native_spec(config), trust_remote_code=trust_remote_code)


def _read_config(folder: Path, trust_remote_code: bool) -> Any:
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise UserError(f"model.path: {folder} holds an adapter. Give it as model.lora.path, and its base here.")
    try:
        stated = read_json(path)
        kind = str(stated.get("model_type"))
        if kind in CONFIG_MAPPING or (trust_remote_code and "auto_map" in stated):
            return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers has its own kinds for a value of the wrong type
        raise UserError(f"model.path: cannot use {path}: {error}") from error
    advice = "A newer transformers may have it."
    if "auto_map" in stated:
        advice = "Use its copy in transformers' format, often named -hf, or run its code: model.trust_remote_code=true."
    raise UserError(f"model.path: the architecture {kind!r} is not supported by this transformers. {advice}")


def _hf_spec(config: Any, trust_remote_code: bool) -> Spec:
    """Its sizes serve only to estimate memory and FLOPs, as those of a dense model with as many active weights."""
    family = hf_family(config, trust_remote_code)
    text = config.get_text_config()

    def size(*names: str, default: int) -> int:
        return next((value for name in names if isinstance(value := vars(text).get(name), int) and value), default)

    heads = getattr(text, "num_attention_heads", 1)
    dense = size("intermediate_size", default=4 * text.hidden_size)
    active = size("num_experts_per_tok", "top_k_experts", default=0) * size("moe_intermediate_size", default=dense)
    return Spec(
        family=family,
        config=config,
        vocab=text.vocab_size,
        hidden=text.hidden_size,
        layers=text.num_hidden_layers,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_size=size("head_dim", default=text.hidden_size // heads),
        mlp_width=active or dense,
        eps=0.0,
        attention_bias=False,
        mlp_bias=False,
        delta=None,
        delta_layers=(),
        experts=None,
        expert_layers=(),
        trust_remote_code=trust_remote_code,
    )


def _native_spec(config: Any) -> Spec:
    text = config.get_text_config()
    family = FAMILIES[config.model_type]
    if family.decoders:
        decoder = FAMILIES[text.model_type]
        family = replace(family, qkv_bias=decoder.qkv_bias, qk_norm=decoder.qk_norm)
    kinds = getattr(text, "layer_types", None) or []
    delta_layers = tuple(index for index, name in enumerate(kinds) if name == "linear_attention")
    experts, expert_layers = _read_experts(text)
    return Spec(
        family=family,
        config=config,
        vocab=text.vocab_size,
        hidden=text.hidden_size,
        layers=text.num_hidden_layers,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        mlp_width=getattr(text, "intermediate_size", 0),
        eps=text.rms_norm_eps,
        attention_bias=getattr(text, "attention_bias", False),
        mlp_bias=getattr(text, "mlp_bias", False),
        delta=_read_delta(text) if delta_layers else None,
        delta_layers=delta_layers,
        experts=experts,
        expert_layers=expert_layers,
    )


def _read_delta(text: Any) -> DeltaShape:
    return DeltaShape(
        text.linear_num_key_heads,
        text.linear_num_value_heads,
        text.linear_key_head_dim,
        text.linear_value_head_dim,
        text.linear_conv_kernel_dim,
    )


def _read_experts(text: Any) -> tuple[ExpertShape | None, tuple[int, ...]]:
    if not getattr(text, "num_experts", 0):
        return None, ()
    dense = getattr(text, "mlp_only_layers", None) or []
    every = getattr(text, "decoder_sparse_step", 1)
    layers = tuple(index for index in range(text.num_hidden_layers) if index not in dense and (index + 1) % every == 0)
    shared_width = getattr(text, "shared_expert_intermediate_size", 0)
    return ExpertShape(text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size, shared_width), layers


def _native_lacks(config: Any) -> str | None:
    """Settings that the decoder would otherwise ignore, and so compute something else."""
    family = FAMILIES.get(config.model_type)
    if family is None or not type(config).__module__.startswith("transformers."):
        return f"the architecture {config.model_type!r}"
    text = config.get_text_config()
    if family.decoders and text.model_type not in family.decoders:
        return f"a {text.model_type} language model"
    rope = text.rope_parameters.get("rope_type", "default")
    found = {
        "sliding-window attention": "sliding_attention" in (getattr(text, "layer_types", None) or []),
        f"the activation {text.hidden_act!r}": text.hidden_act != "silu",
        f"the rotary scaling {rope!r}": rope not in _ROPE_TYPES and not _scales_only_past_context(text),
        "norm_topk_prob: false": getattr(text, "norm_topk_prob", True) is False,
    }
    return next((what for what, present in found.items() if present), None)


def _scales_only_past_context(text: Any) -> bool:
    """As InternVL3's does. Inside the context, its frequencies are the default ones."""
    return text.rope_parameters["rope_type"] == "dynamic"
