"""The objective seam: which tokens to train on, and a loss for each. The learner runs the models and normalises."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from tapetum.learn.packing import Branch
from tapetum.types import Episode, Group

FrozenName = Literal["reference"]


class Tokens(NamedTuple):
    """One value for each sampled token in each tensor, the episodes lying end to end."""

    logprobs: Tensor  # carries the gradient
    entropy: Tensor  # so does this
    old: Tensor  # from before this step's first update
    sampled: Tensor  # the sampler's
    frozen: Mapping[str, Tensor]  # those of the reference and the teacher, by name
    advantages: Tensor
    owners: Tensor  # which branch: an episode, or a window of one
    lengths: Tensor  # sampled tokens in the token's branch


class TokenLosses(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]  # also a value a token; their means are logged


class Objective(Protocol):
    frozen_models: tuple[FrozenName, ...]
    metrics: tuple[str, ...]  # the names in `TokenLosses.metrics`
    needs_old: bool  # without it, later updates get the sampler's log-probabilities as `Tokens.old`
    temperature: float
    averaging: str  # token, sequence or constant
    constant_length: int  # what `constant` takes each episode's length to be

    def counts(self, episode: Episode) -> bool:
        """Whether it is in the loss's denominator."""

    def select(self, group: Group) -> list[Branch]:
        """The episodes to run. Only an objective knows which have no gradient, and which have equal ones."""

    def token_losses(self, tokens: Tokens) -> TokenLosses: ...
