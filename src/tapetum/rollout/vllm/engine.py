"""The vLLM engine: requests over several servers, with faults retried."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from tapetum.rollout.engine import POLL_SECONDS, Engine, Request, SequenceId, Turn
from tapetum.rollout.vllm.pool import ServerLost
from tapetum.rollout.vllm.server import Fault, Refused, Server
from tapetum.rollout.vllm.transport import on_each
from tapetum.rollout.vllm.weights import ServedWeights
from tapetum.types import Routes, Segment

log = logging.getLogger("tapetum")
Result = TypeVar("Result")
_MOST_IN_FLIGHT = 256  # calls to one server


class _Call(NamedTuple):
    """One HTTP request: a group's first turns, or one sequence's next. Its prompt holds all that came before."""

    request: Request
    sequences: list[SequenceId]
    first_prompt: int  # the length of their first call's

    def own(self, turn: Turn, sequence: SequenceId) -> Turn:
        """As a turn of that sequence, and not of this call."""
        routes = turn.routes and Routes(*np.split(np.concatenate(turn.routes), [self.first_prompt]))
        return turn._replace(sequence=sequence, routes=routes)


class VllmEngine(Engine):
    """A server keeps nothing for a sequence that waits, but its prefix cache spares most of the next prefill."""

    def __init__(self, weights: ServedWeights) -> None:
        self.weights = weights
        self.pool = weights.pool
        self.settings = self.pool.config.rollout.vllm
        self._threads = ThreadPoolExecutor(_MOST_IN_FLIGHT * len(self.pool.servers), "tapetum-vllm")
        self._waiting: deque[_Call] = deque()
        self._in_flight: dict[asyncio.Future[list[Turn]], tuple[_Call, Server]] = {}
        self._paused: dict[SequenceId, tuple[_Call, Segment]] = {}  # the last call, and what it sampled

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._in_flight)

    def submit(self, request: Request) -> None:
        sequences = [SequenceId(request.id, number) for number in range(len(request.max_tokens))]
        self._waiting.append(_Call(request, sequences, len(request.prompt)))

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        last, sampled = self._paused.pop(sequence)
        prompt = Segment.join([last.request.prompt, sampled, observation])
        request = replace(last.request, prompt=prompt, limits=[max_new_tokens])
        self._waiting.append(_Call(request, [sequence], last.first_prompt))

    def release(self, sequence: SequenceId) -> None:
        del self._paused[sequence]

    async def step(self) -> list[Turn]:
        self._dispatch()
        if not self._in_flight:
            return []
        turns = []
        for future in (await asyncio.wait(self._in_flight, timeout=POLL_SECONDS, return_when=FIRST_COMPLETED))[0]:
            call, _ = self._in_flight.pop(future)
            for sequence, turn in zip(call.sequences, future.result(), strict=True):
                turns.append(call.own(turn, sequence))
                if call.request.multi_turn:
                    self._paused[sequence] = call, turn.segment
        return turns

    def _dispatch(self) -> None:
        """A server gets no more sequences than it can run at once, so the quicker ones take more."""
        if self.pool.closed.is_set():
            raise CancelledError
        calls = Counter[Server]()
        sequences = Counter[Server]()
        for call, server in self._in_flight.values():
            calls[server] += 1
            sequences[server] += len(call.sequences)

        def has_room(server: Server, call: _Call) -> bool:
            room = server.setting("scheduler_config.max_num_seqs") - sequences[server]
            return not calls[server] or (len(call.sequences) <= room and calls[server] < _MOST_IN_FLIGHT)

        while self._waiting and (free := [s for s in self.pool.servers if has_room(s, self._waiting[0])]):
            server = min(free, key=lambda server: sequences[server])
            call = self._waiting.popleft()
            sample = partial(self.weights.sample, server, call.request)
            future = asyncio.wrap_future(self._threads.submit(self._retried, server, sample))
            self._in_flight[future] = call, server
            calls[server] += 1
            sequences[server] += len(call.sequences)

    def _retried(self, server: Server, action: Callable[[], Result], fault: Fault | None = None) -> Result:
        attempts = self.settings.retries + 1 if fault is None else self.settings.retries
        for _ in range(attempts):
            if self.pool.closed.is_set():
                raise CancelledError
            try:
                if fault is not None:
                    log.warning("The vLLM server at %s failed, and will be tried again: %s", server.url, fault)
                    self.pool.revive(server)
                    self.weights.catch_up(server)
                return action()
            except Fault as error:
                fault = error
        raise ServerLost(
            f"The vLLM server at {server.url} still fails after rollout.vllm.retries={self.settings.retries}: {fault}"
            + self.pool.last_words(server)
        )

    @contextmanager
    def during_update(self) -> Iterator[None]:
        with self.weights.lock:
            if self.pool.sleeps:
                on_each(self.pool.servers, self.pool.put_to_sleep)
            yield

    def refresh(self, version: int) -> None:
        try:
            with self.weights.lock:
                self.weights.publish(self.pool.servers)
        except Fault as fault:
            for server in self.pool.servers:
                self._retried(server, lambda: None, fault)

    def close(self) -> None:
        if self.pool.closed.is_set():
            return
        self.pool.close()
        for server in self.pool.servers:
            with suppress(Fault, Refused):
                server.call("/abort_requests", {}, timeout=5)
        self._threads.shutdown(wait=False)
        self.weights.close()
