"""`data.select=history`."""

import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from support import final_weights, quick_train, write_lines

import tapetum
from tapetum.data.order import Cursor, order_of
from tapetum.data.ties import PERIODS, with_groups
from tapetum.run.folder import read_lines


def draws(order, tied, count):
    cursor = Cursor(ties=bytes(sum(order.sizes)))
    for _ in range(count):
        row, cursor = order.next_row(cursor)
        yield row
        cursor = replace(cursor, drawn=cursor.drawn + 1, ties=with_groups(cursor.ties, [(row, tied(row))]))


def test_tied_rows_are_drawn_less_and_none_starves():
    rows = list(draws(order_of([40], [None], 0), lambda row: row >= 10, 2000))
    counts = Counter(rows)
    epochs = counts[0]
    assert all(abs(counts[row] - epochs / PERIODS[-1]) <= 3 for row in range(10, 40))
    for row in range(10, 40):
        places = [place for place, drawn in enumerate(rows) if drawn == row]
        assert all(rows[a:b].count(0) <= PERIODS[-1] + 1 for a, b in pairwise(places))


def test_sets_keep_their_weights_though_one_always_ties():
    rows = list(draws(order_of([7, 20], [3, 1], 0), lambda row: row < 7, 400))
    assert sum(row < 7 for row in rows) == 300 and set(rows) == set(range(27))


def test_one_group_that_does_not_tie_brings_a_row_back():
    assert with_groups(bytes(2), [(1, True)] * 9) == bytes([0, len(PERIODS) - 1])
    assert with_groups(bytes([3, 3]), [(1, False)]) == bytes([3, 0])


def ties_on_even_rows(completions, answer):
    return [float(number * (int(answer[0]) % 2)) for number in range(len(completions))]


def drawn(run):
    return [group["row"] for file in sorted(run.glob("rollouts/*.jsonl")) for group in read_lines(file)]


ROWS = [{"problem": f"Q{n}", "answer": str(n)} for n in range(6)]
KEYS = {"data.select": "history", "steps": 24, "rollout.group": 2, "rollout.max_new_tokens": 2}


@pytest.mark.slow
def test_a_run_resumes_to_the_bit_and_takes_appended_rows(checkpoint, tmp_path):
    def train(name, **keys):
        return quick_train(checkpoint("qwen2"), file, tmp_path / name, ties_on_even_rows, **{**KEYS, **keys}).path

    file = write_lines(tmp_path / "rows.jsonl", ROWS)
    whole = train("whole")
    assert (
        sum(row % 2 for row in drawn(whole)) > 32 and "Go by the held-out reward" in (whole / "report.html").read_text()
    )
    train("cut", callbacks=lambda event, line: line["step"] == 7)
    cut = train("cut")
    assert drawn(cut) == drawn(whole)
    torch.testing.assert_close(final_weights(cut), final_weights(whole), rtol=0, atol=0)
    assert len(json.loads((cut / "checkpoints/step-000024/state.json").read_text())["cursor"]["ties"]) == 8
    write_lines(file, [*ROWS, {"problem": "New", "answer": "7"}])
    assert 6 in drawn(train("cut", steps=30))


@pytest.mark.slow
def test_with_staleness_the_rows_do_not_depend_on_a_race(checkpoint, tmp_path):
    keys = {**KEYS, "rollout.max_staleness": 2}
    one, two = (
        drawn(quick_train(checkpoint("qwen2"), ROWS, tmp_path / n, ties_on_even_rows, **keys).path) for n in "ab"
    )
    assert one == two and sum(row % 2 for row in one) > 28


def test_it_is_refused_where_nothing_ties(checkpoint, tmp_path):
    with pytest.raises(tapetum.UserError, match="is for GRPO with no teacher"):
        tapetum.sft(checkpoint(), ROWS, output=tmp_path, **{"data.select": "history"})
