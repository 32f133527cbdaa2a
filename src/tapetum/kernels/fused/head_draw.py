"""Draw from the output head without writing logits: keep each block's mass, then compute the chosen block again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped
from tapetum.kernels.fused.softmax import BANNED, choose_block, invert

LAUNCH = {"COLUMNS": 128, "BLOCK": 32, "num_stages": 3, "num_warps": 4}


@triton.jit(do_not_specialize=["rows", "steps"])  # as in the skinny product
def _masses(
    x: tl.tensor, weight: tl.tensor, banned: tl.tensor, masses: tl.tensor, scale: float, rows: int, steps: int,
    INPUTS: tl.constexpr, VOCAB: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    DEPTH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, ROWS)
    inner = tl.arange(0, DEPTH)
    ids = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    x += tl.minimum(row, rows - 1)[:, None] * INPUTS + inner[None, :]
    weight += tl.minimum(ids, VOCAB - 1).to(tl.int64)[None, :] * INPUTS + inner[:, None]
    await_inputs(EARLY)
    logits = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        logits = tl.dot(tl.load(x + step * DEPTH), tl.load(weight + step * DEPTH), logits, input_precision="ieee")
    logits = tl.where(tl.load(banned + ids, ids < VOCAB, 1)[None, :] != 0, BANNED, logits * scale)
    logits = logits.reshape(ROWS, COLUMNS // BLOCK, BLOCK)
    peak = tl.max(logits, 2)
    mass = peak + tl.log(tl.sum(tl.exp(logits - peak[:, :, None]), 2))
    block = tl.program_id(0) * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)
    count = tl.cdiv(VOCAB, BLOCK)
    tl.store(masses + row[:, None] * count + block[None, :], mass, (row[:, None] < rows) & (block[None, :] < count))


@triton.jit
def _pick(
    x: tl.tensor, weight: tl.tensor, banned: tl.tensor, masses: tl.tensor, uniforms: tl.tensor, tokens: tl.tensor,
    chosen: tl.tensor, scale: float, INPUTS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    inner = tl.arange(0, 512)
    count = tl.cdiv(VOCAB, BLOCK)
    await_inputs(EARLY)
    block, target, normaliser = choose_block(masses + row * count, count, tl.load(uniforms + row), BLOCKS)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    weight += tl.minimum(ids, VOCAB - 1).to(tl.int64)[:, None] * INPUTS + inner[None, :]
    sums = tl.zeros((BLOCK, 512), tl.float32)
    for start in tl.static_range(0, INPUTS, 512):
        sums += tl.load(weight + start).to(tl.float32) * tl.load(x + row * INPUTS + start + inner).to(tl.float32)
    logprobs = tl.where(tl.load(banned + ids, ids < VOCAB, 1) != 0, BANNED, tl.sum(sums, 1) * scale) - normaliser
    token = block * BLOCK + invert(tl.exp(logprobs), target, BLOCK)
    tl.store(tokens + row, token)
    tl.store(chosen + row, tl.sum(tl.where(ids == token, logprobs, 0.0)))


def draw(x: Tensor, weight: Tensor, banned: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    rows, inputs = x.shape
    vocab = len(weight)
    flags = banned.view(torch.uint8)
    block = LAUNCH["BLOCK"]
    masses = x.new_empty((rows, triton.cdiv(vocab, block)), dtype=torch.float32)
    tokens = x.new_empty(rows, dtype=torch.int64)
    chosen = masses.new_empty(rows)
    depth = 128 if rows <= 32 else 64
    _masses[(triton.cdiv(vocab, LAUNCH["COLUMNS"]),)](
        x, weight, flags, masses, 1 / temperature, rows, inputs // depth, inputs, vocab,
        max(16, triton.next_power_of_2(rows)), **LAUNCH, DEPTH=depth, **overlapped(x),
    )  # fmt: skip
    _pick[(rows,)](
        x, weight, flags, masses, uniforms, tokens, chosen, 1 / temperature, inputs, vocab, block,
        triton.next_power_of_2(masses.shape[1] + 1), num_warps=16, **overlapped(x),
    )  # fmt: skip
    return tokens, chosen
