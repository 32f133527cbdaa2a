"""The engine seam: prompts in, groups of completions out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from tapetum.types import Group, Problem

Meanwhile = Callable[[], None]


def nothing() -> None:
    return


@dataclass(frozen=True)
class Sampling:
    group: int
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None  # 1 is greedy
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    problem: Problem
    seed: tuple[int, ...]
    limits: Sequence[int] | None = None  # a length limit for each completion, where they differ


class Engine(Protocol):
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, meanwhile: Meanwhile = nothing
    ) -> Iterator[tuple[int, Group]]:
        """Each request's index with its group, as soon as the group is complete.

        `meanwhile` is called, perhaps often, at moments when work on the host would not hold up the device.
        """

    def refresh(self, version: int) -> None:
        """The learner's weights have changed; later tokens carry `version`."""

    def resting(self) -> AbstractContextManager[object]:
        """The learner changes its weights inside this, and may need memory that the engine holds."""
        return nullcontext()

    def close(self) -> None:
        """Give up what is being sampled, and whatever lives outside this process. May be called twice."""
        return
