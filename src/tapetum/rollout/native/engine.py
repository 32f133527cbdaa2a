"""Continuous batching inside a memory budget."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

import torch

from tapetum.errors import UserError
from tapetum.model.decoder import Model
from tapetum.rollout.engine import Decode, Engine, OnIdle, Request, SequenceId, Turn, Upcoming, nothing
from tapetum.rollout.native.cache import Cache, pages_for, slot_bytes
from tapetum.rollout.native.decode import GPU_BURST, Decoder
from tapetum.rollout.native.fp8 import fp8_model, refresh_fp8
from tapetum.rollout.native.prefill import Draws, ExtendRow, PrefillRow
from tapetum.rollout.native.scheduler import HEADROOM, SHORT_BURST, Scheduler
from tapetum.rollout.native.sequence import Sequence, SequenceGroup
from tapetum.types import Segment
from tapetum.utils.device import GIB, launching

_PREFILL_TOKENS = {"cuda": 16384, "other": 2048}
_TIGHT_PREFILL_TOKENS = 4096
_LATE_BURST = 48
_TURN_BURST = 32  # about as long as the host needs for a full extension's observations
_FULL_EXTEND_TOKENS = {"cuda": 4096, "other": 0}  # fewer take about as long to launch as to run
Row = TypeVar("Row", PrefillRow, ExtendRow)


class Lender(Protocol):
    """An optimizer, whose gradients need no memory while the engine samples."""

    def release_grads(self) -> None: ...

    def restore_grads(self) -> None: ...


class Overlap(NamedTuple):
    """Sampling that goes on during updates, on their device."""

    updating: threading.Lock  # held by an update, which has counted on the memory that was spare at its start
    sequences: int  # of all the batches that may be under way at once


class NativeEngine(Engine):
    """Reads the model's tensors in place, so an update costs no copy and the CUDA graphs see it.

    With a `precision`, decoding reads a copy in it. Prefill, which is not bound by reading them, does not.
    Where memory is `tight`, the cache exists only while it samples, and the update has that memory too.
    With a `lent_budget`, it grows only as it fills, and is lent in the same way once `budget` has proved too small.
    That budget includes what the `lender` releases.
    With an `overlap`, it also grows only as it fills, but in small steps and between updates.
    """

    def __init__(
        self,
        model: Model,
        stops: frozenset[int],
        budget: int,
        max_batch: int,
        decode: Decode,
        precision: str | None = None,
        tight: bool = False,
        lent_budget: int | None = None,
        lender: Lender | None = None,
        overlap: Overlap | None = None,
    ) -> None:
        self.model = model
        self.stops = stops
        self.budget = budget
        self.max_batch = max_batch
        self.decode = decode
        self.lends = tight
        self.lent_budget = lent_budget
        self.lender = lender
        self.overlap = overlap
        self.version = 0
        self.decode_model = fp8_model(model) if precision == "fp8" else model
        self.cache = Cache(model.spec, model.dtype, model.device, precision)
        kind = "cuda" if model.device.type == "cuda" else "other"
        prefill_tokens = _PREFILL_TOKENS[kind]
        self.full_extend_tokens = _FULL_EXTEND_TOKENS[kind]
        self.scheduler = Scheduler(self.cache, min(prefill_tokens, _TIGHT_PREFILL_TOKENS) if tight else prefill_tokens)
        self.decoder: Decoder | None = None
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self.decode_steps = 0
        self._groups: dict[int, SequenceGroup] = {}
        self._draws: Draws | None = None  # of running sequences, and not yet taken
        self._upcoming: Upcoming = list
        self._extended = False  # since the last burst
        self._sized = True  # the cache, for what has been asked
        self._burst = SHORT_BURST
        self._shortest_turn = 0  # since the engine was last idle
        self._steps_at_idle = 0

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def refresh(self, version: int) -> None:
        self.version = version
        if self.overlap:  # the next batch is about to come
            self._burst = SHORT_BURST
        if self.decode_model is not self.model:
            refresh_fp8(self.decode_model)

    def look_ahead(self, upcoming: Upcoming) -> None:
        self._upcoming = upcoming

    def _encode_ahead(self) -> None:
        """One prefill's worth, which keeps a GPU busy while the host ends the turns and collects the rewards."""
        prompts = self._upcoming()
        self._upcoming = list
        if self.model.features is not None and self.model.device.type == "cuda" and not self.lends:
            ends = accumulate(map(len, prompts))
            first = [prompt for prompt, end in zip(prompts, ends, strict=True) if end <= self.scheduler.prefill_tokens]
            self.model.features.encode_ahead([item for prompt in first for item in prompt.media])

    @contextmanager
    def resting(self) -> Iterator[None]:
        if self.lent_budget and self.scheduler.ran_short:  # steps are then long enough to capture the graphs again
            self.lends = True
            self.budget = self.lent_budget
        lends = self.lends and not self._groups
        if lends:
            self.decoder = None
            self.cache.resize(0, 0)
            torch.cuda.empty_cache()  # so that neither phase finds the memory cut into the other's sizes
        if self.lender is not None:
            self.lender.restore_grads()
        yield
        if lends:
            torch.cuda.empty_cache()

    def submit(self, request: Request) -> None:
        if not self.busy:  # turns tend to be as long as the last batch's
            self._burst = max(SHORT_BURST, self._shortest_turn)
            self._shortest_turn = max(request.max_tokens)
            self._steps_at_idle = self.decode_steps
        self._groups[request.id] = SequenceGroup(request, self.decode)
        self.scheduler.waiting.append(self._groups[request.id])
        self._sized = False

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        found = self._between_turns(sequence)
        found.observe(observation, max_new_tokens)
        self.scheduler.resume(found)
        self._sized = False

    def release(self, sequence: SequenceId) -> None:
        found = self._between_turns(sequence)
        self.scheduler.free(found)
        del found.group.sequences[sequence.number]
        if not found.group.sequences:
            del self._groups[sequence.request]

    def _between_turns(self, sequence: SequenceId) -> Sequence:
        found = self._groups[sequence.request].sequences[sequence.number]
        assert not found.remaining, "its turn has not ended"
        return found

    @torch.no_grad()
    def step(self, on_idle: OnIdle = nothing) -> list[Turn]:
        """One prefill, or else one burst of decoding."""
        if not self.busy:
            return []
        if not self._sized:
            self._size_cache()
        start = perf_counter()
        if self._should_extend() and (sequences := self.scheduler.schedule_extend()):
            self._extended = True
            self._launch(ExtendRow, sequences).await_half()  # meanwhile, more observations come
        elif self._may_prefill() and (sequences := self.scheduler.schedule_prefill()):
            self._launch(PrefillRow, sequences)
            if not self.scheduler.waiting:
                self._take_draws()
        elif self._draws is not None:
            self._take_draws()
        else:
            self._decode(on_idle)
            self.decode_seconds += perf_counter() - start
            if not self.scheduler.waiting and not any(sequence.remaining for sequence in self.scheduler.running):
                self._encode_ahead()
            return self._ended_turns()
        self.prefill_seconds += perf_counter() - start
        return self._ended_turns()

    def _should_extend(self) -> bool:
        """While observations trickle in, a burst runs between any two extensions, and the next ones gather meanwhile.

        That also spreads the ends of turns, so that some episodes decode while others wait for their environments.
        """
        scheduler = self.scheduler
        return not (self._extended and scheduler.running) or scheduler.observed_tokens >= self.full_extend_tokens

    def _may_prefill(self) -> bool:
        """A prefill replays the experts that its prompts have had, and those of a row under way are not known yet."""
        return self._draws is None or not self.model.spec.experts

    def _ended_turns(self) -> list[Turn]:
        return [self._end_turn(sequence) for sequence in list(self.scheduler.running) if not sequence.remaining]

    def _launch(self, kind: type[Row], sequences: list[Sequence]) -> Row:
        """Returns while the device is still at work, so that the next row can be queued behind this one."""
        with launching(self.model.device):
            row = kind(self.model, self.cache, sequences)
            draws = Draws(self.model, row, self.version)
        self._take_draws()
        self._draws = draws
        return row

    def _take_draws(self) -> None:
        if self._draws is not None:
            self._draws.take(self.stops)
            self._draws = None

    def _decode(self, on_idle: OnIdle) -> None:
        assert self.decoder is not None
        self._extended = False
        running = self.scheduler.running
        burst = _TURN_BURST if any(group.multi_turn for group in self._groups.values()) else self._burst
        if self.overlap:  # an update waits for the burst in which its batch ends
            burst = min(burst, _LATE_BURST)
        steps = self.scheduler.schedule_decode(min(burst, self.decoder.burst))
        for distribution in dict.fromkeys(sequence.group.distribution for sequence in running):
            alike = [sequence for sequence in running if sequence.group.distribution == distribution]
            self.decoder.run(alike, steps, self.version, on_idle)
            self.decode_steps += steps
        # A burst wastes the rows that end inside it, so it grows while none does, and a little as turns prove long.
        least = max(SHORT_BURST, min(_LATE_BURST, (self.decode_steps - self._steps_at_idle) // 8))
        self._burst = max(least, 3 * steps) if all(sequence.remaining for sequence in running) else least

    def _end_turn(self, sequence: Sequence) -> Turn:
        self._shortest_turn = min(self._shortest_turn, len(sequence.ids))
        if sequence.group.multi_turn:
            self.scheduler.pause(sequence)
            if sequence.overran and self.model.spec.delta:  # its state has read what was thrown away
                self.scheduler.preempt(sequence)
        else:
            self.release(sequence.id)
        return sequence.turn()

    def _size_cache(self) -> None:
        """Grow it until it holds every sequence at its longest, or is as large as the budget allows."""
        cache = self.cache
        per_page = cache.page_bytes
        per_slot = slot_bytes(self.model.spec, self.model.dtype)
        sequences = [sequence for group in self._groups.values() for sequence in group.sequences.values()]
        expected = max(len(sequences), self.overlap.sequences if self.overlap else 0)
        slots = min(self.max_batch, expected, max(1, self.budget // 2 // (per_slot or 1)))
        slots = max(slots, cache.slots)
        prompt = max(len(group.prompt) for group in self._groups.values())
        longest = max(len(sequence) + sequence.remaining for sequence in sequences)
        needed = (pages_for(prompt) + pages_for(longest)) * per_page + slots * per_slot
        if needed > self.budget:
            raise UserError(
                f"A prompt of {prompt} tokens and a completion of {longest} need {needed / GIB:.3g} GiB of cache, and "
                f"there is {self.budget / GIB:.3g}. Raise rollout.cache_gib, or lower rollout.max_new_tokens."
            )
        most = (self.budget - slots * per_slot) // per_page
        pages = min(most, min(slots, len(self._groups)) * pages_for(prompt) + slots * pages_for(longest))
        self._sized = True
        gradual = self.overlap or (self.lent_budget and not self.lends)
        if gradual and pages > cache.pages:  # the update can use what is not needed yet
            pages = min(pages, self._pages_for_now(sequences))
            self._sized = False
        if pages > cache.pages or slots > cache.slots:
            with self.overlap.updating if self.overlap else nullcontext():
                # With room to spare, so that this stays rare.
                self._resize(min(most, max(pages, cache.pages) * 5 // 4) if cache.pages else pages, slots)
        span = pages_for(max(prompt, longest + GPU_BURST))
        if self.decoder is None or self.decoder.span < span:
            self.decoder = Decoder(self.decode_model, cache, 2 * span, self.stops)

    def _pages_for_now(self, sequences: list[Sequence]) -> int:
        """Enough for the next burst. Several batches take so much that doubling would leave the update too little."""
        ahead, factor = (HEADROOM, 1) if self.overlap else (GPU_BURST, 2)
        soon = sum(pages_for(len(group.prompt)) for group in self._groups.values())
        soon += sum(pages_for(len(sequence) + min(sequence.remaining, ahead)) for sequence in sequences)
        return factor * soon if soon > self.cache.pages else self.cache.pages

    def _resize(self, pages: int, slots: int) -> None:
        self.decoder = None  # its graphs point into the old tensors
        if pages < self.cache.pages:  # the new slots take their memory
            self._draws = None  # they are drawn again
            self.scheduler.preempt_all()
        if self.lends and self.lender is not None:
            self.lender.release_grads()
        self.cache.resize(pages, slots)
