"""The few types that travel between data, engine, rewards and learner."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy.typing as npt

if TYPE_CHECKING:  # reward processes import this file, and start in a fraction of the time without torch
    from torch import Tensor

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True, eq=False)
class Media:
    """One input of the vision tower: an image, a tile of an image, or a clip."""

    pixels: "Tensor"
    grid: tuple[int, int, int]  # patches in time, height and width
    tokens: int
    key: str  # a digest of the pixels, since equal placeholder ids hide different images
    seconds: float = 1.0  # between a clip's patches in time


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Array  # [tokens], placeholders expanded
    positions: Array  # [3, tokens]
    media: tuple[Media, ...] = ()  # in the order of their placeholders

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def next_position(self) -> int:
        return int(self.positions.max()) + 1


@dataclass(frozen=True)
class Task:
    """A row as a reward function sees it."""

    prompt: str | list[dict[str, Any]]
    answer: Any
    columns: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Problem:
    row: int
    prompt: Prompt
    task: Task
    text: str = ""  # the rendered prompt, placeholders not expanded
    thumbnails: tuple[bytes, ...] = ()
    table: str = ""  # the config key of the data that holds the row


@dataclass(eq=False)
class Completion:
    ids: Array  # with the stop token, if one was drawn
    logprobs: Array  # the sampler's
    truncated: bool
    version: int  # of the weights that sampled it
    routes: Array | None = None  # [tokens - 1, expert layers, top k]: the last token is never an input
    text: str = ""
    reward: float | None = None  # None when scoring failed
    error: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    advantage: float = 0.0


@dataclass(eq=False)
class Group:
    problem: Problem
    completions: list[Completion]
    routes: Array | None = None  # the prompt's expert choices

    @property
    def tied(self) -> bool:
        return len({c.reward for c in self.completions if c.reward is not None}) < 2
