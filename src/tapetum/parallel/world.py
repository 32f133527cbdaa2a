"""A process's place among the ranks, and joining them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = timedelta(hours=1)  # ranks can be that far apart in reading or writing a large checkpoint


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    store: Callable[[], Any] | None = None  # None is torchrun's

    @classmethod
    def from_torchrun(cls) -> "World | None":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return None
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        return cls(rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def select_gpu(self) -> None:
        if self.local_rank < torch.cuda.device_count():
            torch.cuda.set_device(self.local_rank)

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = self.store() if self.store else None
        dist.init_process_group(backend, timeout=TIMEOUT, world_size=self.size, rank=self.rank, store=store)
        try:
            yield
        except BaseException:
            # NCCL's orderly end would wait for ranks that are still inside a collective.
            dist.distributed_c10d._abort_process_group() if backend == "nccl" else dist.destroy_process_group()
            raise
        dist.destroy_process_group()
