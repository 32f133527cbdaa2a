"""The 95% interval of an evaluation."""

import pytest
from scipy.stats import binomtest, ttest_1samp
from support import VARIED, mixed_rows

import tapetum
from tapetum.run.folder import read_lines
from tapetum.utils.intervals import mean_interval


@pytest.mark.parametrize(("right", "rows"), [(0, 10), (3, 10), (64, 64), (500, 1000)])
def test_right_and_wrong_answers_get_wilsons(right, rows):
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert mean_interval([1.0] * right + [0.0] * (rows - right)) == pytest.approx(expected)


def test_an_evaluation_gives_students_for_each_set_that_has_two_rows(checkpoint, tmp_path):
    rows = mixed_rows(video=False)
    keys = {"data.eval": {"many": rows, "one": rows[:1]}, "rollout.max_new_tokens": 4}
    line = tapetum.evaluate(checkpoint(), None, VARIED, output=tmp_path, **keys)
    rewards = [group["completions"][0]["reward"] for group in read_lines(tmp_path / "completions-1.jsonl")]
    for name, own in (("", rewards), ("many/", rewards[:3])):
        expected = ttest_1samp(own, 0).confidence_interval()
        assert (line[f"{name}reward_low"], line[f"{name}reward_high"]) == pytest.approx(expected)
    assert line["one/reward_low"] is None
