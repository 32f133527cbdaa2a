"""vLLM's NCCL weight transfer, as the sender. Its group is a bare NCCL communicator, not torch.distributed's."""

import base64
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tapetum.errors import UserError
from tapetum.rollout.vllm.server import UNTOUCHED, Fault, Server
from tapetum.rollout.vllm.transport import Tensors, abandon_update, buckets, described, weight_update
from tapetum.utils.network import all_on_loopback, local_only
from tapetum.utils.threads import together


class Communicator:
    """Rank 0 of a group. It works on its own stream, so a peer that has died does not block the learner's."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise UserError("rollout.vllm.transport=nccl needs the learner on a CUDA GPU. Use transport=disk.")
        try:
            import nccl.core
        except ImportError as error:
            raise UserError(
                "rollout.vllm.transport=nccl needs NVIDIA's nccl4py: install the extra named nccl"
            ) from error
        self.device = device
        self._nccl = nccl.core
        self._id = nccl.core.get_unique_id()
        self._group: Any = None
        self._stream = torch.cuda.Stream(device)
        self.unique_id = bytes(self._id)

    def join(self, ranks: int) -> None:
        with self._working() as stream:
            self._group = self._nccl.Communicator.init(ranks, 0, self._id)
            zero = torch.zeros(1, device=self.device)
            self._group.allreduce(zero, zero, self._nccl.SUM, stream=stream)  # vLLM's ranks warm up with this

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        with self._working() as stream:
            for tensor in tensors:
                self._group.broadcast(tensor, tensor, 0, stream=stream)

    @contextmanager
    def _working(self) -> Iterator[int]:
        with torch.cuda.device(self.device):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                yield self._stream.cuda_stream
            except Exception as error:  # nccl4py has kinds of its own, in its bindings
                raise Fault(f"NCCL: {error}") from error
            self._stream.synchronize()

    def abort(self) -> None:
        if group := self._group:
            self._group = None
            together([group.abort], 5)  # it may wait for a peer


def _together(actions: Sequence[Callable[[], object]], timeout: float) -> None:
    """A route blocks until NCCL has done its part, and NCCL until the route has."""
    if not together(actions, timeout):
        raise Fault(f"an NCCL transfer did not end in {timeout:g} s")


class NcclTransport:
    """A group for each server, so that one that comes back joins without disturbing the others."""

    def __init__(self, device: torch.device, bucket: int) -> None:
        self.device = device
        self.bucket = bucket
        self._groups: dict[Server, Communicator] = {}

    def send(self, tensors: Tensors, servers: Sequence[Server]) -> None:
        if all_on_loopback(server.url for server in servers) and not dist.is_initialized():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", local_only()["NCCL_SOCKET_IFNAME"])
        try:
            for server in servers:
                if server.label == UNTOUCHED:  # it was restarted
                    self._leave(server)
                if server not in self._groups:
                    self._join(server)
            with weight_update(servers):
                for bucket in buckets(tensors, self.bucket, self.device):
                    self._send_bucket(bucket, servers)
        except Fault:
            for server in servers:
                self._leave(server)
            raise

    def _send_bucket(self, bucket: dict[str, Tensor], servers: Sequence[Server]) -> None:
        def broadcast() -> None:  # in turn: two communicators at work on one GPU can deadlock
            for server in servers:
                self._groups[server].broadcast(list(bucket.values()))

        receiving = [partial(server.call, "/update_weights", {"update_info": described(bucket)}) for server in servers]
        _together([*receiving, broadcast], servers[0].timeout)

    def _join(self, server: Server) -> None:
        group = self._groups[server] = Communicator(self.device)
        ranks = 1 + server.get("/get_world_size")["world_size"]
        unique_id = base64.b64encode(group.unique_id).decode()
        info = {"nccl_unique_id_b64": unique_id, "rank_offset": 1, "world_size": ranks, "packed": False}
        joining = partial(server.call, "/init_weight_transfer_engine", {"init_info": info})
        _together([joining, partial(group.join, ranks)], server.timeout)

    def _leave(self, server: Server) -> None:
        if group := self._groups.pop(server, None):
            group.abort()
            abandon_update(server)

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].abort()
