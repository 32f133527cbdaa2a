"""Groups into micro-batches: rows of trees inside a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from tapetum.model.trees import Tree
from tapetum.types import Array, Episode, Group


@dataclass
class Branch:
    """An episode as it is trained on."""

    episode: Episode
    advantages: Array  # for each sampled token
    copies: int = 1  # equal episodes that it stands for
    whole_length: int | None = None  # sampled tokens in the episode that it is a window of
    teacher_logprobs: Array | None = None

    @classmethod
    def of(cls, episode: Episode) -> "Branch":
        """Every token gets the episode's advantage."""
        return cls(episode, np.full(episode.length, episode.advantage), teacher_logprobs=episode.teacher_logprobs)

    def __len__(self) -> int:
        return len(self.episode) - 1  # the last token predicts nothing


@dataclass
class PackedGroup:
    """A group's prompt with some or all of its episodes."""

    group: Group
    branches: list[Branch]

    def __len__(self) -> int:
        return len(self.group.problem.prompt) + sum(map(len, self.branches))

    @property
    def tree(self) -> Tree:
        return Tree.of(self.group.problem.prompt, [branch.episode for branch in self.branches])


@dataclass
class MicroBatch:
    """One without groups is filler, which keeps ranks in step."""

    groups: list[PackedGroup] = field(default_factory=list)
    recompute: bool = False  # activation checkpointing
    kept_share: float = 0.0  # of its layers, which `recompute` spares
    roomy: bool = False  # the output head may keep all that its backward pass needs
    later: bool = False  # it follows the step's first update
    old: Tensor | None = None  # log-probabilities from before that update
    frozen: dict[str, Tensor] = field(default_factory=dict)  # those of frozen models, by name

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    @property
    def branches(self) -> list[Branch]:
        return [branch for packed in self.groups for branch in packed.branches]

    @property
    def episodes(self) -> list[Episode]:
        return [branch.episode for branch in self.branches]

    @property
    def trees(self) -> list[Tree]:
        return [packed.tree for packed in self.groups]

    @property
    def routes(self) -> Array | None:
        """The sampler's expert choices in the order of the row, if it recorded them."""
        parts = [packed.group.routes for packed in self.groups] + [episode.routes for episode in self.episodes]
        known = [part for part in parts if part is not None]
        return np.concatenate(known) if known and len(known) == len(parts) else None


def carry_old(batches: Sequence[MicroBatch], repacked: Sequence[MicroBatch]) -> None:
    """For the same episodes, packed anew."""
    old: dict[Episode, Tensor] = {}
    for batch in batches:
        if batch.old is not None:
            old |= zip(batch.episodes, batch.old.split([episode.length for episode in batch.episodes]), strict=True)
    for batch in repacked:
        batch.later = batches[0].later
        if old:
            batch.old = torch.cat([old[episode] for episode in batch.episodes])


def merge_copies(branches: Sequence[Branch]) -> list[Branch]:
    """Equal episodes with equal advantages have equal gradients, so one runs for all."""
    merged: dict[object, Branch] = {}
    for branch in branches:
        episode = branch.episode
        images = tuple(item.key for item in episode.media)  # which equal placeholder ids would hide
        key: object = (
            images,
            *(values.tobytes() for values in (episode.ids, episode.mask, episode.versions, branch.advantages)),
        )
        if episode.windows:  # which may have other prompts
            key = episode
        merged.setdefault(key, replace(branch, copies=0)).copies += branch.copies
    return list(merged.values())


def by_prompt(group: Group, branches: Sequence[Branch]) -> list[PackedGroup]:
    """An episode whose context was rewritten is trained in windows, each behind the prompt that it saw."""
    shared = PackedGroup(group, [])
    packed = [shared]
    for branch in branches:
        if not branch.episode.windows:
            shared.branches.append(branch)
        start = 0
        for window in branch.episode.windows:
            end = start + window.episode.length
            part = Branch(window.episode, branch.advantages[start:end], branch.copies, branch.episode.length)
            if branch.teacher_logprobs is not None:
                part.teacher_logprobs = branch.teacher_logprobs[start:end]
            if window.problem is None:
                shared.branches.append(part)
            else:
                packed.append(PackedGroup(Group(window.problem, [window.episode], window.routes), [part]))
            start = end
    return [one for one in packed if one.branches]


def image_share(groups: Sequence[PackedGroup]) -> float:
    """Of their tokens."""
    media = [item for packed in groups for item in packed.group.problem.prompt.media]
    media += [item for packed in groups for branch in packed.branches for item in branch.episode.media]
    return sum(item.tokens for item in media) / max(1, sum(map(len, groups)))


def split(packed: PackedGroup, limit: int) -> list[PackedGroup]:
    """A group over the limit becomes several trees, each with the prompt. A single episode is never cut."""
    parts = [PackedGroup(packed.group, [])]
    for branch in packed.branches:
        if parts[-1].branches and len(parts[-1]) + len(branch) > limit:
            parts.append(PackedGroup(packed.group, []))
        parts[-1].branches.append(branch)
    return parts


def pack(groups: Sequence[PackedGroup], target: int, limit: int) -> list[MicroBatch]:
    """First fit, largest first, into rows of `target` tokens. A tree of up to `limit` gets a row to itself."""
    batches: list[MicroBatch] = []
    free: list[int] = []
    for part in sorted((part for packed in groups for part in split(packed, limit)), key=len, reverse=True):
        size = len(part)
        place = next((place for place, room in enumerate(free) if room >= size), len(free))
        if place == len(free):
            batches.append(MicroBatch())
            free.append(target)
        batches[place].groups.append(part)
        free[place] -= size
    return batches
