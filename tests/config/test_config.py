import re

import pytest
import torch
from support import ROOT

from tapetum.config.load import KEYS, completed, load_config, parse_overrides
from tapetum.errors import UserError
from tapetum.utils.device import default_dtype, pick_device


def load(*words, file=None):
    return load_config(file, parse_overrides(words))


def test_overrides_go_over_the_file_and_text_stays_as_typed(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_bytes(
        "\ufeffsteps: 5\r\noptim:\r\n  lr: 1e-5\r\nrollout.group: 3\r\neval:\r\n".encode()
        + b"model: {processor: {size: {a: 1}}}\r\n"
    )
    text = "[no]: 1e3 # a=b {x}"
    config = load(
        "steps=7",
        f"data.system_prompt={text}",
        "optim.betas=[0.5, 0.6]",
        "algorithm.importance_cap=null",
        "model.processor.size.b=2",
        "model.processor.do_resize=false",
        "log.wandb=007",
        file=file,
    )
    assert (config.steps, config.optim.lr, config.rollout.group, config.optim.betas) == (7, 1e-5, 3, (0.5, 0.6))
    assert (config.data.system_prompt, config.algorithm.importance_cap, config.log.wandb) == (text, None, "007")
    assert config.model.processor == {"size": {"a": 1, "b": 2}, "do_resize": False}


@pytest.mark.parametrize(
    "text",
    ["{math: 0.9, format: 1}", "[{math: 0.9}, format]", "[{function: math, weight: 0.9}, {function: format}]"],
)
def test_weighted_rewards(text):
    assert [(term.function, term.weight) for term in load(f"reward={text}").reward] == [("math", 0.9), ("format", 1)]


def test_paths_in_a_file_are_found_beside_it(tmp_path, monkeypatch):
    for name in ("task/rows.jsonl", "task/r.py", "rows.jsonl", "only-here.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "task/c.yaml").write_text(
        "data: {train: rows.jsonl, eval: only-here.jsonl}\nreward: r.py:f\nmodel: {path: org/name}"
    )
    monkeypatch.chdir(tmp_path)
    config = load(file="task/c.yaml")
    assert (config.data.train, config.data.eval) == (f"{tmp_path}/task/rows.jsonl", f"{tmp_path}/only-here.jsonl")
    assert (config.reward[0].function, config.model.path) == (f"{tmp_path}/task/r.py:f", "org/name")
    assert load("data.train=rows.jsonl", file="task/c.yaml").data.train == f"{tmp_path}/rows.jsonl"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("rollout.temprature=1", "Unknown key rollout.temprature. Did you mean rollout.temperature?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("model=x", "model is a section"),
        ("steps=0", "steps: Input should be greater than 0"),
        ("steps=1.5", "steps: Input should be a valid integer"),
        ("optim.lr=nan", "optim.lr: Input should be a finite number"),
        ("rollout.group=1", "rollout.group"),
        ("model.dtype=fp16", "model.dtype: Input should be 'float32' or 'bfloat16', got 'fp16'"),
        ("rollout.engine=other", "rollout.engine"),
        ("reward=[{function: math, wieght: 1}]", "Did you mean weight?"),
        ("reward=[math", "reward: cannot read"),
        ("algorithm.updates=99", "algorithm.updates is more than rollout.prompts"),
        ("algorithm.overlong_buffer=9999", "algorithm.overlong_buffer"),
        ("algorithm={loss: sapo, dual_clip: 3}", "algorithm.dual_clip"),
        ("model={text_only: true, train_vision: true}", "model.train_vision"),
        ("steps", "expected key=value"),
    ],
)
def test_mistakes_name_their_key(word, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(word)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {lr: 1}\noptim: {eps: 1}", "(?s)duplicate key .optim.*line 2"),
        ("a:\n\tb: 1", "line 2"),
        ("- a", "must be a mapping"),
        pytest.param("a: " + "[" * 5000, "maximum depth", id="deep"),
        ("a: &a {b: *a}", "aliases"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load(file=tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_device_is_found(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(cuda))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert pick_device().type == expected and pick_device(load("device=cpu").device).type == "cpu"
    assert default_dtype(pick_device()) == ("bfloat16" if cuda else "float32")
    if not cuda:
        with pytest.raises(UserError, match="no cuda device"):
            pick_device("cuda")


@pytest.mark.parametrize("key", ["rollout.n", "optim.momentum", "data.batch_size", "model.quantization", "deepspeed"])
def test_an_unrelated_key_is_not_suggested(key):
    with pytest.raises(UserError, match=rf"^Unknown key {key}\.$"):
        load(f"{key}=1")


def test_a_config_is_frozen():
    config = load("optim.lr=0.5")
    with pytest.raises(ValueError, match="frozen"):
        config.optim.lr = 1.0
    changed = completed(config, {"optim.lr": 1.0, "optim.eps": 2.0, "model.lora.rank": 3})
    assert (changed.optim.lr, changed.optim.eps, changed.model.lora.rank, config.optim.lr) == (1, 2, 3, 0.5)


def test_the_manual_lists_every_key_and_no_other():
    rows = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert sorted(rows) == sorted(KEYS)
