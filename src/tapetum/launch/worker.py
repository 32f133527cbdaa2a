"""One rank's learner and engine."""

import asyncio
import pkgutil
import signal
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from tapetum.launch.engine import serve_engine
from tapetum.launch.pixels import PixelStore
from tapetum.launch.rpc import CollectiveRpc, explained, patient_group
from tapetum.launch.shares import GlooCourier
from tapetum.learn.learner import LocalLearner, Teacher
from tapetum.parallel.layout import Layout
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.signals import STOPPING
from tapetum.trainer.implementations import implementation_of
from tapetum.trainer.parts import Parts
from tapetum.types import Array, Minibatch, Sample
from tapetum.utils.threads import together

_MEGATRON = "tapetum.learn.backends.megatron.backend:MegatronBackend"


class Rank:
    """All ranks build one together. Its methods are those that `rpc` calls on all of them."""

    def __init__(self, parts: Parts, layout: Layout) -> None:
        config, device, memory = parts.config, parts.device, parts.memory
        self.thread = parts.thread
        self.rpc = CollectiveRpc(self, device)
        self.sampling_group = patient_group()  # sampling may go on during an update
        self._between_steps = asyncio.Lock()
        kept = (4 if config.teacher.path else 2) * -(-parts.method.rows_per_step // layout.data)
        self.pixels = PixelStore(parts.dataset, kept)
        self.courier = GlooCourier(self.pixels, self.thread, self.rpc.group)
        replica = parts.load() if parts.method.samples and config.rollout.engine == "native" else None
        # The sampler's thread may share it too, since nothing changes it.
        tower = None if replica is None or replica.trains_tower else replica.features
        name = _MEGATRON if config.parallel.backend == "megatron" else parts.implementation.sharded_backend
        self.backend = pkgutil.resolve_name(name)(layout, parts.loader, config, memory, device, self.courier, tower)
        frozen = Teacher(self.backend, self.backend.frozen_model("off")) if parts.teaches_itself else None
        if frozen is None and (teacher := parts.teacher) is not None:  # sharded over all ranks, whatever the layout
            backend = pkgutil.resolve_name(implementation_of(teacher.spec).sharded_backend)
            plan = memory.for_teacher(teacher.spec)
            own = backend(Layout(layout.ranks), teacher, config, plan, device, self.courier, None)
            frozen = Teacher(own, own.policy)
        self.learner = LocalLearner(self.backend, parts.method.objective(), frozen)
        self.engine = None if replica is None else parts.engine_beside(self.backend, replica)

    def update(self, minibatches: Sequence[Minibatch], lr: float) -> dict[str, float | None]:
        with nullcontext() if self.engine is None else self.engine.during_update():
            return self.learner.update(minibatches, lr)

    def logprobs(self, samples: Sequence[Sample], model: str) -> list[Array]:
        return self.learner.logprobs(samples, model)

    def gather(self, name: str) -> Tensor:
        return self.backend.gather(name)

    def free_memory(self) -> None:
        self.learner.free_memory()

    def refresh(self, version: int) -> None:
        assert self.engine is not None
        with self.thread.holding(self._between_steps):
            self.engine.refresh(version)

    def restore(self, folder: Path) -> None:
        self.learner.restore(Checkpoint(folder))

    def save(self, folder: Path) -> list[dict[str, str] | OSError]:
        """A rank that cannot write gives its error in place of its files, and stays in step."""
        try:
            return self.courier.gather(self.learner.save(folder))
        except (OSError, SafetensorError) as error:
            return self.courier.gather(OSError(f"rank {self.backend.rank}: {error}"))

    def serve_sampling(self) -> None:
        if self.engine is not None:
            self.thread.run(serve_engine(self.engine, self.pixels, self.sampling_group, self._between_steps))


def follow(parts: Parts) -> None:
    """As any other rank, until the first dismisses it. That one decides what a signal means, and may still save."""
    assert parts.world is not None and parts.layout is not None
    parts.cleanup.enter_context(parts.world.joined(parts.device))
    rank = Rank(parts, parts.layout)
    if threading.current_thread() is threading.main_thread():
        for number in STOPPING:
            parts.cleanup.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
    try:
        together([rank.rpc.serve, rank.serve_sampling], None)
    except RuntimeError as error:
        raise explained(error) from error.__cause__
