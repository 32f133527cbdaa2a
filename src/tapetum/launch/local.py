"""`parallel.processes`: this process becomes the first rank, and starts the others beside it."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from tapetum.config.base import describe
from tapetum.config.paths import ROWS
from tapetum.config.schema import Config, Tool
from tapetum.parallel.world import World
from tapetum.utils.network import all_on_loopback, local_only
from tapetum.workers.child import python_module, start_child

_GRACE = 30.0  # seconds


class _ForOtherRanks(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the config as it is, less the Python objects that only the first rank calls, which may not be picklable."""

    def __init__(self, file: IO[bytes], config: Config) -> None:
        super().__init__(file)
        terms: list[Any] = [term for key in ROWS for terms in config.rewards(key).values() for term in terms]
        code = [config.environment, config.agent, config.algorithm.advantage, *config.callbacks]
        for term in (*terms, *config.reward, *(tool for tool in config.tools if isinstance(tool, Tool))):
            code += [term.function, *term.kwargs.values()]
        self._left_out = {id(part) for part in (*code, *config.environment_kwargs.values()) if callable(part)}

    def persistent_id(self, value: Any) -> str | None:
        return describe(value) if id(value) in self._left_out else None


class _OnOtherRank(pickle.Unpickler):
    def persistent_load(self, name: str) -> str:
        return name


def read_run(file: IO[bytes]) -> tuple[Config, list[World]]:
    return _OnOtherRank(file).load()


@contextmanager
def local_ranks(config: Config, count: int) -> Iterator[World]:
    """They meet through a file and talk over loopback, so nothing listens on the network."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tapetum-")))
        for name in _kept_local(config) - os.environ.keys():
            os.environ[name] = local_only()[name]
            cleanup.callback(os.environ.pop, name)
        threads = max(1, torch.get_num_threads() // count)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        store = partial(_file_store, str(folder / "store"), count)
        worlds = [World(rank, count, rank, count, store) for rank in range(count)]
        with (folder / "run").open("wb") as file:
            _ForOtherRanks(file, config).dump((config, worlds))
        ended = threading.Event()
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        for rank in range(1, count):
            child = start_child(python_module("tapetum.launch.rank", folder / "run", rank), environment, grace=0)
            cleanup.callback(child.communicate)
            threading.Thread(target=_watch, args=(child, rank, ended), daemon=True).start()
        cleanup.callback(ended.set)
        yield worlds[0]


def _kept_local(config: Config) -> set[str]:
    """A server on another machine has to reach the first rank, to take its weights over NCCL."""
    remote = config.rollout.vllm.transport == "nccl" and not all_on_loopback(config.rollout.url or ())
    return local_only().keys() - {"NCCL_SOCKET_IFNAME"} if remote else set(local_only())


def _file_store(path: str, count: int) -> object:
    return torch.distributed.FileStore(path, count)  # type: ignore[attr-defined]


def _watch(child: "subprocess.Popen[bytes]", rank: int, ended: threading.Event) -> None:
    """gloo notices a dead peer at once. NCCL, or a first meeting, would wait for it, and cannot be interrupted."""
    if (code := child.wait()) and not ended.wait(_GRACE):
        logging.getLogger("tapetum").error("Rank %d ended with %d. The same command resumes the run.", rank, code)
        os._exit(2)
