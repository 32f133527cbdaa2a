"""What goes wrong before a vLLM server serves. `test_vllm.py` has the real servers."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import ROOT, assemble, build_problems, mixed_rows, quick_train
from vllm_support import answering

import tapetum
from tapetum.config.load import load_config, parse_overrides
from tapetum.launch.local import local_ranks
from tapetum.memory.plan import side_by_side_bytes
from tapetum.rollout.engine import Turn
from tapetum.rollout.vllm.media import _levels
from tapetum.rollout.vllm.pool import ServerPool
from tapetum.rollout.vllm.probe import Probe
from tapetum.rollout.vllm.process import serve_arguments
from tapetum.rollout.vllm.server import Server, transport_of
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve
from tapetum.types import Segment
from tapetum.utils.device import GIB, Room
from tapetum.utils.network import free_port
from tools.make_checkpoint import make_without_weights


@pytest.mark.parametrize(
    ("word", "urls"),
    [
        ("127.0.0.1:8000", ["http://127.0.0.1:8000"]),
        ("http://a:1/v1/, https://b", ["http://a:1", "https://b"]),
        ("[http://a:1, http://b:2/]", ["http://a:1", "http://b:2"]),
    ],
)
def test_addresses_as_people_write_them(word, urls):
    rollout = load_config(None, parse_overrides([f"rollout.url={word}"])).rollout
    assert (rollout.url, rollout.engine) == (urls, "vllm")


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("qwen3_vl", {"rollout.url": "ftp://a"}, "not an address"),
        ("qwen3_vl", {"rollout.url": 8000}, "not an address"),
        ("qwen3_vl", {"rollout.url": "a:1,a:1"}, "names a server twice"),
        ("qwen3_vl", {"rollout.url": "a:1", "rollout.engine": "native"}, "needs rollout.engine=vllm"),
        ("qwen3_vl", {"rollout.top_p": 0.8}, "need the native engine"),
        ("qwen3_vl", {"rollout.top_k": 5}, "need the native engine"),
        ("qwen3_vl", {"rollout.device": "cpu"}, "is for the native engine"),
        ("qwen3_vl", {"rollout.vllm.sleep": True, "rollout.max_staleness": 1}, "defeats"),
        ("qwen3_vl", {"rollout.vllm.gpus": [0, 1, 2], "rollout.vllm.tensor": 2}, "must hold"),
        ("qwen3_vl", {"rollout.vllm.lora": "adapter"}, "needs model.lora.rank"),
        ("qwen3_5", {"rollout.vllm.lora": "adapter", "model.lora.rank": 4}, "needs merged weights"),
        (
            "idefics3",
            {"model.processor.max_image_size.longest_edge": 16},
            "tiles only at \\d+ pixels, and these have 16",
        ),
        ("qwen3_vl", {"rollout.vllm.command": "no-such-vllm"}, "there is no program no-such-vllm"),
    ],
)
def test_refused_before_the_run_folder_exists(checkpoint, tmp_path, family, keys, message):
    with pytest.raises(tapetum.UserError, match=message):
        quick_train(checkpoint(family), mixed_rows()[:1], tmp_path / "run", **{"rollout.engine": "vllm", **keys})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ({}, "does not answer as vLLM does"),
        ({"/version": {"version": "0.11.2"}}, "runs vLLM 0.11.2, and 0.33 is the oldest"),
        (
            {"/version": {"version": "0.33.0"}, "/v1/models": {"data": [{"id": "m"}]}},
            "with VLLM_SERVER_DEV_MODE=1 --enable-scale-out",
        ),
    ],
)
def test_a_server_of_the_wrong_kind(checkpoint, tmp_path, routes, message):
    with (
        answering(lambda method, route, body: (200, routes[route]) if route in routes else (404, "no")) as url,
        pytest.raises(tapetum.UserError, match=message),
    ):
        quick_train(checkpoint(), mixed_rows(), tmp_path, **{"rollout.url": url})


def test_no_server_at_the_address(checkpoint, tmp_path):
    keys = {"rollout.url": f"127.0.0.1:{free_port('127.0.0.1')}", "rollout.vllm.patience": 0.3}
    with pytest.raises(tapetum.UserError, match=r"was silent for rollout.vllm.patience=0.3 s"):
        quick_train(checkpoint(), mixed_rows(), tmp_path, **keys)


def program(folder, text):
    (folder / "vllm").write_text(f"#!/bin/sh\n{text}\n")
    (folder / "vllm").chmod(0o755)
    return folder / "vllm"


def test_a_server_that_cannot_start_says_why(checkpoint, tmp_path):
    keys = {"rollout.engine": "vllm", "rollout.vllm.command": program(tmp_path, "echo 'ValueError: no room'; exit 1")}
    with pytest.raises(tapetum.UserError, match=r"did not start. From .*vllm-0.log:\nValueError: no room"):
        quick_train(checkpoint(), mixed_rows(), tmp_path / "run", **keys)


@pytest.mark.slow
def test_our_server_gets_its_gpus_and_does_not_outlive_a_killed_trainer(tmp_path):
    command = program(tmp_path, 'echo "$CUDA_VISIBLE_DEVICES $VLLM_NO_USAGE_STATS $RANK $*"; sleep 100 & sleep 100')
    script = (
        "import pathlib, sys, time\n"
        "from tapetum.rollout.vllm.process import Process\n"
        "from tapetum.config.load import load_config\n"
        "config = load_config(None, {'rollout.vllm.command': sys.argv[1]})\n"
        "(process := Process(config, ['serve'], pathlib.Path(sys.argv[2]), [0, 2])).start()\n"
        "time.sleep(100)"
    )
    environment = ["env", "CUDA_VISIBLE_DEVICES=4,5,6", "RANK=0"]
    with subprocess.Popen([*environment, sys.executable, "-c", script, command, tmp_path / "log"]) as trainer:
        while len(children := psutil.Process(trainer.pid).children(recursive=True)) < 4:
            assert trainer.poll() is None
            time.sleep(0.05)
        trainer.kill()
    assert (tmp_path / "log").read_text().startswith("4,6 1  serve --host 127.0.0.1 --port")
    assert all(child.status() == "zombie" for child in psutil.wait_procs(children, 2)[1])


@pytest.mark.parametrize(
    ("family", "rows", "keys", "flags"),
    [
        ("qwen2_5_vl", 4, {}, '--limit-mm-per-prompt {"image": 2, "video": 1}'),
        ("qwen3_vl", 4, {"data.video.max_frames": 8}, '--limit-mm-per-prompt {"image": 6, "video": 0}'),
        ("qwen3_vl", 1, {}, "--language-model-only"),
        ("qwen3_vl", 1, {"model.lora.rank": 12, "rollout.vllm.lora": "adapter"}, "--max-lora-rank 16"),
        ("qwen3_vl", 1, {"rollout.vllm.tensor": 2}, "--tensor-parallel-size 2"),
        ("qwen3_vl", 1, {}, "--config-format hf --tokenizer-mode hf --load-format hf"),
    ],
)
def test_flags_follow_the_data(checkpoint, family, rows, keys, flags):
    parts = assemble(checkpoint(family), mixed_rows()[:rows], **keys)
    assert flags in " ".join(serve_arguments(parts.config, parts.pretrained, [parts.problems("data.train")], False))


@pytest.mark.parametrize(
    ("device", "keys", "transport"),
    [
        ("cuda", {}, "ipc"),
        ("cpu", {}, "disk"),
        ("cuda", {"rollout.url": "a:1"}, "disk"),
        ("cuda", {"parallel.ray": "auto"}, "disk"),
        ("cuda", {"model.lora.rank": 4, "rollout.vllm.lora": "adapter"}, "disk"),
        ("cuda", {"rollout.vllm.transport": "disk"}, "disk"),
    ],
)
def test_the_transport_follows_where_the_server_is(monkeypatch, device, keys, transport):
    monkeypatch.setattr("tapetum.rollout.vllm.server.pick_device", lambda _: torch.device(device))
    assert transport_of(load_config(None, {"rollout.engine": "vllm", **keys})) == transport


@pytest.mark.parametrize(
    ("tokens", "gap", "passes"), [(8, 0.24, True), (8, 0.3, False), (2, 0.3, True), (2, 0.6, False)]
)
def test_the_probe_allows_a_short_answer_more_rounding(tokens, gap, passes):
    def sample(request):
        return [Turn(None, Segment.sampled([5] * tokens, [-1.0] * tokens, 0), False)] * request.params.n

    learner = SimpleNamespace(version=1, gap=lambda samples: gap)
    probe = Probe(learner, Segment.text([1, 2]), load_config(None, {"model.dtype": "bfloat16"}), [])
    with nullcontext() if passes else pytest.raises(tapetum.UserError, match=f"differ by {gap} in log-probability"):
        probe.prove({Server("http://127.0.0.1:1", 1): sample})


@pytest.mark.parametrize(
    ("gib", "keys", "sleeps"),
    [
        (80, {}, False),
        (80, {"model.lora.rank": 16}, False),
        (24, {"model.lora.rank": 16}, True),
        (80, {"rollout.max_new_tokens": 4096}, True),
        (80, {"data.max_prompt_tokens": 150_000}, True),
        (80, {"environment": f"{ROOT}/tests/helpers/games.py:Game", "rollout.max_turns": 2}, True),
        (80, {"rollout.vllm.sleep": True}, True),
        (80, {"rollout.vllm.args": ["--gpu-memory-utilization=0.6"]}, True),
    ],
    ids=str,
)
def test_a_server_beside_the_learner_sleeps_unless_its_half_holds_a_step(tmp_path, monkeypatch, gib, keys, sleeps):
    folder = make_without_weights("qwen3_vl", tmp_path / "model", "2b")
    (file := folder / "config.json").write_text(file.read_text().replace("32768", "262144"))  # the published context
    keys = {"model.path": str(folder), "model.dtype": "bfloat16", "rollout.max_new_tokens": 256, **keys}
    keys |= {"rollout.engine": "vllm", "rollout.vllm.command": str(program(tmp_path, "exit 1"))}
    parts = Parts(resolve(load_config(None, keys)), ExitStack())
    plan = parts.plan_memory(room := Room.of_gpu(gib * GIB))
    monkeypatch.setattr(Room, "of", lambda device: room._replace(free=plan.spare))
    pool = ServerPool(parts.config, parts.pretrained, parts.device, learner_gpus=1)
    pool.stay_awake_within(side_by_side_bytes(plan, parts.config, parts.loader.skeleton(from_config=True)))
    assert pool.sleeps == sleeps


def test_bf16_pixels_survive_the_way_through_bytes(checkpoint):
    """With Qwen2-VL's published statistics, under which some neighbouring levels round to one bf16 value."""
    mean, spread = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
    keys = {"model.dtype": "bfloat16", "model.processor": {"image_mean": mean, "image_std": spread}}
    parts = assemble(checkpoint("qwen2_vl"), mixed_rows()[1:2], **keys)
    pixels = build_problems(parts)[0].prompt.media[0].pixels
    levels = _levels(pixels, parts.pretrained.processor.image_processor).unflatten(1, (3, -1))
    again = (levels / 255 - torch.tensor(mean)[:, None]) / torch.tensor(spread)[:, None]
    assert torch.equal(again.flatten(1).bfloat16(), pixels)


def test_a_server_finds_the_programs_beside_its_own(checkpoint, tmp_path):
    (helper := tmp_path / "its-helper").write_text("#!/bin/sh\necho 'ValueError: the helper ran'")
    helper.chmod(0o755)
    keys = {"rollout.engine": "vllm", "rollout.vllm.command": program(tmp_path, "its-helper; exit 1")}
    with pytest.raises(tapetum.UserError, match="the helper ran"):
        quick_train(checkpoint(), mixed_rows(), tmp_path / "run", **keys)


@pytest.mark.parametrize(("url", "pinned"), [("http://127.0.0.1:1", True), ("http://server.invalid:1", False)])
def test_nccl_is_kept_to_loopback_only_where_the_server_is_there_too(monkeypatch, url, pinned):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    with local_ranks(load_config(None, {"rollout.url": url, "rollout.vllm.transport": "nccl"}), 1):
        assert ("NCCL_SOCKET_IFNAME" in os.environ) == pinned and "GLOO_SOCKET_IFNAME" in os.environ
