"""The learner's weights onto servers: through files or as an adapter, and what the other transports share."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor

from tapetum.errors import UserError
from tapetum.model.export import write_shards
from tapetum.rollout.vllm.server import Fault, Refused, Server

Tensors = Iterable[tuple[str, Tensor]]


class Labels:
    """Weight versions as servers know them. The prefix tells this run's from another's, and from a restart's."""

    def __init__(self) -> None:
        self.prefix = f"tapetum-{uuid.uuid4().hex[:8]}-"

    def of(self, version: int) -> str:
        return f"{self.prefix}{version}"

    def version(self, label: str) -> int:
        if not label.startswith(self.prefix):
            raise Fault(f"it holds the weights {label!r}, which are not this run's")
        return int(label.removeprefix(self.prefix))


class Transport(Protocol):
    def send(self, tensors: Tensors, servers: Sequence[Server]) -> None:
        """The servers are paused."""

    def close(self) -> None: ...


def on_each(servers: Sequence[Server], action: Callable[[Server], object]) -> None:
    with ThreadPoolExecutor(len(servers)) as pool:
        list(pool.map(action, servers))


def buckets(tensors: Tensors, limit: int, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Each is emptied before the next is filled."""
    bucket: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if bucket and sum(held.nbytes for held in bucket.values()) + tensor.nbytes > limit:
            yield bucket
            bucket.clear()
        bucket[name] = tensor.detach().to(device).contiguous()
    yield bucket


@contextmanager
def weight_update(servers: Sequence[Server]) -> Iterator[None]:
    on_each(servers, lambda server: server.call("/start_weight_update"))
    yield
    on_each(servers, lambda server: server.call("/finish_weight_update", {}))


def abandon_update(server: Server) -> None:
    """Ends one that was cut short, since vLLM would refuse to start another."""
    with suppress(Fault, Refused):
        server.call("/finish_weight_update", {}, timeout=10)


def described(bucket: dict[str, Tensor]) -> dict[str, Any]:
    """As vLLM's `/update_weights` takes it."""
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


@contextmanager
def _filled(folder: Path) -> Iterator[None]:
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"rollout.vllm.folder: cannot write the weights to {folder}: {error}") from error


class DiskTransport:
    """A file for each bucket, in a folder that the servers can read too."""

    def __init__(self, folder: Path, bucket: int) -> None:
        self.folder = folder
        self.bucket = bucket

    def send(self, tensors: Tensors, servers: Sequence[Server]) -> None:
        with _filled(self.folder):
            write_shards(tensors, self.folder, "model", self.bucket)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self.folder)}}
        try:
            on_each(servers, lambda server: server.call("/collective_rpc", reload))
        except Fault as fault:
            raise Fault(f"{fault}. It has to read {self.folder} under that same path") from fault
        finally:
            self.close()

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class Adapters:
    """Each version under its own name and path, since vLLM's prefix cache tells adapters apart by those."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self._written: list[str] = []

    def send(self, label: str, write: Callable[[Path], None], servers: Sequence[Server]) -> None:
        if label not in self._written:
            with _filled(self.folder / label):
                write(self.folder / label)
            self._written.append(label)
        load = {"lora_name": label, "lora_path": str(self.folder / label), "load_inplace": True}
        on_each(servers, lambda server: server.call("/v1/load_lora_adapter", load))

    def drop_old(self, servers: Sequence[Server], keep: int | None = None) -> None:
        while len(self._written) > (self.keep if keep is None else keep):
            label = self._written.pop(0)
            for server in servers:
                with suppress(Fault, Refused):  # a server that was restarted never had it
                    server.call("/v1/unload_lora_adapter", {"lora_name": label}, timeout=10)
            shutil.rmtree(self.folder / label, ignore_errors=True)
