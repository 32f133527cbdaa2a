"""Run one process of a training run: the only one, the first rank, or any other."""

from contextlib import ExitStack, closing
from functools import partial

from tapetum.config.schema import Config
from tapetum.launch.engine import DistributedEngine
from tapetum.launch.learner import DistributedLearner
from tapetum.launch.local import local_ranks
from tapetum.launch.rpc import explained
from tapetum.launch.worker import Worker, follow
from tapetum.learn.learner import Learner
from tapetum.model.load import ModelLoader
from tapetum.parallel.layout import Layout
from tapetum.parallel.world import World
from tapetum.rollout.engine import Engine
from tapetum.run.signals import Signals
from tapetum.trainer.build import build_trainer
from tapetum.trainer.loop import Trainer
from tapetum.trainer.setup import explained_memory_errors, resolve, resolve_training
from tapetum.utils.device import pick_device


def run_rank(config: Config, world: World | None) -> None:
    """`world` is None unless a launcher has started this process as one of its ranks."""
    if world is not None and world.size == 1:  # which has nothing to shard, and is quicker for it
        config = config.with_values({"parallel.processes": 1})
        world = None
    if world is not None:
        world.select_gpu()
    with ExitStack() as cleanup, explained_memory_errors():
        if world is None or world.rank == 0:
            open_trainer(config, cleanup, world).run()
        else:
            follow(resolve(config), world)


def open_trainer(config: Config, cleanup: ExitStack, world: World | None = None) -> Trainer:
    """As the only process, or as the first rank."""
    config = resolve_training(config)
    return build_trainer(config, cleanup, world, partial(_start_ranks, config, cleanup, world))


def _start_ranks(
    config: Config,
    cleanup: ExitStack,
    world: World | None,
    layout: Layout,
    loader: ModelLoader,
    teacher: ModelLoader | None,
    signals: Signals,
) -> tuple[Learner, Engine | None]:
    world = world or cleanup.enter_context(local_ranks(config, layout.ranks))
    try:
        cleanup.enter_context(world.joined(pick_device(config.device)))
        worker = Worker(config, loader, layout, teacher)
    except RuntimeError as error:
        raise explained(error) from error.__cause__
    learner = DistributedLearner(worker.learner.model, cleanup.enter_context(closing(worker.rpc)), signals)
    if worker.engine is None:
        return learner, None
    engine = DistributedEngine(worker.engine, partial(learner.call, "refresh"), worker.sampling_group)
    return learner, cleanup.enter_context(closing(engine))
