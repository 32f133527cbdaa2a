"""The one way to start a process."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

from tapetum.workers import keeper

GRACE_SECONDS = 5.0  # between asking a process to end and killing it


def start_child(
    command: Sequence[str],
    environment: Mapping[str, str],
    output: int | IO[bytes] = 2,
    pass_fds: Sequence[int] = (),
    grace: float = GRACE_SECONDS,
) -> "subprocess.Popen[bytes]":
    """Starts a command under a keeper. It and all its descendants end on `communicate()`, or when this process does.

    Its own session keeps Ctrl-C away from it, and what it prints stays apart from a command's results.
    """
    return subprocess.Popen(
        [sys.executable, "-P", keeper.__file__],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=pass_fds,
        start_new_session=True,
        env={**environment, "TAPETUM_COMMAND": json.dumps([command, grace])},
    )


def python_module(name: str, *arguments: object) -> list[str]:
    """The command that runs one of our modules. `multiprocessing` would run the user's script again."""
    return [sys.executable, "-Pum", name, *map(str, arguments)]
