"""Pixels are too large to broadcast, so only a rank that needs them gets them.

It builds a row's again from the row. An observation has no row, so the first rank sends its pixels by digest.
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
from tapetum.types import Episode, Group, Media, Problem, Segment, Task, Window
from tapetum.utils.device import beside_gpu


def _missing(item: Media) -> bool:
    return not item.pixels.numel()


def _stripped(segment: Segment) -> Segment:
    media = tuple(replace(item, pixels=torch.empty(0)) for item in segment.media)
    return replace(segment, media=media, unprocessed=None)


def _filled(segment: Segment, pixels: Mapping[str, Tensor]) -> Segment:
    media = tuple(replace(item, pixels=pixels.get(item.key, item.pixels)) for item in segment.media)
    return replace(segment, media=media)


def problem_without_pixels(problem: Problem, keep_observed: bool = False) -> Problem:
    prompt = problem.prompt if keep_observed and not problem.table else _stripped(problem.prompt)
    return Problem(problem.row, prompt, Task("", None, {}), table=problem.table)


def _window_without_pixels(window: Window) -> Window:
    problem = window.problem and problem_without_pixels(window.problem)
    return Window(problem, _episode_without_pixels(window.episode), window.routes)


def _episode_without_pixels(episode: Episode) -> Episode:
    return replace(
        episode,
        segments=list(map(_stripped, episode.segments)),
        windows=list(map(_window_without_pixels, episode.windows)),
        for_teacher=episode.for_teacher and _window_without_pixels(episode.for_teacher),
        transcript=None,
    )


def group_without_pixels(group: Group) -> Group:
    episodes = list(map(_episode_without_pixels, group.episodes))
    return Group(problem_without_pixels(group.problem), episodes, group.routes)


def _lacks_row_pixels(problem: Problem) -> bool:
    return bool(problem.table) and any(map(_missing, problem.prompt.media))


def _observed(groups: list[PackedGroup]) -> list[Media]:
    """The media that no row holds."""
    prompts = [packed.group.problem.prompt for packed in groups if not packed.group.problem.table]
    media = [item for prompt in prompts for item in prompt.media]
    return media + [item for packed in groups for branch in packed.branches for item in branch.episode.media]


class PixelStore:
    """`open_dataset` takes a config key. The last `kept` prompts stay built, from sampling to learning."""

    def __init__(self, open_dataset: Callable[[str], PromptDataset], kept: int, threads: int, group: Any) -> None:
        self._dataset = cache(open_dataset)
        self._build = lru_cache(kept)(lambda key, row: self._dataset(key).build(row))
        self._threads = max(1, threads)
        self._group = group

    def restore(self, problems: list[Problem]) -> list[Problem]:
        for problem in problems:
            if _lacks_row_pixels(problem):
                self._dataset(problem.table)  # opened here, so that the threads do not each open it
        with ThreadPoolExecutor(self._threads, initializer=beside_gpu()) as pool:
            return list(pool.map(self._restore, problems))

    def _restore(self, problem: Problem) -> Problem:
        if not _lacks_row_pixels(problem):
            return problem
        built = self._build(problem.table, problem.row)
        fault = f"{problem.table}: row {problem.row} is not the same on every rank"
        if not isinstance(built, Problem):
            raise UserError(f"{fault}: {built}")
        if [item.key for item in built.prompt.media] != [item.key for item in problem.prompt.media]:
            raise UserError(f"{fault}: its media differ")
        return replace(problem, prompt=replace(problem.prompt, media=built.prompt.media))

    def fetch(self, everything: list[PackedGroup], own: list[PackedGroup]) -> None:
        """Give pixels to the groups in `own`. All ranks call this together."""
        for packed, problem in zip(own, self.restore([packed.group.problem for packed in own]), strict=True):
            packed.group = replace(packed.group, problem=problem)
        if not (observed := _observed(everything)):
            return
        wanted = {item.key for item in _observed(own) if _missing(item)}
        received = self._exchange(wanted, {item.key: item.pixels for item in observed})
        for packed in own:
            problem = packed.group.problem
            packed.group = replace(packed.group, problem=replace(problem, prompt=_filled(problem.prompt, received)))
            for branch in packed.branches:
                segments = [_filled(segment, received) for segment in branch.episode.segments]
                branch.episode = replace(branch.episode, segments=segments)

    def _exchange(self, wanted: set[str], held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first = dist.get_rank() == 0
        asked: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(wanted, asked if first else None, 0, self._group)
        answers = [{key: held[key] for key in keys} for keys in asked] if first else None
        received: list[Any] = [None]
        dist.scatter_object_list(received, answers, 0, self._group)
        return received[0]
