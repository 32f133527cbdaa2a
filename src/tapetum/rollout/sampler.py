"""The one loop that steps an engine. Episodes are coroutines beside it, and run whenever it waits for the device."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter

import numpy as np

from tapetum.errors import Diverged
from tapetum.rollout.engine import Engine, Request, SequenceId, Turn
from tapetum.types import Segment
from tapetum.utils.event_loop import EventLoopThread

# Observations are waited for this long before the engine goes on without them. Quick ones then share a prefill, and
# on a CPU they form the same batches every time. A GPU waits only when it has nothing else to do.
_GRACE_SECONDS = {"cpu": 0.25, "gpu": 0.05}


class Sampler:
    """Its methods belong to `thread`, except for those that say otherwise."""

    def __init__(self, engine: Engine, thread: EventLoopThread, on_gpu: bool) -> None:
        self.engine = engine
        self.thread = thread
        self.on_gpu = on_gpu
        self.upcoming: Callable[[], Sequence[Segment]] = list  # the engine may encode their images once it runs dry
        self.decoding = asyncio.Event()  # set before each step that is no prefill
        self._calls: list[tuple[tuple[int, ...], Callable[[], None]]] = []  # for the engine, with their seeds
        self._seeds: dict[SequenceId, tuple[int, ...]] = {}  # of the sequences that may have further turns
        self._turns: dict[SequenceId, asyncio.Future[Turn]] = {}
        self._away: dict[object, float] = {}  # episodes that wait for their environments, and since when
        self._changed = asyncio.Event()
        self._between_steps = asyncio.Lock()
        self._stepping: asyncio.Future[None] | None = None
        self._failure: Exception | None = None

    def generate(self, request: Request) -> list[asyncio.Future[Turn]]:
        """The first turn of each of its sequences."""
        sequences = [SequenceId(request.id, number) for number in range(len(request.max_tokens))]
        if request.multi_turn:
            self._seeds |= {sequence: (*request.seed, sequence.number) for sequence in sequences}
        self._calls.append((request.seed, partial(self.engine.submit, request)))
        return list(map(self._next_turn, sequences))

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> asyncio.Future[Turn]:
        self._calls.append((self._seeds[sequence], partial(self.engine.extend, sequence, observation, max_new_tokens)))
        return self._next_turn(sequence)

    def release(self, sequence: SequenceId) -> None:
        self._calls.append((self._seeds.pop(sequence), partial(self.engine.release, sequence)))
        self._returned(sequence)

    def cut(self, sequence: SequenceId) -> None:
        """Nobody waits for the rest of this turn, of a sequence that may have several."""
        self._calls.append((self._seeds[sequence], partial(self.engine.cut, sequence)))

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """A request is about to come, and is waited for as an observation is."""
        self._away[token := object()] = perf_counter()
        try:
            yield
        finally:
            self._returned(token)

    def refresh(self, version: int) -> None:
        """From the learner's thread: give the engine the new weights, between two of its steps."""
        with self.thread.holding(self._between_steps):
            self.engine.refresh(version)

    def _next_turn(self, sequence: SequenceId) -> asyncio.Future[Turn]:
        self._turns[sequence] = turn = asyncio.get_running_loop().create_future()
        if self._failure is not None:
            self._turns.pop(sequence).set_exception(self._failure)
        self._returned(sequence)
        return turn

    def _returned(self, key: object) -> None:
        self._away.pop(key, None)
        self._changed.set()
        if self._stepping is None:
            self._stepping = asyncio.ensure_future(self._run())

    async def _run(self) -> None:
        """Ends when there is nothing to do. An engine that has failed is not stepped again."""
        while self._calls or self.engine.busy:
            try:
                await self._await_observations()
                async with self._between_steps:
                    await self._step()
            except Exception as error:
                self._failure = error
                while self._turns:
                    with suppress(asyncio.InvalidStateError):  # its episode was cancelled
                        self._turns.popitem()[1].set_exception(error)
                return
        self._stepping = None

    async def _await_observations(self) -> None:
        since = perf_counter()
        while self._away and not (self.on_gpu and self.engine.busy):
            deadline = (
                since + _GRACE_SECONDS["gpu"] if self.on_gpu else max(self._away.values()) + _GRACE_SECONDS["cpu"]
            )
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), deadline - perf_counter())
            except TimeoutError:
                return

    async def _step(self) -> None:
        calls, self._calls = self._calls, []
        for _, call in sorted(calls, key=lambda pair: pair[0]):  # so that timing does not decide their order
            call()
        if not self.engine.prefilling:
            self.decoding.set()
        for turn in await self.engine.step():
            if not (finite := np.isfinite(turn.segment.logprobs)).all():
                raise Diverged(int(turn.segment.versions[~finite][0]))
            if turn.sequence in self._seeds:
                self._away[turn.sequence] = perf_counter()
            with suppress(asyncio.InvalidStateError):
                self._turns.pop(turn.sequence).set_result(turn)
        if not self.engine.busy and not self._calls:
            self.engine.encode_ahead(self.upcoming())
            self.upcoming = list
