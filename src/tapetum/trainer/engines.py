"""Build the engine that the config asks for."""

import tempfile
import threading
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from tapetum.config.schema import Config, RolloutConfig
from tapetum.data.dataset import PromptDataset
from tapetum.learn.backends.base import Backend
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.learn.optimizer import Optimizer
from tapetum.model.base import TrainableModel
from tapetum.model.decoder import Model
from tapetum.model.offload import offload_tower, offloaded_bytes
from tapetum.model.plain import PlainModel
from tapetum.model.pretrained import Pretrained
from tapetum.rollout.engine import Engine
from tapetum.rollout.native.engine import NativeEngine, Overlap
from tapetum.rollout.native.fp8 import fp8_bytes
from tapetum.rollout.native.replica import ReplicaEngine, replicate
from tapetum.rollout.plain import PlainEngine
from tapetum.rollout.trained import TrainedWeights
from tapetum.rollout.vllm.engine import VllmEngine
from tapetum.rollout.vllm.pool import ServerPool
from tapetum.rollout.vllm.weights import ServedWeights, SyncedWeights
from tapetum.trainer.memory import cache_budget, is_tight
from tapetum.trainer.setup import sampling_device
from tapetum.utils.device import GIB, pick_device, spare_memory

_SAMPLING_SCRATCH = 5 * GIB  # a long prefill, the images' features, and a large batch's logits


def native_engine(
    rollout: RolloutConfig,
    pretrained: Pretrained,
    model: TrainableModel,
    memory: int | None = None,
    optimizer: Optimizer | None = None,
    overlap: Overlap | None = None,
) -> NativeEngine | PlainEngine:
    """`memory` is for its cache. `optimizer` is that of a learner on its device, if the two never work at once."""
    spare = spare_memory(model.device)
    if isinstance(model, PlainModel):
        budget = cache_budget(rollout, spare, False, memory)
        return PlainEngine(model, pretrained.stops, budget, rollout.max_batch, pretrained.spell)
    assert isinstance(model, Model)
    spare -= fp8_bytes(model) if rollout.precision else 0
    optimizer = optimizer if model.device.type == "cuda" else None
    tight = optimizer is not None and is_tight(spare)
    if tight and model.tower is not None and not model.trains_tower:
        offload_tower(model.tower, model.device)
        spare += offloaded_bytes(model.tower)
    budget = cache_budget(rollout, spare, tight, memory)
    make_engine = partial(
        NativeEngine, model, pretrained.stops, budget, rollout.max_batch, pretrained.spell, rollout.precision
    )
    if optimizer is None or tight or rollout.cache_gib:
        return make_engine(tight=tight, overlap=overlap)
    return make_engine(lent_budget=max(budget, spare + optimizer.grads.nbytes - _SAMPLING_SCRATCH), lender=optimizer)


def replica_engine(config: Config, backend: Backend, replica: TrainableModel, ranks: int = 1) -> ReplicaEngine:
    rollout = config.rollout
    if replica.features is not None and replica.features is backend.policy.features:
        replica.features.lag = rollout.max_staleness
    # An episode that waited for an update would leave its environment idle too.
    competes = replica.device == backend.device and not config.multi_turn
    full_batch = rollout.prompts // ranks * rollout.group if competes else 0
    updating = threading.Lock()
    under_way = (rollout.max_staleness + 1) * full_batch + 1  # with the probe
    overlap = Overlap(updating, under_way) if competes and rollout.max_staleness else None
    make_engine = partial(native_engine, rollout, backend.loader.pretrained, overlap=overlap)
    buffered = rollout.max_staleness > 0 and replica.device != backend.device
    return ReplicaEngine(replica, backend.copy_weight, make_engine, buffered, full_batch, updating)


def engine_beside(config: Config, backend: Backend) -> Engine:
    """The native engine for a single device's back end: on the same tensors, where that can be."""
    device = sampling_device(config)
    if device != backend.device:
        return replica_engine(config, backend, backend.loader.load(device))
    if config.rollout.max_staleness:
        return replica_engine(config, backend, replicate(backend.model))
    assert isinstance(backend, SingleDeviceBackend)
    return native_engine(config.rollout, backend.loader.pretrained, backend.model, optimizer=backend.optimizer)


def served_engine(config: Config, pretrained: Pretrained, dataset: PromptDataset, cleanup: ExitStack) -> Engine:
    """vLLM on the weights that it starts with."""
    pool = find_servers(config, pretrained, pick_device(config.device), 0)
    _start_servers(pool, [dataset], Path(cleanup.enter_context(tempfile.TemporaryDirectory())), cleanup)
    return cleanup.enter_context(closing(VllmEngine(ServedWeights(pool))))


def find_servers(config: Config, pretrained: Pretrained, device: torch.device, local_ranks: int) -> ServerPool:
    """Servers that already run are checked here, before any weight is read."""
    pool = ServerPool(config, pretrained, device, local_ranks if device.type == "cuda" else 0)
    for server in pool.servers:
        pool.connect(server)
    return pool


def vllm_engine(pool: ServerPool, learner: TrainedWeights, datasets: list[PromptDataset], cleanup: ExitStack) -> Engine:
    """`datasets` are the training rows, and the held-out ones if there are any."""
    example = datasets[0].example()
    output = Path(pool.config.output)
    learner.free_memory()
    _start_servers(pool, datasets, output, cleanup)
    folder = output / ".sync"
    if chosen := pool.config.rollout.vllm.folder:  # which other runs may use too
        parent = Path(chosen).expanduser()
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="tapetum-", dir=parent))
    return cleanup.enter_context(closing(VllmEngine(SyncedWeights(pool, learner, example, folder.absolute()))))


def _start_servers(pool: ServerPool, datasets: list[PromptDataset], logs: Path, cleanup: ExitStack) -> None:
    if not pool.servers:
        cleanup.callback(pool.close)
        pool.start(datasets, logs)
        for server in pool.servers:
            pool.connect(server)
