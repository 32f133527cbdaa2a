"""A failure never helps a completion, an evaluation or a checkpoint."""

import numpy as np
import pytest
from support import QUICK, arguments, image_rows_file, mixed_rows, quick_train, write_lines

import tapetum
from tapetum.cli import main
from tapetum.run import kept
from tapetum.run.folder import read_lines

ONE_STEP = {"steps": 1, "rollout.group": 8, "algorithm.advantage": "dr_grpo"}


def groups_of(run):
    return [group["completions"] for group in read_lines(run.path / "rollouts/step-000001.jsonl")]


def is_odd(text):
    return sum(text.encode()) % 2


def assert_punished(run, lowest=None):
    rewards = []
    for completions in groups_of(run):
        floor = min([0, *(one["reward"] for one in completions if not one["error"])]) if lowest is None else lowest
        own = np.array([floor if one["error"] else one["reward"] for one in completions])
        assert [one["advantage"] for one in completions] == pytest.approx(own - own.mean())
        rewards += own.tolist()
    assert 0 < run.metrics[0]["failed"] < 16 and run.metrics[0]["reward"] == pytest.approx(np.mean(rewards))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("failure", ["raise", "nan"])
def test_a_completion_that_breaks_its_reward_is_punished(checkpoint, tmp_path, sign, failure):
    def reward(solution_str, ground_truth):
        if sum(solution_str.encode()) % 2:
            return float("nan") if failure == "nan" else 1 / 0
        return sign * (1 + sum(solution_str.encode()) % 7)

    assert_punished(quick_train(checkpoint(), mixed_rows()[:2], tmp_path, reward, **ONE_STEP))


def test_a_completion_that_breaks_its_environment_is_punished(checkpoint, tmp_path):
    class Brittle:
        def reset(self):
            return "Go."

        def step(self, text):
            return None, 1 / (1 - sum(text.encode()) % 2), True

    assert_punished(quick_train(checkpoint(), None, tmp_path, None, environment=Brittle, **ONE_STEP), lowest=0)


def test_none_and_a_failed_reset_are_left_out(checkpoint, tmp_path):
    class Unreliable:
        def reset(self, answer):
            return str(1 / int(answer))

        def step(self, text):
            return None, 1.0, True

    def reward(solution_str, ground_truth):
        return None if sum(solution_str.encode()) % 2 else 1.0

    for name, function, keys in (("none", reward, {}), ("reset", None, {"environment": Unreliable})):
        run = quick_train(checkpoint(), mixed_rows()[:2], tmp_path / name, function, **ONE_STEP, **keys)
        assert run.metrics[0]["reward"] == 1 and run.metrics[0]["failed"] > 0
        assert not any(one["advantage"] for completions in groups_of(run) for one in completions)


@pytest.mark.parametrize("alone", ["gives 0", "raises"])
def test_a_function_that_compares_a_group_gets_the_rest_of_it(checkpoint, tmp_path, alone):
    def rank(completions):
        values = [sum(text.encode()) for text in completions]
        if alone == "raises" and len(values) == 1:
            raise ValueError("nothing to compare")
        if any(value == CULPRIT for value in values):
            raise ValueError("cannot read it")
        return [sum(value > other for other in values) for value in values]

    CULPRIT = None
    first = quick_train(checkpoint(), mixed_rows()[:1], tmp_path / "a", rank, **ONE_STEP, **{"rollout.prompts": 1})
    CULPRIT = sum(groups_of(first)[0][2]["text"].encode())
    run = quick_train(checkpoint(), mixed_rows()[:1], tmp_path / "b", rank, **ONE_STEP, **{"rollout.prompts": 1})
    (completions,) = groups_of(run)
    others = [one for one in completions if not one["error"]]
    assert len(others) == 7 and [one["reward"] for one in others] == rank([one["text"] for one in others])


def scripted(by_step):
    """A reward that gives, at each step, that step's value for each row. Text stands for a crash."""

    def reward(completions, answer, trainer_state):
        value = by_step[trainer_state.global_step][int(answer[0])]
        return [value + 0] * len(completions)

    return reward


def test_failures_never_help_an_evaluation_or_win_best(checkpoint, tmp_path, caplog):
    rows = [{"problem": "Hi", "answer": str(number)} for number in range(4)]
    by_step = [[-5, -5, -5, -5], [-1, -1, -2, -2], [-1, "x", "x", "x"], [-3, -3, -3, -3]]
    keys = {"data.eval": rows, "eval.reward": scripted(by_step), "eval.every": 1, "checkpoint.best": "reward"}
    run = quick_train(checkpoint(), rows, tmp_path, steps=3, **keys, **{"checkpoint.keep": 1})
    assert [line["reward"] for line in run.evaluations] == [-5, -1.5, -4, -3]
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["step-000001", "step-000003"]
    assert "on 4 rows, 3 failed" in caplog.text


def test_best_compares_only_evaluations_on_the_same_rows(checkpoint, tmp_path):
    rows = [{"problem": "Hi", "answer": str(number)} for number in range(2)]
    reward = scripted([[0.9, 0], [0.9, 0], [0, 0.5], [0, 0.2]])
    keys = {"eval.reward": reward, "eval.every": 1, "checkpoint.best": "reward", "checkpoint.keep": 1}
    quick_train(checkpoint(), rows, tmp_path / "run", steps=1, **keys, **{"data.eval": rows[:1]})
    quick_train(checkpoint(), rows, tmp_path / "run", steps=3, **keys, **{"data.eval": rows[1:]})
    best, second = (tapetum.export(tmp_path / "run", tmp_path / str(step), step) for step in ("best", 2))
    assert (best / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    assert (tmp_path / "run/checkpoints/step-000001").exists()  # the best on the earlier rows is not thrown away


def test_a_folder_with_only_a_train_split_is_not_held_out(checkpoint, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    write_lines(tmp_path / "data/train-00000.jsonl", mixed_rows()[:1])
    words = arguments(checkpoint(), tmp_path / "data", tmp_path / "run", **{"data.eval": tmp_path / "data"})
    assert main(["train", *words]) == 2 and "data.eval" in capsys.readouterr().err


def test_a_reward_given_to_evaluate_scores_every_set(checkpoint, tmp_path):
    rows = image_rows_file(tmp_path)
    held_out = {"own": {"path": rows, "reward": "exact_match"}, "other": rows}
    run = quick_train(checkpoint(), rows, tmp_path / "run", steps=1, **{"data.eval": held_out})
    line = tapetum.evaluate(run.path, reward=lambda completions: [7.0] * len(completions))
    assert line["reward"] == line["own/reward"] == line["other/reward"] == 7
    small = {key: value for key, value in QUICK.items() if key.startswith(("rollout", "scoring"))}
    line = tapetum.evaluate(checkpoint(), reward=lambda completions: [7.0], **small, **{"data.eval": held_out})
    assert (line["own/reward"], line["other/reward"]) == (0, 7)


@pytest.mark.parametrize("unscored", ["failed", "cut_off"])
def test_best_counts_unscored_episodes_at_a_lowest_reward_that_came_later(tmp_path, monkeypatch, unscored):
    """Step 1 has two of four at -1, which was the lowest then. At -5 its mean is -3."""
    monkeypatch.setattr(kept, "_saved", lambda run: [1, 2])
    same = {"rows": 4, "held_out": "a"}
    lines = [
        {"step": 1, "reward": -1, "lowest_reward": -1, unscored: 2, **same},
        {"step": 2, "reward": -2, "lowest_reward": -5, **same},
    ]
    write_lines(tmp_path / "eval.jsonl", lines)
    assert kept.best_steps(tmp_path, "reward") == [2]
