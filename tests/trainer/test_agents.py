"""Whole runs of several turns."""

import json

import pytest
import torch
from support import ROOT, arguments, exhaustive, final_weights, image_rows_file, mixed_rows, quick_train

import tapetum
from tapetum.cli import main
from tapetum.run.folder import read_lines

GAMES = f"{ROOT}/tests/helpers/games.py"
GAME = {"environment": f"{GAMES}:Game", "environment_kwargs.start": "same", "rollout.max_turns": 3}


def episodes_of(run, step=1):
    return [c for group in read_lines(run.path / f"rollouts/step-{step:06}.jsonl") for c in group["completions"]]


def test_a_class_alone_is_enough_to_learn(checkpoint, tmp_path):
    class Vowels:
        def reset(self):
            self.turns = 0
            return "Say vowels."

        def step(self, text):
            self.turns += 1
            return "More.", sum(letter in "aeiou" for letter in text) / 4, self.turns == 2

    keys = {"rollout": {"prompts": 1, "group": 32, "max_new_tokens": 2}, "optim": {"lr": 3e-3}, "steps": 15}
    run = tapetum.train(checkpoint(), {"eval": [{}]}, environment=Vowels, output=tmp_path, **keys)
    assert run.metrics[0]["reward"] < 0.1 and run.evaluations[-1]["reward"] == 1 and run.metrics[-1]["turns"] == 2
    line = tapetum.evaluate(run.path / "final", [{}], environment=Vowels, rollout={"max_new_tokens": 2})
    assert (line["reward"], line["length"]) == (1, 4)


def test_the_run_folder_holds_every_token_and_turn(checkpoint, tmp_path):
    run = quick_train(checkpoint(), mixed_rows(), tmp_path, **GAME, **{"model.lora.rank": 2, "algorithm.kl": 0.1})
    episodes, line = episodes_of(run), run.metrics[0]
    for episode in episodes:
        assert len(episode["mask"]) == len(episode["ids"]) and sum(episode["mask"]) == len(episode["logprobs"])
        assert all((tmp_path / "rollouts" / name).exists() for turn in episode["turns"] for name in turn["images"])
    assert line["length"] == sum(len(episode["logprobs"]) for episode in episodes) / 8 and line["logprob_gap"] < 1e-5
    assert line["reward"] == pytest.approx(line["reward/environment"] + line["reward/reward"])
    assert 1 < line["turns"] <= 3 and line["environment_seconds"] > 0 and line["tool_calls"] == line["tool_errors"] == 0


def test_a_deterministic_environment_resumes_to_the_bit_whatever_its_timing(checkpoint, tmp_path):
    keys = {**GAME, "environment_kwargs.jitter": 0.3, "rollout.keep_images": 2, "model.train_vision": True}
    whole = quick_train(checkpoint("qwen3_5"), mixed_rows(), tmp_path / "whole", None, **keys)
    for steps in (1, 2):
        broken = quick_train(checkpoint("qwen3_5"), mixed_rows(), tmp_path / "broken", None, **keys, steps=steps)
    assert [e["ids"] for e in episodes_of(whole, 2)] == [e["ids"] for e in episodes_of(broken, 2)]
    torch.testing.assert_close(final_weights(whole.path), final_weights(broken.path), rtol=0, atol=0)


def test_episodes_are_sampled_ahead(checkpoint, tmp_path):
    run = quick_train(checkpoint(), mixed_rows(), tmp_path, **GAME, steps=4, **{"rollout.max_staleness": 1})
    assert max(line["staleness"] for line in run.metrics) == 1 and run.metrics[0]["logprob_gap"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, exhaustive({"context": 2}), exhaustive({"pipeline": 2})], ids=str)
def test_two_ranks_equal_one_process(checkpoint, tmp_path, layout):
    model, rows = checkpoint("qwen3_vl_moe"), image_rows_file(tmp_path)
    keys = {**GAME, "rollout.keep_images": 2, "optim.eps": 1e-3, "model.train_vision": True}
    one = quick_train(model, rows, tmp_path / "one", **keys)
    two = quick_train(model, rows, tmp_path / "two", **keys, parallel={"processes": 2, **layout})
    assert max(line["logprob_gap"] for line in two.metrics) < 1e-5
    torch.testing.assert_close(final_weights(two.path), final_weights(one.path), rtol=0, atol=1e-5)


def test_check_plays_a_scripted_turn(checkpoint, tmp_path, capsys):
    words = arguments(checkpoint(), image_rows_file(tmp_path), tmp_path / "run", tools=f"{GAMES}:divide")
    assert main(["check", *words]) == 0
    assert "<tool_response>\n1.0\n</tool_response>" in capsys.readouterr().out
    assert main(["check", *words, f"environment={GAMES}:Fragile"]) == 2
    assert "missing 2 required positional arguments" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"environment": "nope"}, "environment: nope is neither"),
        ({"environment": f"{GAMES}:Nope"}, "environment: .*Nope"),
        ({"environment": "gymnasium:Nope-v0"}, "environment: .*Nope"),
        ({"tools": ["gone.py:f"]}, "tools: there is no file gone.py"),
        ({"environment_kwargs.a": 1}, "needs an environment"),
    ],
)
def test_mistakes_are_refused_before_the_run_folder_exists(checkpoint, tmp_path, keys, message):
    with pytest.raises(tapetum.UserError, match=message):
        quick_train(checkpoint(), mixed_rows(), tmp_path / "run", **keys)
    assert not (tmp_path / "run").exists()


def test_the_frozenlake_recipe(checkpoint, tmp_path):
    keys = {"config": ROOT / "recipes/frozenlake-qwen2.5-vl-3b.yaml", "rollout.max_turns": 2, "steps": 1}
    run = quick_train(checkpoint("qwen2_5_vl"), None, tmp_path, **keys)
    group = read_lines(run.path / "rollouts/step-000001.jsonl")[0]
    assert len(group["images"]) == 1 and "You play FrozenLake" in group["prompt"] and "left, down" in group["prompt"]
    assert (run.metrics[0]["failed"], run.metrics[0]["turns"]) == (0, 2) and run.metrics[0]["logprob_gap"] < 1e-5


def test_the_zoom_recipe(checkpoint, tmp_path, capsys):
    recipe, rows = ROOT / "recipes/zoom-qwen3-vl-8b-lora.yaml", image_rows_file(tmp_path)
    rows.write_text(rows.read_text().splitlines()[1])
    words = [str(recipe), *arguments(checkpoint(), rows, tmp_path / "run", steps=1)]
    assert main(["check", *words]) == 0 and "<tool_response>\n<|vision_start|><|image_pad|>" in capsys.readouterr().out
    assert main(["train", *words]) == 0 and read_lines(tmp_path / "run/metrics.jsonl")[0]["grad_norm"] > 0


def test_the_agent_demo_is_an_ordinary_config(checkpoint, tmp_path):
    keys = [f"model.path={checkpoint('idefics3')}", "model.processor.max_image_size.longest_edge=64", "steps=1"]
    assert main(["demo", "agent", f"output={tmp_path}", "eval.rows=2", "rollout.group=2", *keys]) == 0
    row = json.loads((tmp_path / "task/eval.jsonl").read_text().splitlines()[0])
    assert "corner_reward" not in row and "class Magnifier" in (tmp_path / "task/environment.py").read_text()
    assert read_lines(tmp_path / "metrics.jsonl")[0]["failed"] == 0
