"""A family and a `config.json`, read into the numbers that build a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from tapetum.errors import UserError
from tapetum.model.families import FAMILIES, Family
from tapetum.utils.files import read_json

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

    @property
    def text(self) -> Any:
        return self.config.get_text_config()

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(index for index in range(self.layers) if index not in self.delta_layers)

    @property
    def context(self) -> int:
        return self.text.max_position_embeddings

    @property
    def deepstack(self) -> int:
        """The levels of image features that are added after the first layers."""
        vision = getattr(self.config, "vision_config", None)
        return len(getattr(vision, "deepstack_visual_indexes", None) or ())

    @property
    def placeholders(self) -> list[int]:
        """The ids whose embeddings the vision tower supplies."""
        if self.family.tower is None:
            return []
        return [self.config.image_token_id] + ([self.config.video_token_id] if self.family.video_time else [])


def read_spec(folder: Path) -> Spec:
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise UserError(f"model.path: {folder} holds an adapter. Give it as model.lora.path, and its base here.")
    try:
        kind = str(read_json(path).get("model_type"))
        config = AutoConfig.from_pretrained(folder) if kind in FAMILIES else None
    except Exception as error:  # transformers has its own kinds for a value of the wrong type
        raise UserError(f"model.path: cannot use {path}: {error}") from error
    if config is None:
        raise UserError(f"model.path: the architecture {kind!r} is not supported. Supported: {', '.join(FAMILIES)}")
    text = config.get_text_config()
    _refuse_unsupported(config, text, FAMILIES[kind])
    kinds = getattr(text, "layer_types", None) or []
    delta_layers = tuple(index for index, name in enumerate(kinds) if name == "linear_attention")
    experts, expert_layers = _read_experts(text)
    return Spec(
        family=FAMILIES[kind],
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


def _refuse_unsupported(config: Any, text: Any, family: Family) -> None:
    """Settings that the decoder would otherwise ignore, and so compute something else."""
    rope = text.rope_parameters.get("rope_type", "default")
    found = {
        "quantized weights": getattr(config, "quantization_config", None),
        "sliding-window attention": "sliding_attention" in (getattr(text, "layer_types", None) or []),
        f"the activation {text.hidden_act!r}": text.hidden_act != "silu",
        f"the rotary scaling {rope!r}": rope not in _ROPE_TYPES,
        "norm_topk_prob: false": getattr(text, "norm_topk_prob", True) is False,
        f"a {text.model_type} language model": family.tiled and text.model_type != "llama",
    }
    for what, present in found.items():
        if present:
            raise UserError(f"model.path: this checkpoint uses {what}, which is not supported")
