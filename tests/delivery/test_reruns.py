"""What a user changes between two runs takes effect, or is refused."""

import json
import sys
from unittest.mock import MagicMock

import pytest
import torch
from support import arguments, mixed_rows, quick_train, write_lines

import tapetum
from tapetum.cli import main
from tapetum.learn.learner import LocalLearner
from tapetum.run.folder import read_lines


def numbered(start, end):
    return [{"problem": f"Row {number}?", "answer": str(number)} for number in range(start, end)]


def drawn(run):
    return [group["answer"] for file in sorted(run.glob("rollouts/*.jsonl")) for group in read_lines(file)]


def test_a_finished_run_refuses_settings_that_it_would_ignore(checkpoint, tmp_path):
    quick_train(checkpoint(), mixed_rows(), tmp_path)
    with pytest.raises(tapetum.UserError, match=r"(?s)already at step 2.*optim.lr: was 0.001, now 0.5"):
        quick_train(checkpoint(), mixed_rows(), tmp_path, **{"optim.lr": 0.5})
    assert len(quick_train(checkpoint(), mixed_rows(), tmp_path, **{"log.groups": 1}).metrics) == 2


@pytest.mark.parametrize("weighted", [False, True])
def test_appended_rows_join_at_the_next_epoch(checkpoint, tmp_path, weighted):
    files = write_lines(tmp_path / "a.jsonl", numbered(0, 3)), write_lines(tmp_path / "b.jsonl", numbered(10, 13))
    data = [{"path": str(file), "weight": 1 if weighted else None} for file in files]
    quick_train(checkpoint(), data, tmp_path / "run", steps=2)
    write_lines(files[0], numbered(0, 4))
    write_lines(files[1], numbered(10, 14))
    quick_train(checkpoint(), data, tmp_path / "run", steps=4)
    rows = drawn(quick_train(checkpoint(), data, tmp_path / "run", steps=7).path)
    assert sorted(map(int, rows[:6])) == [0, 1, 2, 10, 11, 12]
    assert sorted(map(int, rows[6:])) == [0, 1, 2, 3, 10, 11, 12, 13]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_large_file_may_grow_but_not_change(checkpoint, tmp_path, suffix):
    def write(rows):
        lines = (
            map(json.dumps, rows) if suffix == "jsonl" else ["problem,answer", *(",".join(r.values()) for r in rows)]
        )
        (tmp_path / f"rows.{suffix}").write_text("".join(f"{line}\n" for line in lines))
        return tmp_path / f"rows.{suffix}"

    quick_train(checkpoint(), write(numbered(0, 1100)), tmp_path / "run", steps=1)
    with pytest.raises(tapetum.UserError, match="another model or data"):
        quick_train(checkpoint(), write(numbered(0, 1050) + numbered(1051, 1200)), tmp_path / "run")
    assert len(quick_train(checkpoint(), write(numbered(0, 1200)), tmp_path / "run").metrics) == 2


def test_edited_code_is_read_again_in_one_process(checkpoint, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from beside import SIZE\ndef loss(logprobs):\n    return 0 * logprobs + SIZE + 1"
    )
    keys = {"algorithm.loss": f"{tmp_path}/mine.py:loss", "steps": 1}
    (tmp_path / "beside.py").write_text("SIZE = 1")
    assert quick_train(checkpoint(), mixed_rows()[:1], tmp_path / "a", **keys).metrics[0]["loss"] == pytest.approx(2)
    (tmp_path / "beside.py").write_text("SIZE = 3")
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace("+ 1", "+ 2"))
    assert quick_train(checkpoint(), mixed_rows()[:1], tmp_path / "b", **keys).metrics[0]["loss"] == pytest.approx(5)


def test_kwargs_are_yaml_1_2(tmp_path, capsys):
    code = "def f(completions, a, b, c):\n    return [float([a, b, c] == [1e-3, 'no', '2024-01-01'])]"
    (tmp_path / "r.py").write_text(code)
    reward = f"reward=[{{function: '{tmp_path}/r.py:f', kwargs: {{a: 1e-3, b: no, c: 2024-01-01}}}}]"
    assert main(["score", str(write_lines(tmp_path / "rows.jsonl", [{"response": "x"}])), reward]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == 1


def test_a_new_run_in_a_reused_folder_is_new_to_its_tracker(checkpoint, tmp_path, monkeypatch):
    import shutil

    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    for steps, fresh in ((1, True), (2, False), (1, True)):
        if fresh:
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
        quick_train(checkpoint(), mixed_rows()[:1], tmp_path / "run", steps=steps, **{"log.wandb": "project"})
    first, resumed, new = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == resumed != new


def test_weights_are_checked_for_nan_also_when_the_check_runs_out_of_memory(checkpoint, tmp_path, monkeypatch, capsys):
    gap = LocalLearner.gap
    failures = [torch.OutOfMemoryError("CUDA out of memory")]

    def short_of_memory(*arguments):
        if failures:
            raise failures.pop()
        return gap(*arguments)

    monkeypatch.setattr(LocalLearner, "gap", short_of_memory)
    rows = write_lines(tmp_path / "rows.jsonl", numbered(0, 2))
    assert main(["train", *arguments(checkpoint(), rows, tmp_path / "run", steps=1, **{"optim.lr": 1e18})]) == 2
    assert "not finite (NaN)" in capsys.readouterr().err and not (tmp_path / "run/final").exists()
