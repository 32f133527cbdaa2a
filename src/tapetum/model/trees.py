"""The only batch shape: a packed row of trees, each a prompt and the branches that continue it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tapetum.device import upload
from tapetum.kernels.attention import tree_attention
from tapetum.kernels.convolution import tree_convolution
from tapetum.kernels.delta_rule import DeltaInputs, tree_delta_rule
from tapetum.kernels.forest import Forest
from tapetum.kernels.norm import Scale
from tapetum.kernels.rotary import norm_rotate
from tapetum.model.layers import Rotary
from tapetum.types import Array, Prompt


@dataclass(frozen=True)
class Tree:
    prompt: Prompt
    branches: Sequence[Array]  # input ids; a branch may be empty

    def __len__(self) -> int:
        return len(self.prompt) + sum(len(branch) for branch in self.branches)


def filler(tokens: int) -> Tree:
    """A tree that predicts nothing. It pads a row to a fixed size, or stands for an empty micro-batch."""
    return Tree(Prompt(np.zeros(tokens, np.int64), np.zeros((3, tokens), np.int64)), [])


def row_positions(trees: Sequence[Tree]) -> Array:
    continued = [tree.prompt.next_position + np.arange(len(branch)) for tree in trees for branch in tree.branches]
    return np.concatenate([tree.prompt.positions for tree in trees] + [np.tile(p, (3, 1)) for p in continued], 1)


class TreeRow:
    """The `Core` of training. Boundaries live in `forest`, apart from the positions."""

    def __init__(self, trees: Sequence[Tree], rotary: Rotary, device: torch.device) -> None:
        self.ids = np.concatenate([tree.prompt.ids for tree in trees] + [b for tree in trees for b in tree.branches])
        self.media = [item for tree in trees for item in tree.prompt.media]
        lengths = [[len(branch) for branch in tree.branches] for tree in trees]
        self.forest = Forest([len(tree.prompt) for tree in trees], lengths, device)
        self.cos, self.sin = rotary(upload(row_positions(trees), device))

    def rotate(self, q: Tensor, k: Tensor, scales: tuple[Scale, Scale] | None) -> tuple[Tensor, Tensor]:
        q_scale, k_scale = scales or (None, None)
        return norm_rotate(q, q_scale, self.cos, self.sin), norm_rotate(k, k_scale, self.cos, self.sin)

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
        return tree_attention(*self.rotate(q, k, scales), v, self.forest)

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        return tree_convolution(x, weight, self.forest.parents)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        return tree_delta_rule(inputs, self.forest)[0]
