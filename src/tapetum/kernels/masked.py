"""Attention with a window, two-way images or capped scores, over whole rows. It goes in pieces, under a mask."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels.forest import Forest, Runs, counting
from tapetum.kernels.types import Rule
from tapetum.types import Array
from tapetum.utils.arrays import pad
from tapetum.utils.device import upload

_QUERIES = {"cuda": 1024, "other": 256}  # in a piece
_SCORES = {"cuda": 2**23, "other": 2**20}  # for each head, in a batch of pieces
_LARGEST_FLASH_HEAD = 256
_MOST_MASKED = 0.75  # of a row's queries
_PROMPT = -1
_PADDING = -1
Piece = tuple[Array, Array]  # the places of its queries and keys


def visible(queries: Tensor, keys: Tensor, rule: Rule) -> Tensor:
    """Each is [3, ..., tokens]: the tokens before it on its path, its image's number or 0, and its branch."""
    (depth, image, branch), (key_depth, key_image, key_branch) = queries[..., None], keys[..., None, :]
    earlier = (key_depth <= depth) & ((key_branch == branch) | (key_branch == _PROMPT))
    same_image = (key_image == image) & (image > 0) & (rule.images != "causal")
    near = key_depth > depth - (rule.window or 2**30)
    return (earlier & near) | same_image if rule.images == "whole" else (earlier | same_image) & near


class _Pieces(NamedTuple):
    queries: Tensor  # of all padded pieces, end to end
    keys: Tensor
    biases: list[Tensor]  # for each batch, [pieces, 1, queries, keys]
    results: Tensor  # where the queries that the pieces hold are among those, in their own order
    held: Tensor | None  # those queries, unless that is all of them


class MaskedRow:
    """`parts` has, in the order of the queries, their places among the keys and the keys that they might see."""

    def __init__(
        self, depths: Array, in_image: Array, branches: Array, parts: list[Piece], device: torch.device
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
        qs = q.index_select(0, pieces.queries).split([len(bias) * bias.shape[2] for bias in pieces.biases])
        lengths = [len(bias) * bias.shape[3] for bias in pieces.biases]
        ks, vs = (x.index_select(0, pieces.keys).split(lengths) for x in (k, v))
        padded = torch.cat([_attend(*batch, rule.cap) for batch in zip(qs, ks, vs, pieces.biases, strict=True)])
        masked = padded.index_select(0, pieces.results)
        return masked if pieces.held is None else causal(q, k, v).index_copy(0, pieces.held, masked)

    def _needs_mask(self, places: Array, rule: Rule, head_size: int) -> Array:
        depth, image, _ = self.tokens[:, places]
        needed = (depth >= (rule.window or 2**30)) | ((image > 0) & (rule.images != "causal"))
        # Beside a mask for most queries, a causal pass over all of them would cost more than it saves.
        return needed | (rule.cap > 0 or head_size > _LARGEST_FLASH_HEAD or needed.mean() > _MOST_MASKED)

    def _cut(self, rule: Rule, head_size: int, dtype: torch.dtype) -> _Pieces | None:
        owns = [own for own, _ in self.parts]
        all_queries = np.concatenate(owns)
        if not (needed := self._needs_mask(all_queries, rule, head_size)).any():
            return None
        choices = np.split(needed, np.cumsum(list(map(len, owns)))[:-1])
        parts = [(own[chosen], keys) for (own, keys), chosen in zip(self.parts, choices, strict=True)]
        kind = "cuda" if self.device.type == "cuda" else "other"
        size = _QUERIES[kind]
        cut = [(own[at : at + size], keys) for own, keys in parts for at in range(0, len(own), size)]
        batches = list(_batches([(own, self._in_reach(own, keys, rule)) for own, keys in cut], _SCORES[kind]))
        places = np.concatenate([own.ravel() for own, _ in batches])
        results = np.argsort(places)[(places == _PADDING).sum() :]
        tokens = upload(self.tokens, self.device)
        keys, biases = [], []
        for batch in batches:
            own, seen = (upload(part, self.device) for part in batch)
            real = seen != _PADDING
            # Padding has the mask of a piece's first token, so that every query sees some key.
            own, seen = (torch.where(part == _PADDING, part[:, :1], part) for part in (own, seen))
            mask = visible(tokens[:, own], tokens[:, seen], rule) & real[:, None]
            biases.append(torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)[:, None])
            keys.append(seen.flatten())
        held = None if needed.all() else upload(np.flatnonzero(needed), self.device)
        queries = upload(np.searchsorted(all_queries, places), self.device)  # cached keys have no queries
        return _Pieces(queries, torch.cat(keys), biases, upload(results, self.device), held)

    def _in_reach(self, queries: Array, keys: Array, rule: Rule) -> Array:
        """Leaves out most of the keys that none of these queries sees."""
        (depth, image, branch), (key_depth, key_image, key_branch) = self.tokens[:, queries], self.tokens[:, keys]
        near = (key_depth <= depth.max()) & (key_depth > depth.min() - (rule.window or 2**30))
        related = (key_branch == _PROMPT) | np.isin(key_branch, branch)
        return keys[(near & related) | np.isin(key_image, image[image > 0])]


def _batches(pieces: list[Piece], most_scores: int) -> Iterator[Piece]:
    """Pieces of similar size, padded to one. The backward pass of a piece alone keeps few multiprocessors busy."""
    similar = defaultdict(list)
    for queries, keys in pieces:
        similar[(len(queries) - 1).bit_length(), (len(keys) - 1).bit_length()].append((queries, keys))
    for bits, members in similar.items():
        count = max(1, most_scores >> sum(bits))
        for at in range(0, len(members), count):
            own, seen = zip(*members[at : at + count], strict=True)
            # Each call would copy a bias whose rows are not aligned.
            yield pad(own, _PADDING), pad(seen, _PADDING, multiple=16)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, cap: float) -> Tensor:
    # The kernel that takes a mask wants a key head for each query head.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.unflatten(0, (len(bias), -1)).transpose(1, 2) for x in (q, k, v))
    if cap:
        scores = ((q @ k.mT).float() * (q.shape[-1] ** -0.5 / cap)).tanh() * cap + bias
        out = scores.softmax(-1).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v, bias)
    return out.transpose(1, 2).flatten(0, 1)
