"""Start training in the way that the config and the environment ask for."""

import pickle
import sys
from contextlib import ExitStack
from pathlib import Path

from tapetum.assembly import Assembly, explained_memory_errors
from tapetum.config import Config
from tapetum.errors import UserError, printable
from tapetum.loop import Trainer
from tapetum.parallel.world import World


def launch(config: Config) -> None:
    if config.parallel.ray:
        from tapetum.parallel.cluster import train_on_ray

        return train_on_ray(config)
    return run_rank(config, World.from_torchrun())


def run_rank(config: Config, world: World | None) -> None:
    if world is not None and world.size == 1:  # which has nothing to shard, and is quicker for it
        config.parallel.processes, world = 1, None
    with ExitStack() as cleanup, explained_memory_errors():
        if world is not None:
            world.select_gpu()
        if world is None or world.rank == 0:
            return Trainer(config, cleanup, world).run()
        from tapetum.parallel.member import follow

        return follow(Assembly(config), world)


if __name__ == "__main__":  # one of `parallel.processes`
    from tapetum.parallel.channel import RankLost
    from tapetum.parallel.processes import exit_when_orphaned

    exit_when_orphaned()
    settings, worlds = pickle.loads(Path(sys.argv[1]).read_bytes())
    try:
        run_rank(settings, worlds[int(sys.argv[2])])
    except RankLost:
        sys.exit(2)
    except UserError as error:
        sys.exit(f"tapetum, rank {sys.argv[2]}: {printable(str(error))}")
