"""A decode step's matrix products. Unlike cuBLAS's, they overlap with their neighbours, read weights of eight or four
bits as they are stored, and absorb the bias, the LoRA and the SwiGLU.

Weights are the left operand, which the tensor cores take from registers, and whose tile may be the only large one.
Fetching further weights into L2 ahead of their kernel is slower, and loading tiles by TMA gains next to nothing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.fp8 import quantize
from tapetum.kernels.fused.overlap import await_inputs, overlapped
from tapetum.kernels.types import FP8, NF4_BLOCK, Projection

_NF4_BLOCK = tl.constexpr(NF4_BLOCK)


class Tile(NamedTuple):
    rows: int
    outputs: int  # rows of the weight
    depth: int
    stages: int
    warps: int
    parts: int  # cuts of the inner dimension
    ahead: int  # 64-byte pieces of each weight row that are fetched while the inputs are awaited
    early: bool = True  # it starts beside the kernel before, and so on whichever multiprocessors have room


# By kind and rows, for bf16 weights of a model that is at most 2,048 wide.
_NARROW_TILES = {
    "whole": {
        16: Tile(16, 64, 256, 4, 4, 1, 16),
        32: Tile(32, 64, 256, 4, 4, 1, 8),
        64: Tile(32, 64, 256, 4, 4, 1, 8),
        128: Tile(64, 64, 128, 4, 4, 1, 8),
    },
    "gated": {
        16: Tile(16, 32, 256, 4, 4, 1, 8),
        32: Tile(32, 64, 128, 4, 4, 1, 8),
        64: Tile(32, 64, 64, 5, 4, 1, 8),
        128: Tile(128, 64, 64, 4, 4, 1, 8),
    },
    "parts": {
        16: Tile(16, 64, 128, 8, 4, 4, 16),
        32: Tile(32, 64, 128, 5, 4, 4, 8),
        64: Tile(64, 64, 64, 8, 4, 4, 8),
        128: Tile(64, 64, 64, 8, 4, 2, 8),
    },
}


def choose_tile(kind: str, rows: int, weight: Tensor) -> Tile:
    """The fastest on an H100, for the layers of 2B and 8B models."""
    if kind == "lora":
        return Tile(16, 16, 128, 4, 2, 4, 8)
    height = min(128, max(16, triton.next_power_of_2(rows)))
    in_parts = kind == "parts"
    if weight.dtype == torch.uint8:  # unpacking costs the most: a program takes all rows, and they must spread evenly
        depth = 256 if height == 16 and not in_parts else 128
        return Tile(height, 64, depth, 3, 4, 4 if in_parts else 1, 8, early=False)
    wide = min(weight.shape) > 2048
    if not wide and weight.dtype == torch.bfloat16:
        return _NARROW_TILES[kind][height]
    if not wide and kind != "gated":  # two programs to a tile of weights keep more multiprocessors busy
        height = min(height, 64)
    depth = 256 // weight.itemsize
    if in_parts:
        parts = 4 if height == 16 or (rows <= 64 and not wide) else 2
        return Tile(height, 64, min(depth, 512 // parts), 4, 4, parts, 8)
    if height == 16:
        depth = 256
    elif height == 128 and not wide:
        depth //= 2
    return Tile(height, 64, depth, 4, 4, 1, 8)


@triton.jit
def _look_up(levels: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """`levels[codes % 16]`. Each thread holds one of them, and reads the others' by a shuffle."""
    own = tl.inline_asm_elementwise(
        "{ .reg .b32 lane; .reg .b64 at; mov.u32 lane, %laneid; and.b32 lane, lane, 15; "
        "mad.wide.u32 at, lane, 4, $1; ld.global.nc.b32 $0, [at]; }",
        "=r,l", [levels.to(tl.int64)], tl.float32, True, 1,
    )  # fmt: skip
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [own, codes], tl.float32, True, 1
    )


@triton.jit
def _unpack(codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To the bit as bitsandbytes does. A byte's high half is its first value."""
    ROWS: tl.constexpr = codes.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    wide = codes.to(tl.int32)
    values = tl.join(_look_up(levels, wide >> 4), _look_up(levels, wide)).reshape(ROWS, BLOCKS, _NF4_BLOCK)
    return (values * scales[:, :, None]).to(dtype).reshape(ROWS, BLOCKS * _NF4_BLOCK)


@triton.jit
def _low_rank(
    low: tl.tensor, up: tl.tensor, blocks: tl.tensor, source: tl.tensor, row: tl.tensor, rows: int,
    RANK: tl.constexpr, PAIRS: tl.constexpr, LOW_PARTS: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`low` is the inputs' product with the stacked down factors, in parts."""
    total = tl.zeros((source.shape[0], row.shape[0]), tl.float32)
    for first in range(0, PAIRS * RANK, CHUNK):
        index = first + tl.arange(0, CHUNK)
        live = index < PAIRS * RANK
        summed = tl.zeros((CHUNK, row.shape[0]), tl.float32)
        for part in tl.static_range(LOW_PARTS):
            summed += tl.load(low + (part * rows + row[None, :]) * PAIRS * RANK + index[:, None], live[:, None], 0.0)
        factors = tl.load(up + source[:, None] * RANK + index[None, :] % RANK)
        factors *= tl.load(blocks + source[:, None] * PAIRS + index[None, :] // RANK, live[None, :], 0.0)
        total = tl.dot(factors, summed.to(factors.dtype), total)
    return total


# With a constant number of steps, ptxas would unroll the loop, and take seconds over it.
@triton.jit(do_not_specialize=["rows", "steps"])
def _product(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, levels: tl.tensor, bias: tl.tensor,
    low: tl.tensor, up: tl.tensor, blocks: tl.tensor, factor: float, out: tl.tensor, rows: int, steps: int,
    RANK: tl.constexpr, PAIRS: tl.constexpr, LOW_PARTS: tl.constexpr, CHUNK: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
    SOURCES: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    PACKED: tl.constexpr = 1 if levels is None else 2
    COLUMNS: tl.constexpr = SOURCES // 2 if GATED else SOURCES
    part = tl.program_id(2)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # Past an edge the last row is read again, which spares the loop its masks.
    read = tl.minimum(row, rows - 1)
    source = tl.minimum(column, OUTPUTS - 1)
    if GATED:  # each gate beside its value, so that one product gives both
        pair = tl.arange(0, SOURCES)
        source = tl.minimum(tl.program_id(1) * COLUMNS + pair // 2, OUTPUTS - 1) + pair % 2 * OUTPUTS
    first = part * (INPUTS // PARTS)
    x += read[None, :] * INPUTS + first + tl.arange(0, DEPTH)[:, None]
    weight += source[:, None] * (INPUTS // PACKED) + part * (INPUTS // PARTS // PACKED)
    if EARLY:
        ahead = tl.arange(0, AHEAD) * (512 // weight.dtype.element_ty.primitive_bitwidth)
        addresses = (weight + tl.minimum(ahead, INPUTS // PARTS // PACKED - 1)[None, :]).to(tl.int64)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
    weight += tl.arange(0, DEPTH // PACKED)[None, :]
    if levels is not None:
        scales += source[:, None] * (INPUTS // _NF4_BLOCK) + part * (INPUTS // PARTS // _NF4_BLOCK)
        scales += tl.arange(0, DEPTH // _NF4_BLOCK)[None, :]
    await_inputs(EARLY)
    total = tl.zeros((SOURCES, ROWS), tl.float32)
    for step in range(steps):
        values = tl.load(weight + step * (DEPTH // PACKED))
        if levels is not None:
            values = _unpack(values, tl.load(scales + step * (DEPTH // _NF4_BLOCK)), levels, x.dtype.element_ty)
        total = tl.dot(values, tl.load(x + step * DEPTH), total)
    if x_scales is not None:
        total *= tl.load(scales + source)[:, None] * tl.load(x_scales + read)[None, :]
    if part == 0:
        if bias is not None:
            total += tl.load(bias + source)[:, None]
        if low is not None:
            total += factor * _low_rank(low, up, blocks, source, read, rows, RANK, PAIRS, LOW_PARTS, CHUNK)
    result = tl.trans(total)
    if GATED:
        gate, value = tl.split(result.reshape(ROWS, COLUMNS, 2))
        result = gate * tl.sigmoid(gate) * value
    at = (part * rows + row[:, None]) * OUTPUTS + column[None, :]
    tl.store(out + at, result, (row[:, None] < rows) & (column[None, :] < OUTPUTS))


def product(x: Tensor, projection: Projection, kind: str) -> Tensor:
    x = x.contiguous()
    weight, bias, scales, levels, lora = projection
    rows, inputs = x.shape
    gated = kind == "gated"
    tile = choose_tile(kind, rows, weight)
    assert inputs % (tile.parts * tile.depth) == 0
    outputs = len(weight) // (2 if gated else 1)
    out = (
        x.new_empty((tile.parts, rows, outputs), dtype=torch.float32) if tile.parts > 1 else x.new_empty(rows, outputs)
    )
    low_rank: tuple[Tensor | None, Tensor | None, Tensor | None, float] = None, None, None, 0.0
    ranks = 0, 0, 0, 0
    if lora is not None:
        low = product(x, Projection(lora.down), "lora")
        low_rank = low, lora.up, lora.blocks, lora.factor
        chunk = min(64, max(16, triton.next_power_of_2(len(lora.down))))
        ranks = lora.up.shape[1], lora.blocks.shape[1], len(low), chunk
    codes, x_scales = quantize(x) if weight.dtype == FP8 else (x, None)
    _product[(triton.cdiv(rows, tile.rows), triton.cdiv(len(weight), tile.outputs), tile.parts)](
        codes, x_scales, weight, scales, levels, bias, *low_rank, out, rows, inputs // (tile.parts * tile.depth),
        *ranks, inputs, outputs, gated, tile.parts, tile.rows, tile.outputs, tile.depth, num_stages=tile.stages,
        num_warps=tile.warps, **overlapped(x, tile.early), AHEAD=tile.ahead,
    )  # fmt: skip
    return out
