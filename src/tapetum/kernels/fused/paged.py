"""Decode attention over pages. Hopper's warp-group products would make the eight-bit cache slower to read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped, prefetch
from tapetum.kernels.types import MAX_PIECES, PAGE, KeysValues, Reads, Rule

LAUNCH = {"num_warps": 4, "num_stages": 2}
_LIFT = tl.constexpr(256.0)  # keeps a weight times its value's scale in float16's range


@triton.jit
def _widen_pairs(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two FP8 codes in each 16 bits, as float16: the even columns and the odd."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted; "
        "cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }",
        "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_stride"])
def _read_piece(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor, lengths: tl.tensor, pieces: tl.tensor,
    partial_out: tl.tensor, partial_lse: tl.tensor, cache_stride: int, table_stride: int,
    key_scales: tl.tensor, value_scales: tl.tensor, starts: tl.tensor, WINDOW: tl.constexpr, CAP: tl.constexpr,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, SHARED: tl.constexpr, SIZE: tl.constexpr, PLACES: tl.constexpr,
    PAGE: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    item = pieces + tl.program_id(0) // KV_HEADS * 6
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = tl.load(item)
    served = tl.load(item + 1)
    sequence = tl.load(item + 2)
    piece = tl.load(item + 3)
    cuts = tl.load(item + 4)
    place = tl.load(item + 5)
    length = tl.load(lengths + sequence)
    base = kv_head.to(tl.int64) * cache_stride
    span = tl.cdiv(tl.cdiv(length, STEP), tl.maximum(cuts, 1)) * STEP
    end = tl.where(served > 0, tl.minimum(length, (piece + 1) * span), 0)
    if AHEAD:  # noqa: SIM102 - this one is decided when the kernel is compiled
        if piece * span < end:  # its first keys travel while memory would be idle
            first_page = tl.load(tables + sequence * table_stride + piece * span // PAGE).to(tl.int64)
            key_bytes = SIZE * keys.dtype.element_ty.primitive_bitwidth // 8
            prefetch(keys + base + first_page * PAGE * SIZE, tl.minimum(end - piece * span, PAGE) * key_bytes)
    await_inputs(EARLY)
    if served == 0:
        return
    query = tl.arange(0, QUERIES)
    column = tl.arange(0, BLOCK)[None, :]
    head = ((first_row + query // SHARED) * KV_HEADS + kv_head) * SHARED + query % SHARED
    asked = query < served * SHARED
    queries = tl.load(q + head[:, None] * SIZE + column, asked[:, None] & (column < SIZE), 0.0)
    # One instruction widens FP8 to float16, and only to that.
    if key_scales is not None and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    # Shared memory transposes 16-bit values only, so FP8 values go through it in pairs.
    PAIRED: tl.constexpr = key_scales is not None and q.dtype.element_ty == tl.bfloat16
    out = tl.zeros((QUERIES, BLOCK // 2 if PAIRED else BLOCK), tl.float32)
    odd_out = tl.zeros_like(out)
    token = tl.arange(0, STEP)
    begin = piece * span
    if WINDOW > 0:  # the first of this sequence's tokens that each query sees
        row = first_row + query // SHARED
        oldest = (
            tl.load(starts + row, asked, 0) + tl.load(lengths + row, asked, 0) - tl.load(starts + sequence) - WINDOW
        )
        begin = tl.maximum(begin, tl.maximum(tl.min(tl.where(asked, oldest, end)), 0) // STEP * STEP)
    for start in range(begin, end, STEP):
        page = tl.load(tables + sequence * table_stride + start // PAGE).to(tl.int64)
        at = base + (page * PAGE + start % PAGE) * SIZE + (token[:, None] * SIZE + column)
        written = start + token < end
        live = written[:, None] & (column < SIZE)
        k = tl.load(keys + at, live, 0.0, eviction_policy="evict_first").to(queries.dtype)
        if PAIRED:
            pair = tl.arange(0, BLOCK // 2)[None, :]
            first = values.to(tl.pointer_type(tl.int16)) + base // 2 + (page * PAGE + start % PAGE) * (SIZE // 2)
            paired = written[:, None] & (pair < SIZE // 2)
            pairs = tl.load(first + (token[:, None] * (SIZE // 2) + pair), paired, 0, eviction_policy="evict_first")
            v, odd_v = _widen_pairs(pairs)
        else:
            v = tl.load(values + at, live, 0.0, eviction_policy="evict_first").to(queries.dtype)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * SCALE
        if key_scales is not None:  # a token's scale goes on its score and its weight, which are narrow
            slot = base // SIZE + page * PAGE + start % PAGE + token
            scores *= tl.load(key_scales + slot, written, 0.0)[None, :]
        if CAP > 0:
            scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))  # tanh
        if WINDOW > 0:
            scores = tl.where(start + token[None, :] >= oldest[:, None], scores, -1e30)
        scores = tl.where(written[None, :], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        if key_scales is not None:
            weights *= (tl.load(value_scales + slot, written, 0.0) * _LIFT)[None, :]
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
        if PAIRED:
            odd_out = tl.dot(weights.to(v.dtype), odd_v, odd_out * fade[:, None])
        peak = higher
    if PAIRED:
        out = tl.interleave(out, odd_out)
    total = tl.maximum(total, 1e-30)  # a piece past the end of its sequence
    if key_scales is not None:
        out /= _LIFT
    result = head.to(tl.int64) * PLACES + place
    tl.store(partial_out + result[:, None] * SIZE + column, out / total[:, None], asked[:, None] & (column < SIZE))
    tl.store(partial_lse + result, peak + tl.log(total), asked)


@triton.jit
def _merge_pieces(
    partial_out: tl.tensor, partial_lse: tl.tensor, counts: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PLACES: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    count = tl.load(counts + head // HEADS)
    await_inputs(EARLY)
    peak = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    merged = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, 8):
        place = first + tl.arange(0, 8)
        used = place < count
        result = head * PLACES + place
        lse = tl.load(partial_lse + result, used, -1e30)
        parts = tl.load(partial_out + result[:, None] * SIZE + column[None, :], used[:, None] & (column < SIZE), 0.0)
        higher = tl.maximum(peak, tl.max(lse))
        weights = tl.exp(lse - higher)
        fade = tl.exp(peak - higher)
        merged = merged * fade + tl.sum(parts.to(tl.float32) * weights[:, None], 0)
        peak = higher
        total = total * fade + tl.sum(weights)
    tl.store(out + head * SIZE + column, merged / tl.maximum(total, 1e-30), column < SIZE)


def paged_attention(q: Tensor, cache: KeysValues, rule: Rule, reads: Reads) -> Tensor:
    rows, heads, size = q.shape
    kv_heads = cache.data.shape[1]
    kv_scales = (None, None) if cache.scales is None else cache.scales
    places = 2 * MAX_PIECES
    block = triton.next_power_of_2(size)
    shared = heads // kv_heads
    partial_out = q.new_empty((rows, heads, places, size))
    partial_lse = q.new_empty((rows, heads, places), dtype=torch.float32)
    launch = {**LAUNCH, "STEP": max(16, min(64, 2**14 // (block * q.element_size())))}  # to fit shared memory
    overlap = overlapped(q)
    if cache.scales is not None and q.dtype == torch.bfloat16:
        # One warp is fastest while its registers hold a head. Below five stages, keys get a single buffer.
        launch = {"num_warps": 1 if size <= 128 else 4, "num_stages": 5, "STEP": 32}
    elif overlap["EARLY"] and rows > 64 and size <= 128:
        launch["num_stages"] += 1
    ahead = overlap["EARLY"] and q.dtype == torch.bfloat16 and size * cache.data.itemsize % 16 == 0  # as it requires
    _read_piece[(len(reads.pieces) * kv_heads,)](
        q, *cache.data, reads.tables, reads.lengths, reads.pieces, partial_out, partial_lse,
        cache.data.stride(1), reads.tables.stride(0), *kv_scales, reads.starts, rule.window, rule.cap,
        size**-0.5, kv_heads, shared, size, places, PAGE,
        max(16, triton.next_power_of_2(reads.tile * shared)), block, **launch, **overlap, AHEAD=ahead,
    )  # fmt: skip
    out = torch.empty_like(q)
    _merge_pieces[(rows * heads,)](
        partial_out, partial_lse, reads.counts, out, heads, size, places, block, num_warps=1, **overlap
    )
    return out
