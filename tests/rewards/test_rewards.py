"""Reward functions of every convention, their failures, and the built-in ones."""

import asyncio
import json
import os
import threading
import time
from datetime import datetime

import numpy as np
import psutil
import pytest
from support import encoded, noise
from support import verdicts as verdicts_of
from templates import wearing

import tapetum
from tapetum.cli import main
from tapetum.config.load import load_config
from tapetum.errors import UserError
from tapetum.rewards.builtin import BUILT_IN
from tapetum.run.folder import read_lines
from tapetum.types import Answer, Task

TASK = Task("How many?", "3", {"problem": "How many?", "Level": 2, "data_source": "geo", "extra_info": {"index": 4}})


def score(reward, texts=("3", "44"), task=TASK, timeout=20):
    config = load_config(None, {"reward": reward, "scoring": {"workers": 1, "timeout": timeout}})
    return verdicts_of(config, task, [Answer(text, list(text.encode())) for text in texts], step=7)


def test_every_convention_plain_and_async():
    def trl(prompts, completions, completion_ids, answer, trainer_state, log_metric, **columns):
        assert prompts == columns["problem"] == ["How many?"] * 2 and completion_ids == [[51], [52, 52]]
        log_metric("step", trainer_state.global_step)
        return np.array(completions) == answer

    def strict(completions, level):
        return [n * len(text) for text, n in zip(completions, level, strict=True)]

    def verl(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        assert (data_source, extra_info) == ("geo", {"index": 4})
        return {"score": bonus + (solution_str == ground_truth), "acc": True, "pred": "text is not a metric"}

    def easyr1(reward_inputs):
        return [
            {"overall": one["response"] == one["ground_truth"], "size": one["response_length"]} for one in reward_inputs
        ]

    def sequential(reward_input):
        return {"overall": len(reward_input["response"])}

    waiting = []

    async def judge(solution_str):
        waiting.append(solution_str)
        while len(waiting) < 2:  # ends only if the group's calls run side by side
            await asyncio.sleep(0.01)
        return 0.5

    async def batch_judge(completions, **_):
        return [None, 2]

    terms = [
        trl,
        strict,
        {"function": verl, "weight": 10, "kwargs": {"bonus": 1}},
        {easyr1: -1},
        sequential,
        judge,
        batch_judge,
    ]
    right, wrong = score(terms)
    assert right.extras == {
        "trl": 1, "trl/step": 7, "strict": 2, "verl": 2, "verl/acc": 1, "easyr1": 1, "easyr1/size": 1, "sequential": 1,
        "judge": 0.5,
    }  # fmt: skip
    assert (right.score, wrong.score) == (1 + 2 + 20 - 1 + 1 + 0.5, 0 + 4 + 10 - 0 + 2 + 0.5 + 2)


def test_chat_rows_give_chat_completions_and_pil_images():
    def trl(prompts, completions, image, **_):
        return [
            image[0].width + len(c[0]["content"]) * (p[0]["role"] == "user")
            for p, c in zip(prompts, completions, strict=True)
        ]

    prompt = [{"role": "user", "content": "Hi"}]
    task = Task(prompt, None, {"prompt": prompt, "image": {"bytes": encoded(noise(0)), "path": None}})
    assert [verdict.score for verdict in score(trl, task=task)] == [65, 66]


def test_a_file_with_a_neighbour_that_prints(tmp_path, capfd):
    (tmp_path / "helper.py").write_text("VALUE = 0.25")
    (tmp_path / "r.py").write_text(
        "\ufefffrom helper import VALUE\r\ndef f(solution_str):\r\n    print('hi', flush=True)\r\n    return VALUE\r\n"
    )
    assert [verdict.score for verdict in score(f"{tmp_path}/r.py:f")] == [0.25, 0.25]
    assert not capfd.readouterr().out


def test_each_kind_of_failure_costs_one_completion():
    def fragile(completions, **_):
        actions = {
            "raise": lambda: 1 / 0,
            "hang": lambda: time.sleep(600),
            "die": lambda: os._exit(1),
            "None": lambda: None,
            "'1'": lambda: "1",
        }
        return [actions.get(text, lambda text=text: float(text))() for text in completions]

    before = set(psutil.Process().children(recursive=True))
    verdicts = score(fragile, ["raise", "1", "nan", "inf", "None", "'1'", "die", "hang", "-1"], timeout=1.5)
    assert [verdict.score for verdict in verdicts] == [None, 1, None, None, None, None, None, None, -1]
    causes = [
        "ZeroDivisionError",
        "returned nan",
        "returned inf",
        "returned None",
        "returned '1'",
        "died",
        "scoring.timeout=1.5",
    ]
    assert all(cause in error for cause, error in zip(causes, [v.error for v in verdicts if v.error], strict=True))
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_tower_of_powers_is_killed_and_scoring_goes_on():
    verdicts = score("math", [r"\boxed{5^{5^{5^{5^5}}}}", r"\boxed{17.}"], Task("", "17", {}), timeout=2)
    assert "scoring.timeout" in verdicts[0].error and verdicts[1].score == 1


def test_a_wrong_shape_of_result():
    assert "must return a list" in score(lambda completions, **_: 1.0)[0].error
    assert "without score or overall" in score(lambda solution_str: {"reward": 1})[0].error


def test_what_cannot_be_loaded(tmp_path):
    (tmp_path / "bad.py").write_text("x = 1\nimport nowhere")
    (tmp_path / "ok.py").write_text("def f(): pass")
    lock = threading.Lock()
    for reward, message in [
        ("maht", "Did you mean math"),
        (f"{tmp_path}/gone.py:f", "there is no file .*gone.py"),
        (f"{tmp_path}/bad.py:f", "No module named 'nowhere'.*bad.py, line 2"),
        (f"{tmp_path}/ok.py:g", "has no function g"),
        (lambda completions: [lock], "cannot be sent to another process"),
    ]:
        with pytest.raises(UserError, match=message):
            score(reward)


@pytest.mark.parametrize(
    ("name", "response", "answer", "expected"),
    [
        ("math", r"So \boxed{17.}", 17, 1),
        ("math", r"First \boxed{3}, but really \boxed{\frac{1}{2}}.", "0.5", 1),
        ("math", r"\boxed{2\sqrt{5}}", r"2 \sqrt { 5 }", 1),
        ("math", r"<think>\boxed{4}</think> The answer is 5.", "4", 0),
        ("math", "The answer is $12$.", ["11", "$12$"], 1),
        ("math", r"\boxed{B}", "B", 1),
        ("math", r"\boxed{}", "0", 0),
        ("math", r"\boxed{10^{-7}}", 1e-7, 1),
        ("exact_match", "170", 170.0, 1),
        ("exact_match", "  New   York. ", "new york", 1),
        ("exact_match", "<think>cat</think><answer>dog</answer>", ["cat", "Dog"], 1),
        ("exact_match", r"\boxed{\text{cat}}", "cats", 0),
        ("exact_match", '```json\n{"b": null,"a": [1]}\n```', {"a": [1], "b": None}, 1),
        ("exact_match", "{'a': True}", {"a": True}, 0),
        (
            "json_fields",
            'So [1]: {"total": "12.50", "shop": " ACME", "spare": 1}',
            {"total": 12.5, "shop": "Acme", "day": 3},
            0.5,
        ),
        ("json_fields", '{"items": [{"n": 1}, {"n": 3}], "tip": null}', '{"items": [{"n": 1}, {"n": 2}]}', 0.5),
        ("json_fields", '[{"n": 2, "x": "b"}, {"n": 3}]', [{"n": 1, "x": "a"}, {"n": 2, "x": "b"}, {"n": 3}], 3 / 5),
        ("json_fields", '{"names": ["Al", "Bo", "Cy"]}', {"names": ["Bo", "Cy"]}, 2 / 3),
        ("json_fields", '["b", "a"]', ["a", "b"], 1 / 3),
        ("json_fields", "[[5, 6, 7, 8]]", [[1, 2, 3, 4], [5, 6, 7, 8]], 0.5),
        ("json_fields", "[20, 30, 40, 50]", [10, 20, 30, 40], 0),
        ("json_fields", '["x", null]', [None, "x"], 0),
        ("json_fields", '{"a": "", "c": 1}', {"a": None, "b": float("nan"), "c": 1}, 1),
        ("json_fields", '{"total": 9}', '{"gt_parse": {"total": "9"}, "meta": {"split": "train"}}', 1),
        ("json_fields", '{"gt_parse": {"total": 9}}', {"gt_parse": {"total": 9, "tax": 1}, "meta": {"id": 1}}, 0.5),
        ("json_fields", '<think>{"a": 1}</think>{"a": 2}', {"a": 1}, 0),
        ("json_fields", '{"code": 7, "paid": 1}', {"code": "007", "paid": True}, 0),
        ("json_fields", '{"a": 1, "b": {"a": 1}', {"a": 1}, 0),
        ("box_iou", '{"box_2d": [[0, 10, 5, 20]]}', [10, 0, 20, 5], 1),
        ("multiple_choice", "A car is shown, so the answer is (C).", "C", 1),
        ("multiple_choice", r"\boxed{b}", "(B)", 1),
        ("multiple_choice", "D. A red ball", "D", 1),
        ("multiple_choice", "A dog is there", "A", 0),
        ("multiple_choice", "(A) (B) (C)", "A", 0),
        ("multiple_choice", "The answer is A or B", "A", 0),
        ("box_iou", '{"bbox_2d": [0, 0, 10, 10]}', [5, 0, 15, 10], 1 / 3),
        ("box_iou", "(0,0),(2.5,2)", "[0, 0, 5, 2]", 0.5),
        ("box_iou", "[10, 10, 0, 0]", [0, 0, 10, 10], 0),
        ("exact_match", "Yes.", True, 1),
        ("exact_match", "Yes.", False, 0),
        ("math", "\\boxed{1200}", "She sold 48/2 = <<48/2=24>>24 clips.\n#### 1,200", 1),
        ("math", "\\boxed{24}", "She sold 48/2 = <<48/2=24>>24 clips.\n#### 1,200", 0),
        ("exact_match", "caf\u00e9", "cafe\u0301", 1),
        ("exact_match", "2024-01-02", datetime(2024, 1, 2), 1),
        ("json_fields", '{"a": "1,234.50", "b": "2024-01-02"}', {"a": 1234.5, "b": datetime(2024, 1, 2)}, 1),
        ("json_fields", '{"a": "1,23", "b": [1, 2]}', "{'a': 123, 'b': [1, 2]}", 2 / 3),
        ("multiple_choice", '{"reason": "A is wrong", "answer": "C"}', "C", 1),
        ("box_iou", "[10, 20, 30, 40]", {"id": [1, 2, 3, 4], "bbox": [[10, 20, 30, 40]]}, 1),
        ("box_iou", "nothing", [0, 0, 1, 1], 0),
    ],
)
def test_built_in(name, response, answer, expected):
    assert BUILT_IN[name](response, answer) == pytest.approx(expected)


def test_format():
    good = [r"<think>hm</think> so \boxed{1}", r"opened by the template</think>\boxed{\frac{1}{2}}"]
    bad = [r"\boxed{1}", r"<think>\boxed{1}</think>", r"<think>a</think><think>b</think>\boxed{1}", r"</think>\boxed{1"]
    assert [BUILT_IN["format"](text) for text in good + bad] == [1, 1, 0, 0, 0, 0]


def test_a_missing_answer_is_an_error_not_a_zero():
    assert "data.columns.answer" in score("exact_match", task=Task("", None, {}))[0].error


def test_a_thought_that_the_prompt_opened_and_the_model_left_open_is_no_answer(checkpoint, tmp_path, capsys):
    rows = [{"problem": "?", "answer": {"n": 7}}]
    keys = {"data.response_prefix": '{"n": 7}', "rollout.max_new_tokens": 1, "scoring.workers": 1, "output": tmp_path}
    for number, (template, reward) in enumerate((("qwen3_5_think", 0), ("qwen3_5_nothink", 1)), 1):
        assert (
            tapetum.evaluate(wearing(checkpoint("qwen3_5"), template), rows, "json_fields", **keys)["reward"] == reward
        )
        assert read_lines(file := tmp_path / f"completions-{number}.jsonl")[0]["answer"] == '{"n": 7}'
        assert main(["score", str(file), "reward=json_fields", "scoring.workers=1"]) == 0
        assert json.loads(capsys.readouterr().out)["reward"] == reward


def test_a_file_may_start_threads_as_it_is_imported(tmp_path):
    (tmp_path / "pooled.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\nPOOL.submit(int).result()\n"
        "def f(solution_str):\n    return POOL.submit(len, solution_str).result(10)\n"
    )
    assert [verdict.score for verdict in score(f"{tmp_path}/pooled.py:f")] == [1, 2]
