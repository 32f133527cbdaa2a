"""The only batch shape: a packed row of trees, each a prompt and the branches that continue it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from tapetum.kernels.attention import tree_attention
from tapetum.kernels.convolution import tree_convolution
from tapetum.kernels.delta_rule import tree_delta_rule
from tapetum.kernels.forest import Forest
from tapetum.kernels.masked import MaskedRow
from tapetum.kernels.rotary import norm_rotate
from tapetum.kernels.types import DeltaInputs, Rule, Scale
from tapetum.model.native.paged import PagedModel
from tapetum.types import Array, Media, Sample, Segment
from tapetum.utils.device import upload


@dataclass(frozen=True)
class Tree:
    prompt: Segment
    branches: Sequence[Segment]  # a branch may be empty
    observed: int = 0  # tokens in the branches that were not sampled, and so are not predicted

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Tree":
        """For samples that share their prompt."""
        observed = sum(len(sample.tokens) - len(sample.logprobs) for sample in samples)
        return cls(samples[0].prompt, [sample.inputs for sample in samples], observed)

    def __len__(self) -> int:
        return len(self.prompt) + sum(len(branch) for branch in self.branches)

    @property
    def predicted(self) -> int:
        return sum(len(branch) + 1 for branch in self.branches) - self.observed

    @property
    def media(self) -> list[Media]:
        return [item for segment in (self.prompt, *self.branches) for item in segment.media]


def filler(tokens: int) -> Tree:
    """A tree that predicts nothing. It pads a row to a fixed size, or stands for an empty micro-batch."""
    return Tree(Segment(np.zeros(tokens, np.int64), np.zeros((3, tokens), np.int64)), [])


def row_positions(trees: Sequence[Tree]) -> Array:
    positions = [tree.prompt.positions for tree in trees]
    for tree in trees:
        start = tree.prompt.next_position
        positions += [start + branch.positions for branch in tree.branches]
    return np.concatenate(positions, 1)


class TreeRow:
    """The `AttentionBackend` of training. Boundaries live in `forest`, apart from the positions."""

    def __init__(self, trees: Sequence[Tree], model: PagedModel) -> None:
        device = model.device
        segments = [tree.prompt for tree in trees] + [branch for tree in trees for branch in tree.branches]
        self.ids = np.concatenate([segment.ids for segment in segments])
        self.media = [item for segment in segments for item in segment.media]
        lengths = [[len(branch) for branch in tree.branches] for tree in trees]
        self.forest = Forest([len(tree.prompt) for tree in trees], lengths, device)
        self.positions = upload(row_positions(trees), device)
        self.placeholders = model.spec.placeholders
        if model.rotary is not None:
            self.cos, self.sin = model.rotary(self.positions)

    @cached_property
    def masked(self) -> MaskedRow:
        return MaskedRow.of_trees(self.forest, np.isin(self.ids, self.placeholders))

    def rotate(self, q: Tensor, k: Tensor, scales: tuple[Scale, Scale] | None) -> tuple[Tensor, Tensor]:
        q_scale, k_scale = scales or (None, None)
        return norm_rotate(q, q_scale, self.cos, self.sin), norm_rotate(k, k_scale, self.cos, self.sin)

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        return tree_attention(*self.rotate(q, k, scales), v, self.forest)

    def attend_rotated(self, index: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule, stores: bool) -> Tensor:
        return self.masked.attend(q, k, v, rule, partial(tree_attention, forest=self.forest))

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return tree_convolution(x, weight, self.forest.parents)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        return tree_delta_rule(inputs, self.forest)[0]
