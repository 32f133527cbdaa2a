"""What the processes that tests fork would each have to import."""

import gc
import importlib.util
import shutil
import sys
import typing

import torch
import typing_extensions

gc.disable()
MODULES = ["conftest", "ranks", "tapetum.launch.run", "tapetum.learn.backends.fsdp"]
MODULES += [f"transformers.models.qwen3_vl.{part}_qwen3_vl" for part in ("modeling", "processing", "video_processing")]
MODULES += ["transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe", "transformers.models.auto.processing_auto"]
if importlib.util.find_spec("megatron") and not shutil.which("nvidia-smi"):  # a fork cannot follow CUDA's start
    if sys.version_info < (3, 12):
        typing.override = typing_extensions.override
    MODULES.append("megatron.core")
load_storage = torch.storage._load_from_bytes
for name in MODULES:
    importlib.import_module(name)
torch.storage._load_from_bytes = load_storage  # with Megatron's, a rank would import it to read a pickled tensor
gc.freeze()
gc.enable()
