"""Compile every Triton kernel for a GPU that need not be here, at real models' sizes, and print one JSON line.

    python -m tools.compile_kernels 75

It gives the most shared memory that each kernel asks for. Nothing is launched.
"""

import json
import sys
from collections import Counter
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tapetum import kernels
from tapetum.kernels import adamw, convolution, delta_rule, experts, fp8, norm, paged, rotary, softmax, swiglu
from tapetum.kernels.forest import Forest
from tapetum.kernels.fused import attention, drafts, head_draw, hopper_attention, overlap, skinny
from tapetum.kernels.fused import softmax as fused_softmax
from tapetum.kernels.types import FP8, KeysValues, LowRank, Projection, Rule

VOCAB = 151936


def launch_all(dtype, capability):
    def values(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def backward(*outputs):
        sum(out.sum() for out in outputs).backward()

    wide = torch.float32
    rows = torch.arange(8)
    backward(
        *norm.add_rms_norm(values(8, 4096), values(8, 4096, dtype=wide), norm.Scale(values(4096), 1e-6, 0.0), dtype)
    )
    backward(norm.layer_norm(values(8, 1152), values(1152), values(1152), 1e-6))
    backward(*rotary.rotate_packed(values(8, 3, 16, 72), torch.zeros(8, 72), torch.zeros(8, 72)))
    backward(swiglu.swiglu(values(8, 24576)))
    backward(swiglu.swiglu(values(8, 1536), factors=values(8)))
    _, chosen, _ = experts.choose_experts(torch.zeros(8, 128), 8, torch.zeros(8, 8, dtype=torch.int16), dtype)
    _, ends = experts.group_by_expert(chosen, 2)
    for count in (8, 512):
        groups = experts.Groups(torch.arange(count), ends)
        backward(experts.grouped_linear(values(count, 1, 2048), values(2, 1536, 2048), groups))
    forest = Forest([8], [[4, 4]], torch.device("cpu"))
    backward(convolution.tree_convolution(values(16, 6144), values(6144, 1, 4), forest.parents))
    for heads, kv_heads, size, rotated in ((32, 8, 128, 128), (16, 2, 256, 64)):
        q, kv, scale = values(8, heads, size), values(8, kv_heads, size), norm.Scale(values(size), 1e-6, 0.0)
        angles = torch.zeros(8, rotated), torch.zeros(8, rotated)
        backward(rotary.norm_rotate(q, scale, *angles))
        data = torch.zeros(2, kv_heads, 4 * paged.PAGE, size, dtype=dtype)
        caches = [KeysValues(data), KeysValues(*fp8.quantize(data))] if capability >= 89 else [KeysValues(data)]
        tile = paged.tile_rows(8, heads // kv_heads)
        plan = paged.split_kv(np.full(8, 70), [paged.Shared(np.array([100]), np.array([8]))], 8, tile, kv_heads)
        tables, lengths = torch.zeros(16, 4, dtype=torch.int32), torch.ones(16, dtype=torch.int32)
        reads = paged.Reads(tables, lengths, *map(torch.from_numpy, plan), tile, lengths)
        with torch.no_grad():
            paged.advance(reads, paged.Rows(*[rows] * 4), rows.bool(), torch.zeros(rotated), 1.0)
            for cache in caches:
                rotary.rotate_and_store(q, kv, kv, (scale, scale), *angles, cache, rows)
                rotary.load(cache, rows, dtype)
                paged.paged_attention(reads)(q, cache, Rule())
            paged.paged_attention(reads)(q, caches[0], Rule(1024, cap=50.0))
            lse = torch.zeros(heads, 8)
            attention._merge[(1, heads)](q, lse, q, lse, 4, 8, heads, size, 16, size)
    if dtype == torch.bfloat16:  # Gemma 4's widest heads
        cache = KeysValues(torch.zeros(2, 2, 4 * paged.PAGE, 512, dtype=dtype))
        paged.paged_attention(reads)(values(8, 16, 512), cache, Rule())
    with torch.no_grad():
        convolution.convolution_step(values(8, 6144), values(6144, 1, 4), values(8, 3, 6144), rows)
        gates = values(8, 16), values(8, 16), torch.zeros(16), torch.zeros(16)
        states = torch.zeros(8, 16, 128, 128), torch.zeros(8, *delta_rule.pending_shape(16, 128, 128))
        delta_rule.delta_step(delta_rule.DeltaInputs(*[values(8, 16, 128)] * 3, *gates), *states, rows, rows)
        delta_rule.settle(*states, rows)
        logits, banned = torch.zeros(8, VOCAB), torch.zeros(VOCAB, dtype=torch.bool)
        softmax.score(logits, banned, rows, 1.0, values(8, VOCAB))
        softmax.draw(logits, banned, torch.zeros(8), 1.0)
        fused_softmax.nucleus_floors(logits, banned, torch.zeros(8), 1.0, 0.9)
        fused_softmax.nucleus_floors(torch.zeros(8, 320), banned, torch.zeros(8), 1.0, 0.9)  # a tiny model's
        hashing = (torch.zeros(shape, dtype=torch.int64) for shape in (2**22, (8, 6), (8, 8), (8, 6)))
        drafts.draft(*hashing, 8, 2**24 - 1)
        if capability >= 89:
            fp8.quantize(values(8, 18944))
        if dtype == torch.bfloat16:
            state = [torch.zeros(4096) for _ in range(3)]
            step = adamw.Step(1, 1e-3, (0.9, 0.99), 1e-8, 0.0, 1.0)
            adamw.adamw_step(values(4096), torch.zeros(4096, dtype=torch.int16), *state, step)
        if dtype == torch.bfloat16 and capability == 90:
            lora = LowRank(values(48, 4096), values(4096, 16), values(4096, 3, 1), 2.0)
            packed = torch.zeros(4096, 2048, dtype=torch.uint8)
            for projection in (
                Projection(values(4096, 4096), values(4096), lora=lora),
                Projection(torch.zeros(4096, 4096, dtype=FP8), scales=torch.zeros(4096)),
                Projection(packed, scales=torch.zeros(4096, 64), levels=torch.zeros(16), lora=lora),
            ):
                for kind in ("whole", "gated", "parts"):
                    skinny.product(values(128, 4096), projection, kind)
            with torch.enable_grad():
                qkv = values(16, 32, 128), values(16, 8, 128), values(16, 8, 128)
                backward(hopper_attention.RunAttention.apply(*qkv, forest.runs))
            head_draw.draw(values(128, 2048), torch.empty(VOCAB, 2048, dtype=dtype), banned, torch.zeros(128), 1.0)


def main(capability):
    shared = Counter()
    run = JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        compiled = run(self, *arguments, grid=grid, warmup=True, **options)
        name = f"{self.__module__.rpartition('.')[2]}.{self.__name__}"
        shared[name] = max(shared[name], compiled.metadata.shared)

    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    JITFunction.run = compile_only
    kernels._INTERPRETED = True  # so that tensors on the host take the fused versions
    torch.cuda.get_device_capability = lambda device: divmod(capability, 10)
    overlap._supported = lambda device: capability >= 90
    for dtype in (torch.float32, torch.bfloat16)[: 1 + (capability >= 80)]:
        launch_all(dtype, capability)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
