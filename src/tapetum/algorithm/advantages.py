"""Advantages from the rewards of a group."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tapetum.algorithm.custom import CustomFunction
from tapetum.config.schema import ADVANTAGES, AlgorithmConfig
from tapetum.errors import UserError, brief
from tapetum.types import Array, Episode, Group, Verdict


def with_failures_punished(group: Group) -> Group:
    """A completion that may be to blame for having no reward gets the lower of 0 and its group's lowest."""
    lowest = min([0.0, *(verdict.score for verdict in group.verdicts if verdict.score is not None)])
    verdicts = [replace(one, score=lowest) if one.score is None and not one.excused else one for one in group.verdicts]
    return replace(group, verdicts=verdicts)


def overlong_penalty(length: int, limit: int, config: AlgorithmConfig) -> float:
    """DAPO's: nothing until the last `overlong_buffer` tokens, then linear up to `overlong_penalty` at the limit."""
    buffer = config.overlong_buffer
    return config.overlong_penalty * max(0, length - (limit - buffer)) / buffer if buffer else 0.0


def custom_advantage(config: AlgorithmConfig) -> CustomFunction | None:
    if config.advantage in ADVANTAGES:
        return None
    offered = ("rewards", "lengths", "truncated", "scores", "turn_rewards")
    return CustomFunction(config.advantage, "algorithm.advantage", offered)


def with_advantages(group: Group, config: AlgorithmConfig, limit: int, custom: CustomFunction | None = None) -> Group:
    """An episode without a reward is left out of the baseline."""
    scored = [number for number, verdict in enumerate(group.verdicts) if verdict.score is not None]
    episodes = [group.episodes[number] for number in scored]
    verdicts = [group.verdicts[number] for number in scored]
    rewards = np.array([verdict.score for verdict in verdicts], np.float64)
    rewards -= [overlong_penalty(episode.length, limit, config) for episode in episodes]
    turn_rewards = list(map(_turn_rewards, episodes, verdicts, rewards))

    def compare(values: Array) -> list[Array]:
        if custom is None:
            return list(_compared(values, config))
        return _call(custom, values, turn_rewards, episodes, verdicts)

    if not scored:
        found = []
    elif config.discount is None or (custom is not None and "turn_rewards" in custom.named):
        found = compare(rewards)
    else:
        returns = _returns(turn_rewards, config.discount)
        by_turn = np.array([compare(column) for column in returns.T]).T
        found = [row[: len(own)] for row, own in zip(by_turn, turn_rewards, strict=True)]
    own = dict(zip(scored, found, strict=True))
    if not any(map(np.ndim, found)):
        return replace(group, advantages=[float(own.get(number, 0)) for number in range(len(group.episodes))])
    turns = [np.full(len(episode.turns), own.get(number, 0.0)) for number, episode in enumerate(group.episodes)]
    group = replace(group, turn_advantages=turns)
    return replace(group, advantages=[float(group.token_advantages(number).mean()) for number in range(len(turns))])


def _turn_rewards(episode: Episode, verdict: Verdict, total: float) -> Array:
    """They add up to `total`: what no step gave belongs to the last turn. A failed episode keeps none of its steps'."""
    rewards = np.zeros(len(episode.turns))
    if episode.transcript is not None and not verdict.error:
        rewards[:] = [turn["reward"] or 0.0 for turn in episode.transcript.turns if turn["role"] == "assistant"]
    rewards[-1] = total - rewards[:-1].sum()
    return rewards


def _returns(turn_rewards: list[Array], discount: float) -> Array:
    """[episodes, turns], with 0 once an episode has ended."""
    returns = np.zeros((len(turn_rewards), max(map(len, turn_rewards))))
    for row, own in zip(returns, turn_rewards, strict=True):
        row[: len(own)] = own
    for turn in reversed(range(returns.shape[1] - 1)):
        returns[:, turn] += discount * returns[:, turn + 1]
    return returns.round(12)  # sums in another order must still tie, or their rounding would be scaled up


def _compared(rewards: Array, config: AlgorithmConfig) -> Array:
    if len(set(rewards)) == 1:  # exactly zero, which a rounded mean would not give
        return np.zeros(len(rewards))
    centred = rewards - rewards.mean()
    if config.advantage == "grpo":
        return centred / (rewards.std(ddof=1) + 1e-6)
    return centred * (len(rewards) / (len(rewards) - 1)) if config.advantage == "rloo" else centred


def _call(
    custom: CustomFunction, rewards: Array, turn_rewards: list[Array], episodes: list[Episode], verdicts: list[Verdict]
) -> list[Array]:
    """A function that names `turn_rewards` may answer for each turn."""
    result = custom(
        {
            "rewards": rewards,
            "turn_rewards": turn_rewards,
            "lengths": np.array([episode.length for episode in episodes]),
            "truncated": np.array([episode.truncated for episode in episodes]),
            "scores": [dict(verdict.extras) for verdict in verdicts],
        }
    )
    by_turn = "turn_rewards" in custom.named
    with suppress(TypeError, ValueError):
        advantages = [np.asarray(one, np.float64) for one in result]
        pairs = zip(advantages, turn_rewards, strict=True)
        fit = [np.isfinite(one).all() and one.shape in ((), own.shape if by_turn else ()) for one, own in pairs]
        if all(fit):
            return advantages
    raise UserError(
        f"algorithm.advantage must give a finite number for each reward{', or one for each of its turns' * by_turn}. "
        f"For {brief([own.tolist() for own in turn_rewards] if by_turn else rewards.tolist())} it gave {brief(result)}"
    )
