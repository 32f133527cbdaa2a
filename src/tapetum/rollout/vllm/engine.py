"""The vLLM engine: groups over several servers, with faults retried."""

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from tapetum.rollout import Engine, Meanwhile, Request, Sampling, nothing
from tapetum.rollout.vllm.fleet import ServerLost
from tapetum.rollout.vllm.policy import Policy
from tapetum.rollout.vllm.server import Fault, Refused, Server
from tapetum.rollout.vllm.sync import on_each
from tapetum.types import Group

log = logging.getLogger("tapetum")
Result = TypeVar("Result")
_MOST_IN_FLIGHT = 256  # groups on one server


class VllmEngine(Engine):
    def __init__(self, policy: Policy) -> None:
        self.policy, self.fleet, self.settings = policy, policy.fleet, policy.fleet.config.rollout.vllm

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, meanwhile: Meanwhile = nothing
    ) -> Iterator[tuple[int, Group]]:
        """A server gets no more groups than it can run at once, so the quicker ones take more."""
        room = {s: s.setting("scheduler_config.max_num_seqs") // sampling.group for s in self.fleet.servers}
        free: queue.SimpleQueue[Server] = queue.SimpleQueue()
        for place in range(_MOST_IN_FLIGHT):
            for server in (server for server in room if place < max(1, room[server])):
                free.put(server)

        def sample(request: Request) -> Group:
            server = free.get()
            try:
                return self._retried(server, partial(self.policy.sample, server, request, sampling))
            finally:
                free.put(server)

        pool = ThreadPoolExecutor(free.qsize(), "tapetum-vllm")
        try:
            futures = {pool.submit(sample, request): index for index, request in enumerate(requests)}
            meanwhile()
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _retried(self, server: Server, action: Callable[[], Result], fault: Fault | None = None) -> Result:
        for _ in range(self.settings.retries + (fault is None)):
            if self.fleet.closed.is_set():
                raise CancelledError
            try:
                if fault is not None:
                    log.warning("The vLLM server at %s failed, and will be tried again: %s", server.url, fault)
                    self.fleet.revive(server)
                    self.policy.catch_up(server)
                return action()
            except Fault as error:
                fault = error
        raise ServerLost(
            f"The vLLM server at {server.url} still fails after rollout.vllm.retries={self.settings.retries}: {fault}"
        )

    @contextmanager
    def resting(self) -> Iterator[None]:
        with self.policy.lock:
            if self.fleet.sleeps:
                with suppress(Fault):  # `refresh` finds it again
                    on_each(self.fleet.servers, lambda server: server.call("/sleep?level=1"))
            yield

    def refresh(self, version: int) -> None:
        try:
            with self.policy.lock:
                self.policy.publish(self.fleet.servers)
        except Fault as fault:
            for server in self.fleet.servers:
                self._retried(server, lambda: None, fault)

    def close(self) -> None:
        if self.fleet.closed.is_set():
            return
        self.fleet.close()
        for server in self.fleet.servers:
            with suppress(Fault, Refused):
                server.call("/abort_requests", {}, timeout=5)
        self.policy.close()
