"""Whole runs on several ranks: started by tapetum, by a launcher like torchrun, and by Ray."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from ranks import ForkedCommand
from support import (
    QUICK,
    ROOT,
    answered_rows,
    arguments,
    exhaustive,
    final_weights,
    image_rows_file,
    noise,
    quick_train,
)

import tapetum
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.folder import read_lines
from tapetum.utils.network import local_only
from tapetum.utils.regions import Box

slow = pytest.mark.slow
TRAIN = [sys.executable, "-m", "tapetum", "train"]
# Adam divides by a gradient's size, so a small epsilon would blow rounding up into the weights.
STEADY = {"optim.eps": 1e-3, "rollout.prompts": 3, "checkpoint.every": 1}


def assert_same_run(ours, theirs):
    ours_logged, theirs_logged = (read_lines(run / "metrics.jsonl") for run in (ours, theirs))
    assert [line["step"] for line in ours_logged] == [line["step"] for line in theirs_logged]
    for key in ("reward", "loss", "grad_norm", "trained_tokens"):
        assert [line[key] for line in ours_logged] == pytest.approx([line[key] for line in theirs_logged], abs=1e-4)
    assert max(line["logprob_gap"] for line in ours_logged) < 1e-4
    torch.testing.assert_close(final_weights(ours), final_weights(theirs), rtol=0, atol=1e-5)


def wait_for_step(run, step, process):
    while len(read_lines(run / "metrics.jsonl")) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def gated_reward(folder):
    """Holds the third step for as long as a file exists, so that a kill lands in the middle of the run."""
    (folder / "gate").touch()
    (folder / "gated.py").write_text(
        "import os, time, zlib\n"
        "def reward(completions, trainer_state, **_):\n"
        f"    while trainer_state.global_step == 2 and os.path.exists({str(folder / 'gate')!r}):\n"
        "        time.sleep(0.05)\n"
        "    return [zlib.crc32(text.encode()) % 100 / 100 for text in completions]\n"
    )
    return f"{folder}/gated.py:reward"


@pytest.mark.slow
def test_one_process_then_two_ranks_then_one_again(checkpoint, tmp_path):
    """Through the Python API, with an evaluation, and with a reward that only the first rank has."""

    def reward(completion_ids):
        return [ids[0] for ids in completion_ids]

    model, rows = checkpoint("qwen3_vl_moe"), image_rows_file(tmp_path)
    keys = {**STEADY, "data.eval": rows, "model.lora.rank": 4, "model.train_vision": True}
    quick_train(model, rows, tmp_path / "moved", reward, **keys, steps=1)
    quick_train(model, rows, tmp_path / "moved", reward, **keys, steps=3, parallel={"processes": 2, "tensor": 2})
    assert json.loads((tmp_path / "moved/checkpoints/step-000003/state.json").read_text())["format"] == 2
    tapetum.export(tmp_path / "moved", tmp_path / "exported/final")
    torch.testing.assert_close(final_weights(tmp_path / "exported"), final_weights(tmp_path / "moved"), rtol=0, atol=0)
    assert not [p for p in psutil.Process().children(recursive=True) if "tapetum.launch.rank" in str(p.cmdline())]
    for run in ("moved", "one"):
        quick_train(model, rows, tmp_path / run, reward, **keys, steps=4)
    assert_same_run(tmp_path / "moved", tmp_path / "one")


@slow
@pytest.mark.exhaustive
def test_a_supervised_start_and_its_distillation_on_two_ranks(checkpoint, tmp_path):
    """The second rank builds the pixels of later turns, and the teacher's, for itself."""
    turns = [("user", "<image>One?"), ("assistant", "Yes"), ("user", "And <image>?"), ("assistant", "No")]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns], "images": [noise(1), noise(2)]}
    rows = [*answered_rows(), chat]
    for name, processes in (("one", 1), ("two", 2)):
        keys = {**QUICK, **STEADY, "parallel.processes": processes, "model.train_vision": True}
        data = {"train": rows, "eval": rows}
        tapetum.sft(checkpoint(), data, output=tmp_path / name, **keys, **{"sft.rows": 5})
        keys |= {"teacher.path": checkpoint("qwen2_5_vl")}
        quick_train(tmp_path / "one/final", rows[:4], tmp_path / f"taught-{name}", **keys)
    losses = [[line["loss"] for line in read_lines(tmp_path / name / "eval.jsonl")] for name in ("one", "two")]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4) and losses[0][1] < losses[0][0]
    torch.testing.assert_close(final_weights(tmp_path / "two"), final_weights(tmp_path / "one"), rtol=0, atol=1e-5)
    assert_same_run(tmp_path / "taught-two", tmp_path / "taught-one")


@slow
@pytest.mark.parametrize("backend", ["torch", exhaustive("megatron")])
def test_killed_stopped_and_resumed_on_other_layouts(checkpoint, tmp_path, backend):
    environment = dict(os.environ)
    if backend == "megatron":
        pytest.importorskip("megatron")
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/helpers/megatron_side"), *sys.path])
    model, rows, run = checkpoint("qwen3_5_moe"), image_rows_file(tmp_path), tmp_path / "run"
    keys = {**STEADY, "steps": 4, "reward": gated_reward(tmp_path), "device": "cpu"}

    def start(**layout):
        layout = {f"parallel.{name}": value for name, value in {"backend": backend, "processes": 2, **layout}.items()}
        words = arguments(model, rows, run, **keys, **layout)
        if backend == "torch":
            return ForkedCommand("train", *words)
        return subprocess.Popen([*TRAIN, *words], stderr=subprocess.PIPE, text=True, env=environment)

    def other_rank(first):
        (child,) = [
            p for p in psutil.Process(first.pid).children(recursive=True) if "tapetum.launch.rank" in p.cmdline()
        ]
        assert {c.laddr.ip for c in child.net_connections() + psutil.Process(first.pid).net_connections()} == {
            "127.0.0.1"
        }
        return child

    first = start(expert=2)
    wait_for_step(run, 2, first)
    while not (run / "checkpoints/step-000002").exists():
        time.sleep(0.05)
    child = other_rank(first)
    first.kill()
    first.communicate()
    child.wait(30)
    (tmp_path / "gate").unlink()
    resumed = start(pipeline=2)
    assert "Resuming" in resumed.communicate()[1] and resumed.returncode == 0
    quick_train(model, rows, tmp_path / "one", **keys)
    assert_same_run(run, tmp_path / "one")
    tapetum.export(run, tmp_path / "exported/final")
    torch.testing.assert_close(final_weights(tmp_path / "exported"), final_weights(run), rtol=0, atol=0)
    if backend == "torch":
        keys |= {"steps": 1000, "checkpoint.every": 0, "rollout.max_staleness": 1}
        stopped = start()
        wait_for_step(run, 6, stopped)
        stopped.send_signal(signal.SIGTERM)
        assert "The same command resumes" in stopped.communicate()[1] and stopped.returncode == 143
        done = len(read_lines(run / "metrics.jsonl"))
        assert (run / f"checkpoints/step-{done:06}").exists()
        bereft = start()
        wait_for_step(run, done + 1, bereft)
        other_rank(bereft).kill()
        errors = bereft.communicate()[1]
        assert bereft.returncode == 2 and "Another rank has stopped" in errors and "Traceback" not in errors


def test_a_launchers_only_rank_is_a_plain_process(checkpoint, tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    run = quick_train(checkpoint(), image_rows_file(tmp_path), tmp_path / "run", **{"optim.name": "adafactor"})
    assert json.loads((run.path / "checkpoints/step-000002/state.json").read_text())["format"] == 1


@slow
def test_ranks_from_a_launcher_in_bf16(checkpoint, tmp_path):
    """With the variables and the store that torchrun gives its workers. Its own store would not stay on loopback."""
    model, rows = checkpoint("qwen3_5", exaggerate=False), image_rows_file(tmp_path)
    keys = {**STEADY, "model.dtype": "bfloat16", "optim.lr": 1e-6}
    quick_train(model, rows, tmp_path / "run", **keys, steps=1)
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = torch.distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": host, "MASTER_PORT": store.port, "WORLD_SIZE": 2, "TORCHELASTIC_USE_AGENT_STORE": True}
    command = [*TRAIN, *arguments(model, rows, tmp_path / "run", **{**keys, "optim.lr": 0}, **{"parallel.context": 2})]
    before = final_weights(tmp_path / "run")
    ranks = [
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            env={k: str(v) for k, v in {**os.environ, **local_only(), **shared, "RANK": rank}.items()},
        )
        for rank in range(2)
    ]
    assert [b"Model:" in rank.communicate()[0] for rank in ranks] == [True, False]
    assert [rank.returncode for rank in ranks] == [0, 0]
    torch.testing.assert_close(final_weights(tmp_path / "run"), before, rtol=2**-7, atol=0)
    remainders = [remainder(tmp_path / f"run/checkpoints/step-00000{step}") for step in (1, 2)]
    assert remainders[0].any() and torch.equal(*remainders)  # so the float32 masters survive a change of layout


def remainder(folder):
    values = torch.empty(128, 192, dtype=torch.int16)
    Checkpoint(folder).read_into(values, "optimizer/layers.1.mlp.down.weight/remainder", Box.of(values.shape))
    return values


def test_a_save_that_torchrun_would_cut_short_is_pointed_out(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    for seconds in ("600", "0"):
        monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", seconds)
        quick_train(checkpoint(), [{"problem": "Hi"}], tmp_path / seconds, steps=1)
        assert ("torchrun would cut" in caplog.text) == (seconds == "0")


@slow
def test_the_command_that_checks_layouts():
    command = [sys.executable, "-m", "tools.check_layouts", "--ranks", "2", "--only", "data"]
    lines = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    assert lines[0].startswith("passed   torch: data: logprob_gap") and len(lines) == 2
