"""Attention of one new token a row over a paged cache. A prompt's pages are read once for all its rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import fp8, use_triton
from tapetum.kernels.forest import counting
from tapetum.kernels.types import MAX_PIECES, PAGE, KeysValues, Reads, Rows, Rule
from tapetum.types import Array

_PROGRAMS = 512  # about what keeps a large GPU's memory busy


class Shared(NamedTuple):
    """Sequences that several rows read. Each has its length, and serves the next `members` rows."""

    lengths: Array
    members: Array


def capacity(rows: int, kv_heads: int, levels: int = 1) -> int:
    """In pieces, where each row reads that many shared sequences before its own."""
    return (1 + levels) * rows + max(0, _PROGRAMS // kv_heads - rows)


def tile_rows(group: int, heads_per_kv: int) -> int:
    """The kernel takes 16 or 32 queries at once, so all group sizes share two tiles."""
    queries = 16 if group * heads_per_kv <= 16 else 32
    return max(1, queries // heads_per_kv)


def split_kv(own: Array, levels: list[Shared], rows: int, tile: int, kv_heads: int) -> tuple[Array, Array]:
    """Cut the reading into pieces of similar size, longest first. `own` has each live row's length.

    The shared sequences are numbered from `rows` on, level after level.
    """
    live = np.arange(len(own))
    parts = []
    number = rows
    for lengths, members in levels:
        tiles = -(-members // tile)
        which = np.repeat(np.arange(len(lengths)), tiles)
        within = counting(tiles) * tile
        first = (np.cumsum(members) - members)[which] + within
        parts.append((first, np.minimum(tile, members[which] - within), number + which, lengths[which]))
        number += len(lengths)
    parts.append((live, np.ones_like(own), live, own))
    first, served, sequence, length = map(np.concatenate, zip(*parts, strict=True))
    size = max(PAGE, int(length.sum()) * kv_heads // _PROGRAMS)
    room = capacity(rows, kv_heads, len(levels))
    while (cuts := np.clip(-(-length // size), 1, 2 * MAX_PIECES // len(parts))).sum() > room:
        size += PAGE
    # A row's results lie level after level.
    by_level = np.repeat(cuts, served).reshape(len(parts), len(own))
    before = (by_level.cumsum(0) - by_level).ravel()[np.cumsum(served) - served]
    source = np.repeat(np.arange(len(cuts)), cuts)
    piece = counting(cuts)
    table = np.stack([first[source], served[source], sequence[source], piece, cuts[source], before[source] + piece], 1)
    pieces = np.zeros((room, 6), np.int32)
    counts = np.zeros(rows, np.int32)
    pieces[: len(table)] = table[np.argsort(-(length / cuts)[source], kind="stable")]
    counts[: len(own)] = by_level.sum(0)
    return pieces, counts


class _Tiles:
    """Sequences, each with the rows that read it. Together they hold each live row once."""

    def __init__(self, reads: Reads, first: Tensor, served: Tensor, sequences: Tensor) -> None:
        rows = len(reads.counts)
        offset = torch.arange(int(served.max()), device=first.device)
        self.rows = (first[:, None] + offset).clamp_(max=rows - 1)
        real = offset < served[:, None]
        self.untiled = first.new_zeros(rows).index_copy_(0, self.rows[real], real.flatten().nonzero()[:, 0])
        lengths = reads.lengths[sequences]
        index = torch.arange(max(1, int(lengths.max())), device=first.device)
        self.padding = (index >= lengths[:, None])[:, None]
        slots = reads.tables[sequences][:, index // PAGE] * PAGE + index % PAGE
        self.slots = torch.where(self.padding[:, 0], slots[:, :1], slots)  # since an unwritten one may hold NaN
        self._newest = (reads.starts + reads.lengths - 1)[self.rows]
        self._depths = reads.starts[sequences][:, None] + index

    def attend(self, queries: Tensor, cache: KeysValues, rule: Rule) -> tuple[Tensor, Tensor]:
        """From [key heads, rows, heads that share one, size]. Also gives the log-sum-exp."""
        _, kv_heads, length, _ = cache.data.shape
        places = torch.arange(2 * kv_heads, device=queries.device).view(2, -1, 1, 1) * length + self.slots
        if cache.scales is None:
            keys, values = F.embedding(places, cache.data.flatten(0, 2)).float()
        else:
            codes = F.embedding(places, cache.data.view(torch.uint8).flatten(0, 2))
            keys, values = fp8.dequantize(codes, F.embedding(places, cache.scales.flatten(0, 2)))
        hidden = self.padding
        if rule.window:
            too_old = self._newest[:, :, None] - self._depths[:, None] >= rule.window
            hidden = (hidden | too_old).repeat_interleave(queries.shape[2], 1)
        scores = queries[:, self.rows].flatten(2, 3) @ keys.mT
        scores = scores.div_(rule.cap).tanh_().mul_(rule.cap) if rule.cap else scores
        peak = scores.masked_fill_(hidden, -1e30).amax(-1, keepdim=True)
        total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
        results = (scores @ values).div_(total), total.log_().add_(peak)
        out, lse = (x.view(kv_heads, -1, queries.shape[2], x.shape[-1])[:, self.untiled] for x in results)
        return out, lse


class EagerAttention:
    """Works out what a step reads once, for all its layers."""

    def __init__(self, reads: Reads) -> None:
        rows = torch.arange(len(reads.counts), device=reads.counts.device)
        pieces = reads.pieces.long()
        shared = pieces[(pieces[:, 2] >= len(rows)) & (pieces[:, 3] == 0)]
        levels = shared[shared[:, 5] == 0], shared[shared[:, 5] > 0]
        self.own = _Tiles(reads, rows, torch.ones_like(rows), rows)
        self.shared = [_Tiles(reads, *level[:, :3].T) for level in levels if len(level)]

    def __call__(self, q: Tensor, cache: KeysValues, rule: Rule) -> Tensor:
        rows, _, size = q.shape
        queries = (q.float() * size**-0.5).view(rows, cache.data.shape[1], -1, size).transpose(0, 1)
        out, lse = self.own.attend(queries, cache, rule)
        for tiles in self.shared:
            shared_out, shared_lse = tiles.attend(queries, cache, rule)
            out, lse = out.lerp_(shared_out, (shared_lse - lse).sigmoid_()), lse.logaddexp(shared_lse)
        return out.transpose(0, 1).reshape(q.shape).to(q.dtype)


def paged_attention(reads: Reads) -> Callable[[Tensor, KeysValues, Rule], Tensor]:
    """One step's attention, from queries [rows, heads, size] and a layer's cache."""
    if not use_triton(reads.tables):
        return EagerAttention(reads)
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
