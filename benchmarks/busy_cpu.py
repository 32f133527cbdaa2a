"""The demo's step on an idle machine, and beside one busy process.

python -m benchmarks.busy_cpu
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tapetum.run.folder import read_lines


def step_seconds():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tapetum", "demo", "steps=6", "data.eval=null", f"output={folder}/run"]
        subprocess.run(command, check=True, capture_output=True)
        return median(line["step_seconds"] for line in read_lines(Path(folder, "run/metrics.jsonl"))[1:])


def main():
    idle = step_seconds()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            busy = step_seconds()
        finally:
            other.kill()
    print(f"{idle:.2f} s idle, {busy:.2f} s beside a busy process: {busy / idle:.1f} times as long")


if __name__ == "__main__":
    main()
