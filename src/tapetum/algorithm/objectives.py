"""What a step optimises."""

from tapetum.algorithm.advantages import counts_in_loss
from tapetum.algorithm.losses import kl_penalty, policy_loss
from tapetum.config.schema import AlgorithmConfig, RolloutConfig
from tapetum.learn.objective import Objective, TokenLosses, Tokens
from tapetum.learn.packing import Branch, merge_copies
from tapetum.types import Episode, Group


class PolicyGradient(Objective):
    """GRPO and its variants, with an optional KL term towards the reference model."""

    def __init__(self, algorithm: AlgorithmConfig, rollout: RolloutConfig) -> None:
        self.config = algorithm
        self.frozen_models = ("reference",) if algorithm.kl else ()
        self.metrics = ("clipped", "kl") if algorithm.kl else ("clipped",)
        self.temperature = rollout.temperature
        self.averaging = algorithm.averaging
        self.constant_length = rollout.max_new_tokens

    def counts(self, episode: Episode) -> bool:
        return counts_in_loss(episode, self.config)

    def select(self, group: Group) -> list[Branch]:
        """An episode without advantage has no gradient, unless there is a KL term."""
        counted = [episode for episode in group.episodes if self.counts(episode)]
        return merge_copies([Branch.of(episode) for episode in counted if episode.advantage or self.config.kl])

    def token_losses(self, tokens: Tokens) -> TokenLosses:
        loss, clipped = policy_loss(tokens, self.config)
        metrics = {"clipped": clipped.float()}
        if self.config.kl:
            kl = kl_penalty(tokens.logprobs, tokens.frozen["reference"])
            loss = loss + self.config.kl * kl
            metrics["kl"] = kl.detach()
        return TokenLosses(loss, metrics)
