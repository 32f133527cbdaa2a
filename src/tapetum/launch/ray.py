"""`parallel.ray`: learners and vLLM servers as Ray actors, started again from the last checkpoint when one dies."""

import logging
import os
import signal
from contextlib import ExitStack, suppress
from typing import Any

from tapetum.config.load import completed, require
from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.launch.rpc import RankLost
from tapetum.model.architecture.spec import read_spec
from tapetum.model.files.source import find_model
from tapetum.parallel.layout import choose_layout
from tapetum.parallel.world import World
from tapetum.rollout.vllm.server import KEY_VARIABLE, server_key
from tapetum.run.signals import Signals
from tapetum.trainer.resolve import method_of

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

    from tapetum.launch.actor import RunActor
    from tapetum.workers.cluster import portable_variables
except ImportError as error:
    raise UserError("parallel.ray needs Ray: install the extra named ray") from error

log = logging.getLogger("tapetum")
PLACEMENT_SECONDS = 600  # an autoscaler may have to start machines
_LAST_WORDS_SECONDS = 5
_DIED = ray.exceptions.RayActorError


def train_on_ray(config: Config) -> None:
    require(config, "model.path")
    method_of(config).vet()
    model = config.model
    folder = find_model(str(model.path), weights=False, code=model.trust_remote_code)
    choose_layout(config, read_spec(folder, model.implementation, model.trust_remote_code), config.parallel.processes)
    with ExitStack() as cleanup:
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(config.parallel.ray)
            except (ConnectionError, ValueError) as error:
                raise UserError(f"parallel.ray: cannot join the cluster at {config.parallel.ray}: {error}") from error
            cleanup.callback(ray.shutdown)
        cleanup.enter_context(Signals().caught())
        for left in range(config.parallel.restarts, -1, -1):
            try:
                with ExitStack() as attempt:
                    return _attempt(config, attempt)
            except (RankLost, _DIED) as error:
                if not left:
                    raise UserError(
                        f"A worker was lost after parallel.restarts={config.parallel.restarts}: {error}"
                    ) from error
                log.warning("A worker was lost, so all start again from the last checkpoint: %s", str(error)[:300])


def _place(config: Config, cleanup: ExitStack) -> list[Any]:
    """The learners, and then any vLLM servers."""
    rollout = config.rollout
    gpus = int(config.device == "cuda" or (config.device == "auto" and "GPU" in ray.cluster_resources()))
    servers = (rollout.vllm.servers or 1) if rollout.engine == "vllm" and not rollout.url else 0
    needs = [gpus] * config.parallel.processes + [gpus * rollout.vllm.tensor] * servers
    group = ray.util.placement_group([{"CPU": 1, **({"GPU": count} if count else {})} for count in needs], "PACK")
    cleanup.callback(ray.util.remove_placement_group, group)  # which also ends its actors
    if not group.wait(PLACEMENT_SECONDS):
        raise UserError(
            f"parallel.ray: {len(needs)} workers need a CPU each and {sum(needs)} GPUs, and for {PLACEMENT_SECONDS} s "
            f"the cluster has not had them free. It has {ray.available_resources()}."
        )
    actor = ray.remote(RunActor)
    key = {KEY_VARIABLE: server_key()} if servers else {}
    return [
        actor.options(
            num_cpus=1, num_gpus=count, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)
        ).remote(os.getcwd(), portable_variables(), key)
        for index, count in enumerate(needs)
    ]


def _attempt(config: Config, cleanup: ExitStack) -> None:
    workers = _place(config, cleanup)
    size = config.parallel.processes
    starting = [worker.serve.remote(config, number) for number, worker in enumerate(workers[size:])]
    # Neighbouring ranks exchange the most, so they share a node.
    places = ray.get([worker.whereabouts.remote() for worker in workers[:size]])
    order = sorted(range(size), key=lambda index: places[index][0])
    if urls := ray.get(starting):
        _raise_any(urls)
        config = completed(config, {"rollout.url": urls})
    meeting = ray.get(workers[order[0]].listen.remote())
    # Ray shows each actor its own GPU alone.
    running = [workers[at].learn.remote(config, World(rank, size, 0, 1), meeting) for rank, at in enumerate(order)]
    try:
        while running:
            done, running = ray.wait(running)
            if _outcome(done[0]) is not None:  # the rank that knows the cause may not be the first to end
                later, _ = (
                    ray.wait(running, num_returns=len(running), timeout=_LAST_WORDS_SECONDS) if running else ([], [])
                )
                _raise_any([_outcome(result) for result in done + later])
    except KeyboardInterrupt:  # the first rank saves, as it would in this process
        node, pid = places[order[0]]
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        ray.remote(lambda: os.kill(pid, signal.SIGTERM)).options(num_cpus=0, scheduling_strategy=there).remote()
        with suppress(ray.exceptions.RayError):
            ray.get(running)
        raise


def _outcome(result: Any) -> BaseException | None:
    try:
        return ray.get(result)
    except ray.exceptions.RayError as error:
        return error


def _raise_any(results: list[Any]) -> None:
    """The likeliest cause first: a user's mistake, a dead worker, any other error, and last a mere consequence."""

    def remoteness(error: BaseException) -> tuple[bool, ...]:
        return isinstance(error, RankLost), not isinstance(error, UserError), not isinstance(error, _DIED)

    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise min(errors, key=remoteness)
