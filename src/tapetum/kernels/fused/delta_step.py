"""The delta rule while decoding. A step only reads a state, and notes its write; `settle` applies several at once.

A noted write is a key, what it adds, and the logarithm of the decay before it. One of zeros changes nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.fused.overlap import await_inputs, overlapped
from tapetum.kernels.types import DeltaInputs

STEP_LAUNCH = {"BLOCK": 4, "num_warps": 2}
SETTLE_LAUNCH = {"BLOCK": 16, "num_warps": 1}


@triton.jit
def _step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor, log_rate: tl.tensor, a_bias: tl.tensor,
    states: tl.tensor, pending: tl.tensor, slots: tl.tensor, done_steps: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, SHARED: tl.constexpr, SCALE: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, WRITES: tl.constexpr, WIDTH: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    row = tl.program_id(1)
    i = tl.arange(0, KEYS)[None, :]
    j = tl.arange(0, VALUES)[None, :]
    out += (row * HEADS + head) * VALUE + j
    await_inputs(EARLY)
    slot = tl.load(slots + row).to(tl.int64)
    if slot == 0:  # rows that only pad the batch would spoil each other's writes
        tl.store(out, 0.0, j < VALUE)
        return
    q += row * STRIDE + head // SHARED * KEY
    k += row * STRIDE + head // SHARED * KEY
    states += (slot * HEADS + head) * KEY * VALUE
    by_query = tl.zeros((BLOCK, VALUES), tl.float32)
    by_key = tl.zeros((BLOCK, VALUES), tl.float32)
    for first in tl.static_range(0, KEY, BLOCK):
        part = first + tl.arange(0, BLOCK)[:, None]
        state = tl.load(states + part * VALUE + j, (part < KEY) & (j < VALUE), 0.0, eviction_policy="evict_first")
        by_query += state * tl.load(q + part, part < KEY, 0.0).to(tl.float32)
        by_key += state * tl.load(k + part, part < KEY, 0.0).to(tl.float32)

    raw = tl.load(a + row * GATE_STRIDE + head).to(tl.float32) + tl.load(a_bias + head).to(tl.float32)
    softplus = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
    decay = -tl.exp(tl.load(log_rate + head).to(tl.float32)) * softplus
    beta = 1 / (1 + tl.exp(-tl.load(b + row * GATE_STRIDE + head).to(tl.float32)))
    pending += (slot * HEADS + head) * WRITES * WIDTH
    count = tl.load(done_steps) % WRITES
    write = tl.arange(0, WRITES)[:, None]
    keys = tl.load(pending + write * WIDTH + i, (write < count) & (i < KEY), 0.0)
    added = tl.load(pending + write * WIDTH + KEY + j, (write < count) & (j < VALUE), 0.0)
    index = tl.arange(0, WRITES)[None, :]
    decays = tl.load(pending + index * WIDTH + KEY + VALUE, index < count, 0.0)
    state_left = tl.exp(decay + tl.sum(decays))
    added *= tl.exp(decay + tl.sum(tl.where(index > write, decays, 0.0), 1, keep_dims=True))

    query = tl.load(q + i, i < KEY, 0.0).to(tl.float32)
    key = tl.load(k + i, i < KEY, 0.0).to(tl.float32)
    seen = state_left * tl.sum(by_query, 0) + tl.sum(added * tl.sum(keys * query, 1, keep_dims=True), 0)
    known = state_left * tl.sum(by_key, 0) + tl.sum(added * tl.sum(keys * key, 1, keep_dims=True), 0)
    query_scale = tl.rsqrt(tl.sum(query * query) + 1e-6) * SCALE
    key_scale = tl.rsqrt(tl.sum(key * key) + 1e-6)
    value = tl.load(v + row * STRIDE + head * VALUE + j, j < VALUE, 0.0).to(tl.float32)
    new = beta * (value - known * key_scale)
    pending += count * WIDTH
    tl.store(pending + i, key * key_scale, i < KEY)
    tl.store(pending + KEY + j, new, j < VALUE)
    tl.store(pending + KEY + VALUE, decay)
    tl.store(out, (seen + new * tl.sum(key * query) * key_scale) * query_scale, j < VALUE)


@triton.jit
def _settle(
    states: tl.tensor, pending: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, WRITES: tl.constexpr, WIDTH: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.load(slots + tl.program_id(1)).to(tl.int64)
    if slot == 0:
        return
    states += (slot * HEADS + tl.program_id(0)) * KEY * VALUE
    pending += (slot * HEADS + tl.program_id(0)) * WRITES * WIDTH
    j = tl.arange(0, VALUES)[None, :]
    for first in range(0, KEY, BLOCK):
        i = first + tl.arange(0, BLOCK)[:, None]
        inside = (i < KEY) & (j < VALUE)
        state = tl.load(states + i * VALUE + j, inside, 0.0, eviction_policy="evict_first")
        for write in tl.static_range(WRITES):
            at = pending + write * WIDTH
            state *= tl.exp(tl.load(at + KEY + VALUE))
            state += tl.load(at + i, i < KEY, 0.0) * tl.load(at + KEY + j, j < VALUE, 0.0)
        tl.store(states + i * VALUE + j, state, inside, eviction_policy="evict_first")
    tl.debug_barrier()  # every thread has read the writes
    for first in range(0, WRITES * WIDTH, 1024):
        place = first + tl.arange(0, 1024)
        tl.store(pending + place, 0.0, place < WRITES * WIDTH)


def _sizes(states: Tensor, pending: Tensor) -> tuple[int, ...]:
    heads, key, value = states.shape[1:]
    return heads, key, value, *pending.shape[2:], triton.next_power_of_2(key), triton.next_power_of_2(value)


def delta_step(inputs: DeltaInputs, states: Tensor, pending: Tensor, slots: Tensor, done_steps: Tensor) -> Tensor:
    q, k, v, a, b = inputs[:5]
    alike = q.stride(0) == k.stride(0) == v.stride(0) and a.stride() == b.stride()
    assert alike or len(q) == 1, "slices of one tensor"  # a view of a single row has any stride
    rows, heads, _ = v.shape
    out = v.new_empty(v.shape)
    _step[(heads, rows)](
        *inputs, states, pending, slots, done_steps, out, v.stride(0), a.stride(0), heads // k.shape[1],
        k.shape[2] ** -0.5, *_sizes(states, pending), **STEP_LAUNCH, **overlapped(v),
    )  # fmt: skip
    return out


def settle(states: Tensor, pending: Tensor, slots: Tensor) -> None:
    _settle[(states.shape[1], len(slots))](states, pending, slots, *_sizes(states, pending), **SETTLE_LAUNCH)
