"""The native engines of all ranks as one. Each runs at its own pace, and turns travel as they end."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from tapetum.errors import UserError
from tapetum.launch.pixels import PixelStore, lacks_pixels
from tapetum.launch.rpc import explained
from tapetum.rollout.engine import POLL_SECONDS, Engine, Request, SequenceId, Turn
from tapetum.types import Segment
from tapetum.utils.event_loop import gather

Call = tuple[str, tuple[Any, ...]]  # a method of `Engine`, and its arguments
_GRACE = 30.0  # seconds for a rank to end its step


def _receive(source: int, group: Any) -> Any:
    message: list[Any] = [None]
    dist.recv_object_list(message, source, group)
    return message[0]


async def _with_pixels(requests: list[Request], pixels: PixelStore) -> list[Request]:
    prompts = await gather(pixels.restored(request.prompt) for request in requests)
    return [replace(request, prompt=prompt) for request, prompt in zip(requests, prompts, strict=True)]


async def serve_engine(engine: Engine, pixels: PixelStore, group: Any, between_steps: asyncio.Lock) -> None:
    """On any other rank: take the first rank's calls, make one step, and answer."""
    while (calls := await asyncio.to_thread(_receive, 0, group)) is not None:
        try:
            requests = [arguments[0] for method, arguments in calls if method == "submit"]
            restored = iter(await _with_pixels(requests, pixels))
            async with between_steps:
                for method, arguments in calls:
                    if method == "submit":
                        engine.submit(next(restored))
                    else:
                        getattr(engine, method)(*arguments)
                answer: tuple[list[Turn] | UserError, bool] = await engine.step(), engine.busy
        except UserError as error:
            answer = error, False
        await asyncio.to_thread(dist.send_object_list, [answer], 0, group)


class _RemoteEngine(threading.Thread):
    """Keeps one other rank stepping for as long as it has work. None in its `inbox` dismisses it."""

    def __init__(self, rank: int, group: Any, results: "queue.SimpleQueue[list[Turn] | BaseException]") -> None:
        super().__init__(name=f"tapetum-rank-{rank}", daemon=True)
        self.rank = rank
        self.group = group
        self.results = results
        self.inbox: queue.SimpleQueue[list[Call] | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        busy = False
        try:
            while True:
                calls = [] if busy and self.inbox.empty() else self.inbox.get()
                dist.send_object_list([calls], self.rank, self.group)
                if calls is None:
                    return
                turns, busy = _receive(self.rank, self.group)
                if turns:
                    self.results.put(turns)
        except RuntimeError as error:
            self.results.put(explained(error))


class DistributedEngine(Engine):
    """On the first rank. Groups go to the ranks in turn. `refresh_all` has every rank take the new weights."""

    def __init__(self, local: Engine, refresh_all: Callable[[int], None], pixels: PixelStore, group: Any) -> None:
        self.local = local
        self._pixels = pixels
        self._awaiting_pixels: list[Request] = []
        self._refresh_all = refresh_all
        self._results: queue.SimpleQueue[list[Turn] | BaseException] = queue.SimpleQueue()
        self._remotes = {rank: _RemoteEngine(rank, group, self._results) for rank in range(1, group.size())}
        self._unsent: dict[int, list[Call]] = {}
        self._ranks: dict[SequenceId, int] = {}  # of the sequences that have several turns
        self._next_rank = 0
        self._unanswered = 0

    @property
    def busy(self) -> bool:
        return self._unanswered > 0

    @property
    def prefilling(self) -> bool:
        return self.local.prefilling

    def submit(self, request: Request) -> None:
        rank = self._next_rank if self.busy else 0
        self._next_rank = (rank + 1) % (len(self._remotes) + 1)
        self._unanswered += len(request.max_tokens)
        if request.multi_turn:
            self._ranks |= {SequenceId(request.id, number): rank for number in range(len(request.max_tokens))}
        if rank and request.prompt.origin is not None:
            request = replace(request, prompt=request.prompt.without_pixels())
        if not rank and lacks_pixels(request.prompt):
            self._awaiting_pixels.append(request)
        else:
            self._call(rank, "submit", request)

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        self._unanswered += 1
        self._call(self._ranks[sequence], "extend", sequence, observation, max_new_tokens)

    def release(self, sequence: SequenceId) -> None:
        self._call(self._ranks.pop(sequence), "release", sequence)

    def drawn(self, sequence: SequenceId) -> Sequence[int]:
        return self.local.drawn(sequence)

    def cut(self, sequence: SequenceId) -> None:
        self._call(self._ranks[sequence], "cut", sequence)

    def _call(self, rank: int, method: str, *arguments: Any) -> None:
        """Calls to another rank wait for the next step, so that it batches them the same way in every run."""
        if rank:
            self._unsent.setdefault(rank, []).append((method, arguments))
        else:
            getattr(self.local, method)(*arguments)

    async def step(self) -> list[Turn]:
        while self._unsent:
            rank, calls = self._unsent.popitem()
            self._remotes[rank].inbox.put(calls)
        requests, self._awaiting_pixels = self._awaiting_pixels, []
        for request in await _with_pixels(requests, self._pixels):
            self.local.submit(request)
        if self.busy and not self.local.busy and self._results.empty():
            await asyncio.sleep(POLL_SECONDS / 10)
        turns = await self.local.step() if self.local.busy else []
        while not self._results.empty():
            if isinstance(result := self._results.get(), BaseException):
                raise result
            turns += result
        self._unanswered -= len(turns)
        return turns

    def tokens_per_pass(self) -> float | None:
        return self.local.tokens_per_pass()

    def refresh(self, version: int) -> None:
        self._refresh_all(version)

    def close(self) -> None:
        for remote in self._remotes.values():
            remote.inbox.put(None)
        for remote in self._remotes.values():
            remote.join(_GRACE)
