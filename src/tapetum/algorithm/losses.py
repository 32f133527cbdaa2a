"""Policy losses, a value for each token. The learner weights and sums them."""

import torch
from torch import Tensor

from tapetum.algorithm.custom import CustomFunction
from tapetum.config.schema import LOSSES, AlgorithmConfig
from tapetum.errors import UserError
from tapetum.learn.objective import Tokens

_MAX_LOG_RATIO = 20.0  # keeps exp finite
# Float32 rounding in the sampler depends on what was batched together, and so on timing. It must not reach the weights.
_ROUNDING = 1e-4
_OFFERED = (
    "logprobs", "old_logprobs", "sampler_logprobs", "reference_logprobs", "teacher_logprobs", "advantages", "entropy",
    "sequences", "lengths",
)  # fmt: skip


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
        unclipped = -advantages * ratio
        loss = torch.maximum(unclipped, -advantages * bounded)
        if config.dual_clip is not None:
            loss = torch.where(advantages < 0, loss.minimum(-advantages * config.dual_clip), loss)
        clipped = loss != unclipped
    return loss, clipped


def importance_weights(tokens: Tokens, cap: float) -> Tensor:
    """The trainer's probability over the sampler's."""
    gap = tokens.old - tokens.sampled
    return _exp(gap.masked_fill(gap.abs() < _ROUNDING, 0)).clamp(max=cap)


def custom_loss(config: AlgorithmConfig) -> CustomFunction | None:
    return None if config.loss in LOSSES else CustomFunction(config.loss, "algorithm.loss", _OFFERED)


def call_loss(custom: CustomFunction, tokens: Tokens) -> Tensor:
    loss = custom(
        {
            "logprobs": tokens.logprobs,
            "old_logprobs": tokens.old,
            "sampler_logprobs": tokens.sampled,
            "advantages": tokens.advantages,
            "entropy": tokens.entropy,
            "sequences": tokens.owners,
            "lengths": tokens.lengths,
            **{f"{name}_logprobs": logprobs for name, logprobs in tokens.frozen.items()},
        }
    )
    if not isinstance(loss, Tensor) or loss.shape != tokens.logprobs.shape:
        given = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UserError(f"algorithm.loss must give a tensor with a loss for each token, not {given}")
    if tokens.logprobs.requires_grad and not loss.requires_grad:
        raise UserError("algorithm.loss gives a loss with no gradient. Compute it from logprobs or entropy.")
    return loss


def kl_penalty(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimate."""
    away = reference - logprobs
    return _exp(away) - away - 1
