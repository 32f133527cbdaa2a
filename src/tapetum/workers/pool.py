"""Workers that run calls for coroutines: reward functions, environments and image processing."""

import asyncio
import io
import os
import pickle
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import cloudpickle
import psutil

from tapetum.errors import UserError
from tapetum.workers.child import GRACE_SECONDS, python_module, start_child
from tapetum.workers.keeper import end_processes
from tapetum.workers.server import HEADER, tensor_bytes

Service = TypeVar("Service", covariant=True)
Result = TypeVar("Result")
_LOAD_SECONDS = 600  # a user's file may load a model
TRIES = 3  # of work whose machine is lost under it
_SOCKET_BUFFER = 2**21  # so that an image goes in few pieces


class CallFailed(Exception):
    """The function raised, or its worker died."""


class CallTimedOut(CallFailed):
    """The worker has been ended."""


class WorkerLost(CallFailed):
    """The worker's machine has gone, which is no fault of the call."""


class Worker(Protocol[Service]):
    """One copy of a pool's service, which keeps its state between calls."""

    @property
    def alive(self) -> bool: ...

    async def call(self, timeout: float | None, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `function(service, *arguments)` there."""

    async def end(self) -> None:
        """Ends it, and whatever it has started, also during a call."""


class WorkerPool(ABC, Generic[Service]):
    """Up to `size` workers, started as they are needed and used again. One that has died is replaced.

    An implementation says where a worker runs.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = asyncio.Semaphore(size)
        self._idle: list[Worker[Service]] = []

    @abstractmethod
    async def start_worker(self) -> Worker[Service]:
        """Returns once the worker has made its service. Raises `UserError` if it cannot."""

    @abstractmethod
    def close(self) -> None:
        """Ends every worker, and whatever it has started."""

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[Worker[Service]]:
        async with self._free:
            while self._idle and not self._idle[-1].alive:  # its machine has gone since
                self._idle.pop()
            worker = self._idle.pop() if self._idle else await self.start_worker()
            try:
                yield worker
            finally:
                if worker.alive:
                    self._idle.append(worker)

    async def call(self, timeout: float | None, function: Callable[..., Result], *arguments: Any) -> Result:
        for _ in range(TRIES - 1):
            with suppress(WorkerLost):
                async with self.worker() as worker:
                    return await worker.call(timeout, function, *arguments)
        async with self.worker() as worker:
            return await worker.call(timeout, function, *arguments)


def pickled_service(key: str, make_service: Callable[[], Any]) -> bytes:
    try:
        return cloudpickle.dumps(make_service)
    except Exception as error:
        raise UserError(f"{key}: it cannot be sent to another process ({error}). Put it in a file.") from error


class ProcessPool(WorkerPool[Service]):
    """Workers as processes on this machine. `key` is the config key that its errors name.

    With `preload`, the service is made once and the workers are forked from it. A fork cannot follow threads or CUDA.
    """

    def __init__(
        self,
        key: str,
        make_service: Callable[[], Service],
        size: int,
        preload: bool,
        variables: Mapping[str, str] = {},
        pin: bool = False,
    ) -> None:
        super().__init__(size)
        self._key = key
        self._pin = pin
        setup = pickle.dumps((sys.path, pickled_service(key, make_service), preload))
        self._control, theirs = socket.socketpair()
        with theirs:
            command = python_module("tapetum.workers.server", theirs.fileno())
            self._server = start_child(command, {**os.environ, **variables}, pass_fds=[theirs.fileno()])
        self._control.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._control.sendall(len(setup).to_bytes(HEADER) + setup)

    async def start_worker(self) -> Worker[Service]:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                theirs.setblocking(True)
                for end in (ours, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            return await _Process(ours, self._pin).started()
        except (CallFailed, OSError) as error:
            cause = f"cannot start another process ({error!r})" if isinstance(error, OSError) else str(error)
            raise UserError(f"{self._key}: {cause}") from None

    def close(self) -> None:
        self._server.communicate()
        self._control.close()


class Machines(NamedTuple):
    """Where pools keep their workers. By default, that is this machine."""

    pool: Callable[..., WorkerPool[Any]] = ProcessPool  # it takes `ProcessPool`'s arguments
    nodes: int = 1


HERE = Machines()


class _ReplyReader(pickle.Unpickler):
    def __init__(self, message: bytearray, pin: bool) -> None:
        super().__init__(io.BytesIO(message))
        self.pin = pin
        self.tensors: list[Any] = []  # still to be filled

    def find_class(self, module: str, name: str) -> Any:
        return self._empty_tensor if (module, name) == ("torch", "Tensor") else super().find_class(module, name)

    def _empty_tensor(self, shape: tuple[int, ...], dtype: Any) -> Any:
        import torch  # only the workers that process images send tensors

        self.tensors.append(torch.empty(shape, dtype=dtype, pin_memory=self.pin))
        return self.tensors[-1]


class _Process:
    def __init__(self, connection: socket.socket, pin: bool) -> None:
        connection.setblocking(False)
        self.alive = False  # also during a call, which a cancelled one never ends
        self._connection = connection
        self._pin = pin
        self._pid: int | None = None

    async def started(self) -> "_Process":
        self._pid = await self._exchange(None, _LOAD_SECONDS)
        await self._exchange(None, _LOAD_SECONDS)
        return self

    async def call(self, timeout: float | None, function: Callable[..., Result], *arguments: Any) -> Result:
        return await self._exchange(cloudpickle.dumps((function, arguments)), timeout)

    async def _exchange(self, message: bytes | None, timeout: float | None) -> Any:
        self.alive = False
        try:
            if message is not None:
                await asyncio.get_running_loop().sock_sendall(self._connection, len(message).to_bytes(HEADER) + message)
            if not await self._reply_begins(timeout):
                await self.end()
                raise CallTimedOut("loading it timed out" if message is None else "it timed out")
            size = int.from_bytes(await self._fill(bytearray(HEADER)))
            reader = _ReplyReader(await self._fill(bytearray(size)), self._pin)
            worked, result = reader.load()
            if reader.tensors:  # copying an image's pixels would hold up the event loop for milliseconds
                await asyncio.to_thread(self._fill_tensors, reader.tensors)
        except (EOFError, OSError):
            await self.end()
            raise CallFailed("its process died" + (" while loading it" if message is None else "")) from None
        self.alive = True
        if not worked:
            raise CallFailed(result)
        return result

    async def _reply_begins(self, timeout: float | None) -> bool:
        """A reply that came in time counts, also where the event loop was busy until after the timeout."""
        loop = asyncio.get_running_loop()
        readable = loop.create_future()
        loop.add_reader(self._connection, readable.cancel)
        try:
            await asyncio.wait([readable], timeout=timeout)
        finally:
            loop.remove_reader(self._connection)
        return readable.done()

    def _fill_tensors(self, tensors: list[Any]) -> None:
        self._connection.setblocking(True)
        for tensor in tensors:
            rest = memoryview(tensor_bytes(tensor)).cast("B")
            while rest:
                if not (count := self._connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise EOFError
                rest = rest[count:]
        self._connection.setblocking(False)

    async def _fill(self, buffer: bytearray) -> bytearray:
        rest = memoryview(buffer)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._connection, rest)):
                raise EOFError
            rest = rest[count:]
        return buffer

    async def end(self) -> None:
        self.alive = False
        await asyncio.to_thread(self._end)

    def _end(self) -> None:
        """The pool's keeper ends any descendant that this misses."""
        with suppress(psutil.Error):
            if self._pid is not None:
                process = psutil.Process(self._pid)
                end_processes([process, *process.children(recursive=True)], GRACE_SECONDS)
        self._connection.close()

    def __del__(self) -> None:
        self._connection.close()
