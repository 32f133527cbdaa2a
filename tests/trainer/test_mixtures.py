"""Several sets of rows, named evaluations, and the best checkpoint."""

import json
from collections import Counter

import pytest
import torch
from support import VARIED, assemble, final_weights, mixed_rows, quick_train, take, write_lines

import tapetum
from tapetum.cli import main
from tapetum.config.load import load_config, parse_overrides
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.run.folder import read_lines


def rows(name, count):
    return [{"problem": f"{name} {number}", "answer": str(number)} for number in range(count)]


def test_a_mix_keeps_its_proportions_in_every_stretch_whatever_is_dropped(checkpoint):
    half_too_long = [row if n % 2 else {"problem": "x" * 200} for n, row in enumerate(rows("b", 10))]
    sets = {"a": (rows("a", 3), 0.7), "b": (half_too_long, 0.2), "c": (rows("c", 50), 0.1)}
    sources = [{"path": own, "weight": weight, "name": name} for name, (own, weight) in sets.items()]
    dataset = assemble(checkpoint("qwen2"), sources, **{"data.max_prompt_tokens": 100}).problems("data.train")
    loader = PromptLoader(dataset, 3, Cursor())
    drawn = take(loader, 37)
    resumed = PromptLoader(dataset, 3, loader.cursor)
    drawn += take(loader, 63)
    assert [problem.row for problem in take(resumed, 63)] == [problem.row for problem in drawn[37:]]
    for start in range(90):
        counts = Counter(problem.task.set_name for problem in drawn[start : start + 10])
        assert all(abs(counts[name] - 10 * weight) <= 1 for name, (_, weight) in sets.items())
    assert Counter(problem.task.set_name for problem in drawn) == {"a": 70, "b": 20, "c": 10}
    assert set(Counter(problem.row for problem in drawn if problem.task.set_name == "b").values()) == {4}


def test_each_set_has_its_template_reward_and_metrics_and_the_run_resumes_to_the_bit(checkpoint, tmp_path):
    for name in ("count", "find"):
        write_lines(tmp_path / f"{name}.jsonl", rows(name, 4))
    (tmp_path / "r.py").write_text("def seven(solution_str):\n    return 7\n")
    (tmp_path / "c.yaml").write_text(
        """
        data:
          template: "Usual: {{ content }}"
          train:
            - {path: count.jsonl, weight: 3}
            - {path: find.jsonl, template: "Own: {{ content }}", reward: {"r.py:seven": 2, format: 1}}
          eval: {find: find.jsonl, other: count.jsonl}
        """
    )
    keys = {"config": tmp_path / "c.yaml", "rollout.prompts": 4, "steps": 3, "eval.rows": 2, "eval.samples": 2}
    run = quick_train(checkpoint("qwen2"), None, tmp_path / "whole", **keys)
    for line in run.metrics:
        assert (line["count/groups"], line["find/groups"], line["find/reward"], line["find/reward/seven"]) == (
            3,
            1,
            14,
            7,
        )
        assert line["count/reward"] < 1
    last = run.evaluations[-1]
    assert last["find/reward"] == 14 and last["reward"] == pytest.approx((14 + last["other/reward"]) / 2)
    for file, other in (("rollouts/step-000001.jsonl", "count"), ("evaluations/step-000003.jsonl", "other")):
        groups = {group["set"]: group for group in read_lines(run.path / file)}
        assert "Own: find" in groups["find"]["prompt"] and "Usual: count" in groups[other]["prompt"]
        assert groups["find"]["completions"][0]["scores"] == {"seven": 7, "format": 0}
    assert [completion["greedy"] for completion in groups["find"]["completions"]] == [True, False, False]

    quick_train(checkpoint("qwen2"), None, tmp_path / "cut", **{**keys, "steps": 1})
    tapetum.train(config=tmp_path / "cut/config.yaml", steps=3)
    torch.testing.assert_close(final_weights(tmp_path / "cut"), final_weights(run.path), rtol=0, atol=0)
    (tmp_path / "c.yaml").write_text((tmp_path / "c.yaml").read_text().replace("weight: 3", "weight: 2"))
    with pytest.raises(tapetum.UserError, match=r"with the weights \[3.0, 1.0\]"):
        quick_train(checkpoint("qwen2"), None, tmp_path / "cut", **keys)


def test_how_sets_are_spelled():
    def sources(key, *words):
        return [(s.name, s.path, s.weight) for s in load_config(None, parse_overrides(words)).data.sources(key)]

    assert sources("data.train", "data.train=[a/x.csv, {path: b/x.csv, weight: 2}]") == [
        ("a", "a/x.csv", None),
        ("b", "b/x.csv", 2),
    ]
    named = [("a", "x.csv", None), ("b", "y.csv", None)]
    assert sources("data.eval", "data.eval={a: x.csv, b: {path: y.csv}}") == named
    assert sources("data.eval", "data.eval.a=x.csv", "data.eval.b.path=y.csv") == named
    with_a_path = [{"path": "v.mp4", "weight": 2, "problem": "?"}]
    assert load_config(None, {"data.train": with_a_path}).data.sources("data.train")[0].path == with_a_path
    for word, message in {
        "data.train=[a.csv, {path: b.csv, wieght: 2}]": "Did you mean weight?",
        "data.train=[{path: b.csv, weight: 0}]": r"data\.train\.0\.weight",
        "data.train=[{path: a, name: n}, {path: b, name: n}]": "two sets of one name",
        "data.eval={a: {path: b.csv, weight: 2}}": "only a training set has a weight",
    }.items():
        with pytest.raises(tapetum.UserError, match=message):
            sources("data.train", word)


def test_the_best_checkpoint_is_kept_exported_and_evaluated(checkpoint, tmp_path, capsys):
    (tmp_path / "r.py").write_text(
        "def peak(completions, trainer_state):\n    return [-abs(trainer_state.global_step - 2)] * len(completions)\n"
    )
    file = write_lines(tmp_path / "rows.jsonl", mixed_rows("qwen2"))
    keys = {"checkpoint": {"best": "reward/peak", "keep": 1, "every": 4}, "eval.every": 1, "data.eval": file}
    keys["eval.reward"] = [f"{tmp_path}/r.py:peak", VARIED]
    run = quick_train(checkpoint("qwen2"), file, tmp_path / "run", steps=5, **keys)
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["step-000002", "step-000005"]
    tapetum.export(run.path, tmp_path / "best/final", step="best")
    two = quick_train(checkpoint("qwen2"), file, tmp_path / "two", steps=2)
    torch.testing.assert_close(final_weights(tmp_path / "best"), final_weights(two.path), rtol=0, atol=0)
    assert main(["eval", str(run.path), "step=best", f"output={tmp_path}/kept"]) == 0
    assert json.loads(capsys.readouterr().out)["reward/reward"] == run.evaluations[2]["reward/reward"]
    texts = [
        [group["completions"][0]["text"] for group in read_lines(path)]
        for path in (tmp_path / "kept/completions-1.jsonl", run.path / "evaluations/step-000002.jsonl")
    ]
    assert texts[0] == texts[1] and len(texts[0]) == 3
    assert main(["export", str(run.path), str(tmp_path / "gone"), "step=3"]) == 2
    assert "has kept the steps [2, 5], and not 3" in capsys.readouterr().err
    with pytest.raises(tapetum.UserError, match=r"checkpoint\.best: an evaluation has no rewrad\. It has reward"):
        quick_train(checkpoint("qwen2"), file, tmp_path / "typo", **{"data.eval": file, "checkpoint.best": "rewrad"})


def test_a_response_prefix_ends_the_prompt_and_starts_what_rewards_read(checkpoint, tmp_path):
    def starts(completions):
        return [float(text.startswith("<think>")) for text in completions]

    run = quick_train(checkpoint("qwen2"), mixed_rows("qwen2"), tmp_path, starts, **{"data.response_prefix": "<think>"})
    group = read_lines(tmp_path / "rollouts/step-000001.jsonl")[0]
    assert run.metrics[0]["reward"] == 1 and group["prompt"].endswith("assistant\n<think>")
    assert max(len(completion["ids"]) for completion in group["completions"]) <= 5
