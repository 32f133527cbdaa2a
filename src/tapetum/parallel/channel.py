"""The first rank runs the loop. What it asks of the learner or the engine, it broadcasts, and all ranks do together."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tapetum.device import selected
from tapetum.errors import UserError
from tapetum.parallel.world import Hold


class RankLost(UserError):
    """Another rank has gone."""


class Channel:
    """Has a group of its own, so that sampling and learning can each use one from their own threads."""

    def __init__(self, device: torch.device) -> None:
        # The other ranks wait here for as long as a vLLM server, a reward or an export takes.
        self.group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        self.device = device
        self.target: Any = None
        self._lock, self._failure = threading.Lock(), list[BaseException]()

    def call(self, hold: Hold, method: str, *arguments: Any, sent: tuple[Any, ...] | None = None) -> Any:
        """The other ranks get `sent` in place of `arguments`, if that is given."""
        with hold(), self._lock, selected(self.device):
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
                getattr(self.target, message[0][0])(*message[0][1])

    def gather(self, value: Any) -> list[Any]:
        """On the first rank, every rank's value."""
        values: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(value, values if dist.get_rank() == 0 else None, 0, self.group)
        return values

    def close(self) -> None:
        with self._lock:
            if not self._failure:
                self._failure.append(RankLost("The ranks have been dismissed."))
                with suppress(RuntimeError):  # from a rank that has gone already
                    dist.broadcast_object_list([None], 0, self.group)


def explained(error: BaseException) -> BaseException:
    text = f"{error} {error.__cause__}"
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text):
        return RankLost(f"Another rank has stopped. The same command resumes from the last checkpoint.\n{text[:300]}")
    return error
