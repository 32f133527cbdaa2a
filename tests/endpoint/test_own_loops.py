"""Agents that own their loop, trained through the endpoint with the real client."""

import json
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from games import picture
from oracle import Oracle
from support import (
    ROOT,
    VARIED,
    arguments,
    assemble,
    build_problems,
    final_weights,
    image_rows_file,
    mixed_rows,
    noise,
    quick_train,
)

import tapetum
from tapetum.algorithm.advantages import with_advantages
from tapetum.algorithm.selection import minibatch
from tapetum.cli import main
from tapetum.evaluation.outcomes import Outcome, reward_metrics
from tapetum.rollout.player import sampling_params
from tapetum.run.folder import read_lines
from tapetum.types import Sample, Verdict

AGENTS = f"{ROOT}/tests/helpers/own_loops.py"
ROW = {"problem": "<image>What?", "images": [noise(1)], "answer": "1"}


def episodes_of(run, step=1):
    return [c for group in read_lines(run.path / f"rollouts/step-{step:06}.jsonl") for c in group["completions"]]


class Played:
    """A group of three episodes, with the gradient of its update."""

    def __init__(self, folder, agent, row=ROW, **keys):
        keys = {"rollout.max_new_tokens": 6, "rollout.temperature": 1.2, "model.train_vision": True, **keys}
        self.parts = parts = assemble(folder, [row], agent=f"{AGENTS}:{agent}", **keys)
        with parts.cleanup:
            parts.start_user_code()
            parts.wait_for_user_code()
            self.model = parts.load()
            learner, self.engine = parts.learner_and_engine(self.model)
            player = parts.player(self.engine, None)
            group = parts.thread.run(player.play(build_problems(parts)[0], (0,), sampling_params(parts.config, 3)))
            self.encoded = self.model.features.encoded_tokens
        assert not any(episode.transcript.failure for episode in group.episodes)
        verdicts = [Verdict(episode.transcript.reward) for episode in group.episodes]
        self.group = with_advantages(replace(group, verdicts=verdicts), parts.config.algorithm, 100)
        self.batch = minibatch([self.group], parts.config)
        learner.learner.accumulate(learner.backend.pack(self.batch.samples), self.batch.denominator, None)

    def assert_as_transformers(self, images):
        """Each branch holds the first of the `images`, as many as it shows."""
        oracle = Oracle(self.parts.pretrained.name, self.parts.device)
        tokens = sum(episode.length for episode in self.group.episodes)
        for episode, advantage in zip(self.group.episodes, self.group.advantages, strict=True):
            assert sum(len(Sample.of(window).logprobs) for window in episode.windows) == episode.length
            for window in episode.windows:
                sample = Sample.of(window)
                seen = [{"images": images[: len(window.prompt.media) + len(sample.tokens.media)]}]
                ids = np.concatenate([window.prompt.ids, sample.tokens.ids])
                logprobs = oracle.logprobs({"problem": "x"}, ids, 1.2, seen, bare=True)[-len(sample.mask) :][
                    sample.mask
                ]
                assert np.abs(logprobs.detach().cpu().numpy() - sample.logprobs).max() < 1e-4
                (-advantage * logprobs.sum() / tokens).backward()
        oracle.assert_gradients(self.model)

    def is_changed_by_encoding_again(self, turn):
        text = self.parts.pretrained.decode([turn.ids.tolist()])[0]
        return self.parts.pretrained.tokenizer(text, add_special_tokens=False)["input_ids"] != turn.ids.tolist()


SCREENS = [noise(1), picture(100), picture(101)]


@pytest.mark.parametrize(
    ("agent", "family", "keys"),
    [
        ("appends", "qwen3_vl", {}),
        pytest.param("streams_and_trims", "qwen3_5", {}, marks=pytest.mark.slow),
        pytest.param("streams_and_trims", "idefics3", {}, marks=pytest.mark.slow),
    ],
)
def test_an_agent_that_appends_is_one_sequence_with_the_gradients_of_transformers(checkpoint, agent, family, keys):
    played = Played(checkpoint(family), agent, **keys)
    episodes = played.group.episodes
    assert all(len(episode.windows) == 1 and len(episode.turns) == 3 for episode in episodes)
    assert any(played.is_changed_by_encoding_again(turn) for episode in episodes for turn in episode.turns[:-1])
    assert all(episode.windows[0].prompt is played.group.problem.prompt for episode in episodes)
    assert len({episode.ids.tobytes() for episode in episodes}) == 3  # although it asks for greedy replies
    media = {item.key: item.tokens for one in (played.group.problem.prompt, *episodes) for item in one.media}
    assert played.encoded == sum(media.values())
    if family != "idefics3":  # whose images are tiles
        played.assert_as_transformers(SCREENS)


def test_an_edited_history_is_a_branch_in_which_old_replies_are_context(checkpoint):
    played = Played(checkpoint(), "edits")
    for episode in played.group.episodes:
        main, asked_again, summed_up = episode.windows
        assert [len(window.segments) for window in episode.windows] == [3, 1, 3]
        sampled = np.concatenate([main.prompt.ids, main.segments[0].ids])
        assert asked_again.prompt.ids[: len(sampled)].tolist() == sampled.tolist()
        assert "In short: yes." in played.parts.pretrained.detokenize(summed_up.prompt.ids)
    assert any(played.is_changed_by_encoding_again(episode.turns[0]) for episode in played.group.episodes)
    played.assert_as_transformers(SCREENS)


@pytest.mark.slow
def test_parallel_calls_are_branches_and_each_turn_is_trained_once(checkpoint):
    played = Played(checkpoint(), "forks")
    assert [(len(episode.turns), len(episode.windows)) for episode in played.group.episodes] == [(4, 3)] * 3
    played.assert_as_transformers(SCREENS)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["smolagent", "tool_calling_smolagent"])
def test_smolagents_trains_unchanged(checkpoint, agent):
    played = Played(checkpoint(), agent, {"problem": "What is in the picture?"})
    assert all(len(episode.turns) == 3 for episode in played.group.episodes)
    played.assert_as_transformers([picture(100)] * 3)


@pytest.mark.slow
def test_openais_agents_sdk_trains_unchanged(checkpoint):
    stops = {"rollout.stop": list("aeiou0123"), "rollout.max_new_tokens": 400}
    played = Played(checkpoint(), "with_the_agents_sdk", {"problem": "What is it?"}, **stops)
    assert [(len(episode.turns), len(episode.windows)) for episode in played.group.episodes] == [(2, 1)] * 3
    played.assert_as_transformers(SCREENS[1:])


@pytest.mark.slow
def test_async_episodes_share_a_loop_and_leave_no_task_on_it(checkpoint, tmp_path):
    keys = {"rollout.prompts": 1, "rollout.group": 2, "rollout.env_workers": 2, "steps": 3}
    rows = [{"problem": "Hi", "folder": str(tmp_path)}]
    run = quick_train(checkpoint(), rows, tmp_path / "run", None, agent=f"{AGENTS}:notes_its_loop", **keys)
    assert (tmp_path / "episode-3").exists() and not any(line["failed"] for line in run.metrics)


@pytest.mark.parametrize(
    "keys",
    [{}, pytest.param({"rollout.keep_images": 2, "model.implementation": "transformers"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_run_equals_that_of_the_same_game_as_an_environment(checkpoint, tmp_path, keys):
    keys = {"rollout.max_turns": 3, "optim.eps": 1e-3, **keys}
    rows = mixed_rows(video=False)
    game = f"{ROOT}/tests/helpers/games.py:Game"
    stepped = quick_train(checkpoint(), rows, tmp_path / "environment", None, environment=game, **keys)
    called = quick_train(checkpoint(), rows, tmp_path / "agent", None, agent=f"{AGENTS}:like_the_game", **keys)
    for ours, theirs in zip(episodes_of(called), episodes_of(stepped), strict=True):
        assert ours.keys() == theirs.keys()
        for key in ("text", "ids", "mask", "reward"):
            assert ours[key] == theirs[key]
        assert [turn["text"] for turn in ours["turns"]] == [turn["text"] for turn in theirs["turns"]]
    torch.testing.assert_close(final_weights(called.path), final_weights(stepped.path), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "is_trained"),
    [
        ("silent", "it never called the endpoint", False),
        ("hangs", "rollout.env_timeout=5 s", True),
        ("dies", "its process died", True),
        ("raises", "ZeroDivisionError", True),
        ("text", "is its reward, and must be a finite number", True),
        ("keeps asking", None, True),
    ],
)
def test_an_episode_fails_alone(checkpoint, tmp_path, fault, error, is_trained):
    rows = [{"problem": "Hi", "fault": fault, "folder": str(tmp_path)}]
    keys = {"steps": 1, "rollout.prompts": 1, "rollout.env_timeout": 5, "rollout.max_turns": 2}
    run = quick_train(checkpoint(), rows, tmp_path / "run", None, agent=f"{AGENTS}:misbehaves", **keys)
    (odd,) = [one for one in episodes_of(run) if one["error"] or len(one["turns"]) > 1]
    assert error in odd["error"] if error else odd["truncated"]
    assert (odd["advantage"] < 0) == is_trained and run.metrics[0]["failed"] == bool(error)
    noted = [json.loads(file.read_text()) for file in tmp_path.glob("key-*")]
    living = {one.pid for one in psutil.process_iter(["status"]) if one.info["status"] != psutil.STATUS_ZOMBIE}
    assert len(noted) == 4 and living.isdisjoint(pid for pid, _ in noted)


@pytest.mark.slow
def test_a_key_ends_with_its_episode(checkpoint, tmp_path):
    (keys := tmp_path / "keys").mkdir()
    rows = [{"problem": "Hi", "answer": str(step), "folder": str(keys)} for step in range(2)]
    run = quick_train(
        checkpoint(), rows, tmp_path / "run", None, agent=f"{AGENTS}:tries_old_keys", **{"rollout.prompts": 1}
    )
    assert len(list(keys.iterdir())) == 8 and not any(line["failed"] for line in run.metrics)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "turns"), [({"rollout.max_turns": 3}, 3), ({"rollout.max_episode_tokens": 4}, 1)])
def test_a_limit_truncates_the_episode_and_is_no_failure(checkpoint, tmp_path, limit, turns):
    run = quick_train(checkpoint(), [ROW], tmp_path, agent=f"{AGENTS}:never_stops", steps=1, **limit)
    line = run.metrics[0]
    assert (line["failed"], line["truncated"], line["turns"]) == (0, 1, turns) and line["length"] <= 3 * turns
    assert line["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("reward", [None, lambda completions: [0.5] * len(completions)], ids=["alone", "added"])
def test_running_into_a_limit_does_not_beat_negative_rewards(checkpoint, tmp_path, reward):
    rows = [{"problem": "Hi", "answer": "0", "folder": str(tmp_path)}]
    keys = {"steps": 1, "rollout.prompts": 1, "rollout.max_turns": 2, "agent": f"{AGENTS}:loses_points"}
    run = quick_train(checkpoint(), rows, tmp_path / "run", reward, **keys)
    (cut_off,) = [one for one in episodes_of(run) if len(one["turns"]) > 1]
    lowest = min(one["reward"] for one in episodes_of(run) if len(one["turns"]) == 1)
    assert cut_off["reward"] == lowest < 0 and cut_off["advantage"] < 0 and cut_off["truncated"]
    assert (run.metrics[0]["failed"], run.metrics[0]["cut_off"]) == (0, 1)


@pytest.mark.slow
def test_running_into_a_limit_does_not_help_an_evaluation(checkpoint, tmp_path):
    rows = [{"problem": "Hi", "answer": answer, "folder": str(tmp_path)} for answer in "01"]
    keys = {"data.eval": rows, "rollout.max_turns": 2, "rollout.max_new_tokens": 4, "agent": f"{AGENTS}:loses_points"}
    line = tapetum.evaluate(checkpoint(), **keys)
    assert line["reward"] == line["lowest_reward"] <= -1 and (line["failed"], line["cut_off"]) == (0, 1)


def test_an_episode_that_was_cut_off_helps_no_term_of_a_reward():
    results = [Outcome(Verdict(1.0, {"format": 1.0}), {}), Outcome(Verdict(cut_off=True), {})]
    assert reward_metrics(results, lowest=0.0)["reward/format"] == 0.5


@pytest.mark.slow
def test_a_script_with_a_client_at_its_top_and_no_rows_trains_with_the_defaults(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(
        "from openai import OpenAI\n"
        "client = OpenAI()\n"
        "def play():\n"
        "    messages = [{'role': 'user', 'content': 'Hi'}]\n"
        "    reply = client.chat.completions.create(model='gpt', messages=messages, max_tokens=4)\n"
        "    return len(reply.choices[0].message.content.encode())\n"
    )
    (tmp_path / "run.yaml").write_text(f"agent: script.py:play\nmodel: {{path: {checkpoint()}, dtype: bfloat16}}\n")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")  # which loopback must not go through
    assert (
        main(["train", str(tmp_path / "run.yaml"), f"output={tmp_path / 'run'}", "steps=3", "rollout.prompts=1"]) == 0
    )
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["failed"] for line in lines] == [0] * 3 and all(line["grad_norm"] > 0 for line in lines)


@pytest.mark.slow
def test_none_leaves_the_reward_to_the_reward_functions(checkpoint, tmp_path):
    agent = f"{AGENTS}:leaves_it_to_the_reward"
    run = quick_train(checkpoint(), [ROW], tmp_path / "run", VARIED, agent=agent, **{"data.eval": [ROW]})
    assert (
        all(line["grad_norm"] > 0 and not line["failed"] for line in run.metrics) and run.evaluations[0]["turns"] == 1
    )
    with pytest.raises(tapetum.UserError, match=r"agent: every completion failed\. it returned None, and no reward"):
        quick_train(checkpoint(), [ROW], tmp_path / "other", None, agent=agent)


@pytest.mark.slow
def test_a_python_function_trains_on_two_ranks_as_on_one(checkpoint, tmp_path):
    def play(base_url, api_key, messages):
        from own_loops import edits

        return edits(base_url, api_key, messages)

    model, rows, keys = checkpoint("qwen3_vl_moe"), image_rows_file(tmp_path), {"agent": play, "optim.eps": 1e-3}
    one = quick_train(model, rows, tmp_path / "one", None, **keys)
    two = quick_train(model, rows, tmp_path / "two", None, **keys, parallel={"processes": 2})
    torch.testing.assert_close(final_weights(two.path), final_weights(one.path), rtol=0, atol=1e-5)
    episode = episodes_of(one)[0]
    assert [turn["branch"] for turn in episode["turns"] if turn["role"] == "assistant"] == [0, 0, 1, 2, 2]
    assert sum(len(branch["logprobs"]) for branch in episode["branches"]) == len(episode["logprobs"])


def test_check_runs_the_agent_against_scripted_replies(checkpoint, tmp_path, capsys):
    words = arguments(checkpoint(), image_rows_file(tmp_path), tmp_path / "run", agent=f"{AGENTS}:edits")
    assert main(["check", *words]) == 0
    assert "scripted turn (branch 2): \\boxed{0}" in capsys.readouterr().out


@pytest.mark.slow
def test_check_does_not_blame_an_agent_for_a_scripted_reply_that_is_not_json(checkpoint, tmp_path, capsys):
    words = arguments(checkpoint(), image_rows_file(tmp_path), tmp_path / "run", agent=f"{AGENTS}:extracts")
    assert main(["check", *words]) == 0
    printed = capsys.readouterr().out
    assert "as one JSON object" in printed and "the rest of it was not tried" in printed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"agent": "nope"}, "agent: nope is not file.py:function"),
        ({"agent": f"{ROOT}/tests/helpers/games.py:nope"}, "agent: .*nope"),
        ({"agent": f"{AGENTS}:edits", "tools": "zoom"}, "takes no environment or tools"),
        ({"agent": f"{AGENTS}:edits", "teacher.path": "other"}, "teacher.path cannot be shown"),
    ],
)
def test_mistakes_are_refused_before_the_run_folder_exists(checkpoint, tmp_path, keys, message):
    with pytest.raises(tapetum.UserError, match=message):
        quick_train(checkpoint(), [ROW], tmp_path / "run", **keys)
    assert not (tmp_path / "run").exists()
