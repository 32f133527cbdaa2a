"""The trainer's handle on one reward process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from tapetum.errors import UserError
from tapetum.rewards.conventions import Signature, Verdict

_LOAD_SECONDS = 600  # a reward file may load a model


class RewardProcess:
    """Started with `subprocess`, since `multiprocessing` would run the user's script again."""

    def __init__(self, terms: bytes, timeout: float) -> None:
        self._terms = terms
        self._timeout = timeout
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._signatures: list[Signature] | None = None
        command = [sys.executable, "-Pu", "-m", "tapetum.rewards.worker", str(theirs.fileno())]
        # Its own session keeps Ctrl-C away from it. What it prints is unbuffered, and apart from a command's results.
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True
        )
        theirs.close()
        self._connection.send((sys.path, self._terms, self._timeout))

    def signatures(self) -> list[Signature]:
        """Waits until the functions are loaded."""
        if self._signatures is None:
            try:
                reply = self._connection.recv() if self._connection.poll(_LOAD_SECONDS) else "loading it timed out"
            except (EOFError, OSError):
                reply = "its process died while loading it"
            if isinstance(reply, str):
                raise UserError(f"reward: {reply}")
            self._signatures = reply
        return self._signatures

    def call(self, term: int, calls: list[dict[str, Any]], count: int) -> list[Verdict]:
        self.signatures()
        try:
            self._connection.send((term, calls, count))
            if self._connection.poll(self._timeout):
                return self._connection.recv()
            error = f"no result within scoring.timeout={self._timeout:g} s"
        except (EOFError, OSError):
            error = "its process died"
        self._kill()
        self._connection.close()
        if not self._closed:
            self._start()
        return [Verdict(error=error)] * count

    def _kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever it started
            self._process.wait()

    def close(self) -> None:
        self._closed = True
        self._kill()
