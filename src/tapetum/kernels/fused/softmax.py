import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapetum.kernels.types import PEAK_BLOCK

_BLOCK = 4096
_PEAK_BLOCK = tl.constexpr(PEAK_BLOCK)
BANNED = tl.constexpr(-1e30)  # finite, so that a block of banned ids alone gives no NaN


@triton.jit
def _scaled(row: tl.tensor, banned: tl.tensor, ids: tl.tensor, scale: float, VOCAB: tl.constexpr) -> tl.tensor:
    logits = tl.load(row + ids, ids < VOCAB, 0.0)
    return tl.where(tl.load(banned + ids, ids < VOCAB, 1) != 0, BANNED, logits * scale)


@triton.jit
def _score(
    logits: tl.tensor, banned: tl.tensor, targets: tl.tensor, chosen: tl.tensor, entropy: tl.tensor,
    slope: tl.tensor, scale: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * VOCAB
    target = tl.load(targets + index)
    peak = tl.full((), BANNED, tl.float32)
    total = tl.zeros((), tl.float32)
    depth = tl.zeros((), tl.float32)  # how far the logits lie under the peak, summed with the weights of `total`
    for first in range(0, VOCAB, BLOCK):
        x = _scaled(row, banned, first + tl.arange(0, BLOCK), scale, VOCAB)
        higher = tl.maximum(peak, tl.max(x))
        fade = tl.exp(peak - higher)
        weights = tl.exp(x - higher)
        depth = depth * fade + total * fade * (higher - peak) + tl.sum(weights * (higher - x))
        total = total * fade + tl.sum(weights)
        peak = higher
    normaliser = peak + tl.log(total)
    if slope is not None:
        for first in range(0, VOCAB, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            probs = tl.exp(_scaled(row, banned, ids, scale, VOCAB) - normaliser)
            tl.store(slope + index * VOCAB + ids, tl.where(ids == target, 1 - probs, -probs), ids < VOCAB)
    tl.store(chosen + index, _scaled(row, banned, target, scale, VOCAB) - normaliser)
    tl.store(entropy + index, tl.log(total) + depth / total)


def score(
    logits: Tensor, banned: Tensor, targets: Tensor, temperature: float, slope: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    chosen = logits.new_empty(rows)
    entropy = logits.new_empty(rows)
    _score[(rows,)](
        logits, banned.view(torch.uint8), targets, chosen, entropy, slope, 1 / temperature, vocab, _BLOCK, num_warps=8
    )
    return chosen, entropy


@triton.jit
def _block_masses(
    logits: tl.tensor, banned: tl.tensor, floors: tl.tensor, masses: tl.tensor, peaks: tl.tensor, scale: float,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    x = _scaled(logits + index * VOCAB, banned, block * BLOCK + tl.arange(0, BLOCK), scale, VOCAB)
    if floors is not None:
        x = tl.where(x < tl.load(floors + index), BANNED, x)
    at = index * tl.cdiv(VOCAB, BLOCK) + block
    if peaks is not None:
        PEAKS: tl.constexpr = BLOCK // _PEAK_BLOCK
        tl.store(peaks + at * PEAKS + tl.arange(0, PEAKS), tl.max(x.reshape(PEAKS, _PEAK_BLOCK), 1))
    peak = tl.max(x)
    tl.store(masses + at, peak + tl.log(tl.sum(tl.exp(x - peak))))


def _masses(logits: Tensor, banned: Tensor, temperature: float, floors: Tensor | None, peaks: Tensor | None) -> Tensor:
    rows, vocab = logits.shape
    masses = logits.new_empty((rows, triton.cdiv(vocab, _BLOCK)))
    _block_masses[(*masses.shape,)](
        logits, banned.view(torch.uint8), floors, masses, peaks, 1 / temperature, vocab, _BLOCK
    )
    return masses


def normalisers_and_peaks(logits: Tensor, banned: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Of the logits over the temperature: each row's log-sum-exp, and the largest of each `PEAK_BLOCK`."""
    rows, vocab = logits.shape
    peaks = logits.new_empty((rows, triton.cdiv(vocab, _BLOCK) * _BLOCK // PEAK_BLOCK))
    return _masses(logits, banned, temperature, None, peaks).logsumexp(1), peaks


@triton.jit
def _nucleus_floor(
    logits: tl.tensor, banned: tl.tensor, normalisers: tl.tensor, floors: tl.tensor, scale: float, top_p: float,
    depth: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Eight passes each cut the range in eight, which leaves about a millionth."""
    index = tl.program_id(0).to(tl.int64)
    normaliser = tl.load(normalisers + index)
    floor = normaliser - depth
    step = depth
    for _ in range(8):
        step /= 8
        pivots = floor + step * tl.arange(0, 8)[:, None]
        above = tl.zeros((8, BLOCK), tl.float32)
        for first in tl.range(0, VOCAB, BLOCK, num_stages=4):
            x = _scaled(logits + index * VOCAB, banned, first + tl.arange(0, BLOCK), scale, VOCAB)[None, :]
            above += tl.where(x >= pivots, tl.exp(x - normaliser), 0.0)
        floor = tl.max(tl.where(tl.sum(above, 1, keep_dims=True) >= top_p, pivots, floor))
    tl.store(floors + index, floor)


def nucleus_floors(logits: Tensor, banned: Tensor, normalisers: Tensor, temperature: float, top_p: float) -> Tensor:
    """For each row, the highest scaled logit that has `top_p` of the mass at or above it. Sorting takes far longer."""
    rows, vocab = logits.shape
    floors = logits.new_empty(rows)
    depth = math.log(vocab / (1 - top_p))  # tokens that lie further under the normaliser cannot add up to the rest
    block = min(_BLOCK, triton.next_power_of_2(vocab)) // 2  # over a single block, ptxas takes minutes
    _nucleus_floor[(rows,)](
        logits, banned.view(torch.uint8), normalisers, floors, 1 / temperature, top_p, depth, vocab, block, num_warps=16
    )
    return floors


@triton.jit
def invert(weights: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first place of some weight whose running sum passes `target`; after rounding, the last of some weight."""
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > target), places, last))


@triton.jit
def choose_block(
    masses: tl.tensor, count: int, uniform: tl.tensor, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the logarithms of the blocks' masses: a block, what is left of `uniform` inside it, and the normaliser."""
    blocks = tl.arange(0, BLOCKS)
    mass = tl.load(masses + blocks, blocks < count, BANNED)
    peak = tl.max(mass)
    normaliser = peak + tl.log(tl.sum(tl.exp(mass - peak)))
    shares = tl.exp(mass - normaliser)
    target = uniform * tl.sum(shares)
    block = invert(shares, target, BLOCKS)
    return block, target - tl.sum(tl.where(blocks < block, shares, 0.0)), normaliser


@triton.jit
def _pick(
    logits: tl.tensor, banned: tl.tensor, floors: tl.tensor, masses: tl.tensor, uniforms: tl.tensor, tokens: tl.tensor,
    chosen: tl.tensor, scale: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    count = tl.cdiv(VOCAB, BLOCK)
    block, target, normaliser = choose_block(masses + index * count, count, tl.load(uniforms + index), BLOCKS)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = _scaled(logits + index * VOCAB, banned, ids, scale, VOCAB)
    if floors is not None:
        x = tl.where(x < tl.load(floors + index), BANNED, x)
    logprobs = x - normaliser
    token = block * BLOCK + invert(tl.exp(logprobs), target, BLOCK)
    tl.store(tokens + index, token)
    tl.store(chosen + index, tl.sum(tl.where(ids == token, logprobs, 0.0)))


def draw(
    logits: Tensor, banned: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With `floors`, only among the scaled logits that reach them."""
    rows, vocab = logits.shape
    masses = _masses(logits, banned, temperature, floors, None)
    chosen = logits.new_empty(rows)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    _pick[(rows,)](
        logits, banned.view(torch.uint8), floors, masses, uniforms, tokens, chosen, 1 / temperature, vocab, _BLOCK,
        triton.next_power_of_2(masses.shape[1] + 1), num_warps=8,
    )  # fmt: skip
    return tokens, chosen
