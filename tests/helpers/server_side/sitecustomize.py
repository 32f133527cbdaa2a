"""A vLLM server would import itself in four processes in turn. With this folder on PYTHONPATH, it does so once."""

import sys

if "serve" in sys.orig_argv:
    import gc
    import multiprocessing
    import os

    gc.disable()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the worker lives in the engine's process
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda *_: get_context("fork")
    import torch

    # Only the AVX2 kernels are built, and vLLM would call others on a CPU that has these.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    import vllm.entrypoints.cli.serve
    import vllm.model_executor.models.registry

    vllm.model_executor.models.registry._run_in_subprocess = lambda inspect_model: inspect_model()
    gc.freeze()
    gc.enable()
