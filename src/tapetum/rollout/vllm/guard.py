"""Run a command, and end its process group when it exits or when stdin closes, as it does when the parent dies."""

import os
import signal
import subprocess
import sys
import threading

if __name__ == "__main__":
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def stop_when_orphaned() -> None:
        os.read(0, 1)
        command.terminate()
        threading.Timer(10, command.kill).start()

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    command.wait()
    os.killpg(0, signal.SIGKILL)
