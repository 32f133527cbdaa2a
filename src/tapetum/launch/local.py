"""`parallel.processes`: this process becomes the first rank, and starts the others beside it."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from tapetum.config.data import RewardTerm
from tapetum.config.schema import Config
from tapetum.parallel.world import World
from tapetum.utils.network import local_only

_GRACE = 30.0  # seconds


def _for_other_ranks(config: Config) -> Config:
    """Only the first rank scores and plays, and a user's code may hold what cannot be pickled."""
    values: dict[str, Any] = {"tools": [], "callbacks": [], "algorithm.advantage": "grpo", "eval.reward": []}
    values["reward"] = [RewardTerm(function="")] if config.samples else []
    values["environment"] = "" if config.multi_turn else None
    for key in ("data.train", "data.eval"):
        values[key] = [source.with_values({"reward": []}) for source in config.data.sources(key)] or None
    return config.with_values(values)


@contextmanager
def local_ranks(config: Config, count: int) -> Iterator[World]:
    """They meet through a file and talk over loopback, so nothing listens on the network."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tapetum-")))
        for name in local_only().keys() - os.environ.keys():
            os.environ[name] = local_only()[name]
            cleanup.callback(os.environ.pop, name)
        threads = max(1, torch.get_num_threads() // count)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        store = partial(_file_store, str(folder / "store"), count)
        worlds = [World(rank, count, rank, count, store) for rank in range(count)]
        (folder / "run").write_bytes(cloudpickle.dumps((_for_other_ranks(config), worlds)))
        ended = threading.Event()
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        for rank in range(1, count):
            command = [sys.executable, "-P", "-m", "tapetum.launch.rank", str(folder / "run"), str(rank)]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0)
            cleanup.callback(_stop, child)
            threading.Thread(target=_watch, args=(child, rank, ended), daemon=True).start()
        cleanup.callback(ended.set)
        yield worlds[0]


def _file_store(path: str, count: int) -> object:
    return torch.distributed.FileStore(path, count)  # type: ignore[attr-defined]


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with suppress(subprocess.TimeoutExpired):
        child.communicate(timeout=_GRACE)  # closes its stdin, which ends it
    child.kill()
    child.wait()


def _watch(child: "subprocess.Popen[bytes]", rank: int, ended: threading.Event) -> None:
    """gloo notices a dead peer at once. NCCL, or a first meeting, would wait for it, and cannot be interrupted."""
    if (code := child.wait()) and not ended.wait(_GRACE):
        logging.getLogger("tapetum").error("Rank %d ended with %d. The same command resumes the run.", rank, code)
        os._exit(2)


def exit_when_orphaned() -> None:
    def wait() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
