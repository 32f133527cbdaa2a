"""Run a command, and end its process group when it exits or when stdin closes, as it does when the parent dies."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

_PR_SET_PDEATHSIG = 1


def end_with_the_watchdog() -> None:
    """Ray kills a dead worker's children outright, which would leave the command behind."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


if __name__ == "__main__":
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, preexec_fn=end_with_the_watchdog)

    def stop_when_orphaned() -> None:
        os.read(0, 1)
        command.terminate()
        threading.Timer(10, command.kill).start()

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    command.wait()
    os.killpg(0, signal.SIGKILL)
