"""Run one process of a training run: the only one, the first rank, or any other."""

from contextlib import ExitStack, closing
from functools import partial

from tapetum.config.load import completed
from tapetum.config.schema import Config
from tapetum.launch.engine import DistributedEngine
from tapetum.launch.learner import DistributedLearner
from tapetum.launch.local import local_ranks
from tapetum.launch.rpc import explained
from tapetum.launch.worker import Rank, follow
from tapetum.learn.learner import Learner
from tapetum.parallel.world import World
from tapetum.rollout.engine import Engine
from tapetum.run.signals import Signals
from tapetum.trainer.build import build_trainer
from tapetum.trainer.devices import explained_memory_errors
from tapetum.trainer.loop import Trainer
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve_training
from tapetum.workers.pool import HERE, Machines


def run_rank(config: Config, world: World | None, machines: Machines = HERE) -> None:
    """`world` is None unless a launcher has started this process as one of its ranks."""
    if world is not None and world.size == 1:  # which has nothing to shard, and is quicker for it
        config = completed(config, {"parallel.processes": 1})
        world = None
    if world is not None:
        world.select_gpu()
    with ExitStack() as cleanup, explained_memory_errors():
        if world is None or world.rank == 0:
            open_trainer(config, cleanup, world, machines).run()
        else:
            follow(Parts(resolve_training(config), cleanup, world))


def open_trainer(config: Config, cleanup: ExitStack, world: World | None = None, machines: Machines = HERE) -> Trainer:
    """As the only process, or as the first rank."""
    return build_trainer(Parts(resolve_training(config), cleanup, world, machines), _start_ranks)


def _start_ranks(parts: Parts, signals: Signals) -> tuple[Learner, Engine | None]:
    assert parts.layout is not None
    world = parts.world or parts.cleanup.enter_context(local_ranks(parts.config, parts.layout.ranks))
    try:
        parts.cleanup.enter_context(world.joined(parts.device))
        rank = Rank(parts, parts.layout)
    except RuntimeError as error:
        raise explained(error) from error.__cause__
    learner = DistributedLearner(rank.learner.model, parts.cleanup.enter_context(closing(rank.rpc)), signals)
    config = parts.config
    # Episodes and vLLM's requests are put together here. Otherwise only the rank that runs a row needs its pixels.
    if parts.layout.ranks > 1 and not config.multi_turn and not (parts.method.samples and rank.engine is None):
        for_teacher = [parts.dataset("data.train", teacher=True)] if parts.teacher else []
        for dataset in (*parts.datasets(), *for_teacher):
            dataset.with_pixels = False
    if rank.engine is None:
        return learner, None
    return learner, DistributedEngine(rank.engine, partial(learner.call, "refresh"), rank.pixels, rank.sampling_group)
