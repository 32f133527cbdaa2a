"""What a step optimises."""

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
