"""Whole runs: the commands, the run folder, and what a step reports."""

import json
import math
import os
import pty
import subprocess
import sys

import pytest
import torch
from oracle import Oracle
from safetensors.torch import load_file
from support import (
    ROOT,
    VARIED,
    arguments,
    encoded,
    final_weights,
    image_rows_file,
    mixed_rows,
    noise,
    quick_train,
    write_lines,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tapetum
from tapetum.cli import main
from tapetum.config.load import load_config
from tapetum.learn.learner import LocalLearner
from tapetum.run.folder import read_lines


def test_a_model_a_dataset_and_a_lambda_are_enough_to_learn(checkpoint, tmp_path):
    rows = mixed_rows(video=False)
    reward = lambda completions, **_: [sum(letter in "aeiou" for letter in text) / 4 for text in completions]  # noqa: E731
    settings = {"rollout": {"prompts": 3, "group": 16, "max_new_tokens": 4}, "optim": {"lr": 3e-3}}
    run = tapetum.train(checkpoint(), {"train": rows, "eval": rows}, reward, output=tmp_path, steps=25, **settings)
    assert run.metrics[0]["reward"] < 0.1 and run.metrics[-1]["reward"] > 0.8
    assert [line["step"] for line in run.evaluations] == [0, 25]
    again = tapetum.evaluate(run.path / "final", rows, reward, rollout={"max_new_tokens": 4})
    assert again["reward"] == run.evaluations[-1]["reward"] > run.evaluations[0]["reward"] + 0.5


def test_the_run_folder(checkpoint, tmp_path, capsys):
    rows, run = image_rows_file(tmp_path), tmp_path / "run"
    keys = {"steps": 5, "data.eval": rows, "eval.every": 2, "eval.rows": 4, "checkpoint.every": 1, "checkpoint.keep": 3,
            "log.groups": 1, "data.shuffle": False, "optim.schedule": "linear", "model.lora.rank": 2}  # fmt: skip
    assert main(["train", *arguments(checkpoint(), rows, run, **keys)]) == 0
    assert "Held-out reward" in capsys.readouterr().out
    metrics = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5] and metrics[-1]["lr"] == pytest.approx(2e-4)
    for line in metrics:
        assert line["logprob_gap"] < 1e-5 and line["staleness"] == 0 and line["grad_norm"] > 0 and line["mfu"] > 0
        assert all(math.isfinite(value) for value in line.values())
    assert [(line["step"], line["rows"]) for line in read_lines(run / "eval.jsonl")] == [(0, 4), (2, 4), (4, 4), (5, 4)]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "step-000003",
        "step-000004",
        "step-000005",
    ]
    assert [[group["row"] for group in read_lines(f)] for f in sorted(run.glob("rollouts/*.jsonl"))] == [
        [0],
        [2],
        [4],
        [0],
        [2],
    ]
    assert load_config(run / "config.yaml").model.lora.rank == 2

    (group,), oracle = read_lines(run / "rollouts/step-000001.jsonl"), Oracle(checkpoint())
    assert group["prompt_ids"] == oracle.inputs({"problem": "Picture 0?"})["input_ids"][0].tolist()
    assert any(
        oracle.tokenizer.encode(c["text"]) != c["ids"] for c in group["completions"]
    )  # text would not give them back
    for completion in group["completions"]:
        assert completion["logprobs"] == pytest.approx(
            oracle.logprobs({"problem": "Picture 0?"}, completion["ids"]).tolist(), abs=1e-4
        )

    assert main(["export", str(run), str(tmp_path / "out/final")]) == 0
    torch.testing.assert_close(final_weights(tmp_path / "out"), final_weights(run), rtol=0, atol=0)
    assert main(["export", str(run), str(tmp_path)]) == 2 and rows.exists()
    (run / "report.html").unlink()
    assert main(["report", str(run)]) == 0 and (run / "report.html").exists()
    assert main(["report", str(tmp_path)]) == 2 and "is not a run folder" in capsys.readouterr().err


def test_the_seed_decides_everything(checkpoint, tmp_path):
    runs = [quick_train(checkpoint(), mixed_rows(), tmp_path / str(n), seed=seed) for n, seed in enumerate((1, 1, 2))]
    first, same, other = ((run.path / "rollouts/step-000002.jsonl").read_text() for run in runs)
    assert first == same != other


def test_all_tied_says_why_and_refills_are_bounded(checkpoint, tmp_path, caplog):
    run = quick_train(checkpoint(), mixed_rows(), tmp_path, lambda solution_str: 0.9, **{"algorithm.max_refills": 2})
    assert [(m["groups"], m["tied"], m["loss"], m["grad_norm"], m["trained_tokens"]) for m in run.metrics] == [
        (6, 1, 0, 0, 0)
    ] * 2
    assert run.metrics[0]["logprob_gap"] < 1e-5 and "rewards are tied" in caplog.text
    torch.testing.assert_close(final_weights(run.path), load_file(checkpoint() / "model.safetensors"), rtol=0, atol=0)


def test_all_truncated_and_masked_says_why(checkpoint, tmp_path, caplog):
    keys = {
        "algorithm.mask_truncated": True,
        "algorithm.max_refills": 1,
        "rollout.top_k": 1,  # so that no end token is drawn by chance
        "rollout.max_new_tokens": 1,
        "steps": 1,
    }
    (line,) = quick_train(checkpoint(), mixed_rows(), tmp_path, **keys).metrics
    assert (line["truncated"], line["groups"], line["loss"]) == (
        1,
        4,
        0,
    ) and "Raise rollout.max_new_tokens" in caplog.text


def test_refills_replace_tied_groups(checkpoint, tmp_path):
    def odd_rows_vary(completion_ids, answer, **_):
        return [ids[0] * (int(row) % 2) for ids, row in zip(completion_ids, answer, strict=True)]

    keys = {"algorithm.max_refills": 5, "data.shuffle": False, "steps": 1}
    run = quick_train(checkpoint(), image_rows_file(tmp_path), tmp_path / "run", odd_rows_vary, **keys)
    assert [group["row"] for group in read_lines(run.path / "rollouts/step-000001.jsonl")] == [1, 3]
    assert (run.metrics[0]["groups"], run.metrics[0]["tied"]) == (4, 0.5)


def test_failed_rewards_and_bad_rows_are_counted(checkpoint, tmp_path, caplog):
    rows = [*mixed_rows()[:2], {"problem": "?", "images": [encoded(noise(0), "JPEG")[:900]]}]
    run = quick_train(
        checkpoint(), rows, tmp_path, {lambda completions: [1, 0, math.nan, None]: 2, "format": 1}, steps=3
    )
    line = run.metrics[-1]
    assert (line["failed"], line["bad_rows"], line["reward"]) == (2, 1, 0.5)  # None leaves the other term's 0
    assert line["reward/lambda"] == pytest.approx(1 / 3)
    assert "Skipped data.train, row 2" in caplog.text and "returned nan" in caplog.text


def test_a_reward_that_always_fails_stops_the_run_with_a_checkpoint(checkpoint, tmp_path):
    def judge(completion_ids, trainer_state):
        assert trainer_state.global_step < 2, "the judge is down"
        return [ids[0] for ids in completion_ids]

    with pytest.raises(tapetum.UserError, match=r"every completion failed.*the judge is down"):
        quick_train(checkpoint(), mixed_rows(), tmp_path, judge, steps=5)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000002"]


def test_out_of_memory_names_the_keys(checkpoint, tmp_path, monkeypatch):
    def update(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(LocalLearner, "update", update)
    with pytest.raises(tapetum.UserError, match=r"Lower optim\.tokens_per_microbatch, rollout\.cache_gib"):
        quick_train(checkpoint(), mixed_rows(), tmp_path)


def test_eval_greedy_and_pass_at_k(checkpoint, tmp_path, capsys):
    (tmp_path / "r.py").write_text("def f(completions):\n    return [0.8, 0.6, 0, 0][: len(completions)]")
    rows = image_rows_file(tmp_path, 2)
    keys = {"data.eval": rows, "eval.samples": 4, "eval.pass_reward": 0.7, "reward": f"{tmp_path}/r.py:f"}
    assert main(["eval", *arguments(checkpoint(), rows, tmp_path / "run", **keys)]) == 0
    line = json.loads(capsys.readouterr().out)
    assert [line[key] for key in ("reward", "pass@1", "pass@2", "pass@4", "rows")] == [0.8, 0.25, 0.5, 1, 2]
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["completions-1.jsonl"]
    oracle, ids = Oracle(checkpoint()), []
    for _ in range(4):
        ids.append(int(oracle.distributions(mixed_rows()[1], [*ids, 0])[-1].argmax()))
    greedy = tapetum.evaluate(
        checkpoint(), mixed_rows()[1:2], lambda completion_ids: [completion_ids == [ids]], rollout={"max_new_tokens": 4}
    )
    assert greedy["reward"] == 1


def test_check_needs_no_weights_and_names_each_bad_row(checkpoint, tmp_path, capsys):
    model = tmp_path / "model"
    model.mkdir()
    for file in set(checkpoint().iterdir()) - {checkpoint() / "model.safetensors"}:
        (model / file.name).symlink_to(file)
    rows = image_rows_file(tmp_path, 3)
    assert main(["check", *arguments(model, rows, tmp_path / "run", reward="exact_match")]) == 0
    out = capsys.readouterr().out
    assert "<|im_start|>user\nPicture 0?" in out and "shortest 29, median 37" in out and r"\boxed{0}: 1.0" in out
    (tmp_path / "half.jpg").write_bytes(encoded(noise(0), "JPEG")[:900])
    write_lines(
        rows,
        [{"problem": "\x1b[2J"}, {"problem": "?", "image": "half.jpg"}, {"problem": "<image>"}, {"problem": "x" * 99}],
    )
    assert main(["check", *arguments(model, rows, tmp_path / "run", **{"data.max_prompt_tokens": 90})]) == 2
    out, err = capsys.readouterr()
    assert (
        "row 1 (line 2): cannot use the image half.jpg" in err
        and "row 2 (line 3): the prompt has 1 image marker" in err
    )
    assert "1 usable, 1 too long, 2 bad" in out and "\x1b" not in out


def test_score(tmp_path, capsys):
    file = write_lines(
        tmp_path / "a.jsonl",
        [{"Response": r"\boxed{0.5}", "answer": "1/2"}, {"response": "", "answer": 1}, {"response": "1"}],
    )
    assert main(["score", str(file), "scoring.workers=1"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["reward"] for line in lines] == [1, 0, None] and "no answer" in lines[2]["error"]
    assert main(["score", str(write_lines(file, [{"text": "1"}]))]) == 2
    assert "a.jsonl, row 0 (line 1): no text under response" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "model.path is not set"),
        (["train", "model.path=org/name", "data.train=org/name"], "reward is not set"),
        (["train", "gone.yaml"], "gone.yaml"),
        (["demo", "stepz=1"], "Did you mean steps?"),
        (["eval", "model.path=/no/where", "reward=format"], "model.path: /no/where is not a folder"),
    ],
)
def test_mistakes_exit_2_and_leave_nothing(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2 and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_demo_is_an_ordinary_config(checkpoint, tmp_path):
    keys = [
        f"model.path={checkpoint('idefics3')}",
        "model.processor.max_image_size.longest_edge=64",
        "steps=1",
        "eval.rows=2",
    ]
    assert main(["demo", f"output={tmp_path}/demo", *keys]) == 0
    assert main(["train", f"{tmp_path}/demo/task/config.yaml", f"output={tmp_path}/copy", *keys]) == 0
    assert len({(tmp_path / name / "rollouts/step-000001.jsonl").read_text() for name in ("demo", "copy")}) == 1


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_and_trackers_get_the_metrics(checkpoint, tmp_path):
    keys = {"log.tensorboard": True, "log.wandb": "project", "steps": 3}
    command = [
        sys.executable,
        "-m",
        "tapetum",
        "train",
        *arguments(checkpoint(), image_rows_file(tmp_path), tmp_path / "run", **keys),
    ]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TERM": "xterm", "COLUMNS": "120"}
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | offline) as process:
        os.close(theirs)
        screen = b""
        while b"left" not in screen or process.poll() is None:
            try:
                screen += os.read(ours, 4096)
            except OSError:  # its end has closed
                break
    assert process.returncode == 0, screen
    assert all(part in screen for part in (b"3/3", b"reward 0.", b"tokens/s", b"left", b"\x1b[2K"))
    rewards = [line["reward"] for line in read_lines(tmp_path / "run/metrics.jsonl")]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("train/reward")
    assert [event.value for event in events] == pytest.approx(rewards)
    assert str(rewards[-1]).encode() in next(tmp_path.glob("run/wandb/offline-*/*.wandb")).read_bytes()


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("qwen2.5-vl-7b", "qwen2_5_vl"),
        ("qwen3-vl-8b", "qwen3_vl"),
        ("qwen3.5-9b-lora", "qwen3_5"),
        ("qwen3-vl-30b-a3b", "qwen3_vl_moe"),
    ],
)
def test_recipes_on_tiny_models(checkpoint, tmp_path, name, family):
    recipe = ROOT / f"recipes/geometry3k-{name}.yaml"
    rows = [
        {"images": [{"bytes": encoded(noise(n)), "path": None}], "problem": "<image>Find x.", "answer": "3"}
        for n in range(4)
    ]
    rewards = [*load_config(recipe).reward, VARIED]  # a random model never earns the recipe's own
    keys = {"rollout.prompts": 4, "optim.lr": 1e-4, "data.eval": rows[:1], "steps": 1, "config": recipe}
    run = quick_train(checkpoint(family), rows, tmp_path, rewards, **keys)
    (line,) = run.metrics
    assert line["kl"] > 0 and line["logprob_gap"] < 1e-4 and {"reward/math", "reward/format"} < line.keys()
    assert "\\boxed{}" in read_lines(run.path / "rollouts/step-000001.jsonl")[0]["prompt"]
