"""How the supported architectures differ."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Family:
    text_prefix: str = "model."
    vision_prefix: str = ""
    layer_list: str = "layers."
    head: str = "lm_head.weight"
    # Prefixes of tensors as published, and as transformers holds them. Further pairs are other releases' spellings.
    renamed: tuple[tuple[str, str], ...] = ()
    decoders: tuple[str, ...] = ()  # text families that its `text_config` may name, whose switches then apply
    hf: bool = False  # transformers runs the whole model
    tower: str | None = None  # transformers' class for it
    tower_modules: tuple[str, ...] = ("visual",)  # the tower and its projector, as PEFT finds them
    tiled: bool = False  # square tiles at text positions, not a grid with M-RoPE
    opaque: bool = False  # the processor's outputs go to the model's `get_image_features` unread
    mrope: Literal["sections", "interleaved"] | None = None
    video_time: Literal["frames", "seconds", "timestamps"] | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    zero_centred: bool = False
    experts_transposed: bool = False  # published as [experts, inputs, outputs]

    @property
    def gridded(self) -> bool:
        """Qwen's patches, which we lay out ourselves."""
        return self.tower is not None and not (self.tiled or self.opaque)

    @property
    def layer_prefix(self) -> str:
        return self.text_prefix + self.layer_list

    def published_name(self, name: str) -> str:
        """Converts a module's name in transformers, under which some releases also saved it, and PEFT always does."""
        for published, in_memory in sorted(self.renamed, key=lambda pair: -len(pair[1])):
            if name.startswith(in_memory):
                return published + name.removeprefix(in_memory)
        return name

    def module_name(self, name: str) -> str:
        """The reverse of `published_name`."""
        for published, in_memory in self.renamed:
            if name.startswith(published):
                return in_memory + name.removeprefix(published)
        return name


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
    decoders=("llama",),
)
_INTERNVL = Family(
    text_prefix="language_model.model.",
    head="language_model.lm_head.weight",
    renamed=(
        ("language_model.model.", "model.language_model."),
        ("language_model.lm_head.", "lm_head."),
        ("multi_modal_projector.", "model.multi_modal_projector."),
        ("vision_tower.", "model.vision_tower."),
    ),
    decoders=("llama", "qwen2", "qwen3"),
    tower="InternVLModel",
    tower_modules=("vision_tower", "multi_modal_projector"),
    opaque=True,
)
_SIGLIP = ("model.vision_tower.", "model.vision_tower.vision_model.", "vision_tower.", "vision_tower.vision_model.")
_LLAVA_ONEVISION = replace(
    _INTERNVL,
    tower="LlavaOnevisionModel",
    renamed=(
        *_INTERNVL.renamed[:3],
        ("image_newline", "model.image_newline"),
        *(("vision_tower.vision_model.", spelling) for spelling in _SIGLIP),
    ),
)

FAMILIES = {
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": replace(_QWEN2_VL, tower="Qwen2_5_VisionTransformerPretrainedModel", video_time="seconds"),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, tower="Qwen3VLMoeVisionModel", experts_transposed=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, tower="Qwen3_5MoeVisionModel"),
    "idefics3": _SMOLVLM,
    "smolvlm": replace(_SMOLVLM, tower="SmolVLMVisionTransformer"),
    "internvl": _INTERNVL,
    "llava_onevision": _LLAVA_ONEVISION,
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "llama": Family(),
}
