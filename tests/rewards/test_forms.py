"""Reward functions as users of other trainers have written them."""

import pytest
from support import mixed_rows, quick_train
from support import verdicts as verdicts_of

import tapetum
from tapetum.cli import main
from tapetum.config.load import load_config
from tapetum.types import Answer, Task

CHAT = [{"role": "user", "content": "How many?"}]
TASK = Task(CHAT, "3", {"prompt": CHAT, "data_source": "geo", "extra_info": {"index": 4}})
FORMS = """
from swift.plugin import ORM, AsyncORM, orms
from swift.utils import get_logger

logger = get_logger()

def easyr1_first(predict_str, ground_truth):
    return {"overall": predict_str == ground_truth}

def easyr1_weighted(predict: str, ground_truth: str, format_weight: float = 0.1):
    return {"overall": predict == ground_truth, "format": format_weight}

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    assert data_sources == ["geo"] * 2 and extra_infos == [{"index": 4}] * 2
    return [{"score": a == b} for a, b in zip(solution_strs, ground_truths)]

def verl_any(solution_str, **kwargs):
    return solution_str == kwargs["ground_truth"]

def prime(model_output, ground_truth, /):
    return model_output == ground_truth, {"why": "details"}

def open_r1(completions, solution, **kwargs):
    return [c[0]["content"] == s for c, s in zip(completions, solution)]

def equal_to_text(completions, answer):
    return [c == a for c, a in zip(completions, answer)]

class Swift(ORM):
    def __call__(self, completions, solution, **kwargs):
        assert kwargs["messages"][0][-1]["content"] == completions[0] and kwargs["response_token_ids"][0] == [51]
        return [c.strip() == s for c, s in zip(completions, solution)]

class SwiftAsync(AsyncORM):
    async def __call__(self, completions, **kwargs):
        return [c.strip() == self.args.wanted for c in completions]

class Plain:
    def __init__(self, wanted):
        self.wanted = wanted

    def __call__(self, solution_str):
        return solution_str == self.wanted

orms["external_swift"] = Swift
instance = Plain("3")
"""


def score(reward, task=TASK, **scoring):
    config = load_config(None, {"reward": reward, "scoring": {"workers": 1, **scoring}})
    return verdicts_of(config, task, [Answer(text, list(text.encode())) for text in ("3", "44")])


def test_every_form_in_one_file(tmp_path):
    (tmp_path / "r.py").write_text(FORMS)
    names = ["easyr1_first", "easyr1_weighted", "verl_batch", "verl_any", "prime", "open_r1", "equal_to_text", "Swift"]
    terms = [f"{tmp_path}/r.py:{name}" for name in (*names, "external_swift", "instance")]
    terms += [{"function": f"{tmp_path}/r.py:{name}", "kwargs": {"wanted": "3"}} for name in ("SwiftAsync", "Plain")]
    right, wrong = score(terms)
    assert (right.error, right.score, wrong.score, right.retried) == (None, len(terms), 0, False)


@pytest.mark.parametrize(
    ("convention", "function"),
    [
        ("pair", lambda a, b: a == b),
        ("pair_batch", lambda a, b: [x == y for x, y in zip(a, b, strict=True)]),
        ("verl", lambda s, a, b, e: (s, a, e) == ("geo", b, {"index": 4})),
        ("verl_batch", lambda s, a, b: [x == y for x, y in zip(a, b, strict=True)]),
    ],
)
def test_names_that_tell_nothing_need_the_setting(convention, function):
    assert "scoring.convention=" in score(function)[0].error
    assert [verdict.score for verdict in score(function, convention=convention)] == [1, 0]


def test_each_term_can_have_its_own_settings():
    def text(completions):
        return [len(completion.strip()) for completion in completions]

    assert "set scoring.completions=text" in score(text)[0].error
    terms = [{"function": text, "completions": "text"}, {"function": lambda a, b: a == b, "convention": "pair"}]
    assert [verdict.score for verdict in score(terms)] == [2, 2]


def test_relative_imports_and_neighbours_of_one_name(tmp_path):
    files = {
        "a/pkg/__init__.py": "BASE = 1",
        "a/pkg/sub/__init__.py": "",
        "a/pkg/sub/r.py": "from .. import BASE\nfrom .helper import X\ndef f(solution_str): return BASE + X",
        "a/pkg/sub/helper.py": "X = 2",
        "b/r.py": "from helper import X\ndef f(solution_str): return X",
        "b/helper.py": "X = 10",
        "c/r.py": "from helper import X\nfrom rich import Y\ndef f(solution_str): return X + Y",
        "c/helper.py": "X = 100",
        "c/rich.py": "Y = 1000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert score([f"{tmp_path}/{name}:f" for name in files if name.endswith("/r.py")])[0].score == 1113


def test_a_retry_is_counted_and_can_be_forbidden(checkpoint, tmp_path):
    def fails_once(completions, calls=[]):  # noqa: B006
        calls.append(None)
        return [1 / (len(calls) > 1)] * len(completions)

    run = quick_train(checkpoint(), mixed_rows(), tmp_path / "a", fails_once)
    assert [(line["retried"], line["failed"]) for line in run.metrics] == [(4, 0), (0, 0)]
    assert [v.score for v in score(lambda completions: [1 / (len(completions) == 1)], retry=False)] == [None, None]


def test_check_calls_it_with_a_whole_group_and_shows_what_it_prints(checkpoint, tmp_path, capfd):
    (tmp_path / "r.py").write_text(
        "def f(completions):\n    print('got', len(completions))\n    return [0] * len(completions)"
    )
    (tmp_path / "a.jsonl").write_text('{"problem": "?"}')
    words = [f"model.path={checkpoint()}", f"data.train={tmp_path}/a.jsonl", f"reward={tmp_path}/r.py:f"]
    assert main(["check", *words, "rollout.group=5", "scoring.workers=1"]) == 0 and "got 5" in capfd.readouterr().err


def test_an_evaluation_counts_failures_in_every_term(checkpoint):
    terms = {lambda answer, completions: [1 / int(answer[0])]: 1, lambda solution_str: 1: 0}
    line = tapetum.evaluate(
        checkpoint(), mixed_rows()[:2], terms, rollout={"max_new_tokens": 1}, scoring={"workers": 1}
    )
    assert (line["failed"], line["reward"], line["reward/lambda_0"], line["reward/lambda_1"]) == (1, 0.5, 0.5, 0.5)


def test_groups_that_only_the_length_penalty_parts_are_not_tied(checkpoint, tmp_path):
    keys = {"rollout.max_new_tokens": 100, "rollout.group": 16, "algorithm.overlong_buffer": 100, "steps": 1}
    (line,) = quick_train(
        checkpoint(), mixed_rows(), tmp_path, lambda solution_str: 1, **keys, **{"algorithm.max_refills": 2}
    ).metrics
    assert (line["tied"], line["groups"]) == (0, 2) and line["grad_norm"] > 0
