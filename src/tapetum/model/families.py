"""How the supported architectures differ."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Family:
    text_prefix: str = "model."
    vision_prefix: str = ""
    renamed: tuple[tuple[str, str], ...] = ()  # prefixes of tensors as published, and as transformers holds them
    tower: str | None = None  # transformers' class for it
    tower_modules: tuple[str, ...] = ("visual",)  # the tower and its projector, as PEFT finds them
    tiled: bool = False  # square tiles at plain text positions, not a grid with M-RoPE
    mrope: Literal["sections", "interleaved"] | None = None
    video_time: Literal["frames", "seconds", "timestamps"] | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    zero_centred: bool = False
    boxes_in_pixels: bool = False  # of the resized image, and not on a scale of 0 to 1000
    experts_transposed: bool = False  # published as [experts, inputs, outputs]


_QWEN2_VL = Family(
    vision_prefix="visual.",
    renamed=(("visual.", "model.visual."), ("model.", "model.language_model.")),
    tower="Qwen2VisionTransformerPretrainedModel",
    mrope="sections",
    video_time="frames",
    qkv_bias=True,
)
_QWEN3_VL = Family(
    text_prefix="model.language_model.",
    vision_prefix="model.visual.",
    tower="Qwen3VLVisionModel",
    mrope="interleaved",
    video_time="timestamps",
    qk_norm=True,
)
_QWEN3_5 = replace(_QWEN3_VL, tower="Qwen3_5VisionModel", output_gate=True, zero_centred=True)
_SMOLVLM = Family(
    text_prefix="model.text_model.",
    vision_prefix="model.",
    tower="Idefics3VisionTransformer",
    tower_modules=("vision_model", "connector"),
    tiled=True,
)

FAMILIES = {
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": replace(
        _QWEN2_VL, tower="Qwen2_5_VisionTransformerPretrainedModel", video_time="seconds", boxes_in_pixels=True
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, tower="Qwen3VLMoeVisionModel", experts_transposed=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, tower="Qwen3_5MoeVisionModel"),
    "idefics3": _SMOLVLM,
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "llama": Family(),
}
