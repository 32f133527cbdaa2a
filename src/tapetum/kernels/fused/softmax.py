import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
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
    logits: tl.tensor, banned: tl.tensor, masses: tl.tensor, scale: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    x = _scaled(logits + index * VOCAB, banned, block * BLOCK + tl.arange(0, BLOCK), scale, VOCAB)
    peak = tl.max(x)
    tl.store(masses + index * tl.cdiv(VOCAB, BLOCK) + block, peak + tl.log(tl.sum(tl.exp(x - peak))))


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
    logits: tl.tensor, banned: tl.tensor, masses: tl.tensor, uniforms: tl.tensor, tokens: tl.tensor,
    chosen: tl.tensor, scale: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    count = tl.cdiv(VOCAB, BLOCK)
    block, target, normaliser = choose_block(masses + index * count, count, tl.load(uniforms + index), BLOCKS)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    logprobs = _scaled(logits + index * VOCAB, banned, ids, scale, VOCAB) - normaliser
    token = block * BLOCK + invert(tl.exp(logprobs), target, BLOCK)
    tl.store(tokens + index, token)
    tl.store(chosen + index, tl.sum(tl.where(ids == token, logprobs, 0.0)))


def draw(logits: Tensor, banned: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, _BLOCK)
    flags = banned.view(torch.uint8)
    scale = 1 / temperature
    masses = logits.new_empty((rows, blocks))
    chosen = logits.new_empty(rows)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    _block_masses[(rows, blocks)](logits, flags, masses, scale, vocab, _BLOCK)
    _pick[(rows,)](
        logits, flags, masses, uniforms, tokens, chosen, scale, vocab, _BLOCK, triton.next_power_of_2(blocks + 1),
        num_warps=8,
    )  # fmt: skip
    return tokens, chosen
