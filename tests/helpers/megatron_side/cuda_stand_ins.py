"""Megatron names CUDA outright for its buffers and streams. On import, this makes those names mean the CPU."""

import functools
import importlib
import sys
import typing
from contextlib import nullcontext

import torch
import typing_extensions

real_type, real_all_to_all = torch.Tensor.type, torch.distributed.all_to_all_single


class Idle:
    """A stream or an event of a device that is never behind."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return Idle


def on_cpu(create):
    @functools.wraps(create)
    def created(*arguments, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return create(*arguments, **options)

    return created


def cuda_type(tensor, *to):
    return real_type(tensor, *to) if to else real_type(tensor).replace("torch.", "torch.cuda.")


def all_to_all(*arguments, **options):
    """Megatron turns split sizes into numbers on their way off the GPU."""
    options = {key: value.tolist() if torch.is_tensor(value) else value for key, value in options.items()}
    return real_all_to_all(*arguments, **options)


if sys.version_info < (3, 12):  # all that it takes from 3.12 here
    typing.override = typing_extensions.override
importlib.import_module("megatron.core")  # first, since it compiles functions that use the real ones

for name in ("zeros", "ones", "empty", "tensor", "arange", "full"):
    setattr(torch, name, on_cpu(getattr(torch, name)))
torch.cuda.current_device = lambda: "cpu"
torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = torch.cuda.synchronize = Idle
torch.cuda.stream = lambda _: nullcontext()
torch.cuda.is_current_stream_capturing = lambda: False
torch.Tensor.record_stream, torch.Tensor.type = Idle, cuda_type
torch.distributed.all_to_all_single = all_to_all
