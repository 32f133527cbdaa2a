"""A decode step's matrix products. Unlike cuBLAS's, they overlap with their neighbours and absorb the SwiGLU.

That saves a 2B model 0.28 ms a token on an H100. Cutting the inner dimension more than twice, or giving each
multiprocessor a single tile, gains nothing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    stages: int
    warps: int
    parts: int
    ahead: int  # 64-byte pieces of each weight row that are fetched while the inputs are awaited


# The quickest on an H100 inside Qwen3-VL-2B's decode step, at 128 rows.
TILES = {
    "plain": Tile(64, 64, 128, 6, 4, 1, 8),
    "gated": Tile(64, 32, 64, 4, 4, 1, 8),
    "parts": Tile(64, 64, 128, 4, 4, 2, 8),
    "long parts": Tile(64, 64, 128, 4, 4, 2, 16),
}


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(2)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inner = part * (INPUTS // PARTS) + tl.arange(0, DEPTH)
    # Past an edge the last row is read again, which spares the loop its masks.
    x += tl.minimum(row, rows - 1)[:, None] * INPUTS + inner[None, :]
    source = tl.minimum(column, OUTPUTS - 1)
    if GATED:  # each gate beside its value, so that one product gives both
        pair = tl.arange(0, 2 * COLUMNS)
        source = tl.minimum(tl.program_id(1) * COLUMNS + pair // 2, OUTPUTS - 1) + pair % 2 * OUTPUTS
    if EARLY:
        ahead = tl.minimum(part * (INPUTS // PARTS) + tl.arange(0, AHEAD) * 32, INPUTS - 1)
        addresses = (weight + source[:, None] * INPUTS + ahead[None, :]).to(tl.int64)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
    weight += source[None, :] * INPUTS + inner[:, None]
    await_inputs(EARLY)
    total = tl.zeros((ROWS, source.shape[0]), tl.float32)
    for start in range(0, INPUTS // PARTS, DEPTH):
        total = tl.dot(tl.load(x + start), tl.load(weight + start), total)
    if GATED:
        gate, up = tl.split(total.reshape(ROWS, COLUMNS, 2))
        result = gate * tl.sigmoid(gate) * up
    else:
        result = total
    at = (part * rows + row[:, None]) * OUTPUTS + column[None, :]
    tl.store(out + at, result, (row[:, None] < rows) & (column[None, :] < OUTPUTS))


def product(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    rows, inputs = x.shape
    gated = kind == "gated"
    tile = TILES["long parts" if kind == "parts" and inputs >= 4096 else kind]
    outputs = len(weight) // (2 if gated else 1)
    height = min(tile.rows, max(16, triton.next_power_of_2(rows)))
    out = (
        x.new_empty((tile.parts, rows, outputs), dtype=torch.float32) if tile.parts > 1 else x.new_empty(rows, outputs)
    )
    _product[(triton.cdiv(rows, height), triton.cdiv(outputs, tile.outputs), tile.parts)](
        x.contiguous(), weight, out, rows, inputs, outputs, gated, tile.parts, height, tile.outputs, tile.depth,
        num_stages=tile.stages, num_warps=tile.warps, **overlapped(x), AHEAD=tile.ahead,
    )  # fmt: skip
    return out
