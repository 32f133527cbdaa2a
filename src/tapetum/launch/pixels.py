"""Pixels are too large to broadcast, so only a rank that needs them gets them.

It builds a prompt's again from the row. An observation has no row, so the first rank sends its pixels by digest.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tapetum.data.dataset import PromptDataset
from tapetum.errors import UserError
from tapetum.learn.packing import PackedGroup
from tapetum.types import Episode, Group, Media, Problem, Segment, Task
from tapetum.utils.device import same_gpu


def _missing(item: Media) -> bool:
    return not item.pixels.numel()


def _stripped(segment: Segment) -> Segment:
    return replace(segment, media=tuple(replace(item, pixels=torch.empty(0)) for item in segment.media))


def _filled(episode: Episode, pixels: Mapping[str, Tensor]) -> Episode:
    segments = []
    for segment in episode.segments:
        media = tuple(replace(item, pixels=pixels.get(item.key, item.pixels)) for item in segment.media)
        segments.append(replace(segment, media=media))
    return replace(episode, segments=segments)


def problem_without_pixels(problem: Problem) -> Problem:
    return Problem(problem.row, _stripped(problem.prompt), Task("", None, {}), table=problem.table)


def group_without_pixels(group: Group) -> Group:
    episodes = [replace(episode, segments=list(map(_stripped, episode.segments))) for episode in group.episodes]
    return Group(problem_without_pixels(group.problem), episodes, group.routes)


class PixelStore:
    """`open_dataset` takes a config key. The last `kept` prompts stay built, from sampling to learning."""

    def __init__(self, open_dataset: Callable[[str], PromptDataset], kept: int, threads: int, group: Any) -> None:
        self._dataset = cache(open_dataset)
        self._build = lru_cache(kept)(lambda key, row: self._dataset(key).build(row))
        self._threads = max(1, threads)
        self._group = group

    def restore(self, problems: list[Problem]) -> list[Problem]:
        for problem in problems:
            if any(map(_missing, problem.prompt.media)):
                self._dataset(problem.table)  # opened here, so that the threads do not each open it
        with ThreadPoolExecutor(self._threads, initializer=same_gpu()) as pool:
            return list(pool.map(self._restore, problems))

    def _restore(self, problem: Problem) -> Problem:
        if not any(map(_missing, problem.prompt.media)):
            return problem
        built = self._build(problem.table, problem.row)
        fault = f"{problem.table}: row {problem.row} is not the same on every rank"
        if not isinstance(built, Problem):
            raise UserError(f"{fault}: {built}")
        if [item.key for item in built.prompt.media] != [item.key for item in problem.prompt.media]:
            raise UserError(f"{fault}: its media differ")
        return replace(problem, prompt=built.prompt)

    def fetch(self, everything: list[PackedGroup], own: list[PackedGroup]) -> None:
        """Give pixels to the groups in `own`. All ranks call this together."""
        for packed, problem in zip(own, self.restore([packed.group.problem for packed in own]), strict=True):
            packed.group = replace(packed.group, problem=problem)
        observed = [item for packed in everything for branch in packed.branches for item in branch.episode.media]
        if not observed:
            return
        branches = [branch for packed in own for branch in packed.branches]
        wanted = {item.key for branch in branches for item in branch.episode.media if _missing(item)}
        received = self._exchange(wanted, {item.key: item.pixels for item in observed})
        for branch in branches:
            branch.episode = _filled(branch.episode, received)

    def _exchange(self, wanted: set[str], held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first = dist.get_rank() == 0
        asked: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(wanted, asked if first else None, 0, self._group)
        answers = [{key: held[key] for key in keys} for keys in asked] if first else None
        received: list[Any] = [None]
        dist.scatter_object_list(received, answers, 0, self._group)
        return received[0]
