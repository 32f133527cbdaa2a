"""The model's processor with the user's settings, and the ids that stop or may never be sampled."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from tapetum.chat.formats import ChatFormat
from tapetum.config.load import suggestion
from tapetum.errors import UserError
from tapetum.model.architecture.spec import Spec
from tapetum.utils.files import read_json

_VISION_TOKEN = re.compile(
    r"<\|(image_pad|video_pad|vision_start|vision_end)\|>|<(image|fake_token_around_image|global-img|row_\d+_col_\d+)>"
)
_MEDIA_SETTING = re.compile(r"(.*(image|video|vision|audio).*|[be]o[ia])_token(_id|_index)?")
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "tokenizer.model",
)  # fmt: skip
_PART_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
_FIXED = (
    "patch_size", "merge_size", "temporal_patch_size", "pooling_kernel_size", "return_tensors", "data_format",
    "input_data_format", "device", "return_row_col_info",
)  # fmt: skip
PROCESSOR_SETTINGS = "processor_settings.json"  # the `model.processor` that one of our exports was trained with
_PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def load_processor(folder: Path, spec: Spec, settings: dict[str, Any]) -> Any:
    """A text-only model's processor is its tokenizer."""
    # Mistral's own tokenizer would read the template's control tokens as text.
    options = {"mistral_format": False} if (folder / "tekken.json").exists() else {}
    try:
        processor = (AutoProcessor if spec.family.tower else AutoTokenizer).from_pretrained(
            folder, trust_remote_code=spec.trust_remote_code, **options
        )
    except Exception as error:  # what is raised depends on which file is missing
        raise UserError(f"model.path: cannot load the tokenizer and processor in {folder}: {error}") from error
    tokenizer = getattr(processor, "tokenizer", processor)
    # Without its files, transformers makes up a tokenizer that has a few special tokens and nothing else.
    if len(tokenizer) < spec.vocab // 2 or None in tokenizer.convert_ids_to_tokens(spec.placeholders):
        raise UserError(f"model.path: {folder} has no tokenizer for this model. Copy its tokenizer.json there.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"model.path: {folder} has a {type(tokenizer).__name__}, and needs a tokenizer.json")
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    if not processor.chat_template:
        raise UserError(f"model.path: {folder} has no chat template. Put one in its chat_template.jinja.")
    if settings and not spec.family.tower:
        raise UserError(f"model.processor.{next(iter(settings))}: this model has no image processor")
    if settings:
        _apply(processor, settings)
    if spec.family.opaque and hasattr(processor, "video_processor"):
        _fit_frames(processor, spec)
    return processor


def _fit_frames(processor: Any, spec: Spec) -> None:
    """InternVL3.5's files leave its frames at another size than the one that its tower takes."""
    side = getattr(spec.config.vision_config, "image_size", None)
    if side and getattr(processor.video_processor.size, "get", lambda _: None)("height"):
        height, width = side if isinstance(side, list | tuple) else (side, side)
        processor.video_processor.size = type(processor.video_processor.size)(height=height, width=width)


def _apply(processor: Any, settings: dict[str, Any]) -> None:
    """transformers ignores a key that it does not know, and some releases ignore a lone `max_pixels`."""
    images = processor.image_processor
    values = images.to_dict()
    known = list(images.valid_kwargs.__annotations__)
    if hasattr(processor, "image_seq_len"):
        known.append("image_seq_len")
    for key, value in settings.items():
        if key not in known:
            raise UserError(f"Unknown key model.processor.{key}.{suggestion(key, known)}")
        if key in _FIXED and value != values.get(key):
            raise UserError(f"model.processor.{key} cannot be changed, since the model depends on it")
        if key == "image_seq_len":
            processor.image_seq_len = value
        elif key in _PIXEL_LIMITS:
            if not isinstance(value, int) or value < 1:
                raise UserError(f"model.processor.{key} must be a positive whole number, got {value!r}")
            values["size"] = {**values["size"], _PIXEL_LIMITS[key]: value}
            values.pop(key, None)
        else:
            values[key] = {**values[key], **value} if isinstance(value, dict) and values.get(key) else value
    size = values.get("size")
    if isinstance(size, dict) and size.get("shortest_edge") and size.get("longest_edge"):
        size["shortest_edge"] = min(size["shortest_edge"], size["longest_edge"])
    if "max_image_size" in settings and hasattr(processor, "video_processor"):  # a frame is a tile like any other
        processor.video_processor.max_image_size = values["max_image_size"]
    try:
        processor.image_processor = type(images).from_dict(values)
    except (TypeError, ValueError) as error:
        raise UserError(f"model.processor: {error}") from error


def call_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those to pass with each call, where a processor's defaults, such as `crop_to_patches`, overrule its files."""
    in_files = ("image_seq_len", *_PIXEL_LIMITS)
    return {key: value for key, value in settings.items() if isinstance(value, int | float) and key not in in_files}


def banned_ids(processor: Any, spec: Spec) -> list[int]:
    """Vision placeholders and markers, and embedding rows that no token names."""
    tokenizer = getattr(processor, "tokenizer", processor)
    added = tokenizer.get_added_vocab()
    markers = {index for token, index in added.items() if _VISION_TOKEN.fullmatch(token)}
    for settings in (vars(spec.config), vars(processor), tokenizer.special_tokens_map) if spec.family.opaque else ():
        named = [value for name, value in settings.items() if _MEDIA_SETTING.fullmatch(name)]
        markers |= {index for token, index in added.items() if token in named or index in named}
    return sorted(i for i in {*markers, *spec.placeholders, *range(len(tokenizer), spec.vocab)} if i < spec.vocab)


def stop_ids(folder: Path, processor: Any, spec: Spec, chat_format: ChatFormat) -> frozenset[int]:
    """Of `generation_config.json`, only the end tokens count. The turn's end stops even where that file omits it."""
    tokenizer = getattr(processor, "tokenizer", processor)
    path = folder / "generation_config.json"
    listed = read_json(path).get("eos_token_id") if path.exists() else getattr(spec.text, "eos_token_id", None)
    added = tokenizer.get_added_vocab()
    turn_ends = [added.get(token) for token in chat_format.turn_ends if token in str(processor.chat_template)]
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed]), *turn_ends]
    return frozenset(index for index in ids if index is not None)


def save_processor(processor: Any, base: Path, folder: Path) -> None:
    """So that transformers 4 reads it too: the tokenizer's files as they were, and a file for each other part."""
    processor.save_pretrained(folder)
    for name in _TOKENIZER_FILES:
        if (base / name).exists():
            shutil.copyfile(base / name, folder / name)
    if (path := folder / "processor_config.json").exists():
        settings = read_json(path)
        for part, name in _PART_FILES.items():
            if part in settings:
                own = {**settings.pop(part), "processor_class": type(processor).__name__}
                (folder / name).write_text(json.dumps(own, indent=2))
        path.write_text(json.dumps(settings, indent=2))
