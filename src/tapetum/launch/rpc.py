"""Calls from the first rank, which runs the loop, to all ranks."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tapetum.errors import UserError
from tapetum.utils.device import selected


class RankLost(UserError):
    """Another rank has gone."""


def patient_group() -> Any:
    """For calls between ranks, which wait for as long as a vLLM server, a reward or an export takes."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


class CollectiveRpc:
    """The first rank broadcasts a call, and every rank makes it on its own `target`."""

    def __init__(self, target: Any, device: torch.device) -> None:
        self.group = patient_group()
        self.target = target
        self.device = device
        self._lock = threading.Lock()
        self._failure: list[BaseException] = []

    def call(self, method: str, *arguments: Any, sent: tuple[Any, ...] | None = None) -> Any:
        """The other ranks get `sent` in place of `arguments`, if that is given."""
        with self._lock, selected(self.device):
            if self._failure:  # the ranks are no longer in step
                raise self._failure[0]
            try:
                dist.broadcast_object_list([(method, arguments if sent is None else sent)], 0, self.group)
                return getattr(self.target, method)(*arguments)
            except BaseException as error:
                self._failure.append(explained(error))
                raise self._failure[0] from error.__cause__

    def serve(self) -> None:
        with selected(self.device):
            while True:
                message: list[Any] = [None]
                dist.broadcast_object_list(message, 0, self.group)
                if message[0] is None:
                    return
                method, arguments = message[0]
                getattr(self.target, method)(*arguments)

    def close(self) -> None:
        with self._lock:
            if not self._failure:
                self._failure.append(RankLost("The ranks have been dismissed."))
                with suppress(RuntimeError):  # from a rank that has gone already
                    dist.broadcast_object_list([None], 0, self.group)


def explained(error: BaseException) -> BaseException:
    text = f"{error} {error.__cause__}"
    if "connectFullMesh" in text or ("gloo" in text and "Connection refused" in text):
        return RankLost(
            "The ranks cannot reach each other. gloo listens on the address of each machine's host name, which may be "
            f"loopback. Set GLOO_SOCKET_IFNAME on each to the interface that the others reach.\n{text[:300]}"
        )
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text):
        return RankLost(f"Another rank has stopped. The same command resumes from the last checkpoint.\n{text[:300]}")
    return error
