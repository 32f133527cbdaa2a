import functools
import importlib
import os
import sys

import pytest
import torch
import transformers

from tools.make_checkpoint import make

transformers.logging.disable_progress_bar()
torch.backends.cudnn.allow_tf32 = False  # the oracle's convolutions, where there is a GPU
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start, too
    torch.set_num_threads(1)

# Where it can import fla, transformers calls it, even on a CPU. The oracle has to be its own PyTorch code.
sys.modules["fla"] = None
for kind in ("qwen3_5", "qwen3_5_moe"):
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
del sys.modules["fla"]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Tiny random models, each made once. Tests that change one copy it first."""

    @functools.cache
    def folder(family="qwen3_vl", layout="published", seed=0, exaggerate=True, layers=4):
        return make(
            family, tmp_path_factory.mktemp(family), layout=layout, seed=seed, exaggerate=exaggerate, layers=layers
        )

    return folder
