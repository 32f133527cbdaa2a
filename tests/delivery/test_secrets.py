"""Keys reach the code that needs them, and no file of the run."""

import json
import sys
from unittest.mock import MagicMock

import pytest
from support import mixed_rows, quick_train

import tapetum

KEY = "Zq81-very-secret-0192"
CODE = """
def reward(solution_str, ground_truth, api_key, headers, answer_key, max_tokens):
    assert api_key.startswith("Zq81") and headers["Authorization"] == "Bearer " + api_key
    if sum(solution_str.encode()) % 2:
        raise ValueError(f"refused {api_key}")
    return len(solution_str)

def search(query: str, token: str):
    "Look something up."

class Game:
    def __init__(self, password, url):
        assert password.startswith("Zq81") and password in url
    def reset(self):
        return "Go."
    def step(self, text):
        return None, 1.0, True
"""


def train(model, folder, key, **keys):
    (folder / "code.py").write_text(CODE)
    kwargs = {"api_key": key, "headers": {"Authorization": f"Bearer {key}"}, "answer_key": "label", "max_tokens": "9"}
    keys |= {
        "environment": f"{folder}/code.py:Game",
        "environment_kwargs": {"password": key, "url": f"postgres://me:{key}@127.0.0.1/db"},
        "tools": [{"function": f"{folder}/code.py:search", "kwargs": {"token": key}}],
    }
    reward = [{"function": f"{folder}/code.py:reward", "kwargs": kwargs}]
    return quick_train(model, mixed_rows()[:1], folder / "run", reward, **keys)


def files_that_hold(text, run):
    return [path.name for path in run.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_key_in_kwargs_is_written_nowhere(checkpoint, tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    train(checkpoint(), tmp_path, KEY, **{"log.wandb": "project"})
    run = train(checkpoint(), tmp_path, KEY + "new", steps=3, **{"log.wandb": "project"})
    assert 0 < run.metrics[-1]["failed"] < 8
    assert not files_that_hold(KEY, run.path) and KEY not in str(wandb.mock_calls) + str(capfd.readouterr())
    assert "answer_key: label" in (run.path / "config.yaml").read_text()
    with pytest.raises(tapetum.UserError, match="was masked in the run's config"):
        tapetum.evaluate(run.path, mixed_rows()[:1])
    tapetum.export(run.path, tmp_path / "model")


def test_a_variable_is_stored_unexpanded_and_the_run_can_be_used_again(checkpoint, tmp_path, monkeypatch):
    with pytest.raises(tapetum.UserError, match="variable SERVICE_KEY, which is not set"):
        train(checkpoint(), tmp_path, "${SERVICE_KEY}")
    monkeypatch.setenv("SERVICE_KEY", KEY)
    run = train(checkpoint(), tmp_path, "${SERVICE_KEY}")
    assert run.metrics[0]["reward"] > 0 and "Bearer ${SERVICE_KEY}" in (run.path / "config.yaml").read_text()
    assert tapetum.evaluate(run.path, mixed_rows(), eval={"reward": "format"})["rows"] == 4 and not files_that_hold(
        KEY, run.path
    )


def test_the_report_of_an_earlier_release_masks_what_its_config_holds(checkpoint, tmp_path):
    run = quick_train(checkpoint(), mixed_rows()[:1], tmp_path, steps=1).path
    (run / "config.yaml").write_text(json.dumps({"environment_kwargs": {"api_key": KEY}}))
    change = {"reward": {"was": [{"function": "f", "kwargs": {"judge_key": KEY}}], "now": []}}
    (run / "changes.jsonl").write_text(json.dumps({"step": 1, "changes": change}) + "\n")
    assert KEY not in tapetum.report(run).read_text()
