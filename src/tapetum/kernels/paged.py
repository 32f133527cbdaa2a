"""Attention of one new token a row over a paged cache. A prompt's pages are read once for all its rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels import use_triton
from tapetum.types import Array

PAGE = 64  # tokens
MAX_PIECES = 16  # of one sequence
_PROGRAMS = 512  # about what keeps a large GPU's memory busy


class Reads(NamedTuple):
    """What a batch of `rows` reads. Sequences `0:rows` are the rows' own tokens; the rest are prompts."""

    tables: Tensor  # [2 * rows, pages]
    lengths: Tensor  # [2 * rows]
    pieces: Tensor  # [capacity, 6]: first row, rows, sequence, piece, pieces, place among the row's results
    counts: Tensor  # [rows]: results to merge; 0 for a padding row
    tile: int  # most rows that one piece serves


def capacity(rows: int, kv_heads: int) -> int:
    return 2 * rows + max(0, _PROGRAMS // kv_heads - rows)


def tile_rows(group: int, heads_per_kv: int) -> int:
    return max(1, min(group, 32 // heads_per_kv))


def plan_pieces(own: Array, prompts: Array, members: Array, rows: int, tile: int, kv_heads: int) -> tuple[Array, Array]:
    """Cut the reading into pieces of similar size, longest first.

    `own` has each live row's length. Prompt `i` has `prompts[i]` tokens and the next `members[i]` rows.
    """
    tiles = -(-members // tile)
    prompt = np.repeat(np.arange(len(prompts)), tiles)
    within = _counting(tiles) * tile
    first = np.concatenate([np.arange(len(own)), (np.cumsum(members) - members)[prompt] + within])
    served = np.concatenate([np.ones_like(own), np.minimum(tile, members[prompt] - within)])
    sequence = np.concatenate([np.arange(len(own)), rows + prompt])
    length = np.concatenate([own, prompts[prompt]])
    size, room = max(PAGE, int(length.sum()) * kv_heads // _PROGRAMS), capacity(rows, kv_heads)
    while (cuts := np.clip(-(-length // size), 1, MAX_PIECES)).sum() > room:
        size += PAGE
    row_cuts = np.repeat(cuts[len(own) :], served[len(own) :])  # a row's prompt results come first
    source, piece = np.repeat(np.arange(len(cuts)), cuts), _counting(cuts)
    place = piece + np.concatenate([row_cuts, np.zeros_like(prompt)])[source]
    table = np.stack([first[source], served[source], sequence[source], piece, cuts[source], place], 1)
    pieces, counts = np.zeros((room, 6), np.int32), np.zeros(rows, np.int32)
    pieces[: len(table)] = table[np.argsort(-(length / cuts)[source], kind="stable")]
    counts[: len(own)] = row_cuts + cuts[: len(own)]
    return pieces, counts


def _counting(sizes: Array) -> Array:
    """0 .. size - 1 for each size in turn."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _gather(cache: Tensor, tables: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values as [heads, sequences, tokens, size], and which of the tokens are padding."""
    index = torch.arange(int(lengths.max()), device=cache.device)
    padding = index >= lengths[:, None]
    slots = tables[:, index // PAGE] * PAGE + index % PAGE
    slots = torch.where(padding, slots[:, :1], slots)  # an unwritten slot may hold NaN
    keys, values = cache.flatten(0, 1).index_select(1, slots.flatten()).view(2, -1, *slots.shape, cache.shape[-1])
    return keys.float(), values.float(), padding


def plain_paged_attention(q: Tensor, cache: Tensor, reads: Reads) -> Tensor:
    rows, heads, size = q.shape
    kv_heads = cache.shape[1]
    first, served, prompt = reads.pieces[(reads.pieces[:, 2] >= rows) & (reads.pieces[:, 3] == 0), :3].T
    offset = torch.arange(int(served.max()), device=q.device)
    tiled, real = (first[:, None] + offset).clamp_(max=rows - 1), offset < served[:, None]
    queries = (q.float() * size**-0.5).view(rows, kv_heads, -1, size).transpose(0, 1)

    def attend(queries: Tensor, sequences: Tensor | slice) -> tuple[Tensor, Tensor]:
        keys, values, padding = _gather(cache, reads.tables[sequences], reads.lengths[sequences])
        scores = (queries @ keys.mT).masked_fill_(padding[:, None], -torch.inf)
        return scores.softmax(-1) @ values, scores.logsumexp(-1, keepdim=True)

    out, lse = attend(queries, slice(rows))
    shared_out, shared_lse = (
        x.unflatten(2, (len(offset), -1))[:, real] for x in attend(queries[:, tiled].flatten(2, 3), prompt)
    )
    live = tiled[real]
    out[:, live] = out[:, live].lerp(shared_out, (shared_lse - lse[:, live]).sigmoid())
    return out.transpose(0, 1).reshape(rows, heads, size).to(q.dtype)


def paged_attention(q: Tensor, cache: Tensor, reads: Reads) -> Tensor:
    """`q` is [rows, heads, size] and `cache` is [2, key heads, slots, size]."""
    if not use_triton(q):
        return plain_paged_attention(q, cache, reads)
    from tapetum.kernels.fused import paged

    return paged.paged_attention(q, cache, reads)
