"""Stopping, crashing and resuming."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import torch
from ranks import ForkedCommand
from safetensors.torch import load_file
from support import (
    QUICK,
    ROOT,
    VARIED,
    arguments,
    encoded,
    final_weights,
    image_rows_file,
    noise,
    quick_train,
    write_lines,
)

import tapetum
from tapetum.config.load import load_config
from tapetum.launch.run import open_trainer
from tapetum.model import export
from tapetum.run.folder import RunFolder, read_lines
from tapetum.run.kept import newest_checkpoint

TIMED = ("seconds", "tokens_per_second", "mfu")


def assert_same_run(one, other):
    torch.testing.assert_close(final_weights(one), final_weights(other), rtol=0, atol=0)
    for name in ("metrics.jsonl", "eval.jsonl"):
        ours, theirs = (
            [{k: v for k, v in line.items() if not k.endswith(TIMED)} for line in read_lines(run / name)]
            for run in (one, other)
        )
        assert ours == theirs
    assert [f.read_text() for f in sorted(one.glob("rollouts/*.jsonl"))] == [
        f.read_text() for f in sorted(other.glob("rollouts/*.jsonl"))
    ]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_vl", {"model.train_vision": True, "algorithm.kl": 0.1}),
        ("qwen3_5_moe", {"model.lora.rank": 4, "algorithm.updates": 2}),
        ("qwen2_5_vl", {"model.dtype": "bfloat16", "optim.name": "adafactor"}),
    ],
)
def test_resuming_at_an_epochs_end_equals_the_unbroken_run(checkpoint, tmp_path, family, keys):
    rows = image_rows_file(tmp_path, 4)
    quick_train(checkpoint(family), rows, tmp_path / "whole", steps=4, **keys)
    quick_train(checkpoint(family), rows, tmp_path / "broken", steps=2, **keys)
    with (tmp_path / "broken/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "reward": 9}\n{"step": 4, "rew')  # logged after the checkpoint, then cut short
    quick_train(checkpoint(family), rows, tmp_path / "broken", steps=4, **keys)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_another_model_or_data_is_refused_with_the_difference(checkpoint, tmp_path):
    rows, run = image_rows_file(tmp_path), tmp_path / "run"
    quick_train(checkpoint(), rows, run)
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    edited = write_lines(tmp_path / "edited.jsonl", [{**row, "answer": "x"} for row in read_lines(rows)])
    for model, data, keys, message in [
        (checkpoint(seed=1), rows, {}, "model.path: was 'weights with digest"),
        (checkpoint(), edited, {}, "data.train: was '6 rows, digest"),
        (checkpoint(), rows, {"model.lora.rank": 2}, "model.lora.rank': 0.*now.*model.lora.rank': 2"),
        (checkpoint(), rows, {"model.processor.max_pixels": 4096}, "model.processor: was None, now .*4096"),
        (checkpoint(), rows, {"seed": 1}, "seed: was 0, now 1"),
    ]:
        with pytest.raises(tapetum.UserError, match=message):
            quick_train(model, data, run, **keys)
    assert all(file.read_bytes() == content for file, content in before.items())
    moved = shutil.copytree(checkpoint(), tmp_path / "moved")
    assert len(quick_train(moved, rows, run, steps=3, **{"optim.lr": 1e-4}).metrics) == 3


def test_a_folder_in_use_or_of_other_files_is_refused(checkpoint, tmp_path):
    rows, other = image_rows_file(tmp_path), RunFolder(tmp_path / "run")
    with pytest.raises(tapetum.UserError, match="another run is using"):
        quick_train(checkpoint(), rows, tmp_path / "run")
    other.close()
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(tapetum.UserError, match=r"would overwrite its config\.yaml"):
        quick_train(checkpoint(), rows, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_full_disk_loses_no_checkpoint(checkpoint, tmp_path, monkeypatch):
    rows, run, keys = image_rows_file(tmp_path), tmp_path / "run", {"checkpoint.keep": 1, "checkpoint.every": 1}
    quick_train(checkpoint(), rows, run, **keys)

    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(tapetum.UserError, match=r"step-000003.*No space left"):
        patch.setattr(export, "save_file", full)
        quick_train(checkpoint(), rows, run, steps=3, **keys)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000002"]
    assert {file.suffix for file in run.glob("checkpoints/*/*")} == {".json", ".safetensors"}  # nothing pickled
    assert [line["step"] for line in quick_train(checkpoint(), rows, run, steps=3, **keys).metrics] == [1, 2, 3]


def test_a_newer_format_and_a_damaged_checkpoint(checkpoint, tmp_path):
    rows, run = image_rows_file(tmp_path), tmp_path / "run"
    quick_train(checkpoint(), rows, run)
    state = run / "checkpoints/step-000002/state.json"
    saved = state.read_text()
    state.write_text(json.dumps({**json.loads(saved), "format": 3}))
    with pytest.raises(tapetum.UserError, match="has format 3"):
        quick_train(checkpoint(), rows, run)
    state.write_text(saved)
    next(state.parent.glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(tapetum.UserError, match="step-000002 is damaged"):
        quick_train(checkpoint(), rows, run)


def test_checkpoints_of_format_1_keep_their_names(checkpoint, tmp_path):
    """A change here breaks every saved run: it needs a new format number and a migration."""
    names = {}
    for rank in (0, 2):
        keys = {"model.lora.rank": rank, "model.dtype": "bfloat16", "steps": 1}
        saved = newest_checkpoint(
            quick_train(checkpoint("qwen3_5_moe"), [{"problem": "?"}], tmp_path / str(rank), **keys).path
        )
        tensors = load_file(saved.folder / saved.state["files"][0])
        names |= {name: list(tensors[name].shape) for name in tensors if ".1." not in name and ".2." not in name}
    assert saved.state["format"] == 1
    state = {key: sorted(value) if isinstance(value, dict) else None for key, value in saved.state.items()}
    state["cursor"].remove("passed_over")  # these have defaults, which the released run folders exercise
    state["cursor"].remove("earlier")
    for key in ("sizes", "method", "model.implementation", "model.quantize"):
        state["identity"].remove(key)
    found = {
        "state": state,
        "tensors": {k: v for k, v in names.items() if k.startswith("weights") or "head" in k or "steps" in k},
    }
    assert found == json.loads((ROOT / "tests/compatibility/format_1.json").read_text())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(checkpoint, tmp_path, number):
    rows, run = image_rows_file(tmp_path), tmp_path / "run"
    with ForkedCommand("train", *arguments(checkpoint(), rows, run, steps=10000, **{"checkpoint.every": 0})) as process:
        next(line for line in process.stderr if line.startswith("step 2/"))
        process.send_signal(number)
        rest = process.stderr.read()
    assert process.returncode == 128 + number and "Traceback" not in rest
    done = len(read_lines(run / "metrics.jsonl"))
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step-{done:06}"]
    for output in (run, tmp_path / "whole"):
        quick_train(checkpoint(), rows, output, steps=done + 2)
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_twenty_kills_change_nothing(checkpoint, tmp_path):
    rows, run, rng = image_rows_file(tmp_path), tmp_path / "run", random.Random(0)
    keys = {"steps": 120, "checkpoint.every": 2, "data.eval": rows, "eval.every": 3, "optim.schedule": "cosine"}
    in_a_save = 0
    for kill in range(20):
        with ForkedCommand("train", *arguments(checkpoint("qwen3_5"), rows, run, **keys)) as process:
            next(line for line in process.stderr if line.startswith("step "))
            while kill % 2 and not list(run.glob("checkpoints/.step-*.partial/*")):
                assert process.poll() is None
            time.sleep(rng.uniform(0, 0.004 if kill % 2 else 0.5))
            process.send_signal(signal.SIGKILL)
        assert process.returncode == -signal.SIGKILL
        in_a_save += bool(kill % 2 and list(run.glob("checkpoints/.step-*")))
    assert in_a_save >= 5
    for output in (run, tmp_path / "whole"):
        quick_train(checkpoint("qwen3_5"), rows, output, **keys)
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == list(range(1, 121))
    assert_same_run(run, tmp_path / "whole")


def resident_mib_by_step(model, output):
    torch.set_num_threads(1)
    rows = [{"problem": f"Row {n}", "images": [encoded(noise(n, (192, 192)))]} for n in range(600)]
    keys = {**QUICK, "model.path": model, "data.train": rows, "reward": VARIED, "output": output, "steps": 300}
    with ExitStack() as cleanup:
        trainer, sizes = open_trainer(load_config(None, keys), cleanup), []
        trainer.learner.model.features.budget = 2**20  # a cache that is full from early on; the default is 64 MiB
        for _ in range(300):
            trainer.train_step()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    return sizes


@pytest.mark.slow
def test_host_memory_is_flat_over_300_steps(checkpoint, tmp_path):
    """In a new process, since a heap that earlier tests have left in pieces grows resident as it is used again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        sizes = pool.submit(resident_mib_by_step, checkpoint(), tmp_path).result()
    print(f"resident MiB at steps 50, 150 and 300: {sizes[49]:.0f}, {sizes[149]:.0f}, {sizes[-1]:.0f}")
    assert max(sizes[250:]) - max(sizes[:50]) < 16  # keeping each step's pixels would add 400
