import functools
import gc
import importlib
import logging
import os
import shutil

import pytest
import torch
import transformers
from filelock import FileLock

from tapetum.utils.imports import hidden_module
from tools.make_checkpoint import make

transformers.logging.disable_progress_bar()
torch.backends.cudnn.allow_tf32 = False  # the oracle's convolutions, where there is a GPU
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start, too
    torch.set_num_threads(1)

# Where it can import fla, transformers calls it, even on a CPU. The oracle has to be its own PyTorch code.
with hidden_module("fla"):
    for kind in {"qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"} & set(transformers.CONFIG_MAPPING):
        importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
if not shutil.which("nvidia-smi"):  # there it would start CUDA, which a fork cannot follow
    with hidden_module("kernels"):  # PEFT imports bitsandbytes, which would look for a CPU kernel on the hub
        importlib.import_module("bitsandbytes")


def pytest_collection_modifyitems(items):
    """The demo is by far the longest, and must not start last."""
    items.sort(key=lambda item: "demo_learns_from" not in item.name)
    gc.freeze()  # the collector need not look through the libraries again and again


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Tiny random models, each made once for all workers. Tests that change one copy it first."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    @functools.cache
    def folder(family="qwen3_vl", layout="published", seed=0, exaggerate=True, layers=4):
        path = root / f"{family}-{layout}-{seed}-{exaggerate}-{layers}"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                make(family, f"{path}.partial", layout=layout, seed=seed, exaggerate=exaggerate, layers=layers).rename(
                    path
                )
        return path

    return folder
