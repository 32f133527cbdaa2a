"""A learner or a vLLM server as a Ray actor.

The rest of tapetum is imported late, since libraries read the driver's environment variables as they load.
"""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from tapetum.errors import UserError
from tapetum.utils.log import show_log
from tapetum.utils.network import LOOPBACK, local_only
from tapetum.workers.cluster import cluster_machines, take_variables
from tapetum.workers.pool import HERE

if TYPE_CHECKING:
    from tapetum.config.schema import Config
    from tapetum.parallel.world import World


class RunActor:
    """Errors that a user can act on are returned, since Ray would wrap them in a traceback."""

    def __init__(self, folder: str, variables: Mapping[str, str], server_key: Mapping[str, str]) -> None:
        os.chdir(folder)
        take_variables(variables)
        os.environ.update(server_key)
        show_log()
        self.host = ray.util.get_node_ip_address()
        if self.host == LOOPBACK:
            os.environ.update(local_only())

    def whereabouts(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def listen(self) -> tuple[str, int]:
        """torch's store would otherwise listen on every interface."""
        self._listener = socket.create_server((self.host, 0))
        return self._listener.getsockname()

    def learn(self, config: "Config", world: "World", meeting: tuple[str, int]) -> BaseException | None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        from tapetum.launch.rpc import RankLost
        from tapetum.launch.run import run_rank
        from tapetum.parallel.world import TIMEOUT
        from tapetum.rollout.vllm.pool import ServerLost

        def store() -> TCPStore:
            listener = self._listener.detach() if world.rank == 0 else None
            return TCPStore(*meeting, world.size, world.rank == 0, TIMEOUT, master_listen_fd=listener)

        machines = cluster_machines() if config.parallel.spread else HERE
        try:
            run_rank(config, replace(world, store=store), machines)
        except UserError as error:
            return (RankLost if isinstance(error, RankLost | ServerLost) else UserError)(str(error))
        except KeyboardInterrupt as stop:
            return RankLost(f"The first rank got {stop}, and has saved.")
        return None

    def serve(self, config: "Config", number: int) -> str | UserError:
        """The server ends with this actor's process."""
        from tapetum.config.load import completed
        from tapetum.rollout.vllm.pool import ServerPool
        from tapetum.trainer.parts import Parts
        from tapetum.trainer.resolve import resolve_training

        try:
            parts = Parts(resolve_training(completed(config, {"rollout.vllm.servers": 1})), ExitStack())
            self._servers = ServerPool(parts.config, parts.pretrained, parts.device, 0)
            with parts.cleanup:
                self._servers.start(parts.datasets(), Path(config.output), self.host, number)
            self._servers.connect(self._servers.servers[0])
        except UserError as error:
            return UserError(str(error))
        return self._servers.servers[0].url
