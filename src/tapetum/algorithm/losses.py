"""Policy losses, a value for each token. The learner weights and sums them."""

import torch
from torch import Tensor

from tapetum.config.schema import AlgorithmConfig
from tapetum.learn.objective import Tokens

_MAX_LOG_RATIO = 20.0  # keeps exp finite
# Float32 rounding in the sampler depends on what was batched together, and so on timing. It must not reach the weights.
_ROUNDING = 1e-4


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def _ratio(tokens: Tokens, config: AlgorithmConfig) -> Tensor:
    change = tokens.logprobs - tokens.old
    if config.loss != "gspo":
        return _exp(change)
    # Every token takes its episode's geometric mean ratio as a value, and its own gradient.
    means = torch.zeros_like(change).index_add_(0, tokens.owners, change.detach() / tokens.lengths)
    return _exp(means[tokens.owners] + (change - change.detach()))


def policy_loss(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The loss, and where clipping acted."""
    ratio = _ratio(tokens, config)
    advantages = tokens.advantages
    low, high = config.clip_range
    bounded = ratio.clamp(1 - low, 1 + high)
    if config.loss == "cispo":
        loss = -bounded.detach() * advantages * tokens.logprobs
        clipped = bounded != ratio
    elif config.loss == "sapo":
        tau = torch.where(advantages > 0, config.sapo_tau_positive, config.sapo_tau_negative)
        loss = -advantages * torch.sigmoid(tau * (ratio - 1)) * 4 / tau
        clipped = torch.zeros_like(ratio)
    else:
        plain = -advantages * ratio
        loss = torch.maximum(plain, -advantages * bounded)
        if config.dual_clip is not None:
            loss = torch.where(advantages < 0, loss.minimum(-advantages * config.dual_clip), loss)
        clipped = loss != plain
    if config.importance_cap is not None:
        gap = tokens.old - tokens.sampled
        loss = loss * _exp(gap.masked_fill(gap.abs() < _ROUNDING, 0)).clamp(max=config.importance_cap)
    return loss, clipped


def kl_penalty(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimate."""
    away = reference - logprobs
    return _exp(away) - away - 1
