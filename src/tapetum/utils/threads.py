"""Waiting for work in other threads."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TypeVar

Result = TypeVar("Result")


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
    """For calls that may wait for a dead peer. Raises the first error at once, and says whether all ended in time."""
    done, waiting = wait([_started(action) for action in actions], timeout, FIRST_EXCEPTION)
    for future in done:
        future.result()
    return not waiting


def share_the_cores() -> None:
    """OpenMP's threads spin for milliseconds as they wait for each other, which is ruinous once one has lost its core.

    It has an effect only before torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
