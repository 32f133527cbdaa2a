"""Whatever happens to a run, nothing is lost and nothing is claimed that is not so."""

import io
import json
import os
import shutil
import signal
import time
from contextlib import redirect_stdout

import psutil
import pytest
import torch
from ranks import ForkedCommand
from support import arguments, final_weights, image_rows_file, quick_train

import tapetum
from tapetum.cli import main
from tapetum.config.load import load_config
from tapetum.data.prompts import PromptBuilder
from tapetum.evaluation.held_out import HeldOut
from tapetum.learn.learner import LocalLearner
from tapetum.learn.optimizer import Optimizer
from tapetum.run.folder import read_lines
from tapetum.run.signals import Signals


@pytest.fixture
def rows(tmp_path):
    return image_rows_file(tmp_path)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def saved(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def contents(run):
    return {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


@pytest.mark.parametrize(("steps", "every"), [(9, 1), (9, 0), (3, 0)])
def test_a_model_that_turns_nan_is_not_saved(checkpoint, rows, run, capsys, steps, every):
    keys = {"checkpoint.every": every, "checkpoint.keep": 1}
    quick_train(checkpoint(), rows, run, **keys)
    good = final_weights(run)
    assert main(["train", *arguments(checkpoint(), rows, run, steps=steps, **keys, **{"optim.lr": 1e18})]) == 2
    assert "not finite (NaN). Lower optim.lr" in capsys.readouterr().err and saved(run) == [2]
    torch.testing.assert_close(final_weights(run), good, rtol=0, atol=0)


def test_a_new_run_that_turns_nan_leaves_no_model(checkpoint, rows, run, capsys):
    assert main(["train", *arguments(checkpoint(), rows, run, steps=4, **{"optim.lr": 1e12})]) == 2
    assert "not finite (NaN)" in capsys.readouterr().err and saved(run) == [] and not (run / "final").exists()


def test_a_finished_model_is_never_replaced_unasked(checkpoint, rows, run):
    quick_train(checkpoint(), rows, run, steps=3, **{"checkpoint.every": 1})
    finished = final_weights(run)
    shutil.rmtree(run / "checkpoints/step-000003")
    before = contents(run)
    quick_train(checkpoint(), rows, run, steps=2)
    assert contents(run) == before
    quick_train(checkpoint(), rows, run, steps=3, **{"optim.lr": 0.1})
    shutil.rmtree(run / "final")
    (run / "final-step-000003").rename(run / "final")
    torch.testing.assert_close(final_weights(run), finished, rtol=0, atol=0)
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(tapetum.UserError, match="holds a finished model and no checkpoint"):
        quick_train(checkpoint(), rows, run, steps=3)
    assert contents(run) == before


def test_changed_settings_are_shown_and_recorded_only_if_they_train(checkpoint, rows, run, tmp_path, caplog):
    quick_train(checkpoint(), rows, run)
    before = contents(run)
    quick_train(checkpoint(), rows, run, **{"log.groups": 1})
    with pytest.raises(tapetum.UserError, match="every completion failed"):
        quick_train(checkpoint(), rows, run, lambda solution_str: None, steps=3)
    assert contents(run) == before
    quick_train(checkpoint(), rows, run, steps=3, **{"optim.lr": 0.002})
    changes = {"steps": {"was": 2, "now": 3}, "optim.lr": {"was": 0.001, "now": 0.002}}
    assert read_lines(run / "changes.jsonl") == [{"step": 2, "changes": changes}]
    assert "optim.lr: was 0.001, now 0.002" in caplog.text
    assert "# After step 2, optim.lr: was 0.001" in (run / "config.yaml").read_text()
    assert load_config(run / "config.yaml").optim.lr == 0.002


def test_a_hang_up_saves_unless_it_is_ignored(checkpoint, rows, run):
    with ForkedCommand("train", *arguments(checkpoint(), rows, run, steps=10000, **{"checkpoint.every": 0})) as process:
        next(line for line in process.stderr if line.startswith("step 2/"))
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 129 and saved(run) == [len(read_lines(run / "metrics.jsonl"))]
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup leaves it
    with Signals().caught():
        os.kill(os.getpid(), signal.SIGHUP)
    assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN


def test_a_closed_pipe_saves_and_is_no_success(checkpoint, rows, run):
    with ForkedCommand("train", *arguments(checkpoint(), rows, run, steps=10000, **{"checkpoint.every": 0})) as process:
        next(line for line in process.stderr if line.startswith("step 2/"))
        process.stderr.close()
    assert process.returncode == 141 and saved(run) == [len(read_lines(run / "metrics.jsonl"))]


def test_output_may_go_to_a_stream_without_an_encoding(checkpoint, rows, run):
    quick_train(checkpoint(), rows, run, steps=1)
    with redirect_stdout(io.StringIO()) as shown:
        main(["report", str(run)])
    assert shown.getvalue().strip().endswith("report.html")


@pytest.mark.slow
def test_on_two_ranks_a_signal_does_not_wait_for_sampling(checkpoint, rows, run, tmp_path):
    """The second rank is frozen in the middle of its sampling when the signal comes."""
    keys = {"steps": 10000, "parallel.processes": 2, "rollout.max_new_tokens": 400, "rollout.temperature": 0.01}
    with ForkedCommand("train", *arguments(checkpoint(), rows, run, **keys)) as process:
        next(line for line in process.stderr if line.startswith("step 1/"))
        (other,) = [
            p for p in psutil.Process(process.pid).children(recursive=True) if "tapetum.launch.rank" in p.cmdline()
        ]
        other.suspend()
        process.send_signal(signal.SIGTERM)
        time.sleep(1)
        other.resume()
        assert "The same command resumes" in process.stderr.read()
    assert saved(run) == [1] and len(read_lines(run / "metrics.jsonl")) == 1


@pytest.mark.parametrize(
    ("owner", "method", "calls", "error", "kept"),
    [
        (HeldOut, "rewards", 1, torch.OutOfMemoryError("CUDA out of memory."), [2]),
        (LocalLearner, "accumulate", 2, torch.OutOfMemoryError("CUDA out of memory."), [2]),
        (PromptBuilder, "problem", 5, ZeroDivisionError(), [2]),
        (Optimizer, "step", 2, RuntimeError("half way through the weights"), []),
    ],
)
def test_any_error_saves_first_if_the_weights_are_whole(
    checkpoint, rows, run, monkeypatch, owner, method, calls, error, kept
):
    def failing(*given):
        made.append(1)
        if len(made) > calls:
            raise error
        return real(*given)

    real, made = getattr(owner, method), []
    monkeypatch.setattr(owner, method, failing)
    with pytest.raises((type(error), tapetum.UserError)):
        quick_train(checkpoint(), rows, run, steps=5, **{"data.eval": rows, "eval.every": 2, "eval.rows": 1})
    assert saved(run) == kept


def test_lone_surrogates_and_a_templates_errors_cost_no_run(checkpoint, run):
    def reward(solution_str, ground_truth):
        assert len(solution_str) % 3, ground_truth
        return {"score": len(solution_str), ground_truth: 1}

    rows = [{"problem": "?", "answer": "\ud83d", "n": 1}] * 1000 + [{"problem": "?", "n": 0}]
    assert len(quick_train(checkpoint(), rows, run, reward, **{"data.template": "{{ 1 / n }}"}).metrics) == 2
    with pytest.raises(tapetum.UserError, match=r"row 0: data\.template: division by zero"):
        quick_train(checkpoint(), rows[-1:], run, **{"data.template": "{{ 1 / n }}"})


@pytest.mark.parametrize("damage", ["zeros", "{}", "[]", '{"format": 1, "files": [], "step": "x"}'])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(checkpoint, rows, run, tmp_path, caplog, damage):
    keys = {"checkpoint.every": 1, "checkpoint.keep": 2}
    quick_train(checkpoint(), rows, run, **keys)
    if damage == "zeros":
        with next(run.glob("checkpoints/step-000002/*.safetensors")).open("r+b") as file:
            file.seek(-5000, os.SEEK_END)
            file.write(bytes(100))
    else:
        (run / "checkpoints/step-000002/state.json").write_text(damage)
    for output in (run, tmp_path / "whole"):
        quick_train(checkpoint(), rows, output, steps=3, **keys)
    assert "step-000002 is damaged" in caplog.text and "Falling back to step-000001" in caplog.text
    torch.testing.assert_close(final_weights(run), final_weights(tmp_path / "whole"), rtol=0, atol=0)


def test_base_files_that_change_during_a_run_are_not_exported(checkpoint, rows, run, tmp_path, monkeypatch):
    def update_and_replace(*given):
        shutil.copy(checkpoint(seed=1) / "model.safetensors", model)
        return update(*given)

    model, update = shutil.copytree(checkpoint(), tmp_path / "model"), LocalLearner.update
    with monkeypatch.context() as patch, pytest.raises(tapetum.UserError, match="have changed since the run started"):
        patch.setattr(LocalLearner, "update", update_and_replace)
        quick_train(model, rows, run)
    assert saved(run) == [2] and not (run / "final").exists()
    shutil.copy(checkpoint() / "model.safetensors", model)
    assert (quick_train(model, rows, run).path / "final").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run/run.json", "{", "run.json is damaged"),
        ("run/run.json", "[1]", "run.json is damaged"),
        ("run/metrics.jsonl", "\0\0\n", "Line 1 of"),
        ("model/tokenizer.json", None, "tokenizer"),
        ("model/generation_config.json", "[", "generation_config.json"),
        ("model/config.json", "[]", "config.json"),
    ],
)
def test_damaged_files_are_named(checkpoint, rows, run, tmp_path, name, text, message):
    model = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    if name.startswith("run"):
        quick_train(model, rows, run, steps=1)
    if text is None:
        for file in model.glob("tokenizer*"):
            file.unlink()
    else:
        (tmp_path / name).write_text(text)
    with pytest.raises(tapetum.UserError, match=message):
        quick_train(model, rows, run)


def test_a_missing_head_is_tied_only_if_a_config_says_so(checkpoint, rows, run, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["tie_word_embeddings"] = False
    del config["text_config"]["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(tapetum.UserError, match=r"lacks tensor lm_head\.weight"):
        quick_train(model, rows, run)
