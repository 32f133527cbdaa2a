"""Advantages from the rewards of a group."""

import numpy as np

from tapetum.config.schema import AlgorithmConfig
from tapetum.types import Episode, Group


def counts_in_loss(episode: Episode, config: AlgorithmConfig) -> bool:
    return episode.reward is not None and not (config.mask_truncated and episode.truncated)


def overlong_penalty(length: int, limit: int, config: AlgorithmConfig) -> float:
    """DAPO's: nothing until the last `overlong_buffer` tokens, then linear up to `overlong_penalty` at the limit."""
    buffer = config.overlong_buffer
    return config.overlong_penalty * max(0, length - (limit - buffer)) / buffer if buffer else 0.0


def set_advantages(group: Group, config: AlgorithmConfig, limit: int) -> None:
    """An episode that could not be scored is left out of the baseline."""
    scored = [episode for episode in group.episodes if episode.reward is not None]
    rewards = np.array([(c.reward or 0.0) - overlong_penalty(c.length, limit, config) for c in scored])
    if len(set(rewards)) < 2:  # exactly zero, which a rounded mean would not give
        return
    advantages = rewards - rewards.mean()
    if config.advantage == "grpo":
        advantages /= rewards.std(ddof=1) + 1e-6
    elif config.advantage == "rloo":
        advantages *= len(rewards) / (len(rewards) - 1)
    for episode, advantage in zip(scored, advantages.tolist(), strict=True):
        episode.advantage = advantage
