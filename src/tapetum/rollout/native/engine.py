"""The native engine: a scheduler that decides, and a runner that does it."""

from collections import abc, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch

from tapetum.memory.cache import slot_bytes
from tapetum.model.native.paged import PagedModel
from tapetum.rollout.engine import Request, SequenceId, Turn
from tapetum.rollout.local import LocalEngine
from tapetum.rollout.native.decode import most_steps
from tapetum.rollout.native.runner import Runner
from tapetum.rollout.native.scheduler import Limits, Scheduler
from tapetum.rollout.sequence import Sequence, SequenceGroup
from tapetum.types import Segment

_GPU_EXTEND_TOKENS = 4096


class NativeEngine(LocalEngine):
    """Continuous batching inside the memory plan."""

    model: PagedModel

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.runner = Runner(self.model, self.rollout.precision, self.rollout.speculate)
        self._kept_bytes = self.plan.cache_in_update
        self._new: deque[Request] = deque()
        self._start_cache(self.rollout.precision)

    def _start_cache(self, precision: str | None) -> None:
        model = self.model
        self.runner.start_cache(precision)
        limits = Limits(
            page_bytes=self.runner.cache.page_bytes,
            slot_bytes=slot_bytes(model.spec, model.dtype),
            cache_bytes=self.plan.cache,
            kept_bytes=self._kept_bytes,
            sequences=self.rollout.max_batch,
            prefill_tokens=self.plan.prefill_tokens,
            decode_steps=most_steps(model.device),
            extend_tokens=_GPU_EXTEND_TOKENS if model.device.type == "cuda" else 0,
            overlapped=self.overlapped_batch and (self.rollout.max_staleness + 1) * self.overlapped_batch + 1,
        )
        self.scheduler = Scheduler(limits)

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._new and not self.scheduler.groups)

    @property
    def prefilling(self) -> bool:
        return self.runner.draws is not None or self.scheduler.prefill_is_due()

    def submit(self, request: Request) -> None:
        self._new.append(replace(request, prompt=self.model.positioned(request.prompt)))
        self._admit()

    def _admit(self) -> None:
        """A request in another precision waits until the cache is empty, since that has to be made anew."""
        while self._new:
            precision = None if self._new[0].params.exact else self.rollout.precision
            if precision != self.runner.precision:
                if self.scheduler.groups:
                    return
                self._start_cache(precision)
            group = SequenceGroup(self._new.popleft(), self.detokenize)
            self._prepare_drafts(group)
            self.scheduler.add(group)

    def _prepare_drafts(self, group: SequenceGroup) -> None:
        """Drafts change rounding. So that a resumed run repeats to the bit, a CPU keeps none from an earlier batch."""
        if (drafter := self.runner.drafter) is not None:
            if self.model.device.type != "cuda" and not self.scheduler.groups:
                drafter.forget()
            drafter.note_prompt(group)

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        found = self._between_turns(sequence)
        found.observe(self.model.positioned(observation), max_new_tokens)
        if self.runner.drafter is not None:
            self.runner.drafter.note_observation(found)
        self.scheduler.resume(found)

    def release(self, sequence: SequenceId) -> None:
        self.scheduler.remove(self._between_turns(sequence))

    def _sequence(self, sequence: SequenceId) -> Sequence | None:
        group = self.scheduler.groups.get(sequence.request)
        return None if group is None else group.sequences.get(sequence.number)

    def _between_turns(self, sequence: SequenceId) -> Sequence:
        found = self._sequence(sequence)
        assert found is not None and not found.remaining, "its turn has not ended"
        return found

    async def step(self) -> list[Turn]:
        """One prefill, or else some steps of decoding."""
        self._admit()
        scheduler, runner = self.scheduler, self.runner
        if not scheduler.busy:
            return []
        if self._has_stragglers_only(len(scheduler.sequences)) or not self._size_cache():
            await self._let_update_go_on()
            return []
        start = perf_counter()
        # A prefill replays the experts that its prompts have had, and those of a row under way are not known yet.
        may_prefill = runner.draws is None or not self.model.spec.experts
        if sequences := scheduler.schedule_extend():
            await runner.extend(sequences, self.version, self.stops)
        elif may_prefill and (sequences := scheduler.schedule_prefill()):
            await runner.prefill(sequences, self.version, self.stops)
            if not scheduler.waiting:
                await runner.take_draws(self.stops)
        elif runner.draws is not None:
            await runner.take_draws(self.stops)
        else:
            width = 1 if runner.drafter is None else runner.drafter.width(scheduler.running)
            steps = scheduler.schedule_decode(width)
            await runner.decode(scheduler.running, steps, width, self.version, self.stops)
            scheduler.note_decoded(-(-steps // width))
            self.decode_steps += steps
            self.decode_seconds += perf_counter() - start
            return self._ended_turns()
        self.prefill_seconds += perf_counter() - start
        return self._ended_turns()

    def tokens_per_pass(self) -> float:
        runner = self.runner
        rate = runner.tokens / runner.passes if runner.passes else 1.0
        runner.tokens = runner.passes = 0
        return rate

    def _ended_turns(self) -> list[Turn]:
        ended = [sequence for sequence in self.scheduler.running if not sequence.remaining]
        for sequence in ended:
            self.scheduler.end_turn(sequence)
        return [sequence.turn() for sequence in ended]

    def _size_cache(self) -> bool:
        """False if it has to grow while an update is under way."""
        pages, slots = self.scheduler.size_wanted()
        if (pages, slots) == (self.scheduler.pages, self.scheduler.slots):
            return True
        if not self._updating.acquire(blocking=False):
            return False
        try:
            if pages < self.scheduler.pages:  # every sequence is preempted, and draws again
                self.runner.draws = None
            self.scheduler.resize(pages, slots)
            self.runner.resize(pages, slots)
        finally:
            self._updating.release()
        return True

    def encode_ahead(self, prompts: abc.Sequence[Segment]) -> None:
        """One prefill's worth, which keeps a GPU busy while the host collects the rewards."""
        if self.model.features is not None and self._kept_bytes:
            ends = accumulate(map(len, prompts))
            first = [prompt for prompt, end in zip(prompts, ends, strict=True) if end <= self.plan.prefill_tokens]
            with torch.no_grad():
                self.model.features.encode_ahead([item for prompt in first for item in prompt.media])

    def refresh(self, version: int) -> None:
        super().refresh(version)
        self.runner.weights_changed()
        if self.overlapped_batch:
            self.scheduler.expect_requests()

    @contextmanager
    def during_update(self) -> Iterator[None]:
        """A cache that has outgrown what may stay is given up. From then on, it is made at its full size each time."""
        with super().during_update():
            gives_up = self.scheduler.cache_bytes > self._kept_bytes and not self.scheduler.groups
            if gives_up:
                self._kept_bytes = 0
                self._start_cache(self.runner.precision)
                torch.cuda.empty_cache()  # so that neither phase finds the memory cut into the other's sizes
            yield
            if gives_up:
                torch.cuda.empty_cache()
