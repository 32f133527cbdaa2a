"""Attention of one new token a row over a paged cache. A prompt's pages are read once for all its rows."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import fp8, use_triton
from tapetum.kernels.forest import counting
from tapetum.kernels.types import MAX_PIECES, PAGE, KeysValues, Reads, Rows
from tapetum.types import Array

_PROGRAMS = 512  # about what keeps a large GPU's memory busy


def capacity(rows: int, kv_heads: int) -> int:
    return 2 * rows + max(0, _PROGRAMS // kv_heads - rows)


def tile_rows(group: int, heads_per_kv: int) -> int:
    """The kernel takes 16 or 32 queries at once, so all group sizes share two tiles."""
    queries = 16 if group * heads_per_kv <= 16 else 32
    return max(1, queries // heads_per_kv)


def split_kv(own: Array, prompts: Array, members: Array, rows: int, tile: int, kv_heads: int) -> tuple[Array, Array]:
    """Cut the reading into pieces of similar size, longest first.

    `own` has each live row's length. Prompt `i` has `prompts[i]` tokens and the next `members[i]` rows.
    """
    tiles = -(-members // tile)
    prompt = np.repeat(np.arange(len(prompts)), tiles)
    within = counting(tiles) * tile
    first = np.concatenate([np.arange(len(own)), (np.cumsum(members) - members)[prompt] + within])
    served = np.concatenate([np.ones_like(own), np.minimum(tile, members[prompt] - within)])
    sequence = np.concatenate([np.arange(len(own)), rows + prompt])
    length = np.concatenate([own, prompts[prompt]])
    size = max(PAGE, int(length.sum()) * kv_heads // _PROGRAMS)
    room = capacity(rows, kv_heads)
    while (cuts := np.clip(-(-length // size), 1, MAX_PIECES)).sum() > room:
        size += PAGE
    row_cuts = np.repeat(cuts[len(own) :], served[len(own) :])  # a row's prompt results come first
    source = np.repeat(np.arange(len(cuts)), cuts)
    piece = counting(cuts)
    place = piece + np.concatenate([row_cuts, np.zeros_like(prompt)])[source]
    table = np.stack([first[source], served[source], sequence[source], piece, cuts[source], place], 1)
    pieces = np.zeros((room, 6), np.int32)
    counts = np.zeros(rows, np.int32)
    pieces[: len(table)] = table[np.argsort(-(length / cuts)[source], kind="stable")]
    counts[: len(own)] = row_cuts + cuts[: len(own)]
    return pieces, counts


def _slots(tables: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's places in the cache, padded to the longest, and the bias that hides the padding."""
    index = torch.arange(int(lengths.max()), device=tables.device)
    padding = index >= lengths[:, None]
    slots = tables[:, index // PAGE] * PAGE + index % PAGE
    # Padding repeats the first slot, since an unwritten one may hold NaN.
    return torch.where(padding, slots[:, :1], slots), torch.where(padding, -torch.inf, 0.0)[:, None]


class PlainAttention:
    """Works out what a step reads once, for all its layers."""

    def __init__(self, reads: Reads) -> None:
        rows = len(reads.counts)
        pieces = reads.pieces
        first, served, prompt = pieces[(pieces[:, 2] >= rows) & (pieces[:, 3] == 0), :3].long().T
        offset = torch.arange(int(served.max()), device=pieces.device)
        self.tiled = (first[:, None] + offset).clamp_(max=rows - 1)
        real = offset < served[:, None]
        self.untiled = first.new_zeros(rows).index_copy_(0, self.tiled[real], real.flatten().nonzero()[:, 0])
        self.own, self.prompts = (_slots(reads.tables[which], reads.lengths[which]) for which in (slice(rows), prompt))

    @staticmethod
    def _attend(queries: Tensor, cache: KeysValues, slots: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        _, kv_heads, length, _ = cache.data.shape
        places = torch.arange(2 * kv_heads, device=slots.device).view(2, -1, 1, 1) * length + slots
        if cache.scales is None:
            keys, values = F.embedding(places, cache.data.flatten(0, 2)).float()
        else:
            codes = F.embedding(places, cache.data.view(torch.uint8).flatten(0, 2))
            keys, values = fp8.dequantize(codes, F.embedding(places, cache.scales.flatten(0, 2)))
        scores = (queries @ keys.mT).add_(bias)
        peak = scores.amax(-1, keepdim=True)
        total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
        return (scores @ values).div_(total), total.log_().add_(peak)

    def __call__(self, q: Tensor, cache: KeysValues) -> Tensor:
        rows, _, size = q.shape
        queries = (q.float() * size**-0.5).view(rows, cache.data.shape[1], -1, size).transpose(0, 1)
        out, lse = self._attend(queries, cache, *self.own)
        shared = self._attend(queries[:, self.tiled].flatten(2, 3), cache, *self.prompts)
        shared_out, shared_lse = (x.view(len(x), -1, queries.shape[2], x.shape[-1])[:, self.untiled] for x in shared)
        return out.lerp_(shared_out, (shared_lse - lse).sigmoid_()).transpose(0, 1).reshape(q.shape).to(q.dtype)


def paged_attention(reads: Reads) -> Callable[[Tensor, KeysValues], Tensor]:
    """One step's attention, from queries [rows, heads, size] and a layer's cache."""
    if not use_triton(reads.tables):
        return PlainAttention(reads)
    from tapetum.kernels.fused import paged

    return partial(paged.paged_attention, reads=reads)


def eager_advance(
    reads: Reads, rows: Rows, is_stop: Tensor, frequencies: Tensor, gain: float
) -> tuple[Tensor, Tensor, Tensor]:
    live = (rows.remaining > 0) & ~is_stop[rows.tokens]
    own = reads.lengths[: len(live)].mul_(live)
    angles = rows.positions[:, None] * frequencies
    at = own.long()
    places = at % PAGE + reads.tables.gather(1, at[:, None] // PAGE)[:, 0] * PAGE
    own += 1
    rows.positions.add_(1)
    rows.slots.mul_(live)
    rows.remaining.sub_(1).mul_(live)
    return places * live, angles.cos() * gain, angles.sin() * gain


def advance(
    reads: Reads, rows: Rows, is_stop: Tensor, frequencies: Tensor, gain: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Lengthen every row by a token. Gives that token's place in the cache, and its rotary cosines and sines.

    A row whose turn has ended runs on, but reads only one key of its own, and writes where padding does.
    """
    if not use_triton(is_stop):
        return eager_advance(reads, rows, is_stop, frequencies, gain)
    from tapetum.kernels.fused import advance as fused

    return fused.advance(reads, rows, is_stop, frequencies, gain)
