"""Calls that may never return, because they wait for a peer that has died."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait


def _started(action: Callable[[], object]) -> Future[object]:
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(actions: Sequence[Callable[[], object]], timeout: float | None) -> bool:
    """Run each in a daemon thread, and raise the first error at once. Says whether all of them ended in time."""
    done, waiting = wait([_started(action) for action in actions], timeout, FIRST_EXCEPTION)
    for future in done:
        future.result()
    return not waiting
