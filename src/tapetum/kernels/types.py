"""The arguments that an operation's eager and fused versions share."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PAGE = 64  # tokens
MAX_PIECES = 16  # of one sequence
FP8 = torch.float8_e4m3fn
FP8_LARGEST = torch.finfo(FP8).max
LEAST_SCALE = 1e-20  # for a row of zeros
PEAK_BLOCK = 128  # logits, of which top-k sampling first looks only at the largest
NF4_BLOCK = 64  # values that share a scale


class Scale(NamedTuple):
    """An RMS norm that multiplies by `weight + offset`. Zero-centred norms have an offset of 1."""

    weight: Tensor
    eps: float
    offset: float


class LowRank(NamedTuple):
    """A pair of LoRA factors for each part of a stacked projection."""

    down: Tensor  # [pairs * rank, inputs]
    up: Tensor  # [outputs, rank]
    blocks: Tensor  # [outputs, pairs, 1]: 1 where the pair is that output's
    factor: float


class Projection(NamedTuple):
    """All that a linear layer computes with."""

    weight: Tensor  # [outputs, inputs]; in NF4, two values to a byte
    bias: Tensor | None = None
    scales: Tensor | None = None  # in FP8 one for each output, in NF4 for each block
    levels: Tensor | None = None  # what NF4's 16 codes stand for
    lora: LowRank | None = None


class DeltaInputs(NamedTuple):
    q: Tensor  # [tokens, key heads, key size], not yet of unit length
    k: Tensor
    v: Tensor  # [tokens, value heads, value size]
    a: Tensor  # [tokens, value heads], before the softplus
    b: Tensor  # [tokens, value heads], before the sigmoid
    log_rate: Tensor  # [value heads]
    a_bias: Tensor

    def gated(self) -> tuple[Tensor, ...]:
        """Queries, keys, values, the logarithm of the decay, and the write strength."""
        decay = -self.log_rate.float().exp() * F.softplus(self.a.float() + self.a_bias.float())
        return self.q, self.k, self.v, decay, self.b.float().sigmoid()


class KeysValues(NamedTuple):
    """One layer's cache."""

    data: Tensor  # [2, key heads, slots, size]
    scales: Tensor | None = None  # [2, key heads, slots, 1], where the data is FP8


class Reads(NamedTuple):
    """What a batch of `rows` reads. Sequences `0:rows` are the rows' own tokens; the rest are shared by rows."""

    tables: Tensor  # [2 * rows, pages]
    lengths: Tensor  # [2 * rows]
    pieces: Tensor  # [capacity, 6]: first row, rows, sequence, piece, pieces, place among the row's results
    counts: Tensor  # [rows]: results to merge; 0 for a padding row
    tile: int  # most rows that one piece serves
    starts: Tensor  # [2 * rows]: the tokens that come before each sequence


ImageSight = Literal["causal", "inside the window", "whole"]  # how much of its own image a token sees


class Rule(NamedTuple):
    """How a layer's attention departs from the causal one."""

    window: int = 0  # a token sees this many, itself included
    images: ImageSight = "causal"
    cap: float = 0.0  # of the scores, by a tanh


CAUSAL = Rule()


class Distribution(NamedTuple):
    """How a token is drawn. The rows of one decode batch agree on it."""

    temperature: float
    top_k: int | None
    top_p: float


class KvShape(NamedTuple):
    """Of one layer of the cache."""

    heads: int
    kv_heads: int
    size: int


class Rows(NamedTuple):
    """Where each row of a decode batch stands."""

    tokens: Tensor  # the last that it drew
    positions: Tensor
    slots: Tensor  # of its delta-net state
    remaining: Tensor  # the most tokens that it may still draw


class Step(NamedTuple):
    number: int  # from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_scale: float
