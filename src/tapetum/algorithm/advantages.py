"""Advantages from the rewards of a group."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tapetum.algorithm.custom import CustomFunction
from tapetum.config.schema import ADVANTAGES, AlgorithmConfig
from tapetum.errors import UserError, brief
from tapetum.types import Array, Group


def with_failures_punished(group: Group) -> Group:
    """A completion that may have caused its own failure gets the lower of 0 and its group's lowest reward."""
    lowest = min([0.0, *(verdict.score for verdict in group.verdicts if verdict.score is not None)])
    verdicts = [replace(one, score=lowest) if one.error and not one.excused else one for one in group.verdicts]
    return replace(group, verdicts=verdicts)


def overlong_penalty(length: int, limit: int, config: AlgorithmConfig) -> float:
    """DAPO's: nothing until the last `overlong_buffer` tokens, then linear up to `overlong_penalty` at the limit."""
    buffer = config.overlong_buffer
    return config.overlong_penalty * max(0, length - (limit - buffer)) / buffer if buffer else 0.0


def custom_advantage(config: AlgorithmConfig) -> CustomFunction | None:
    if config.advantage in ADVANTAGES:
        return None
    return CustomFunction(config.advantage, "algorithm.advantage", ("rewards", "lengths", "truncated", "scores"))


def with_advantages(group: Group, config: AlgorithmConfig, limit: int, custom: CustomFunction | None = None) -> Group:
    """An episode without a reward is left out of the baseline."""
    scored = [number for number, verdict in enumerate(group.verdicts) if verdict.score is not None]
    rewards = np.array([group.verdicts[number].score for number in scored], np.float64)
    rewards -= [overlong_penalty(group.episodes[number].length, limit, config) for number in scored]
    advantages = np.zeros(len(group.episodes))
    if custom is not None and scored:
        advantages[scored] = _call(custom, rewards, group, scored)
    elif len(set(rewards)) > 1:  # otherwise exactly zero, which a rounded mean would not give
        advantages[scored] = _compared(rewards, config)
    return replace(group, advantages=advantages.tolist())


def _compared(rewards: Array, config: AlgorithmConfig) -> Array:
    centred = rewards - rewards.mean()
    if config.advantage == "grpo":
        return centred / (rewards.std(ddof=1) + 1e-6)
    return centred * (len(rewards) / (len(rewards) - 1)) if config.advantage == "rloo" else centred


def _call(custom: CustomFunction, rewards: Array, group: Group, scored: list[int]) -> Array:
    result = custom(
        {
            "rewards": rewards,
            "lengths": np.array([group.episodes[number].length for number in scored]),
            "truncated": np.array([group.episodes[number].truncated for number in scored]),
            "scores": [dict(group.verdicts[number].extras) for number in scored],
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
