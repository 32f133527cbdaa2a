"""Which weights the servers should hold, and bringing them up to date."""

import shutil
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tapetum.errors import UserError
from tapetum.model.export import export_adapter
from tapetum.rollout.engine import Request, Turn
from tapetum.rollout.vllm.generation import generate_group
from tapetum.rollout.vllm.ipc import IpcTransport
from tapetum.rollout.vllm.nccl import NcclTransport
from tapetum.rollout.vllm.pool import ServerPool
from tapetum.rollout.vllm.probe import Probe, TrainedWeights
from tapetum.rollout.vllm.server import UNTOUCHED, Server, transport_of
from tapetum.rollout.vllm.transport import Adapters, DiskTransport, Labels, Transport, on_each
from tapetum.types import Segment


class ServedWeights:
    """The weights that the servers started with, which is all that an evaluation needs."""

    def __init__(self, pool: ServerPool) -> None:
        self.pool = pool
        self.pretrained = pool.pretrained
        self.lock = threading.RLock()  # a server that comes back is not given weights in the middle of an update
        self.adapter: dict[Server, str] = {}

    def version(self, label: str) -> int:
        if label != UNTOUCHED:
            raise UserError(f"rollout.url: a server holds the trained weights {label!r}, not model.path's. Restart it.")
        return 0

    def sample(self, server: Server, request: Request) -> list[Turn]:
        self.version(server.label)  # so a server that was restarted gets no work before it has the weights
        return generate_group(server, self.pretrained, request, self.version, self.adapter.get(server))

    def publish(self, servers: Sequence[Server]) -> None:
        return

    def catch_up(self, server: Server) -> None:
        return

    def close(self) -> None:
        return


class SyncedWeights(ServedWeights):
    """The learner's weights. Each sync is proved on `example`. `folder` is this object's own, for weight files."""

    def __init__(self, pool: ServerPool, learner: TrainedWeights, example: Segment, folder: Path) -> None:
        super().__init__(pool)
        self.learner = learner
        self.folder = folder
        rollout = pool.config.rollout
        bucket = int(rollout.vllm.bucket_mib * 2**20)
        self.transport: Transport = DiskTransport(folder / "weights", bucket)
        if (transport := transport_of(pool.config)) == "ipc":
            self.transport = IpcTransport(pool.device, bucket)
        if transport == "nccl":
            self.transport = NcclTransport(pool.device, bucket)
        self.labels = Labels()
        self.probe = Probe(learner, example, pool.config, pool.pretrained.banned)
        self.adapters = Adapters(folder, rollout.max_staleness + 1) if rollout.vllm.lora == "adapter" else None
        self._tampered: set[Server] = set()  # may hold a part of some version, whatever their labels say

    def version(self, label: str) -> int:
        return self.labels.version(label)

    def catch_up(self, server: Server) -> None:
        with self.lock:
            if server in self._tampered or server.label != self.labels.of(self.learner.version):
                self.publish([server])

    def publish(self, servers: Sequence[Server]) -> None:
        """Completions under way are kept, and go on with the new weights."""
        learner = self.learner
        label = self.labels.of(self.learner.version)
        before = [s.label for s in servers]
        foreign = any(held != UNTOUCHED and not held.startswith(self.labels.prefix) for held in before)
        self._tampered.update(servers)
        if self.pool.sleeps:
            learner.free_memory()
        asleep = [server for server in servers if server.call("/is_sleeping", method="GET")["is_sleeping"]]
        for server in asleep:
            server.call("/wake_up?tags=weights")
        on_each(servers, lambda server: server.call("/pause?mode=keep&clear_cache=false"))
        adapter = self.pretrained.adapter
        # Another run may have trained what this one leaves frozen, and an adapter may have changed it.
        if foreign or (adapter is not None and adapter.fixed and UNTOUCHED in before):
            value = None if self.adapters else learner.value
            self.transport.send(learner.model.published_tensors(self.pretrained.source, value, carried=False), servers)
        elif (learner.version or adapter is not None) and not self.adapters:
            self.transport.send(learner.model.trained_tensors(self.pretrained.source, learner.value), servers)
        for server in servers:
            if server in asleep:
                server.call("/wake_up")
            if foreign or not self.adapters:
                server.flush()
            server.call("/update_weight_version", {"new_version": label})
            server.call("/resume")
        if self.adapters:
            write = partial(export_adapter, learner.model, self.pretrained, value=learner.value)
            self.adapters.send(label, write, servers)
            self.adapter |= dict.fromkeys(servers, label)
            self.adapters.drop_old(self.pool.servers)
        self.probe.prove({server: partial(self.sample, server) for server in servers})
        self._tampered.difference_update(servers)

    def close(self) -> None:
        if self.adapters is not None:
            self.adapters.drop_old(self.pool.servers, keep=0)
        self.transport.close()
        shutil.rmtree(self.folder, ignore_errors=True)
