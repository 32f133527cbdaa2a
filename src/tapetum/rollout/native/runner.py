"""Runs on the device what the scheduler has chosen. It owns the cache's tensors and the CUDA graphs."""

from collections import defaultdict

import torch

from tapetum.memory.cache import pages_for
from tapetum.model.native.decoder import Model
from tapetum.model.native.fp8 import fp8_model, refresh_fp8
from tapetum.model.native.paged import PagedModel
from tapetum.rollout.native.batch import Shape
from tapetum.rollout.native.cache import Cache
from tapetum.rollout.native.decode import Decoder
from tapetum.rollout.native.drafts import Drafter
from tapetum.rollout.native.prefill import Draws, ExtendRow, PrefillRow
from tapetum.rollout.native.scheduler import MOST_STEPS
from tapetum.rollout.sequence import Sequence


class Runner:
    """With a `precision`, decoding reads a copy of the weights in it. Prefill is not bound by reading, and does not."""

    def __init__(self, model: PagedModel, precision: str | None, speculate: bool) -> None:
        self.model = model
        self.fp8_model = fp8_model(model) if precision == "fp8" and isinstance(model, Model) else None
        self.drafter = Drafter(model) if speculate else None
        self.tokens = self.passes = 0  # summed over the sequences that were decoded
        self.draws: Draws | None = None  # of a prefill that may still be running
        self._compiled: dict[str | None, set[Shape]] = defaultdict(set)  # by precision
        self.start_cache(precision)

    def start_cache(self, precision: str | None) -> None:
        """Frees the one before."""
        self.precision = precision
        self.cache = Cache(self.model, precision)
        self.decoder: Decoder | None = None

    def resize(self, pages: int, slots: int) -> None:
        self.decoder = None  # its graphs point into the old tensors
        self.cache.resize(pages, slots)

    def weights_changed(self) -> None:
        if self.fp8_model is not None:
            refresh_fp8(self.fp8_model)

    async def prefill(self, sequences: list[Sequence], version: int, stops: frozenset[int]) -> None:
        """Returns while the device is still at work, so that the next row can be queued behind this one."""
        await self._launch(PrefillRow(self.model, self.cache, sequences), version, stops)

    async def extend(self, sequences: list[Sequence], version: int, stops: frozenset[int]) -> None:
        row = ExtendRow(self.model, self.cache, sequences)
        await self._launch(row, version, stops)
        if row.halfway is not None:
            await row.halfway.reached()  # meanwhile, more observations come

    async def _launch(self, row: PrefillRow | ExtendRow, version: int, stops: frozenset[int]) -> None:
        with torch.no_grad():
            draws = Draws(self.model, row, version)
        await self.take_draws(stops)
        self.draws = draws

    async def take_draws(self, stops: frozenset[int]) -> None:
        if self.draws is not None:
            if self.drafter is not None:
                self.drafter.catch_up()
            await self.draws.take(stops)
            self.draws = None

    async def decode(
        self, sequences: list[Sequence], steps: int, width: int, version: int, stops: frozenset[int]
    ) -> None:
        """With a `width` above 1, each pass takes that many tokens of a sequence."""
        longest = max(max(len(one.group.prompt), len(one) + one.remaining + MOST_STEPS) for one in sequences)
        if self.decoder is None or self.decoder.span < pages_for(longest):
            model = self.fp8_model if self.precision and self.fp8_model else self.model
            span = 2 * pages_for(longest)
            self.decoder = Decoder(model, self.cache, self.drafter, span, stops, self._compiled[self.precision])
        for distribution in dict.fromkeys(sequence.group.distribution for sequence in sequences):
            alike = [sequence for sequence in sequences if sequence.group.distribution == distribution]
            before = sum(map(len, alike))
            passes = await self.decoder.run(alike, steps, width, version)
            self.passes += passes  # only now, since the counts may have been taken meanwhile
            self.tokens += sum(map(len, alike)) - before
        if self.drafter is not None:
            self.drafter.note_drawn(sequences)
            if width > 1:  # the next drafts need that anyway, and their width is the better for it
                self.drafter.catch_up()
