"""Where the prompts and branches of a packed row begin and end."""

from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapetum.types import Array
from tapetum.utils.device import upload

_LEAST_PIECE = 1024  # readers; fewer are not worth the sum of the pieces


def counting(sizes: Array) -> Array:
    """0 .. size - 1 for each size in turn."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


class Spans(NamedTuple):
    """Runs of tokens that lie end to end."""

    lengths: list[int]
    bounds: Tensor  # int32 [runs + 1], on the device
    host_bounds: Tensor

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Spans":
        bounds = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
        return cls(lengths, upload(bounds, device), bounds)


class KeyTiles(NamedTuple):
    """The work on the first `shared` keys is cut into `pieces`. All but the first put their results behind the row."""

    table: Tensor  # [tiles, 5]: its first token, how far its results are shifted, its run's end, its readers' span
    shared: int
    pieces: int


class Runs:
    """Runs of tokens that lie end to end. Each has a span that it `sees` in full, and one of `readers` that see it.

    Both are [runs, 2]. If they are `causal`, a run's tokens also see their own earlier ones.
    A run's first `cached` tokens have keys and no queries, and so are missing from the queries' row.
    """

    def __init__(self, bounds: Array, sees: Array, readers: Array, causal: bool, device: torch.device) -> None:
        self.bounds = bounds
        self.sees = sees
        self.readers = readers
        self.causal = causal
        self.device = device
        self.cached = np.zeros(len(sees), np.int64)
        self._query_tiles: dict[int, Tensor] = {}
        self._key_tiles: dict[tuple[int, int], KeyTiles] = {}

    @classmethod
    def apart(cls, bounds: Tensor, device: torch.device) -> "Runs":
        """Each sees all of itself, and nothing else."""
        host = bounds.cpu().numpy()
        spans = np.stack([host[:-1], host[1:]], 1)
        return cls(host, spans, spans, False, device)

    @classmethod
    def extending(cls, lengths: list[int], new: list[int], device: torch.device) -> "Runs":
        """Causal ones, of which only the last `new` tokens have queries."""
        nothing = np.zeros((len(lengths), 2), np.int64)
        runs = cls(np.cumsum([0, *lengths]), nothing, nothing, True, device)
        runs.cached = np.subtract(lengths, new)
        return runs

    @cached_property
    def spans(self) -> Spans:
        return Spans.of(np.diff(self.bounds).tolist(), self.device)

    @cached_property
    def query_spans(self) -> Spans:
        return Spans.of((np.diff(self.bounds) - self.cached).tolist(), self.device)

    def query_tiles(self, size: int) -> Tensor:
        """[tiles, 6]: its first token, its run's span, the span that it sees, and the cached tokens before it."""
        if size not in self._query_tiles:
            run, first = self._cut(size)
            start = self.bounds[run]
            seen, seen_end = self.sees[run].T
            work = seen_end - seen + self.causal * (first - start)
            columns = [first, start, self.bounds[run + 1], seen, seen_end, np.cumsum(self.cached)[run]]
            self._query_tiles[size] = self._table(columns, work)
        return self._query_tiles[size]

    def key_tiles(self, size: int, at_once: int) -> KeyTiles:
        """A short prompt with long branches would keep a few programs busy long after the `at_once` others."""
        if (size, at_once) in self._key_tiles:
            return self._key_tiles[size, at_once]
        run, first = self._cut(size)
        end = self.bounds[run + 1]
        readers, readers_end = self.readers[run].T
        own = self.causal * (end - first)
        read = readers_end - readers
        fair_share = max(_LEAST_PIECE, int((own + read).sum()) // at_once)
        pieces = max(1, -(-int(read.max()) // fair_share))
        shared = int(end[read > 0].max(initial=0))
        counts = np.where(first < shared, pieces, 1)
        tile = np.repeat(np.arange(len(first)), counts)
        piece = counting(counts)
        length = size * -(-read[tile] // (size * pieces))
        start = np.minimum(readers[tile] + piece * length, readers_end[tile])
        stop = np.minimum(start + length, readers_end[tile])
        shift = np.where(piece > 0, self.bounds[-1] + (piece - 1) * shared, 0)
        table = self._table([first[tile], shift, end[tile], start, stop], stop - start + own[tile] * (piece == 0))
        return self._key_tiles.setdefault((size, at_once), KeyTiles(table, shared, pieces))

    def _cut(self, size: int) -> tuple[Array, Array]:
        """Each tile's run, and its first token."""
        counts = -((self.cached - np.diff(self.bounds)) // size)
        run = np.repeat(np.arange(len(counts)), counts)
        return run, self.bounds[run] + self.cached[run] + size * counting(counts)

    def _table(self, columns: list[Array], work: Array) -> Tensor:
        """Those with the most work come first."""
        return upload(np.column_stack(columns)[np.argsort(-work, kind="stable")].astype(np.int32), self.device)


class Forest:
    """A row holds all its prompts first, then the branches, tree by tree. A branch may be empty."""

    def __init__(self, prompts: list[int], branches: list[list[int]], device: torch.device) -> None:
        self.prompt_lengths = prompts
        self.branch_lengths = branches
        self.device = device
        self.prompt_tokens = sum(prompts)
        lengths = np.array(list(chain(*branches)), dtype=np.int64)
        self.tokens = self.prompt_tokens + int(lengths.sum())
        self.prompt_tips = np.cumsum(prompts) - 1
        self.tree_of = np.repeat(np.arange(len(prompts)), [len(tree) for tree in branches])
        self.branch_starts = self.prompt_tokens + np.cumsum(lengths) - lengths
        self._lengths = lengths
        self._filled = lengths > 0

    @cached_property
    def tips(self) -> Array:
        """Each branch's last token, which for an empty branch is its prompt's."""
        return np.where(self._filled, self.branch_starts + self._lengths - 1, self.prompt_tips[self.tree_of])

    @cached_property
    def tip_segments(self) -> Array:
        """Which of `segments` each branch ends in."""
        return np.where(self._filled, len(self.prompt_lengths) + np.cumsum(self._filled) - 1, self.tree_of)

    @cached_property
    def paths(self) -> Array:
        """For each branch in turn, its prompt's last token and then its own: the tokens that predict it."""
        return np.insert(
            np.arange(self.prompt_tokens, self.tokens),
            self.branch_starts - self.prompt_tokens,
            self.prompt_tips[self.tree_of],
        )

    @cached_property
    def prompts(self) -> Spans:
        return Spans.of(self.prompt_lengths, self.device)

    @cached_property
    def branches(self) -> Spans:
        """The branches that hold tokens."""
        return Spans.of(self._lengths[self._filled].tolist(), self.device)

    @cached_property
    def branch_trees(self) -> Tensor:
        """The tree of each of `branches`."""
        return upload(self.tree_of[self._filled], self.device)

    @cached_property
    def segments(self) -> Spans:
        return Spans.of(self.prompt_lengths + self._lengths[self._filled].tolist(), self.device)

    @cached_property
    def branches_by_tree(self) -> Spans:
        """All the branches of a tree as one run."""
        return Spans.of([sum(tree) for tree in self.branch_lengths], self.device)

    @cached_property
    def runs(self) -> Runs:
        """A branch sees its prompt."""
        trees = len(self.prompt_lengths)
        bounds = np.cumsum([0, *self.prompt_lengths, *self._lengths])
        by_tree = np.cumsum([self.prompt_tokens, *map(sum, self.branch_lengths)])
        sees, readers = np.zeros((2, len(bounds) - 1, 2), np.int64)
        sees[trees:] = np.stack([bounds[self.tree_of], bounds[self.tree_of + 1]], 1)
        readers[:trees] = np.stack([by_tree[:-1], by_tree[1:]], 1)
        return Runs(bounds, sees, readers, True, self.device)

    @cached_property
    def parents(self) -> Tensor:
        """The token before each token, and -1 before a prompt. One more -1 at the end makes -1 its own parent."""
        parents = np.append(np.arange(-1, self.tokens - 1), -1)
        parents[self.prompt_tips[:-1] + 1] = -1
        parents[self.branch_starts[self._filled]] = self.prompt_tips[self.tree_of[self._filled]]
        return upload(parents, self.device)
