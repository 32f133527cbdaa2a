"""Runs the command in `TAPETUM_COMMAND`, and ends all that it has started when it exits or when stdin closes.

Its parent holds the other end of stdin, so nothing outlives a parent that was killed. It imports nothing of ours.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def end_processes(processes: list[psutil.Process], seconds: float) -> None:
    """Asks them to end, and kills those that have not within that time."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    for process in processes:
        with suppress(psutil.Error):
            while time.monotonic() < deadline and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
            process.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def _keep(command: list[str], seconds: float) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a process whose own parent has died stays among our descendants
    # Ray kills a dead worker's children outright, which would leave the command behind.
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, close_fds=False, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    )
    os.closerange(3, 2**12)  # what was passed on is the command's alone, so that its end shows

    def end_all() -> None:
        end_processes(psutil.Process().children(recursive=True), seconds)
        end_processes(psutil.Process().children(recursive=True), 0)  # any that they started meanwhile

    threading.Thread(target=lambda: (os.read(0, 1), end_all()), daemon=True).start()  # type: ignore[func-returns-value]
    while (ended := os.wait())[0] != child.pid:
        pass
    end_all()
    os._exit(abs(os.waitstatus_to_exitcode(ended[1])))


if __name__ == "__main__":
    _keep(*json.loads(os.environ.pop("TAPETUM_COMMAND")))
