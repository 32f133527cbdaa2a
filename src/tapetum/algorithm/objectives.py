"""What a step optimises."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.algorithm.losses import call_loss, custom_loss, importance_weights, kl_penalty, policy_loss
from tapetum.config.schema import LOSSES, AlgorithmConfig, Config, RolloutConfig
from tapetum.errors import UserError
from tapetum.learn.objective import Objective, TokenLosses, Tokens

_WIDE_CLIP = 0.1  # bf16 rounds a log-probability by 0.01 to 0.03


def needs_old_pass(config: Config) -> bool:
    """Whether later updates need the trainer's own log-probabilities from before the first.

    In bf16, any update changes how every log-probability rounds. The trainer's old ones are then hardly nearer to its
    new ones than are those of a sampler that had the same weights.
    """
    algorithm = config.algorithm
    rollout = config.rollout
    if config.teacher.path:
        return True
    if algorithm.ratio != "auto":
        return algorithm.ratio == "trainer"
    same_weights = rollout.engine == "native" and not rollout.max_staleness and not rollout.precision
    tolerant = algorithm.loss in ("clip", "cispo", "sapo") and min(algorithm.clip_range) >= _WIDE_CLIP
    return not (config.model.dtype == "bfloat16" and same_weights and tolerant)


class PolicyGradient(Objective):
    """GRPO and its variants. A teacher adds to each token's advantage; a KL term and an entropy bonus, to its loss."""

    def __init__(self, config: Config) -> None:
        algorithm = config.algorithm
        teacher_weight = config.teacher.weight if config.teacher.path else 0.0
        self.config = algorithm
        self.teacher_weight = teacher_weight
        self.custom = custom_loss(algorithm)
        asked = self.custom.named if self.custom else set()
        if "teacher_logprobs" in asked and not teacher_weight:
            raise UserError("algorithm.loss: it asks for teacher_logprobs, which needs teacher.path")
        self.frozen_models = ("reference",) if algorithm.kl or "reference_logprobs" in asked else ()
        logged = {"logprob_gap": True, "clipped": self.custom is None, "kl": algorithm.kl, "teacher_kl": teacher_weight}
        self.metrics = tuple(name for name, present in logged.items() if present)
        self.needs_old = needs_old_pass(config)
        self.temperature = config.rollout.temperature

    def token_losses(self, tokens: Tokens) -> TokenLosses:
        config = self.config
        metrics = {}
        if self.teacher_weight:
            metrics["teacher_kl"] = tokens.old - tokens.frozen["teacher"]
            tokens = tokens._replace(advantages=tokens.advantages - self.teacher_weight * metrics["teacher_kl"])
        if config.ratio == "sampler":  # which makes the importance correction 1
            tokens = tokens._replace(old=tokens.sampled)
        if self.custom is None:
            loss, clipped = policy_loss(tokens, config)
            metrics["clipped"] = clipped.float()
        else:
            loss = call_loss(self.custom, tokens)
        if config.importance_cap is not None:
            loss = loss * importance_weights(tokens, config.importance_cap)
        if config.kl:
            kl = kl_penalty(tokens.logprobs, tokens.frozen["reference"])
            loss = loss + config.kl * kl
            metrics["kl"] = kl.detach()
        if config.entropy:
            loss = loss - config.entropy * tokens.entropy
        return TokenLosses(loss, metrics)


class Supervised(Objective):
    """The mean negative log-probability of the replies' tokens."""

    frozen_models = ()
    metrics = ()
    needs_old = False
    temperature = 1.0

    def token_losses(self, tokens: Tokens) -> TokenLosses:
        return TokenLosses(-tokens.logprobs, {})


def pair_figures(chosen: Tensor, rejected: Tensor, beta: float) -> dict[str, Tensor]:
    """DPO's loss and metrics for each pair, from its replies' log-probabilities less the reference's."""
    margin = beta * (chosen - rejected)
    return {
        "loss": -F.logsigmoid(margin),
        "accuracy": (1 + margin.sign()) / 2,  # a tie, as at the start, is a coin's toss
        "margin": margin,
        "chosen_reward": beta * chosen,
        "rejected_reward": beta * rejected,
    }


class Preference(Objective):
    """DPO. A chosen reply has the advantage 1, and a rejected one -1. A pair's tokens share its loss equally."""

    frozen_models = ("reference",)
    metrics = ("accuracy", "margin", "chosen_reward", "rejected_reward")
    needs_old = False
    temperature = 1.0

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def token_losses(self, tokens: Tokens) -> TokenLosses:
        def over_its_pair(values: Tensor) -> Tensor:
            return torch.zeros_like(values).index_add(0, tokens.pairs, values)[tokens.pairs]

        # In float64, the order in which a GPU adds does not show.
        gains = (tokens.logprobs - tokens.frozen["reference"]).double()
        chosen, rejected = (over_its_pair(gains * (tokens.advantages == sign)) for sign in (1, -1))
        figures = pair_figures(chosen, rejected, self.beta)
        shares = 1 / over_its_pair(torch.ones_like(tokens.advantages))
        metrics = {name: figures[name].detach().float() for name in self.metrics}
        return TokenLosses((figures["loss"] * shares).float(), metrics, shares)


def ratio_note(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> str | None:
    """Says so where settings would have no effect."""
    bounds = algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
    matters = rollout.max_staleness or algorithm.loss != "clip" or any(bound is not None for bound in bounds)
    if algorithm.updates > 1 or algorithm.ratio == "sampler" or algorithm.loss not in LOSSES or not matters:
        return None
    return (
        "With algorithm.updates=1 the ratio is always 1, even for stale samples, so algorithm.loss and clipping do "
        "not change the gradient. Raise algorithm.updates, or set algorithm.ratio=sampler."
    )
