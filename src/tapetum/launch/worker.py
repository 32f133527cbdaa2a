"""One rank's learner and engine."""

import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from tapetum.config.schema import Config
from tapetum.launch.engine import serve_engine
from tapetum.launch.pixels import PixelStore
from tapetum.launch.rpc import CollectiveRpc, explained, patient_group
from tapetum.learn.backends.distributed import DistributedBackend
from tapetum.model.load import ModelLoader
from tapetum.parallel.layout import Layout, choose_layout
from tapetum.parallel.world import World
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.signals import STOPPING
from tapetum.trainer.build import build_learner
from tapetum.trainer.engines import replica_engine
from tapetum.trainer.setup import data_threads, open_dataset, open_model
from tapetum.trainer.teaching import open_teacher, teacher_config
from tapetum.types import Group
from tapetum.utils.device import pick_device, selected
from tapetum.utils.threads import together


def _backend_class(name: str, loader: ModelLoader) -> Callable[..., DistributedBackend]:
    if name == "megatron":
        from tapetum.learn.backends.megatron.backend import MegatronBackend

        return MegatronBackend
    from tapetum.learn.backends.fsdp import FsdpBackend
    from tapetum.learn.backends.plain_fsdp import PlainFsdpBackend

    return PlainFsdpBackend if loader.plain else FsdpBackend


class Worker:
    """All ranks build one together. Its methods are those that `rpc` calls on all of them."""

    def __init__(self, config: Config, loader: ModelLoader, layout: Layout, teacher: ModelLoader | None = None) -> None:
        self.device = pick_device(config.device)
        self.rpc = CollectiveRpc(self, self.device)
        self.sampling_group = patient_group()  # sampling may go on in another thread during an update
        self.pixels = self._pixel_store(config, loader, layout)
        replica = loader.load(self.device) if config.samples and config.rollout.engine == "native" else None
        # A sampler in another thread may share it too, since nothing changes it.
        frozen_tower = None if replica is None or replica.trains_tower else replica.features
        backend = _backend_class(config.parallel.backend, loader)
        self.backend = backend(layout, loader, config, self.device, self.pixels.fetch, frozen_tower)
        frozen = (
            None if teacher is None else self._teacher_backend(teacher_config(config), teacher, Layout(layout.ranks))
        )
        self.learner = build_learner(config, self.backend, frozen)
        self.engine = None if replica is None else replica_engine(config, self.backend, replica, layout.ranks)

    def _pixel_store(self, config: Config, loader: ModelLoader, layout: Layout) -> PixelStore:
        prompts = -(-config.rows_per_step // layout.data)
        datasets = partial(open_dataset, config, loader.pretrained)
        return PixelStore(datasets, 2 * prompts, data_threads(self.device), self.rpc.group)

    def _teacher_backend(self, config: Config, teacher: ModelLoader, layout: Layout) -> DistributedBackend:
        """Sharded over all ranks, whatever the student's layout and back end."""
        pixels = self._pixel_store(config, teacher, layout)
        return _backend_class("torch", teacher)(layout, teacher, config, self.device, pixels.fetch, None)

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float | None]:
        with nullcontext() if self.engine is None else self.engine.resting():
            return self.learner.update(groups, lr)

    def gap(self, groups: Sequence[Group]) -> float:
        return self.learner.gap(groups)

    def gather(self, name: str) -> Tensor:
        return self.backend.gather(name)

    def free_memory(self) -> None:
        self.learner.free_memory()

    def refresh(self, version: int) -> None:
        assert self.engine is not None
        self.engine.refresh(version)

    def restore(self, folder: Path) -> None:
        self.learner.restore(Checkpoint(folder))

    def save(self, folder: Path) -> list[dict[str, str] | OSError]:
        """A rank that cannot write gives its error in place of its files, and stays in step."""
        try:
            return self.rpc.gather(self.learner.save(folder))
        except (OSError, SafetensorError) as error:
            return self.rpc.gather(OSError(f"rank {self.backend.rank}: {error}"))

    def serve_sampling(self) -> None:
        if self.engine is not None:
            with selected(self.device):
                serve_engine(self.engine, self.pixels, self.sampling_group)


def follow(config: Config, world: World) -> None:
    """As any other rank, until the first dismisses it. That one decides what a signal means, and may still save."""
    loader = open_model(config)
    layout = choose_layout(config, loader.pretrained.spec, world.size)
    assert layout is not None
    with ExitStack() as cleanup:
        cleanup.enter_context(world.joined(pick_device(config.device)))
        worker = Worker(config, loader, layout, open_teacher(config, loader.pretrained))
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                cleanup.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        try:
            together([worker.rpc.serve, worker.serve_sampling], None)
        except RuntimeError as error:
            raise explained(error) from error.__cause__
