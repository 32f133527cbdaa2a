"""Write a model as a Hugging Face folder in the published layout, and its LoRA as a PEFT adapter."""

import json
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from tapetum.model.base import TrainableModel
from tapetum.model.files.pretrained import Pretrained
from tapetum.model.files.source import Source
from tapetum.model.files.vocabulary import save_processor
from tapetum.model.names import Value
from tapetum.utils.device import GIB
from tapetum.utils.heap import trim_heap

SHARD_BYTES = 2 * GIB
_INT4_NOTE = """This model was trained with model.quantize=int4.
Its adapter is merged into the base as that was quantised (NF4, in blocks of 64), and not into the original base.
So it computes what was sampled and trained.
"""


def write_shards(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str, limit: int | None = None
) -> list[tuple[Path, list[str]]]:
    """Holds one shard in host memory at a time. Gives each file with the names in it."""
    shards: list[tuple[Path, list[str]]] = []
    held: dict[str, Tensor] = {}
    taken = 0

    def make_room(size: float) -> None:
        nonlocal taken
        if held and taken + size > (limit or SHARD_BYTES):
            shards.append((folder / f"{stem}-{len(shards) + 1:05}.safetensors", list(held)))
            save_file(held, shards[-1][0], {"format": "pt"})
            held.clear()
            trim_heap()
            taken = 0

    for name, tensor in tensors:
        make_room(size := tensor.nbytes)
        held[name] = tensor.detach().contiguous().cpu()
        taken += size
        del tensor
        make_room(size)  # the next one is often as large, and takes its memory before it gets here
    make_room(math.inf)
    return shards


def export_model(model: TrainableModel, source: Source, processor: Any, folder: Path, value: Value) -> None:
    shards = write_shards(model.published_tensors(source, value), folder, "model")
    if len(shards) == 1:
        shards[0][0].rename(folder / "model.safetensors")
    else:
        files = [path.rename(path.with_stem(f"{path.stem}-of-{len(shards):05}")) for path, _ in shards]
        places = {name: file.name for file, (_, names) in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(file.stat().st_size for file in files)}, "weight_map": places}
        _write_json(folder / "model.safetensors.index.json", index)
    _write_json(folder / "config.json", _published_config(model, source))
    if (source.folder / "generation_config.json").exists():
        shutil.copyfile(source.folder / "generation_config.json", folder / "generation_config.json")
    save_processor(processor, source.folder, folder)
    if any(entry.packed is not None for entry in model.name_table().values()):
        (folder / "README.md").write_text(_INT4_NOTE)
    for path in source.folder.glob("*.py") if model.spec.trust_remote_code else ():
        shutil.copyfile(path, folder / path.name)


def _published_config(model: TrainableModel, source: Source) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((source.folder / "config.json").read_bytes())
    text = config.get("text_config", config)
    for section in (config, text, config.get("vision_config") or {}):
        for key in {"dtype", "torch_dtype"} & section.keys():
            section[key] = str(model.dtype).removeprefix("torch.")
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = model.tied
    if model.spec.family.experts_transposed and model.spec.experts:  # transformers re-saves these two otherwise
        text.pop("num_local_experts", None)
        text.update(num_experts=model.spec.experts.count, norm_topk_prob=True)
    return config


def _outermost_modules(tensors: set[str]) -> list[str]:
    """PEFT wants every tensor of a module that is saved, and cannot save one inside another."""
    modules = {name.rpartition(".")[0] for name in tensors}
    return sorted(own for own in modules if not any(own.startswith(f"{other}.") for other in modules))


def export_adapter(model: TrainableModel, base: Pretrained, folder: Path, value: Value) -> None:
    """A trained tower goes along as one of PEFT's `modules_to_save`. So does what an earlier adapter had fixed."""
    family = model.spec.family
    table = model.name_table()
    pairs = {}
    whole = {}
    for name, entry in table.items():
        if entry.lora is not None:
            rank = entry.lora.rank
            alpha = entry.lora.factor * entry.lora.rank
            if entry.lora.adapted[entry.part]:
                pairs[name] = entry.lora.pairs(value)[entry.part]
        elif entry.parameter.requires_grad:
            whole[name] = entry.published(value)
    saved = list(family.tower_modules) if model.trains_tower else []
    whole |= model.stored_buffers() if model.trains_tower else {}
    for module in _outermost_modules(base.adapter.fixed - whole.keys() if base.adapter else set()):
        saved.append(family.module_name(f"{module}.").removesuffix("."))
        whole |= model.module_tensors(module, base.source, value)
    targets = [family.module_name(name).removesuffix(".weight") for name in pairs]
    tensors = {family.module_name(name): tensor for name, tensor in whole.items()}
    for module, halves in zip(targets, pairs.values(), strict=True):
        tensors |= {f"{module}.lora_{letter}.weight": half for letter, half in zip("AB", halves, strict=True)}
    stored = {f"base_model.model.{name}": tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": targets,
        "modules_to_save": saved or None,
    }
    _write_json(folder / "adapter_config.json", config)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
