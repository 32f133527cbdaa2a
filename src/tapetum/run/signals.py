"""Ctrl-C, SIGTERM and SIGHUP stop a run at once, except while the weights and the logs disagree."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PATIENCE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class Signals:
    def __init__(self) -> None:
        self._holds = 0
        self._pending: int | None = None

    def _receive(self, number: int, _: FrameType | None) -> None:
        if not self._holds or (self._pending == number == signal.SIGINT):  # a second Ctrl-C does not wait
            raise Stopped(number)
        self._pending = number

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = list(STOPPING) if threading.current_thread() is threading.main_thread() else []
        if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            numbers.remove(signal.SIGHUP)
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # which alone is ever interrupted
            yield
            return
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
        if not self._holds and (number := self._pending):
            self._pending = None
            raise Stopped(number)


def warn_of_torchruns_patience(save_seconds: float) -> None:
    """torchrun kills its workers soon after it has passed a signal on, and nothing that they do can delay that."""
    if "TORCHELASTIC_RUN_ID" in os.environ and save_seconds > float(os.environ.get(_PATIENCE, 30)):
        logging.getLogger("tapetum").warning(
            "This save took %.0f s, and torchrun would cut one short on a stop. Start it with %s=%.0f.",
            *(save_seconds, _PATIENCE, 3 * save_seconds),
        )
