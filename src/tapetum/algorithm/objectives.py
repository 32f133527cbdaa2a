"""What a step optimises."""

from tapetum.algorithm.advantages import counts_in_loss
from tapetum.algorithm.losses import kl_penalty, policy_loss
from tapetum.config.schema import AlgorithmConfig, RolloutConfig
from tapetum.learn.objective import Objective, TokenLosses, Tokens
from tapetum.learn.packing import Branch, merge_copies
from tapetum.types import Episode, Group


class PolicyGradient(Objective):
    """GRPO and its variants, with an optional KL term towards the reference model."""

    def __init__(self, algorithm: AlgorithmConfig, temperature: float, longest_episode: int) -> None:
        self.config = algorithm
        self.frozen_models = ("reference",) if algorithm.kl else ()
        self.metrics = ("clipped", "kl") if algorithm.kl else ("clipped",)
        self.temperature = temperature
        self.averaging = algorithm.averaging
        self.constant_length = longest_episode

    def counts(self, episode: Episode) -> bool:
        return counts_in_loss(episode, self.config)

    def select(self, group: Group) -> list[Branch]:
        """An episode without advantage has no gradient, unless there is a KL term."""
        counted = [episode for episode in group.episodes if self.counts(episode)]
        return merge_copies([Branch.of(episode) for episode in counted if episode.advantage or self.config.kl])

    def token_losses(self, tokens: Tokens) -> TokenLosses:
        if self.config.ratio == "sampler":  # which makes the importance correction 1
            tokens = tokens._replace(old=tokens.sampled)
        loss, clipped = policy_loss(tokens, self.config)
        metrics = {"clipped": clipped.float()}
        if self.config.kl:
            kl = kl_penalty(tokens.logprobs, tokens.frozen["reference"])
            loss = loss + self.config.kl * kl
            metrics["kl"] = kl.detach()
        return TokenLosses(loss, metrics)


def ratio_note(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> str | None:
    """Says so where settings would have no effect."""
    bounds = algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
    matters = rollout.max_staleness or algorithm.loss != "clip" or any(bound is not None for bound in bounds)
    if algorithm.updates > 1 or algorithm.ratio == "sampler" or not matters:
        return None
    return (
        "With algorithm.updates=1 the ratio is always 1, even for stale samples, so algorithm.loss and clipping do "
        "not change the gradient. Raise algorithm.updates, or set algorithm.ratio=sampler."
    )
