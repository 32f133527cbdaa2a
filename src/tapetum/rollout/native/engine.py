"""Continuous batching inside a memory budget."""

from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter

import torch

from tapetum.device import GIB
from tapetum.errors import UserError
from tapetum.model.decoder import Model
from tapetum.rollout import Engine, Meanwhile, Request, Sampling, nothing
from tapetum.rollout.native.cache import Cache, page_bytes, pages_for, slot_bytes
from tapetum.rollout.native.decode import GPU_BURST, Decoder
from tapetum.rollout.native.jobs import Job, Sample
from tapetum.rollout.native.prefill import prefill
from tapetum.types import Group

_PREFILL_TOKENS = {"cuda": 16384, "other": 2048}
_SHORT_BURST = 16
_HEADROOM = 256  # tokens that every running completion can still grow by when another is let in


class NativeEngine(Engine):
    """Reads the model's tensors in place, so an update costs no copy and the CUDA graphs see it."""

    def __init__(self, model: Model, stops: frozenset[int], budget: int, max_batch: int) -> None:
        self.model, self.stops, self.budget, self.max_batch = model, stops, budget, max_batch
        self.version = 0
        self.prefill_seconds = self.decode_seconds = 0.0
        self.decode_steps = self.parkings = 0
        self._decoder: Decoder | None = None
        self._shortest = 0  # completion of the last batch

    def refresh(self, version: int) -> None:
        self.version = version

    @torch.no_grad()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, meanwhile: Meanwhile = nothing
    ) -> Iterator[tuple[int, Group]]:
        waiting = deque(Job(index, request, sampling) for index, request in enumerate(requests))
        if not waiting:
            return
        decoder = self._fit(waiting)
        cache, active = decoder.cache, list[Job]()
        cache.clear()
        burst, self._shortest = max(_SHORT_BURST, self._shortest), sampling.max_new_tokens
        while waiting or active:
            start = perf_counter()
            if admitted := self._admit(waiting, active, cache):
                prefill(self.model, cache, admitted, sampling, self.stops)
                active += admitted
                self.prefill_seconds += perf_counter() - start
            else:
                steps = self._make_room(waiting, active, cache, min(burst, decoder.burst))
                decoder.run(active, steps, sampling, self.stops, meanwhile)
                self.decode_seconds += perf_counter() - start
                self.decode_steps += steps
                # A burst wastes the rows that end inside it, so it grows only while none does.
                burst = _SHORT_BURST if any(s.done for job in active for s in job.running) else 3 * steps
            for job in list(active):
                for sample in [sample for sample in job.running if sample.done]:
                    self._shortest = min(self._shortest, len(sample.ids))
                    _stop(job, sample, active, waiting, cache)
                if not job.running and not job.parked:
                    yield job.index, job.group(self.version)

    def _fit(self, jobs: Sequence[Job]) -> Decoder:
        """A cache that holds all of these jobs at their longest, or else the largest that the budget allows."""
        spec, dtype = self.model.spec, self.model.dtype
        per_page, per_slot = page_bytes(spec, dtype), slot_bytes(spec, dtype)
        slots = min(self.max_batch, sum(len(job.samples) for job in jobs), max(1, self.budget // 2 // (per_slot or 1)))
        old = self._decoder
        slots = max(slots, old.cache.slots if old else 0)
        prompt, limit = max(len(job.prompt) for job in jobs), max(s.limit for job in jobs for s in job.samples)
        least = pages_for(prompt) + pages_for(limit)
        if (needed := least * per_page + slots * per_slot) > self.budget:
            raise UserError(
                f"A prompt of {prompt} tokens and a completion of {limit} need {needed / GIB:.3g} GiB of cache, and "
                f"there is {self.budget / GIB:.3g}. Raise rollout.cache_gib, or lower rollout.max_new_tokens."
            )
        most = (self.budget - slots * per_slot) // per_page
        pages = min(most, min(slots, len(jobs)) * pages_for(prompt) + slots * pages_for(limit))
        span = pages_for(max(prompt, limit + GPU_BURST))
        if old:
            if old.cache.pages >= pages and old.cache.slots >= slots and old.pages >= span:
                return old
            pages, span = min(most, max(pages, old.cache.pages) * 5 // 4), max(span, old.pages // 2)
        self._decoder = old = None  # freed before its successor is allocated
        self._decoder = Decoder(self.model, Cache(spec, pages, slots, dtype, self.model.device), 2 * span)
        return self._decoder

    def _admit(self, waiting: deque[Job], active: list[Job], cache: Cache) -> list[Job]:
        """The next jobs that fit, up to one prefill's worth. On an idle engine, a part of a group will do."""
        if not waiting:
            return []
        free = len(cache.free_pages) - sum(_pages_wanted(s, _HEADROOM) for job in active for s in job.running)
        room, admitted = _PREFILL_TOKENS["cuda" if self.model.device.type == "cuda" else "other"], list[Job]()
        while waiting:
            job, idle = waiting[0], not active and not admitted
            free -= pages_for(len(job.prompt))
            room -= len(job.prompt)
            chosen: list[Sample] = []
            for sample in job.parked[: len(cache.free_slots)]:
                free -= _pages_wanted(sample, _HEADROOM)
                room -= len(sample.ids)
                if free >= 0:
                    chosen.append(sample)
            if not idle and (len(chosen) < len(job.parked) or (admitted and room < 0)):
                break
            cache.grow(job.pages, len(job.prompt))
            for sample in chosen:
                sample.slot = cache.free_slots.pop()
                cache.grow(sample.pages, len(sample.ids))
            job.running = chosen
            admitted.append(waiting.popleft())
        return admitted

    def _make_room(self, waiting: deque[Job], active: list[Job], cache: Cache, burst: int) -> int:
        """Give every running sample pages for the next burst, parking the newest if there are too few."""
        while sum(_pages_wanted(s, burst) for job in active for s in job.running) > len(cache.free_pages):
            _stop(active[-1], active[-1].running[-1], active, waiting, cache)
            self.parkings += 1
        samples = [sample for job in active for sample in job.running]
        for sample in samples:
            cache.grow(sample.pages, min(len(sample.ids) + burst, sample.limit))
        return min(burst, max(sample.limit - len(sample.ids) for sample in samples))


def _pages_wanted(sample: Sample, more: int) -> int:
    return max(0, pages_for(min(len(sample.ids) + more, sample.limit)) - len(sample.pages))


def _stop(job: Job, sample: Sample, active: list[Job], waiting: deque[Job], cache: Cache) -> None:
    """Take a sample out of the batch. The last one takes its prompt along, back to the queue if work is left."""
    job.running.remove(sample)
    cache.release(sample.pages)
    cache.free_slots.append(sample.slot)
    sample.slot = 0
    if not job.running:
        cache.release(job.pages)
        active.remove(job)
        if job.parked:
            waiting.appendleft(job)
