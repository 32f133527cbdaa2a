"""Advantages for each turn, against examples worked by hand."""

import numpy as np
import pytest
from support import ROOT, mixed_rows, quick_train

from tapetum.algorithm.advantages import custom_advantage, with_advantages, with_failures_punished
from tapetum.algorithm.selection import minibatch
from tapetum.config.load import load_config
from tapetum.errors import UserError
from tapetum.run.folder import read_lines
from tapetum.types import Episode, Group, Segment, Transcript, Verdict, Window

PROMPT = Segment.text([1])


def episode(rewards):
    """Its turn number t has t + 1 tokens."""
    turns = [Segment.sampled([5] * (place + 1), [-1] * (place + 1), 0) for place in range(len(rewards))]
    segments = tuple(part for turn in turns for part in (Segment.text([2]), turn))[1:]
    transcript = Transcript(turns=[{"role": "assistant", "reward": reward} for reward in rewards])
    return Episode(segments, (Window(PROMPT, segments),), transcript=transcript)


def credited(steps, verdicts=None, **algorithm):
    config = load_config(None, {"algorithm": algorithm})
    group = Group(None, list(map(episode, steps)), verdicts or [Verdict(sum(filter(None, own))) for own in steps])
    group = with_advantages(with_failures_punished(group), config.algorithm, 100, custom_advantage(config.algorithm))
    return group, minibatch([group], config).samples


def test_step_rewards_that_tie_as_sums_differ_by_turn():
    assert credited([[1, 0], [0, 1]])[0].tied
    group, samples = credited([[1, 0], [0, 1]], discount=1.0)
    size = 0.5 / (0.5**0.5 + 1e-6)
    assert not group.tied and [sample.advantages.tolist() for sample in samples] == [[0, -size, -size], [0, size, size]]


def test_a_worked_example():
    """A reward function adds 2 to the first episode, and the last has no score.

    The rewards are [1, 0, 2], [0, 1] and [4]. At 0.5, the returns are [1.5, 1, 2], [0.5, 1, 0] and [4, 0, 0],
    and their means by turn are 2, 2/3 and 2/3.
    """
    verdicts = [Verdict(3.0), Verdict(1.0), Verdict(4.0), Verdict(error="judge", excused=True)]
    group, samples = credited([[1, None, 0], [0, 1], [4], [9, 9]], verdicts, discount=0.5, advantage="dr_grpo")
    expected = [[-0.5, 1 / 3, 1 / 3, 4 / 3, 4 / 3, 4 / 3], [-1.5, 1 / 3, 1 / 3], [2]]
    for sample, own in zip(samples, expected, strict=True):
        np.testing.assert_allclose(sample.advantages, own)
    assert group.advantages == pytest.approx([*map(np.mean, expected), 0])


def test_a_failed_episode_keeps_none_of_its_steps_rewards():
    group, _ = credited([[5, 0], [1, 1]], [Verdict(error="crash"), Verdict(2.0)], discount=0.0, advantage="dr_grpo")
    assert [own.tolist() for own in group.turn_advantages] == [[-0.5, -0.5], [0.5, 0.5]]


def test_equal_returns_tie_whatever_their_rounding():
    group, _ = credited([[0.1, 0.2, 0.3], [0.3, 0.2, 0.1]], discount=1.0)
    assert [own[0] for own in group.turn_advantages] == [0, 0]


def test_a_custom_advantage_compares_returns_or_sees_the_turns_itself():
    group, _ = credited([[1, 0], [0, 1]], discount=0.5, advantage=lambda rewards: 10 * rewards)
    assert [own.tolist() for own in group.turn_advantages] == [[10, 0], [5, 10]]
    group, _ = credited([[1, 0], [2]], advantage=lambda turn_rewards: [turn_rewards[0] - 1, 7])
    assert [own.tolist() for own in group.turn_advantages] == [[0, -1], [7]]
    with pytest.raises(UserError, match="or one for each of its turns"):
        credited([[1, 0], [2]], advantage=lambda turn_rewards: [[1], [1]])


def test_a_run_records_each_turns_advantage(checkpoint, tmp_path):
    keys = {"environment": f"{ROOT}/tests/helpers/games.py:Game", "rollout.max_turns": 3, "rollout.keep_images": 2}
    run = quick_train(
        checkpoint(), mixed_rows(), tmp_path, None, steps=1, algorithm={"discount": 0, "advantage": "dr_grpo"}, **keys
    )
    for group in read_lines(run.path / "rollouts/step-000001.jsonl"):
        firsts = [one["turns"][0] for one in group["completions"]]
        mean = np.mean([turn["reward"] for turn in firsts])
        assert [turn["advantage"] for turn in firsts] == pytest.approx([turn["reward"] - mean for turn in firsts])
    assert run.metrics[0]["grad_norm"] > 0
