"""The trainer's handles on the processes that play episodes."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import cloudpickle

from tapetum.config.schema import Config
from tapetum.envs.session import Setup
from tapetum.errors import UserError
from tapetum.utils.channel import Channel

_LOAD_SECONDS = 600  # a file may load a model
_CLOSE_SECONDS = 5


class EpisodeFailed(Exception):
    """Its environment raised, hung, died or broke the contract."""


class EnvironmentProcess:
    """Plays one episode at a time."""

    def __init__(self, channel: Channel, pid: int, timeout: float) -> None:
        self._channel = channel
        self._pid = pid
        self._timeout = timeout
        self.alive = True

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        try:
            self._channel.send(cloudpickle.dumps((method, arguments)))
            if not self._channel.poll(timeout or self._timeout):
                self.stop()
                raise EpisodeFailed(f"{method} gave no result within rollout.env_timeout={self._timeout:g} s")
            worked, result = pickle.loads(self._channel.receive())
        except (EOFError, OSError):
            self.stop()
            raise EpisodeFailed(f"its process died in {method}") from None
        if not worked:
            raise EpisodeFailed(result)
        return result

    def signal(self, number: int) -> bool:
        """To it and whatever it has started. Says whether any of them is left."""
        try:
            os.killpg(self._pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def stop(self, deadline: float | None = None) -> None:
        """It gets a few seconds to close its environment."""
        if self.alive:
            self.alive = False
            deadline = deadline or time.monotonic() + _CLOSE_SECONDS
            self.signal(signal.SIGTERM)
            while self._exists() and time.monotonic() < deadline:
                time.sleep(0.005)
            self.signal(signal.SIGKILL)

    def _exists(self) -> bool:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(self._pid, 0)
            return True
        return False


def _require_code(key: str, code: Any, built_in: bool) -> None:
    if isinstance(code, str) and not built_in:
        file = code.rpartition(":")[0]
        if not file.endswith(".py"):
            known = "gymnasium:ID" if key == "environment" else "zoom"
            raise UserError(f"{key}: {code} is neither file.py:name nor built in ({known})")
        if not Path(file).is_file():
            raise UserError(f"{key}: there is no file {file}")


class EnvironmentPool:
    """One process loads the user's code, and forks the others as they are needed. They are used again."""

    def __init__(self, config: Config, boxes_in_pixels: bool) -> None:
        self._key = "tools" if config.environment is None else "environment"
        self._timeout = config.rollout.env_timeout
        _require_code("environment", config.environment, str(config.environment).startswith("gymnasium:"))
        for tool in config.tools:
            _require_code("tools", tool.function, tool.function == "zoom")
        tools = [(tool.function, tool.kwargs) for tool in config.tools]
        setup = Setup(
            config.environment, config.environment_kwargs, tools, boxes_in_pixels, config.data.max_image_pixels
        )
        try:
            pickled = cloudpickle.dumps(setup)
        except Exception as error:
            raise UserError(
                f"{self._key}: it cannot be sent to another process ({error}). Put it in a file."
            ) from error
        self._connection, theirs = Pipe()
        command = [sys.executable, "-Pu", "-m", "tapetum.envs.worker", str(theirs.fileno())]
        # A fork cannot follow a library's threads, and there are enough processes to fill the cores.
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._parent = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            env=environment,
        )
        theirs.close()
        self._connection.send((sys.path, pickled, self._timeout))
        self._schemas: list[dict[str, Any]] | None = None
        self._processes: set[EnvironmentProcess] = set()
        self._idle: list[EnvironmentProcess] = []
        self._lock = threading.Lock()

    def tool_schemas(self) -> list[dict[str, Any]]:
        """Waits until the code is loaded, and raises what went wrong. Call it before the first `acquire`."""
        if self._schemas is None:
            try:
                reply = self._connection.recv() if self._connection.poll(_LOAD_SECONDS) else "loading it timed out"
                if isinstance(reply, str):
                    raise EpisodeFailed(reply)
                process = self.acquire()
                self._schemas = reply + process.call("describe_methods", timeout=_LOAD_SECONDS)
                self.release(process)
            except (EpisodeFailed, EOFError, OSError) as error:
                raise UserError(f"{self._key}: {str(error) or 'its process died while loading it'}") from None
        return self._schemas

    def acquire(self) -> EnvironmentProcess:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            try:
                ours, theirs = socket.socketpair()
                with theirs:
                    send_handle(self._connection, theirs.fileno(), self._parent.pid)
                process = EnvironmentProcess(Channel(ours), self._connection.recv(), self._timeout)
            except (EOFError, OSError) as error:
                raise UserError(
                    f"{self._key}: cannot start another process ({error!r}). Lower rollout.env_workers."
                ) from None
            self._processes.add(process)
            return process

    def release(self, process: EnvironmentProcess) -> None:
        with self._lock:
            if process.alive:
                self._idle.append(process)
            else:
                self._processes.discard(process)

    def close(self) -> None:
        with self._lock:
            self._connection.close()
            processes = list(self._processes)
            self._idle.clear()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for process in processes:
            if process.alive:
                process.signal(signal.SIGTERM)
        for process in processes:
            process.stop(deadline)
        self._parent.kill()
        self._parent.wait()
