"""Capture a step of decoding as a CUDA graph."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch

from tapetum.utils.device import CAPTURE_LOCK, GIB

_CAPTURE_ROOM = 2 * GIB


@lru_cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)


def captured(step: Callable[[], None], device: torch.device, pool: Any, is_new: bool) -> torch.cuda.CUDAGraph:
    """A step that `is_new` has never run. It is captured without its new kernels first, to find out which they are.

    That graph is never replayed, so a step must not make any tensor that it keeps for later.
    """
    stream = _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    graphs = []  # a pool ends with its last graph
    with CAPTURE_LOCK, torch.cuda.stream(stream):
        if is_new:
            with _compiled_afterwards(device):
                graphs.append(_capture(step, device, pool))
            step()  # an unloaded batch is all padding
        graphs.append(_capture(step, device, pool))
    torch.cuda.current_stream().wait_stream(stream)
    return graphs[-1]


def _capture(step: Callable[[], None], device: torch.device, pool: Any) -> torch.cuda.CUDAGraph:
    """Not `torch.cuda.graph`, which always empties the allocator's cache and so slows the next update."""
    if torch.cuda.mem_get_info(device)[0] < _CAPTURE_ROOM:  # a capture cannot reclaim cached memory
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads pin images meanwhile
    try:
        step()
    finally:
        graph.capture_end()
    return graph


@contextmanager
def _compiled_afterwards(device: torch.device) -> Iterator[None]:
    """Triton skips the kernels that this thread meets for the first time. They are then compiled side by side."""
    from triton import knobs

    thread = threading.current_thread()
    wanted: dict[object, Callable[[], Any]] = {}

    def skips(key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        if mine := threading.current_thread() is thread:
            wanted[fn.jit_function, key] = partial(fn.jit_function.preload, compile["specialization_data"])
        return mine

    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = skips
        yield
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as threads:
        list(threads.map(lambda preload: preload().run, wanted.values()))  # asking for `run` builds its launcher
