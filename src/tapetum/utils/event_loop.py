"""An event loop on a thread of its own, for code in other threads to run coroutines on."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


class EventLoopThread:
    def __init__(self, name: str = "tapetum-sampler") -> None:
        self._loop = asyncio.new_event_loop()
        # One cause often fails many futures. It is raised from the first, and asyncio would print it for the others.
        self._loop.set_exception_handler(lambda _, context: logging.getLogger("tapetum").debug("%s", context))
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return self.start(coroutine).result()

    def call(self, function: Callable[[], object]) -> None:
        """Has the thread call it, and does not wait."""
        self._loop.call_soon_threadsafe(function)

    @contextmanager
    def holding(self, lock: asyncio.Lock) -> Iterator[None]:
        """Holds one of the loop's locks from another thread."""
        self.run(lock.acquire())
        try:
            yield
        finally:
            self.call(lock.release)

    def cancel_all(self) -> None:
        """Returns once every coroutine has unwound."""
        self.run(cancel_others())

    def close(self) -> None:
        if not self._loop.is_closed():
            self.cancel_all()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def cancel_others() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def gather(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Their results, in order. The first error cancels the others, and is raised as itself."""
    tasks = list(map(asyncio.ensure_future, coroutines))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        raise


async def in_order(coroutines: Iterable[Coroutine[Any, Any, Result]], ahead: int) -> AsyncIterator[Result]:
    """Yields their results, with at most `ahead` of them started before they are wanted."""
    started: deque[asyncio.Future[Result]] = deque()
    try:
        for coroutine in coroutines:
            started.append(asyncio.ensure_future(coroutine))
            if len(started) > ahead:
                yield await started.popleft()
        while started:
            yield await started.popleft()
    finally:
        for task in started:
            task.cancel()
