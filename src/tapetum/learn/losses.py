"""Policy losses, a value for each token. The learner weights and sums them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tapetum.config import AlgorithmConfig

_MAX_LOG_RATIO = 20.0  # keeps exp finite


class Tokens(NamedTuple):
    """One value a token in each tensor, the completions lying end to end."""

    logprobs: Tensor  # carries the gradient
    old: Tensor  # the trainer's, before this step's first update
    sampled: Tensor  # the sampler's
    reference: Tensor | None
    advantages: Tensor
    owners: Tensor  # which completion
    lengths: Tensor  # of the token's completion


class Losses(NamedTuple):
    loss: Tensor
    clipped: Tensor
    kl: Tensor


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def _ratio(tokens: Tokens, config: AlgorithmConfig) -> Tensor:
    change = tokens.logprobs - tokens.old
    if config.loss != "gspo":
        return _exp(change)
    # Every token takes its completion's geometric mean ratio as a value, and its own gradient.
    means = torch.zeros_like(change).index_add_(0, tokens.owners, change.detach() / tokens.lengths)
    return _exp(means[tokens.owners] + (change - change.detach()))


def token_losses(tokens: Tokens, config: AlgorithmConfig) -> Losses:
    ratio, advantages = _ratio(tokens, config), tokens.advantages
    low, high = config.clip_range
    bounded = ratio.clamp(1 - low, 1 + high)
    if config.loss == "cispo":
        loss, clipped = -bounded.detach() * advantages * tokens.logprobs, bounded != ratio
    elif config.loss == "sapo":
        tau = torch.where(advantages > 0, config.sapo_tau_positive, config.sapo_tau_negative)
        loss, clipped = -advantages * torch.sigmoid(tau * (ratio - 1)) * 4 / tau, torch.zeros_like(ratio)
    else:
        plain = -advantages * ratio
        loss = torch.maximum(plain, -advantages * bounded)
        if config.dual_clip is not None:
            loss = torch.where(advantages < 0, loss.minimum(-advantages * config.dual_clip), loss)
        clipped = loss != plain
    if config.importance_cap is not None:
        loss = loss * _exp(tokens.old - tokens.sampled).clamp(max=config.importance_cap)
    kl = torch.zeros_like(loss)
    if tokens.reference is not None:
        away = tokens.reference - tokens.logprobs
        kl = _exp(away) - away - 1
        loss = loss + config.kl * kl
    return Losses(loss, clipped.float(), kl.detach())
