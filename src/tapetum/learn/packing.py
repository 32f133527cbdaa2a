"""Samples into micro-batches: rows of trees inside a token budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tapetum.model.native.trees import Tree
from tapetum.types import Array, Sample

Siblings = list[Sample]  # samples that share a prompt, and so run as one tree


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One without trees is filler, which keeps ranks in step."""

    groups: Sequence[Siblings] = ()
    recomputed_share: float = 0.0  # of its layers, which keep only their input for the backward pass
    keeps_logits: bool = False  # the output head may keep all that its backward pass needs

    def __len__(self) -> int:
        return sum(map(tokens_in, self.groups))

    @property
    def samples(self) -> list[Sample]:
        return [sample for siblings in self.groups for sample in siblings]

    @property
    def trees(self) -> list[Tree]:
        return list(map(Tree.of, self.groups))

    @property
    def routes(self) -> Array | None:
        """The sampler's expert choices in the order of the row, if it recorded them."""
        known = [sample.routes for sample in self.samples if sample.routes is not None]
        if not known or len(known) < len(self.samples):
            return None
        prompts = [siblings[0].routes.prompt for siblings in self.groups if siblings[0].routes]
        return np.concatenate([*prompts, *(routes.rest for routes in known)])


def tokens_in(siblings: Siblings) -> int:
    return len(siblings[0].prompt) + sum(map(len, siblings))


def by_prompt(samples: Iterable[Sample]) -> list[Siblings]:
    groups: dict[int, Siblings] = {}
    for sample in samples:
        groups.setdefault(id(sample.prompt), []).append(sample)
    return list(groups.values())


def image_share(groups: Sequence[Siblings]) -> float:
    """The share of their tokens that come from the tower."""
    segments = [part for siblings in groups for part in (siblings[0].prompt, *(one.tokens for one in siblings))]
    return sum(item.tokens for part in segments for item in part.media) / max(1, sum(map(tokens_in, groups)))


def inseparable(samples: Iterable[Sample]) -> list[Siblings]:
    """Each sample alone, but for the two of a preference pair, whose loss needs both in one micro-batch."""
    runs = groupby(samples, lambda sample: sample if sample.pair is None else sample.pair)
    return [list(run) for _, run in runs]


def split(siblings: Siblings, limit: int) -> list[Siblings]:
    """A tree over the limit becomes several, each with the prompt. A single sample or pair is never cut."""
    first, *others = inseparable(siblings)
    parts = [first]
    for samples in others:
        if tokens_in(parts[-1]) + sum(map(len, samples)) > limit:
            parts.append([])
        parts[-1] += samples
    return parts


def pack(groups: Sequence[Siblings], target: int, limit: int) -> list[list[Siblings]]:
    """Rows of at most `target` tokens. A tree of up to `limit` gets a row to itself.

    They are of like sizes where that takes no more of them, since a GPU waits for the host through a small one.
    """
    parts = sorted((part for siblings in groups for part in split(siblings, limit)), key=tokens_in, reverse=True)
    fewest = _placed(parts, target, 0)
    even = _placed(parts, target, len(fewest))
    return even if len(even) == len(fewest) else fewest


def _placed(parts: list[Siblings], target: int, count: int) -> list[list[Siblings]]:
    """Each goes to the emptiest row, or to a new one if it does not fit there. There are `count` to begin with."""
    rows: list[list[Siblings]] = [[] for _ in range(count)]
    sizes = [0] * count
    for part in parts:
        size = tokens_in(part)
        place = min(range(len(rows)), key=sizes.__getitem__, default=0)
        if not rows or (rows[place] and sizes[place] + size > target):
            place = len(rows)
            rows.append([])
            sizes.append(0)
        rows[place].append(part)
        sizes[place] += size
    return rows
