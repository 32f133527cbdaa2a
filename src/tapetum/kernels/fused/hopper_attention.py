"""Attention over a packed row on Hopper, whose tensor cores PyTorch's FlashAttention-2 leaves half idle.

Every run of tokens may see one other span in full, so that a tree takes a single pass. Tiles are read without masks:
what lies past a run's end is another run's, and gets no weight. The backward pass is two kernels, since one with
atomic sums for the queries is slower.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tapetum.kernels.forest import Runs

_LOG2_E = math.log2(math.e)
_LN_2 = tl.constexpr(math.log(2))


class Tile(NamedTuple):
    held: int  # tokens that a program computes results for
    passing: int  # tokens that it reads at a time
    warps: int
    stages: int
    registers: int | None = None  # a thread's most, where that lets one more program share a multiprocessor


TILES = {  # by the size of a head
    64: {"forward": Tile(64, 64, 4, 3), "queries": Tile(64, 64, 4, 3), "keys": Tile(64, 64, 4, 2, 168)},
    128: {"forward": Tile(64, 64, 4, 3), "queries": Tile(64, 64, 4, 2), "keys": Tile(64, 64, 4, 2)},
}
_KEY_PROGRAMS = 396  # half as many again as an H100 runs at once


@triton.jit
def _query_tile(
    tiles: tl.tensor, HEADS: tl.constexpr, CAUSAL: tl.constexpr, HELD: tl.constexpr, PASSING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its first token, its run's end, the spans that it reads, and its number of steps."""
    tile = tiles + tl.program_id(0) // HEADS * 6
    first = tl.load(tile)
    start = tl.load(tile + 1)
    end = tl.load(tile + 2)
    seen = tl.load(tile + 3)
    seen_end = tl.load(tile + 4)
    own_steps = tl.cdiv(tl.minimum(first + HELD, end) - start, PASSING) if CAUSAL else 0
    return first, end, (start, seen, seen_end), tl.cdiv(seen_end - seen, PASSING) + own_steps


@triton.jit
def _scores(
    queries: tl.tensor, k: tl.tensor, step: tl.tensor, first: tl.tensor, spans: tl.tuple, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step's keys, where they lie, and their masked products. The seen span comes first, then the run's own."""
    PASSING: tl.constexpr = k.block_shape[0]
    start, seen, seen_end = spans
    own_step = step - tl.cdiv(seen_end - seen, PASSING)
    at = tl.where(own_step < 0, seen + step * PASSING, start + own_step * PASSING)
    keys = k.load([at, column])
    scores = tl.dot(queries, keys.T)
    if at + PASSING > tl.where(own_step < 0, seen_end, first):
        ends = tl.where(own_step < 0, seen_end, first + 1 + tl.arange(0, queries.shape[0])) - at
        scores = tl.where(tl.arange(0, PASSING)[None, :] < ends[:, None], scores, -float("inf"))
    return keys, at, scores


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor, tiles: tl.tensor, tokens: int,
    SCALE: tl.constexpr, HEADS: tl.constexpr, SHARED: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    HELD: tl.constexpr, PASSING: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0) % HEADS
    first, end, spans, steps = _query_tile(tiles, HEADS, CAUSAL, HELD, PASSING)
    cached = tl.load(tiles + tl.program_id(0) // HEADS * 6 + 5)
    queries = q.load([first - cached, head * SIZE])
    peak = tl.full((HELD,), -float("inf"), tl.float32)
    total = tl.zeros((HELD,), tl.float32)
    summed = tl.zeros((HELD, SIZE), tl.float32)
    for step in range(steps):
        _, at, scores = _scores(queries, k, step, first, spans, head // SHARED * SIZE)
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - higher[:, None])
        fade = tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        summed = tl.dot(weights.to(queries.dtype), v.load([at, head // SHARED * SIZE]), summed * fade[:, None])
        peak = higher
    end -= cached
    token = (first - cached + tl.arange(0, HELD)).to(tl.int64)
    place = (token[:, None] * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + place, summed * (1 / total)[:, None], token[:, None] < end)
    tl.store(lse + head * tokens + token, peak + tl.log2(total), token < end)


@triton.jit(do_not_specialize=["tokens"])
def _backward_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, out: tl.tensor, lse: tl.tensor, means: tl.tensor,
    grad_q: tl.tensor, tiles: tl.tensor, tokens: int,
    SCALE: tl.constexpr, HEADS: tl.constexpr, SHARED: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    HELD: tl.constexpr, PASSING: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves the weighted `means` of the weights' gradients, for the keys' pass."""
    head = tl.program_id(0) % HEADS
    first, end, spans, steps = _query_tile(tiles, HEADS, CAUSAL, HELD, PASSING)
    token = (first + tl.arange(0, HELD)).to(tl.int64)
    place = (token[:, None] * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]
    queries = q.load([first, head * SIZE])
    grads = grad.load([first, head * SIZE])
    mean = tl.sum(tl.load(out + place, token[:, None] < end, 0.0).to(tl.float32) * grads.to(tl.float32), 1)
    tl.store(means + head * tokens + token, mean, token < end)
    normaliser = tl.load(lse + head * tokens + token, token < end, float("inf"))
    summed = tl.zeros((HELD, SIZE), tl.float32)
    for step in range(steps):
        keys, at, scores = _scores(queries, k, step, first, spans, head // SHARED * SIZE)
        slopes = tl.dot(grads, v.load([at, head // SHARED * SIZE]).T) - mean[:, None]
        summed = tl.dot((tl.exp2(scores * SCALE - normaliser[:, None]) * slopes).to(keys.dtype), keys, summed)
    tl.store(grad_q + place, summed * (SCALE * _LN_2), token[:, None] < end)


@triton.jit(do_not_specialize=["tokens"])
def _backward_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, lse: tl.tensor, means: tl.tensor, grad_k: tl.tensor,
    grad_v: tl.tensor, tiles: tl.tensor, tokens: int,
    SCALE: tl.constexpr, HEADS: tl.constexpr, SHARED: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    HELD: tl.constexpr, PASSING: tl.constexpr,
) -> None:  # fmt: skip
    KV_HEADS: tl.constexpr = HEADS // SHARED
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tiles + tl.program_id(0) // KV_HEADS * 5
    first = tl.load(tile)
    shift = tl.load(tile + 1)
    end = tl.load(tile + 2)
    readers = tl.load(tile + 3)
    readers_end = tl.load(tile + 4)
    own_steps = tl.where(shift == 0, tl.cdiv(end - first, PASSING), 0) if CAUSAL else 0
    token = first + tl.arange(0, HELD)
    keys = k.load([first, kv_head * SIZE])
    values = v.load([first, kv_head * SIZE])
    key_sums = tl.zeros((HELD, SIZE), tl.float32)
    value_sums = tl.zeros((HELD, SIZE), tl.float32)
    for count in range((own_steps + tl.cdiv(readers_end - readers, PASSING)) * SHARED):
        step = count // SHARED
        head = kv_head * SHARED + count % SHARED
        at = tl.where(step < own_steps, first + step * PASSING, readers + (step - own_steps) * PASSING)
        query = at + tl.arange(0, PASSING)
        present = query < tl.where(step < own_steps, end, readers_end)
        queries = q.load([at, head * SIZE])
        grads = grad.load([at, head * SIZE])
        normaliser = tl.load(lse + head * tokens + query, present, float("inf"))
        mean = tl.load(means + head * tokens + query, present, 0.0)
        weights = tl.exp2(tl.dot(keys, queries.T) * SCALE - normaliser[None, :])
        if (step < own_steps) & (at < first + HELD):
            weights = tl.where(query[None, :] >= token[:, None], weights, 0.0)
        value_sums = tl.dot(weights.to(grads.dtype), grads, value_sums)
        slopes = tl.dot(values, grads.T) - mean[None, :]
        key_sums = tl.dot((weights * slopes).to(queries.dtype), queries, key_sums)
    place = ((token + shift)[:, None].to(tl.int64) * KV_HEADS + kv_head) * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(grad_k + place, key_sums * (SCALE * _LN_2), token[:, None] < end)
    tl.store(grad_v + place, value_sums, token[:, None] < end)


def _tiled(x: Tensor, tokens: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x.flatten(1), [tokens, x.shape[2]])


def _settings(q: Tensor, k: Tensor, runs: Runs, tile: Tile) -> dict[str, Any]:
    tokens, heads, size = q.shape
    return {
        "tokens": tokens, "SCALE": size**-0.5 * _LOG2_E, "HEADS": heads, "SHARED": heads // k.shape[1], "SIZE": size,
        "CAUSAL": runs.causal, "HELD": tile.held, "PASSING": tile.passing, "num_warps": tile.warps,
        "num_stages": tile.stages, "maxnreg": tile.registers,
    }  # fmt: skip


def forward(q: Tensor, k: Tensor, v: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp in base 2."""
    tile = TILES[q.shape[2]]["forward"]
    tiles = runs.query_tiles(tile.held)
    out = q.new_empty(q.shape)
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    _forward[(len(tiles) * q.shape[1],)](
        _tiled(q, tile.held), _tiled(k, tile.passing), _tiled(v, tile.passing), out, lse, tiles,
        **_settings(q, k, runs, tile),
    )  # fmt: skip
    return out, lse


def backward_queries(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, runs: Runs
) -> tuple[Tensor, Tensor]:
    tile = TILES[q.shape[2]]["queries"]
    tiles = runs.query_tiles(tile.held)
    grad_q = torch.empty_like(out)
    means = torch.empty_like(lse)
    _backward_queries[(len(tiles) * q.shape[1],)](
        _tiled(q, tile.held), _tiled(k, tile.passing), _tiled(v, tile.passing), _tiled(grad, tile.held), out, lse,
        means, grad_q, tiles, **_settings(q, k, runs, tile),
    )  # fmt: skip
    return grad_q, means


def backward_keys(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, means: Tensor, lse: Tensor, runs: Runs
) -> tuple[Tensor, Tensor]:
    tile = TILES[q.shape[2]]["keys"]
    tokens, kv_heads, size = k.shape
    tiles, shared, pieces = runs.key_tiles(tile.held, _KEY_PROGRAMS // kv_heads)
    grads = k.new_empty(2, tokens + (pieces - 1) * shared, kv_heads, size)
    _backward_keys[(len(tiles) * kv_heads,)](
        _tiled(q, tile.passing), _tiled(k, tile.held), _tiled(v, tile.held), _tiled(grad, tile.passing), lse, means,
        *grads, tiles, **_settings(q, k, runs, tile),
    )  # fmt: skip
    if pieces > 1:
        grads[:, :shared] += grads[:, tokens:].unflatten(1, (-1, shared)).sum(1)
    return grads[0, :tokens], grads[1, :tokens]


class RunAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: Runs) -> Tensor:
        out, lse = forward(q, k, v, runs)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.runs = runs
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, lse = ctx.saved_tensors
        grad = grad.contiguous()
        grad_q, means = backward_queries(grad, q, k, v, out, lse, ctx.runs)
        return grad_q, *backward_keys(grad, q, k, v, means, lse, ctx.runs), None
