"""The objective seam: a loss for each token. The learner runs the models, and weights and sums the losses."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

FrozenName = Literal["reference"]


class Tokens(NamedTuple):
    """One value for each sampled token in each tensor, the samples lying end to end."""

    logprobs: Tensor  # carries the gradient
    entropy: Tensor  # so does this
    old: Tensor  # from before this step's first update
    sampled: Tensor  # the sampler's
    frozen: Mapping[str, Tensor]  # those of the reference and the teacher, by name
    advantages: Tensor
    owners: Tensor  # which sample
    pairs: Tensor  # which preference pair, from 0. A sample that is in none is alone in its own
    lengths: Tensor  # sampled tokens in the token's sample


class TokenLosses(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]  # also a value a token; their means are logged
    shares: Tensor | None = None  # of each token in those means, unless all count alike


class Objective(Protocol):
    frozen_models: tuple[FrozenName, ...]
    metrics: tuple[str, ...]  # the names in `TokenLosses.metrics`, and `logprob_gap` if a sampler drew the tokens
    needs_old: bool  # without it, later updates get the sampler's log-probabilities as `Tokens.old`
    temperature: float

    def token_losses(self, tokens: Tokens) -> TokenLosses: ...
