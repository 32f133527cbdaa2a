"""Guess a sequence's next tokens from what has followed the same few tokens before, and say how many to try."""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple
from weakref import ref

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from tapetum.kernels import FEW_ROWS, use_triton
from tapetum.model.native.paged import PagedModel
from tapetum.rollout.sequence import Sequence, SequenceGroup
from tapetum.types import Array
from tapetum.utils.device import upload

CONTEXT = 8
WIDTHS = (2, 4, 8)  # a sequence's last token with its draft. A delta net keeps eight writes waiting
NO_GUESS = -1
# The likeliest first: how many tokens must match, and whether they must have come after the same prompt.
_MATCHES = ((8, True), (3, True), (4, False), (2, True), (1, True), (2, False))
SALTS = len(_MATCHES)
_FACTORS = np.random.default_rng(0).integers(0, 2**63, (CONTEXT + 2, len(_MATCHES)), np.uint64) * 2 + 1
_OF_TOKENS = _FACTORS[:CONTEXT] * (np.arange(CONTEXT, 0, -1)[:, None] <= [length for length, _ in _MATCHES])
_OF_PROMPT = _FACTORS[-2] * np.array([own for _, own in _MATCHES])
_TOKEN = np.uint64(2**24 - 1)  # an entry holds a token, under the high bits of its context's hash
_DRAFTING_SECONDS = 2e-4  # that a pass takes longer for having drafts at all
_LAYER_SECONDS = 5e-5  # the least that a layer takes on a GPU
_BYTES_PER_SECOND = 2e12
_MEMORY = 16  # tokens, after which an old guess counts half
_LONG_MEMORY = 2048  # the same, over all sequences


class Costs(NamedTuple):
    """A pass over `n` tokens takes about `1 + n / free_tokens`, and `drafting` more if it has drafts."""

    free_tokens: float
    drafting: float

    @classmethod
    def of(cls, model: PagedModel) -> "Costs":
        """A GPU's are estimates. More tokens read more experts, and each reads a delta net's state again."""
        if model.device.type != "cuda":
            return cls(10, 0.1)
        experts = model.spec.experts
        free = 2 * experts.count / experts.active if experts else 64 if model.spec.delta else FEW_ROWS
        read = 0 if experts else sum(weight.nbytes for weight in model.parameters())
        return cls(free, _DRAFTING_SECONDS / max(model.spec.layers * _LAYER_SECONDS, read / _BYTES_PER_SECOND))


class _Texts(NamedTuple):
    texts: list[list[int]]
    keys: Array
    owners: tuple[ref[Sequence], ...] = ()  # that drew them. One that has ended is let go, with its prompt's pixels


class Drafter:
    """A hash table from a context to the token that last followed it. It holds prompts, observations and turns.

    The host writes it, and a GPU reads it over the bus. So `catch_up` must not run beside a drafted pass.
    """

    def __init__(self, model: PagedModel) -> None:
        self.costs = Costs.of(model)
        self._placeholders = model.spec.placeholders
        on_gpu = model.device.type == "cuda"
        bits = 22 if on_gpu else 18
        self._pinned = torch.zeros(2**bits, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._table = self._pinned.numpy().view(np.uint64)
        self._factors = upload(_OF_TOKENS.view(np.int64), model.device)
        self._shift = np.uint64(64 - bits)
        self._unread: deque[_Texts] = deque()
        self._usual = 0.0  # the acceptance that a new sequence starts with

    def forget(self) -> None:
        self._table.fill(0)
        self._unread.clear()
        self._usual = 0.0

    @staticmethod
    def keys(sequences: Iterable[Sequence]) -> Array:
        return np.array([sequence.group.digest for sequence in sequences], np.uint64)

    @staticmethod
    def salts(keys: Array) -> Array:
        return keys[:, None] * _OF_PROMPT + _FACTORS[-1]

    def _hashes(self, contexts: Array, salts: Array) -> tuple[Array, Array]:
        """For each context and each kind of match: its place in the table, and its entry less the token."""
        mixed = contexts @ _OF_TOKENS + salts
        return (mixed >> self._shift).view(np.int64), mixed & ~_TOKEN

    def _look_up(self, places: Array, marks: Array) -> Array:
        """Where nothing matches, the result lies past `_TOKEN`."""
        tokens = self._table[places] ^ marks
        return tokens[np.arange(len(tokens)), (tokens <= _TOKEN).argmax(1)]

    def draft(self, contexts: Tensor, salts: Tensor, width: int) -> Tensor:
        """[sequences, width]: each one's last token, and its guesses. Whatever follows a `NO_GUESS` is of no use."""
        if use_triton(contexts):
            from tapetum.kernels.fused.drafts import draft

            return draft(self._pinned, self._factors, contexts, salts, width, int(_TOKEN))
        tokens = np.pad(contexts.cpu().numpy(), ((0, 0), (0, width - 1))).view(np.uint64)
        own = salts.cpu().numpy().view(np.uint64)
        for place in range(width - 1):
            tokens[:, CONTEXT + place] = self._look_up(*self._hashes(tokens[:, place : CONTEXT + place], own))
        last = tokens[:, -width:]
        return upload(np.where(last <= _TOKEN, last.view(np.int64), NO_GUESS), contexts.device)

    def _add(self, texts: list[list[int]], keys: Array) -> Array:
        """Each text starts with a context. Gives, for each token after that, whether it would have been guessed."""
        windows = sliding_window_view(np.fromiter(chain.from_iterable(texts), np.uint64), CONTEXT + 1)
        lengths = np.array(list(map(len, texts)))
        inside = np.repeat(np.cumsum(lengths), lengths) - np.arange(lengths.sum()) > CONTEXT
        windows = windows[inside[: len(windows)]]
        places, marks = self._hashes(windows[:, :-1], self.salts(keys).repeat(lengths - CONTEXT, 0))
        right = self._look_up(places, marks) == windows[:, -1]
        text = ~np.isin(windows[:, -1], self._placeholders)  # which are never drawn, and may lie past the embeddings
        self._table[places[text]] = marks[text] | windows[text, -1:]
        return right

    def note_prompt(self, group: SequenceGroup) -> None:
        self._unread.append(_Texts([[0] * CONTEXT + group.prompt.ids.tolist()], np.array([group.digest], np.uint64)))
        for sequence in group.sequences.values():
            sequence.acceptance = self._usual

    def note_observation(self, sequence: Sequence) -> None:
        text = sequence.last(CONTEXT + 1 + len(sequence.history[-1]))
        self._unread.append(_Texts([text], self.keys([sequence])))

    def note_drawn(self, sequences: list[Sequence]) -> None:
        sequences = [sequence for sequence in sequences if len(sequence.ids) > sequence.indexed]
        if sequences:
            texts = [sequence.last(CONTEXT + len(sequence.ids) - sequence.indexed) for sequence in sequences]
            self._unread.append(_Texts(texts, self.keys(sequences), tuple(map(ref, sequences))))
        for sequence in sequences:
            sequence.indexed = len(sequence.ids)

    def catch_up(self) -> None:
        """Reads what was noted. That takes milliseconds, so it is best done while the device is busy."""
        while self._unread:
            texts, keys, owners = self._unread.popleft()
            right = self._add(texts, keys)
            if owners:
                self._measure(owners, np.array([len(text) - CONTEXT for text in texts]), right)

    def _measure(self, owners: tuple[ref[Sequence], ...], counts: Array, right: Array) -> None:
        """Acceptance is known without a single draft."""
        shares = np.add.reduceat(right, counts.cumsum() - counts, dtype=np.int64) / counts
        for owner, count, share in zip(owners, counts.tolist(), shares.tolist(), strict=True):
            if (sequence := owner()) is not None:
                sequence.acceptance = share + (sequence.acceptance - share) * 0.5 ** (count / _MEMORY)
        share = float(np.average(shares, weights=counts))
        self._usual = share + (self._usual - share) * 0.5 ** (int(counts.sum()) / _LONG_MEMORY)

    def width(self, sequences: list[Sequence]) -> int:
        """The tokens of each sequence that a pass should take.

        A batch needs as many passes as its slow sequences do, and the quick ones only spare it rows.
        """
        rows = len(sequences)
        widths = np.array([1, *(width for width in WIDTHS if rows * width <= FEW_ROWS)])
        acceptance = np.sort([sequence.acceptance for sequence in sequences])
        gains = (acceptance[:, None] ** np.arange(widths[-1])).cumsum(1)[:, widths - 1]
        free, drafting = self.costs
        times = (1 + drafting * (widths > 1)) / gains[rows // 8] + (widths / free / gains).sum(0)
        return int(widths[times.argmin()])
