import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.types import DeltaInputs

LAUNCH = {"BLOCK": 16, "num_warps": 1}


@triton.jit
def _unit(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    x = tl.load(at, live, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def _step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor, log_rate: tl.tensor, a_bias: tl.tensor,
    states: tl.tensor, slots: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARED: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, SCALE: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1)
    row = tl.program_id(2)
    i = tl.arange(0, KEYS)[:, None]
    j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = states + (tl.load(slots + row).to(tl.int64) * HEADS + head) * KEY * VALUE + (i * VALUE + j)
    state = tl.load(at, (i < KEY) & (j < VALUE), 0.0)
    key_at = row * STRIDE + head // SHARED * KEY + i
    query = _unit(q + key_at, i < KEY) * SCALE
    key = _unit(k + key_at, i < KEY)
    value = tl.load(v + row * STRIDE + head * VALUE + j, j < VALUE, 0.0).to(tl.float32)
    raw = tl.load(a + row * GATE_STRIDE + head).to(tl.float32) + tl.load(a_bias + head).to(tl.float32)
    softplus = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
    beta = 1 / (1 + tl.exp(-tl.load(b + row * GATE_STRIDE + head).to(tl.float32)))
    state *= tl.exp(-tl.exp(tl.load(log_rate + head).to(tl.float32)) * softplus)
    state += key * (beta * (value - tl.sum(state * key, 0, keep_dims=True)))
    tl.store(at, state, (i < KEY) & (j < VALUE))
    tl.store(out + (row * HEADS + head) * VALUE + j, tl.sum(state * query, 0, keep_dims=True), j < VALUE)


def delta_step(inputs: DeltaInputs, states: Tensor, slots: Tensor) -> Tensor:
    q, k, v, a, b = inputs[:5]
    alike = q.stride(0) == k.stride(0) == v.stride(0) and a.stride() == b.stride()
    assert alike or len(q) == 1, "slices of one tensor"  # a view of a single row has any stride
    rows, heads, value = v.shape
    key = k.shape[2]
    out = v.new_empty(v.shape)
    _step[(triton.cdiv(value, LAUNCH["BLOCK"]), heads, rows)](
        *inputs, states, slots, out, v.stride(0), a.stride(0), heads, heads // k.shape[1], key, value, key**-0.5,
        triton.next_power_of_2(key), **LAUNCH,
    )  # fmt: skip
    return out
