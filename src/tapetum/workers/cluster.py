"""A pool over a Ray cluster. An actor on each node keeps a `ProcessPool`, and passes calls on without reading them."""

import asyncio
import logging
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import cloudpickle
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tapetum.errors import UserError
from tapetum.workers.pool import (
    TRIES,
    CallFailed,
    Machines,
    ProcessPool,
    Result,
    Service,
    Worker,
    WorkerLost,
    WorkerPool,
    pickled_service,
)

log = logging.getLogger("tapetum")
_MOST_CALLS = 100_000  # at once in one actor. Ray's default would queue the 1,001st episode behind the others
_ABOUT_ONE_MACHINE = (
    "CUDA_VISIBLE_DEVICES", "DISPLAY", "HOSTNAME", "LD_", "OMP_", "PYTHON", "RAY_", "SLURM_", "SSH_", "TMPDIR", "XDG_",
)  # fmt: skip


def portable_variables() -> dict[str, str]:
    """Ray's workers do not inherit the driver's environment, which holds such things as tokens and keys."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_ABOUT_ONE_MACHINE)}


def take_variables(variables: Mapping[str, str]) -> None:
    """A node's own settings go before the driver's."""
    os.environ.update({**variables, **os.environ})


def _own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def _nodes() -> dict[str, str]:
    """Each one's address, by its id. As is usual on Ray, a node without CPUs gets no work."""
    found = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    found.sort(key=lambda node: node["NodeID"] != _own_node())
    return {node["NodeID"]: node["NodeManagerAddress"] for node in found}


def cluster_machines() -> Machines:
    return Machines(partial(ClusterPool, portable_variables()), len(_nodes()))


def _make_service(pickled: bytes) -> Any:
    return pickle.loads(pickled)()


def _run(service: Any, message: bytes) -> bytes:
    function, arguments = pickle.loads(message)
    return pickle.dumps(function(service, *arguments))


class _Host:
    """The actor. It returns errors, since Ray would wrap them in a traceback."""

    def __init__(self) -> None:
        self._workers: dict[int, Worker[Any]] = {}
        self._pool: ProcessPool[Any] | None = None

    async def start(self, number: int, setup: "_Setup") -> UserError | None:
        try:
            self._pool = self._pool or setup.open()
            self._workers[number] = await self._pool.start_worker()
        except (UserError, OSError) as error:
            return UserError(str(error))
        return None

    async def call(self, number: int, timeout: float | None, message: bytes) -> tuple[bytes | CallFailed, bool]:
        """Also gives whether the worker lives on."""
        worker = self._workers[number]
        try:
            return await worker.call(timeout, _run, message), True
        except CallFailed as failure:
            if not worker.alive:
                self._workers.pop(number, None)
            return failure, worker.alive

    async def end(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            await worker.end()

    async def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


class _Setup:
    """What a node needs to run workers as this process would."""

    def __init__(self, environment: Mapping[str, str], *arguments: Any) -> None:
        self.environment = environment
        self.folder = os.getcwd()
        self.path = sys.path
        self.arguments = arguments

    def open(self) -> ProcessPool[Any]:
        take_variables(self.environment)
        os.chdir(self.folder)
        sys.path += [folder for folder in self.path if folder not in sys.path]
        return ProcessPool(*self.arguments)


class _Node:
    def __init__(self, node: str, address: str) -> None:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        self.actor = (
            ray.remote(_Host).options(num_cpus=0, max_concurrency=_MOST_CALLS, scheduling_strategy=there).remote()
        )
        self.address = address
        self.workers = 0
        self.lost = False

    async def ask(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self.actor, method).remote(*arguments)
        except ray.exceptions.RayError as error:
            if not self.lost:
                log.warning("The workers on %s were lost, and their work is done again elsewhere.", self.address)
            self.lost = True
            raise WorkerLost(f"the workers on {self.address} were lost ({type(error).__name__})") from None


class _RemoteWorker:
    def __init__(self, node: _Node, number: int) -> None:
        self._node = node
        self._number = number
        self._ended = False

    @property
    def alive(self) -> bool:
        return not self._ended and not self._node.lost

    async def call(self, timeout: float | None, function: Callable[..., Result], *arguments: Any) -> Result:
        message = cloudpickle.dumps((function, arguments))
        try:
            reply, lives = await self._node.ask("call", self._number, timeout, message)
        except asyncio.CancelledError:  # its reply would be taken for the next call's
            self._node.actor.end.remote(self._number)
            self._forget()
            raise
        if not lives:
            self._forget()
        if isinstance(reply, CallFailed):
            raise reply
        return pickle.loads(reply)

    async def end(self) -> None:
        self._forget()
        with suppress(WorkerLost):
            await self._node.ask("end", self._number)

    def _forget(self) -> None:
        self._node.workers -= not self._ended
        self._ended = True


class ClusterPool(WorkerPool[Service]):
    """Each new worker goes to the node that has the fewest. One that cannot load the service is left out."""

    def __init__(
        self,
        environment: Mapping[str, str],
        key: str,
        make_service: Callable[[], Service],
        size: int,
        preload: bool,
        variables: Mapping[str, str] = {},
        pin: bool = False,
    ) -> None:
        super().__init__(size)
        service = partial(_make_service, pickled_service(key, make_service))
        self._setup = _Setup(environment, key, service, size, preload, variables)
        self._key = key
        self._nodes = {node: _Node(node, address) for node, address in _nodes().items()}
        self._numbers = count()
        self._first: asyncio.Future[Worker[Service]] | None = None

    async def start_worker(self) -> Worker[Service]:
        """The first is on this node, where an error is the service's own."""
        if self._first is None:
            self._first = asyncio.ensure_future(self._start_anywhere())
            return await asyncio.shield(self._first)
        await asyncio.shield(self._first)
        return await self._start_anywhere()

    async def _start_anywhere(self) -> Worker[Service]:
        losses = 0
        while losses <= TRIES * len(self._nodes):
            self._replace_lost()
            name, node = min(self._nodes.items(), key=lambda item: item[1].workers)
            node.workers += 1
            try:
                error = await node.ask("start", number := next(self._numbers), self._setup)
            except WorkerLost:
                losses += 1
                continue
            if error is None:
                return _RemoteWorker(node, number)
            node.workers -= 1
            if name == _own_node():
                raise error
            if self._nodes.pop(name, None):
                log.warning("The node at %s is left out. There, %s", node.address, error)
        raise UserError(f"{self._key}: its workers on Ray are lost as soon as they start")

    def _replace_lost(self) -> None:
        for name, node in list(self._nodes.items()):
            if node.lost and name in _nodes():  # only the actor has died
                self._nodes[name] = _Node(name, node.address)
            elif node.lost:
                del self._nodes[name]

    def close(self) -> None:
        closing = [node.actor.close.remote() for node in self._nodes.values()]
        ray.wait(closing, num_returns=len(closing), timeout=30)
        for node in self._nodes.values():
            ray.kill(node.actor)
