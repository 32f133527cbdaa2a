"""The engine for vLLM's servers."""

import tempfile
from pathlib import Path

from tapetum.data.dataset import PromptDataset
from tapetum.learn.learner import Learner
from tapetum.memory.plan import side_by_side_bytes
from tapetum.rollout.vllm.engine import VllmEngine
from tapetum.rollout.vllm.pool import ServerPool
from tapetum.rollout.vllm.weights import ServedWeights, SyncedWeights
from tapetum.trainer.parts import Parts


def find_servers(parts: Parts, local_ranks: int) -> ServerPool:
    """Servers that already run are checked here, before any weight is read."""
    pool = ServerPool(parts.config, parts.pretrained, parts.device, local_ranks if parts.device.type == "cuda" else 0)
    for server in pool.servers:
        pool.connect(server)
    return pool


def served_engine(parts: Parts, dataset: PromptDataset) -> VllmEngine:
    """vLLM on the weights that it starts with."""
    pool = find_servers(parts, 0)
    _start(parts, pool, [dataset], Path(parts.cleanup.enter_context(tempfile.TemporaryDirectory())))
    return VllmEngine(ServedWeights(pool))


def synced_engine(parts: Parts, pool: ServerPool, learner: Learner) -> VllmEngine:
    datasets = [rows for rows in parts.datasets() if not rows.replies]
    example = parts.thread.run(datasets[0].example()).prompt
    output = Path(parts.config.output)
    learner.free_memory()
    pool.stay_awake_within(side_by_side_bytes(parts.memory, parts.config, learner.model))
    _start(parts, pool, datasets, output)
    folder = output / ".sync"
    if chosen := parts.config.rollout.vllm.folder:  # which other runs may use too
        parent = Path(chosen).expanduser()
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="tapetum-", dir=parent))
    return VllmEngine(SyncedWeights(pool, learner, example, folder.absolute()))


def _start(parts: Parts, pool: ServerPool, datasets: list[PromptDataset], logs: Path) -> None:
    if not pool.servers:
        parts.cleanup.callback(pool.close)
        pool.start(datasets, logs)
        for server in pool.servers:
            pool.connect(server)
