"""Advantages from the rewards of a group."""

from contextlib import suppress

import numpy as np

from tapetum.algorithm.custom import CustomFunction
from tapetum.config.schema import ADVANTAGES, AlgorithmConfig
from tapetum.errors import UserError, brief
from tapetum.types import Array, Episode, Group


def counts_in_loss(episode: Episode, config: AlgorithmConfig) -> bool:
    return episode.reward is not None and not (config.mask_truncated and episode.truncated)


def punish_failures(group: Group) -> None:
    """A completion that may have caused its own failure gets the lower of 0 and its group's lowest reward."""
    lowest = min([0.0, *(episode.reward for episode in group.episodes if episode.reward is not None)])
    for episode in group.episodes:
        if episode.error and not episode.excused:
            episode.reward = lowest


def overlong_penalty(length: int, limit: int, config: AlgorithmConfig) -> float:
    """DAPO's: nothing until the last `overlong_buffer` tokens, then linear up to `overlong_penalty` at the limit."""
    buffer = config.overlong_buffer
    return config.overlong_penalty * max(0, length - (limit - buffer)) / buffer if buffer else 0.0


def custom_advantage(config: AlgorithmConfig) -> CustomFunction | None:
    if config.advantage in ADVANTAGES:
        return None
    return CustomFunction(config.advantage, "algorithm.advantage", ("rewards", "lengths", "truncated", "scores"))


def set_advantages(group: Group, config: AlgorithmConfig, limit: int, custom: CustomFunction | None = None) -> None:
    """An episode that could not be scored is left out of the baseline."""
    scored = [episode for episode in group.episodes if episode.reward is not None]
    rewards = np.array([(c.reward or 0.0) - overlong_penalty(c.length, limit, config) for c in scored])
    if custom is not None and scored:
        advantages = _call(custom, rewards, scored)
    elif len(set(rewards)) < 2:  # exactly zero, which a rounded mean would not give
        return
    else:
        advantages = rewards - rewards.mean()
    if config.advantage == "grpo":
        advantages /= rewards.std(ddof=1) + 1e-6
    elif config.advantage == "rloo":
        advantages *= len(rewards) / (len(rewards) - 1)
    for episode, advantage in zip(scored, advantages.tolist(), strict=True):
        episode.advantage = advantage


def _call(custom: CustomFunction, rewards: Array, episodes: list[Episode]) -> Array:
    result = custom(
        {
            "rewards": rewards,
            "lengths": np.array([episode.length for episode in episodes]),
            "truncated": np.array([episode.truncated for episode in episodes]),
            "scores": [episode.scores for episode in episodes],
        }
    )
    with suppress(TypeError, ValueError):
        advantages = np.asarray(result, np.float64)
        if advantages.shape == rewards.shape and np.isfinite(advantages).all():
            return advantages
    raise UserError(
        f"algorithm.advantage must give a finite number for each reward. For {brief(rewards.tolist())} it gave "
        f"{brief(result)}"
    )
