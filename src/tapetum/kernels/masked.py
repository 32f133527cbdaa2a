"""Attention with a window, two-way images or capped scores, over whole rows. It goes piece by piece, under a mask."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels.forest import Forest, Runs, counting
from tapetum.kernels.types import Rule
from tapetum.types import Array
from tapetum.utils.device import upload

_QUERIES = {"cuda": 1024, "other": 256}  # in a piece
_LARGEST_FLASH_HEAD = 256
_MOST_MASKED = 0.75  # of a row's queries
_PROMPT = -1


def visible(queries: Tensor, keys: Tensor, rule: Rule) -> Tensor:
    """Each is [3, tokens]: the tokens before it on its path, its image's number or 0, and its branch."""
    (depth, image, branch), (key_depth, key_image, key_branch) = queries[:, :, None], keys[:, None]
    earlier = (key_depth <= depth) & ((key_branch == branch) | (key_branch == _PROMPT))
    same_image = (key_image == image) & (image > 0) & (rule.images != "causal")
    near = key_depth > depth - (rule.window or 2**30)
    return (earlier & near) | same_image if rule.images == "whole" else (earlier | same_image) & near


class _Pieces(NamedTuple):
    queries: Tensor | None  # those that the pieces hold, unless that is all of them
    keys: Tensor  # of all pieces, end to end
    biases: list[Tensor]  # each [queries, keys]


class MaskedRow:
    """`parts` has, in the order of the queries, their places among the keys and the keys that they might see."""

    def __init__(
        self, depths: Array, in_image: Array, branches: Array, parts: list[tuple[Array, Array]], device: torch.device
    ) -> None:
        begins = in_image & ~(np.append(False, in_image[:-1]) & (np.diff(depths, prepend=0) == 1))
        self.tokens = np.stack([depths, np.cumsum(begins) * in_image, branches])
        self.parts = parts
        self.device = device
        self._pieces: dict[tuple[Rule, int], _Pieces | None] = {}

    @classmethod
    def of_trees(cls, forest: Forest, in_image: Array) -> "MaskedRow":
        prompts = np.array(forest.prompt_lengths)
        lengths = np.array([length for tree in forest.branch_lengths for length in tree], np.int64)
        depths = np.concatenate([counting(prompts), counting(lengths) + np.repeat(prompts[forest.tree_of], lengths)])
        branches = np.concatenate([np.full(prompts.sum(), _PROMPT), np.repeat(np.arange(len(lengths)), lengths)])
        sizes = [*prompts, *map(sum, forest.branch_lengths)]
        spans = np.split(np.arange(forest.tokens), np.cumsum(sizes)[:-1])
        trunks, crowns = spans[: len(prompts)], spans[len(prompts) :]
        parts = [(trunk, trunk) for trunk in trunks]
        parts += [(crown, np.concatenate([trunk, crown])) for trunk, crown in zip(trunks, crowns, strict=True)]
        return cls(depths, in_image, branches, parts, forest.device)

    @classmethod
    def of_extensions(cls, runs: Runs, new_in_image: Array) -> "MaskedRow":
        """An image is never cut, so only those among the new tokens matter."""
        spans = np.split(np.arange(runs.bounds[-1]), runs.bounds[1:-1])
        parts = [(span[cached:], span) for span, cached in zip(spans, runs.cached, strict=True)]
        in_image = np.zeros(runs.bounds[-1], bool)
        in_image[np.concatenate([new for new, _ in parts])] = new_in_image
        return cls(counting(np.diff(runs.bounds)), in_image, np.full(len(in_image), _PROMPT), parts, runs.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule, causal: Callable[..., Tensor]) -> Tensor:
        """All are [tokens, heads, size]. The `causal` kernel is far quicker, and takes the queries that it can."""
        if (kind := (rule, q.shape[2])) not in self._pieces:
            self._pieces[kind] = self._cut(*kind, q.dtype)
        if (pieces := self._pieces[kind]) is None:
            return causal(q, k, v)
        chosen = q if pieces.queries is None else q.index_select(0, pieces.queries)
        queries, lengths = zip(*(bias.shape for bias in pieces.biases), strict=True)
        ks, vs = (x.index_select(0, pieces.keys).split(lengths) for x in (k, v))
        parts = zip(chosen.split(queries), ks, vs, pieces.biases, strict=True)
        masked = torch.cat([_attend(*piece, rule.cap) for piece in parts])
        return masked if pieces.queries is None else causal(q, k, v).index_copy(0, pieces.queries, masked)

    def _needs_mask(self, places: Array, rule: Rule, head_size: int) -> Array:
        depth, image, _ = self.tokens[:, places]
        needed = (depth >= (rule.window or 2**30)) | ((image > 0) & (rule.images != "causal"))
        # Beside a mask for most queries, a causal pass over all of them would cost more than it saves.
        return needed | (rule.cap > 0 or head_size > _LARGEST_FLASH_HEAD or needed.mean() > _MOST_MASKED)

    def _cut(self, rule: Rule, head_size: int, dtype: torch.dtype) -> _Pieces | None:
        owns = [own for own, _ in self.parts]
        if not (needed := self._needs_mask(np.concatenate(owns), rule, head_size)).any():
            return None
        choices = np.split(needed, np.cumsum(list(map(len, owns)))[:-1])
        parts = [(own[chosen], keys) for (own, keys), chosen in zip(self.parts, choices, strict=True)]
        size = _QUERIES["cuda" if self.device.type == "cuda" else "other"]
        cut = [(own[at : at + size], keys) for own, keys in parts for at in range(0, len(own), size)]
        cut = [(queries, self._in_reach(queries, keys, rule)) for queries, keys in cut]
        queries, keys = (upload(np.concatenate(places), self.device) for places in zip(*cut, strict=True))
        tokens = upload(self.tokens, self.device)
        biases = []
        pieces = (
            tokens[:, queries].split([len(q) for q, _ in cut], 1),
            tokens[:, keys].split([len(k) for _, k in cut], 1),
        )
        for piece in zip(*pieces, strict=True):
            rows, columns = (mask := visible(*piece, rule)).shape
            # Each call would copy a bias whose rows are not aligned.
            aligned = torch.zeros(rows, -(-columns // 16) * 16, dtype=dtype, device=self.device)
            biases.append(aligned[:, :columns].masked_fill_(~mask, -torch.inf))
        return _Pieces(None if needed.all() else upload(np.flatnonzero(needed), self.device), keys, biases)

    def _in_reach(self, queries: Array, keys: Array, rule: Rule) -> Array:
        """Leaves out most of the keys that none of these queries sees."""
        (depth, image, branch), (key_depth, key_image, key_branch) = self.tokens[:, queries], self.tokens[:, keys]
        near = (key_depth <= depth.max()) & (key_depth > depth.min() - (rule.window or 2**30))
        related = (key_branch == _PROMPT) | np.isin(key_branch, branch)
        return keys[(near & related) | np.isin(key_image, image[image > 0])]


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, cap: float) -> Tensor:
    # The kernel that takes a mask wants a key head for each query head.
    q, k, v = (
        x.transpose(0, 1)[None] for x in (q, *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)))
    )
    if not cap:
        return F.scaled_dot_product_attention(q, k, v, bias)[0].transpose(0, 1)
    scores = ((q @ k.mT).float() * (q.shape[-1] ** -0.5 / cap)).tanh() * cap + bias
    return (scores.softmax(-1).to(v.dtype) @ v)[0].transpose(0, 1)
