"""Groups into micro-batches: rows of trees inside a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tapetum.model.trees import Tree
from tapetum.types import Array, Completion, Group


@dataclass
class Branch:
    completion: Completion
    copies: int = 1

    def __len__(self) -> int:
        return len(self.completion.ids) - 1  # the last token predicts nothing


@dataclass
class Bough:
    """A group's prompt with some or all of its completions."""

    group: Group
    branches: list[Branch]

    def __len__(self) -> int:
        return len(self.group.problem.prompt) + sum(map(len, self.branches))


@dataclass
class MicroBatch:
    boughs: list[Bough] = field(default_factory=list)
    recompute: bool = False  # activation checkpointing
    old: Tensor | None = None  # log-probabilities from before the step's first update
    reference: Tensor | None = None  # the reference model's

    def __len__(self) -> int:
        return sum(map(len, self.boughs))

    @property
    def branches(self) -> list[Branch]:
        return [branch for bough in self.boughs for branch in bough.branches]

    @property
    def trees(self) -> list[Tree]:
        return [
            Tree(b.group.problem.prompt, [branch.completion.ids[:-1] for branch in b.branches]) for b in self.boughs
        ]

    @property
    def routes(self) -> Array | None:
        """The sampler's expert choices in the order of the row, if it recorded them."""
        parts = [bough.group.routes for bough in self.boughs] + [branch.completion.routes for branch in self.branches]
        known = [part for part in parts if part is not None]
        return np.concatenate(known) if len(known) == len(parts) else None


def merge_copies(completions: Sequence[Completion]) -> list[Branch]:
    """Equal completions with equal advantages have equal gradients, so one runs for all."""
    merged: dict[tuple[bytes, float, int], Branch] = {}
    for completion in completions:
        key = completion.ids.tobytes(), completion.advantage, completion.version
        merged.setdefault(key, Branch(completion, 0)).copies += 1
    return list(merged.values())


def split(bough: Bough, limit: int) -> list[Bough]:
    """A group over the limit becomes several trees, each with the prompt. A single completion is never cut."""
    parts = [Bough(bough.group, [])]
    for branch in bough.branches:
        if parts[-1].branches and len(parts[-1]) + len(branch) > limit:
            parts.append(Bough(bough.group, []))
        parts[-1].branches.append(branch)
    return parts


def pack(boughs: Sequence[Bough], target: int, limit: int) -> list[MicroBatch]:
    """First fit, largest first, into rows of `target` tokens. A tree of up to `limit` gets a row to itself."""
    batches: list[MicroBatch] = []
    free: list[int] = []
    for part in sorted((part for bough in boughs for part in split(bough, limit)), key=len, reverse=True):
        size = len(part)
        place = next((place for place, room in enumerate(free) if room >= size), len(free))
        if place == len(free):
            batches.append(MicroBatch())
            free.append(target)
        batches[place].boughs.append(part)
        free[place] -= size
    return batches
