"""Guess a sequence's next tokens from what has followed the same few tokens before, and say how many to try."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapetum.kernels import FEW_ROWS
from tapetum.model.native.paged import PagedModel
from tapetum.rollout.sequence import Sequence, SequenceGroup
from tapetum.types import Array

CONTEXT = 8
WIDTHS = (2, 4, 8)  # a sequence's last token with its draft. A delta net keeps eight writes waiting
NO_GUESS = -1
# The likeliest first: how many tokens must match, and whether they must have come after the same prompt.
_MATCHES = ((8, True), (3, True), (4, False), (2, True), (1, True), (2, False))
_FACTORS = np.random.default_rng(0).integers(0, 2**63, (CONTEXT + 2, len(_MATCHES)), np.uint64) * 2 + 1
_OF_TOKENS = _FACTORS[:CONTEXT] * (np.arange(CONTEXT, 0, -1)[:, None] <= [length for length, _ in _MATCHES])
_OF_PROMPT = _FACTORS[-2] * np.array([own for _, own in _MATCHES])
_TOKEN_BITS = 24  # an entry holds a token, under the rest of its context's hash
_TOKEN = np.uint64(2**_TOKEN_BITS - 1)
_MEMORY = 16  # tokens, after which an old guess counts half


class Costs(NamedTuple):
    """A pass over `n` tokens takes about `1 + n / free_tokens`, and `host` more if it is waited for."""

    free_tokens: float
    host: float

    @classmethod
    def of(cls, model: PagedModel) -> "Costs":
        """A GPU's are estimates. More tokens read more experts, and each reads a delta net's state again."""
        if model.device.type != "cuda":
            return cls(10, 0.1)
        experts = model.spec.experts
        return cls(2 * experts.count / experts.active if experts else 64 if model.spec.delta else FEW_ROWS, 0.25)


class Drafter:
    """A hash table from a context to the token that last followed it. It holds prompts, observations and turns."""

    def __init__(self, model: PagedModel) -> None:
        self.costs = Costs.of(model)
        self._placeholders = model.spec.placeholders
        self._bits = 22 if model.device.type == "cuda" else 18
        self._table = np.zeros(2**self._bits, np.uint64)

    @staticmethod
    def keys(sequences: Iterable[Sequence]) -> Array:
        return np.array([sequence.group.digest for sequence in sequences], np.uint64)

    def _hashes(self, contexts: Array, keys: Array) -> tuple[Array, Array]:
        """For each context and each kind of match: its place in the table, and its entry less the token."""
        mixed = contexts.astype(np.uint64) @ _OF_TOKENS + keys[:, None] * _OF_PROMPT + _FACTORS[-1]
        mixed = (mixed ^ (mixed >> 31)) * _FACTORS[-1]
        return mixed >> (64 - self._bits), (mixed << self._bits | 1 << _TOKEN_BITS) & ~_TOKEN

    def _look_up(self, places: Array, marks: Array) -> Array:
        entries = self._table[places]
        found = (entries & ~_TOKEN) == marks
        tokens = entries[np.arange(len(entries)), found.argmax(1)] & _TOKEN
        return np.where(found.any(1), tokens.astype(np.int64), NO_GUESS)

    def draft(self, contexts: Array, keys: Array, count: int) -> Array:
        """[sequences, count]. Whatever follows a `NO_GUESS` is of no use."""
        tokens = np.concatenate([contexts, np.zeros((len(contexts), count), np.int64)], 1)
        for place in range(count):
            tokens[:, CONTEXT + place] = self._look_up(*self._hashes(tokens[:, place : CONTEXT + place], keys))
        return tokens[:, CONTEXT:]

    def _add(self, texts: list[list[int]], keys: Array) -> Array:
        """Each text starts with a context. Gives, for each token after that, whether it would have been guessed."""
        windows = sliding_window_view(np.array([token for text in texts for token in text]), CONTEXT + 1)
        lengths = np.array(list(map(len, texts)))
        inside = np.repeat(np.cumsum(lengths), lengths) - np.arange(lengths.sum()) > CONTEXT
        windows = windows[inside[: len(windows)]]
        places, marks = self._hashes(windows[:, :-1], keys.repeat(lengths - CONTEXT))
        right = self._look_up(places, marks) == windows[:, -1]
        text = ~np.isin(windows[:, -1], self._placeholders)  # which are never drawn, and may lie past the embeddings
        self._table[places[text]] = marks[text] | windows[text, -1:].astype(np.uint64)
        return right

    def read_prompt(self, group: SequenceGroup) -> None:
        self._add([[0] * CONTEXT + group.prompt.ids.tolist()], np.array([group.digest], np.uint64))

    def read_observation(self, sequence: Sequence) -> None:
        self._add([sequence.last(CONTEXT + 1 + len(sequence.history[-1]))], self.keys([sequence]))

    def read_drawn(self, sequences: list[Sequence]) -> None:
        """Acceptance is measured here, so it is known without a single draft."""
        sequences = [sequence for sequence in sequences if len(sequence.ids) > sequence.indexed]
        if not sequences:
            return
        counts = np.array([len(sequence.ids) - sequence.indexed for sequence in sequences])
        texts = [sequence.last(CONTEXT + count) for sequence, count in zip(sequences, counts, strict=True)]
        right = np.add.reduceat(self._add(texts, self.keys(sequences)), counts.cumsum() - counts, dtype=np.int64)
        kept = 0.5 ** (counts / _MEMORY)
        acceptance = kept * [sequence.acceptance for sequence in sequences] + (1 - kept) * right / counts
        for sequence, share in zip(sequences, acceptance.tolist(), strict=True):
            sequence.indexed = len(sequence.ids)
            sequence.acceptance = share

    def width(self, sequences: list[Sequence]) -> int:
        """The tokens of each sequence that a pass should take.

        A batch needs as many passes as its slow sequences do, and the quick ones only spare it rows.
        """
        rows = len(sequences)
        widths = np.array([1, *(width for width in WIDTHS if rows * width <= FEW_ROWS)])
        acceptance = np.sort([sequence.acceptance for sequence in sequences])
        gains = (acceptance[:, None] ** np.arange(widths[-1])).cumsum(1)[:, widths - 1]
        free, host = self.costs
        times = (1 + host * (widths > 1)) / gains[rows // 8] + (widths / free / gains).sum(0)
        return int(widths[times.argmin()])
