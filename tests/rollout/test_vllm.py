"""Training against real vLLM servers. `python -m tools.setup_vllm` sets them up."""

import asyncio
import base64
import io
import os
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import urllib3
from episodes import assert_turns_match_transformers
from support import (
    QUICK,
    ROOT,
    VARIED,
    answered_rows,
    assemble,
    exhaustive,
    mixed_rows,
    quick_train,
)
from transformers import AutoModelForImageTextToText
from vllm_support import ENVIRONMENT, managed, proxy, serving

import tapetum
from tapetum.config.load import load_config
from tapetum.launch.run import open_trainer
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.rollout.vllm import ipc, nccl
from tapetum.rollout.vllm.engine import VllmEngine
from tapetum.rollout.vllm.server import Fault, Server
from tapetum.run.folder import read_lines
from tapetum.trainer.loop import Trainer
from tapetum.types import Sample, Window
from tools.make_checkpoint import QWEN_VL

pytestmark = pytest.mark.slow
shared = pytest.mark.xdist_group("one vLLM server")
GENERATE = "/inference/v1/generate"
# vLLM's CPU kernels take Qwen3.5 in bf16 only. The trainer stays in float32, so this is the server's rounding.
BF16_GAP = 0.06


def train(model, output, url, **keys):
    keys = {"steps": 3, "rollout.url": url, "rollout.prompts": 4, "rollout.temperature": 0.8, **keys}
    return quick_train(model, mixed_rows(), output, **keys)


def largest_gap(run):
    assert len(run.metrics) >= 3 and all(line["grad_norm"] > 0 for line in run.metrics)
    return max(line["logprob_gap"] for line in run.metrics)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", QWEN_VL)
def test_each_family_loads_from_final_and_trains(checkpoint, tmp_path, family):
    """On text, images and a clip. The LoRA run finds the server with the full run's weights, tower and all."""
    model = quick_train(checkpoint(family), mixed_rows(), tmp_path / "first", steps=1).path / "final"
    hybrid = family.startswith("qwen3_5")
    with serving(model, tmp_path / "log", dtype="bfloat16" if hybrid else "float32") as server:
        for name, keys in {"full": {"model.train_vision": True}, "lora": {"model.lora.rank": 4}}.items():
            gap = largest_gap(train(model, tmp_path / name, server.url, **keys, **{"optim.lr": 3e-3}))
            print(f"{family}, {name}: logprob_gap {gap:.2g}")
            assert gap < (BF16_GAP if hybrid else 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family", ["mistral3", "smolvlm", "idefics3", "internvl", "llava_onevision", "gemma3", "gemma4", "glm4v"]
)
def test_families_whose_images_the_server_processes(checkpoint, tmp_path, monkeypatch, family):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    keys = {**managed(), "steps": 3, "rollout.prompts": 3, "model.train_vision": True, "optim.lr": 3e-3}
    if family == "smolvlm":
        keys["model.processor.do_image_splitting"] = False
    rows = mixed_rows(video=False)[: 2 if family == "llava_onevision" else 3]
    if family.startswith("gemma"):  # vLLM's CPU attention is one-way inside images, and the probe has to see that
        with pytest.raises(tapetum.UserError, match="they agree on text alone"):
            quick_train(checkpoint(family), rows, tmp_path / "images", **keys)
        rows = mixed_rows("qwen2")
    with pytest.raises(tapetum.UserError, match="it has videos"):
        quick_train(checkpoint(family), mixed_rows(), tmp_path / "clips", **keys)
    assert largest_gap(quick_train(checkpoint(family), rows, tmp_path / "run", **keys)) < 1e-4


@pytest.mark.exhaustive
def test_our_own_servers_are_started_restarted_and_stopped(checkpoint, tmp_path, monkeypatch, caplog):
    def servers():
        return [p for p in psutil.Process().children(recursive=True) if str(model) in p.cmdline()]

    def step_then_kill(trainer):
        if trainer.step == 1:
            assert {c.laddr.ip for p in servers() for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
            assert trainer.player.sampler.engine.pool.servers[0].setting(
                "model_config.multimodal_config.language_model_only"
            )
            for server in trainer.player.sampler.engine.pool.servers:
                for route in (
                    "/pause",
                    "/collective_rpc",
                    "/update_weights",
                    "/sleep",
                    "/v1/load_lora_adapter",
                    GENERATE,
                ):
                    for headers in ({}, {"Authorization": "Bearer guess"}):
                        assert urllib3.request("POST", server.url + route, json={}, headers=headers).status == 401
            servers()[-1].kill()
        return step(trainer)

    model, step = checkpoint("qwen2_vl", seed=1), Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", step_then_kill)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    keys = {**managed(), "steps": 3, "rollout.vllm.servers": 2, "rollout.vllm.tensor": 1}
    run = quick_train(model, mixed_rows("qwen2"), tmp_path, **keys)
    assert largest_gap(run) < 1e-4 and "will be tried again" in caplog.text
    assert len(list(tmp_path.glob("vllm-*.log"))) == 2 and not servers() and not (tmp_path / ".sync").exists()


@pytest.mark.exhaustive
def test_a_server_that_fails_to_sleep_is_replaced_and_its_log_names_a_lasting_fault(checkpoint, tmp_path, monkeypatch):
    def failing(server, route, *arguments, **options):
        routes.append(route)
        if route.startswith("/sleep") and routes.count(route) == 1:
            raise Fault("Memory usage increased after sleeping.")
        if route == GENERATE and arguments and len(read_lines(tmp_path / "metrics.jsonl")) == 2:
            raise Fault("The server had an error")
        return call(server, route, *arguments, **options)

    routes, call = [], Server.call
    monkeypatch.setattr(Server, "call", failing)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tapetum.UserError, match=r"The server had an error\nFrom .*vllm-0.log"):
        quick_train(
            checkpoint("qwen2"), mixed_rows("qwen2"), tmp_path, **managed(), steps=3, **{"rollout.vllm.sleep": True}
        )
    assert (tmp_path / "vllm-0.log").read_text().count("Application startup complete") == 2
    assert [line["logprob_gap"] < 1e-4 for line in read_lines(tmp_path / "metrics.jsonl")] == [True, True]


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    flags = ["--enable-lora", "--max-loras", "2", "--weight-transfer-config", '{"backend":"nccl"}']
    with serving(checkpoint(), tmp_path_factory.mktemp("vllm") / "log", *flags, "--max-num-seqs", "8") as process:
        yield process


@shared
def test_evaluation_equals_the_native_engines_until_the_server_is_trained(checkpoint, tmp_path, server):
    arguments, keys = (checkpoint(), mixed_rows(), VARIED), {"rollout.max_new_tokens": 12}
    assert tapetum.evaluate(*arguments, **keys, **{"rollout.url": server.url}) == tapetum.evaluate(*arguments, **keys)
    with pytest.raises(tapetum.UserError, match="another model than"):
        train(checkpoint(seed=1), tmp_path, server.url)
    with pytest.raises(tapetum.UserError, match="holds the trained weights"):
        tapetum.evaluate(*arguments, **keys, **{"rollout.url": server.url})


@shared
@pytest.mark.parametrize(
    "keys",
    [
        {"model.lora.rank": 4, "rollout.vllm.lora": "adapter", "optim.lr": 1e-2},
        {"rollout.vllm.sleep": True, "model.processor.max_pixels": 4096},
        {"rollout.vllm.bucket_mib": 0.1, "rollout.vllm.folder": "elsewhere"},
        {"parallel.processes": 2},
    ],
    ids=str,
)
def test_ways_to_sync(checkpoint, tmp_path, server, monkeypatch, keys):
    def count(route, body, forward):
        calls[route] += 1
        if route == "/collective_rpc":
            folders.append(list(Path(body["kwargs"]["weights_path"]).iterdir()))
        return forward()

    calls, folders = Counter(), []
    monkeypatch.chdir(tmp_path)
    with proxy(server.url, count) as url:
        run = train(checkpoint(), tmp_path / "run", url, **keys)
    assert largest_gap(run) < 1e-4
    assert all(0 < line["sync_seconds"] < line["update_seconds"] for line in run.metrics)
    assert calls["/sleep"] == 3 * ("rollout.vllm.sleep" in keys)
    assert calls["/v1/load_lora_adapter"] == calls["/v1/unload_lora_adapter"] == 4 * ("rollout.vllm.lora" in keys)
    if "rollout.vllm.folder" in keys:
        assert len(folders[-1]) > 10 and tmp_path / "elsewhere" in folders[-1][0].parents
        assert not list((tmp_path / "elsewhere").iterdir())


@shared
@pytest.mark.exhaustive
def test_a_supervised_start_is_evaluated_and_its_adapter_trained_further(checkpoint, tmp_path, server):
    keys = {**QUICK, "model.lora.rank": 4, "model.lora.targets": "v_proj,up_proj", "optim.lr": 1e-2, "reward": VARIED}
    data = {"train": answered_rows(), "eval": answered_rows()}
    served = tapetum.sft(checkpoint(), data, output=tmp_path / "served", **keys, **{"rollout.url": server.url})
    native = tapetum.sft(checkpoint(), data, output=tmp_path / "native", **keys)
    assert (
        served.evaluations == native.evaluations and served.evaluations[0]["reward"] != served.evaluations[1]["reward"]
    )
    for way in ("merged", "adapter"):
        keys = {"model.lora.path": native.path / "adapter", "rollout.vllm.lora": way}
        assert largest_gap(train(checkpoint(), tmp_path / way, server.url, **keys)) < 1e-4


@pytest.mark.exhaustive
def test_a_checkpoint_is_evaluated_on_a_server_of_its_own(checkpoint, tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    rows = mixed_rows("qwen3")
    run = quick_train(checkpoint("qwen3"), rows, tmp_path, **{"model.lora.rank": 4, "optim.lr": 1e-2})
    served = tapetum.evaluate(run.path, rows, **managed())
    assert served == tapetum.evaluate(run.path, rows) != tapetum.evaluate(checkpoint("qwen3"), rows, VARIED, **QUICK)


@shared
def test_the_nccl_protocol_with_a_socket_in_place_of_nccl(checkpoint, tmp_path, server, monkeypatch):
    class SocketCommunicator:
        def __init__(self, device):
            self.listener = socket.create_server(("127.0.0.1", 0))
            self.unique_id = struct.pack("i124x", self.listener.getsockname()[1])

        def join(self, ranks):
            assert ranks == 2
            self.connection, _ = self.listener.accept()

        def broadcast(self, tensors):
            buckets.append(len(tensors))
            if len(buckets) == 40:
                self.abort()
                raise nccl.Fault("the link went down")
            for tensor in tensors:
                self.connection.sendall(tensor.view(-1).view(torch.uint8).numpy())

        def abort(self):
            self.connection.close()
            self.listener.close()

    buckets = []
    monkeypatch.setattr(nccl, "Communicator", SocketCommunicator)
    keys = {"rollout.vllm.transport": "nccl", "rollout.vllm.bucket_mib": 0.2}
    assert largest_gap(train(checkpoint(), tmp_path, server.url, **keys)) < 1e-4
    assert len(buckets) > 40 and max(buckets) > 1


def test_the_ipc_protocol_with_bytes_in_place_of_handles(checkpoint, tmp_path, monkeypatch):
    """On a server that tapetum starts, with a frozen tower."""

    def handles(tensors, devices):
        buckets.append(len(tensors))
        return [{"this CPU": (tensor.numpy(), *[None] * 6)} for tensor in tensors]

    def step_unless_an_outsider_can_pause(trainer):
        (server,) = trainer.player.sampler.engine.pool.servers
        assert urllib3.request("POST", f"{server.url}/pause").status == 401
        return step(trainer)

    buckets, step = [], Trainer.train_step
    monkeypatch.setattr(ipc, "handles", handles)
    monkeypatch.setattr(Trainer, "train_step", step_unless_an_outsider_can_pause)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    keys = {**managed(), "steps": 3, "rollout.vllm.transport": "ipc", "rollout.vllm.bucket_mib": 0.2, "optim.lr": 3e-3}
    assert largest_gap(quick_train(checkpoint(), mixed_rows(), tmp_path, **keys)) < 1e-4
    assert len(buckets) > 30 and max(buckets) > 1
    assert "Failed to load weights" not in (tmp_path / "vllm-0.log").read_text()


@shared
@pytest.mark.parametrize("lora", [{}, exhaustive({"model.lora.rank": 4, "rollout.vllm.lora": "adapter"})], ids=str)
def test_sampling_goes_on_during_updates(checkpoint, tmp_path, server, lora):
    keys = {"steps": 5, "rollout.max_staleness": 2, "rollout.max_new_tokens": 40, "data.shuffle": False, **lora}
    run = train(checkpoint(), tmp_path, server.url, **keys)
    assert max(line["staleness"] for line in run.metrics) in (1, 2)
    assert largest_gap(run) < 1e-4
    assert [[g["row"] for g in read_lines(file)] for file in tmp_path.glob("rollouts/*.jsonl")] == [[0, 1, 2, 3]] * 5


@shared
def test_completions_under_way_go_on_with_the_new_weights(checkpoint, tmp_path, server):
    keys = {**QUICK, "model.path": checkpoint(), "data.train": mixed_rows(), "reward": VARIED, "output": tmp_path}
    with ExitStack() as cleanup:
        trainer = open_trainer(load_config(None, {**keys, "rollout.url": server.url}), cleanup)
        sampler = trainer.player.sampler
        sampler.engine.weights.pretrained.stops = frozenset()
        trainer.learner.update(trainer.source.batch(0).minibatches, 1e-2)
        prompt = sampler.thread.run(trainer.source.prompts.dataset.build(3)).prompt

        async def sample():
            return await asyncio.gather(*sampler.generate(Request(prompt, (), SamplingParams(2, 300))))

        def on_worker(method):
            return (sampler.engine.pool.servers[0].call("/collective_rpc", {"method": method}) or {}).get("results")

        on_worker("slow_down")
        try:
            sampling = sampler.thread.start(sample())
            while int(on_worker("count_passes")[0]) < 8:
                assert not sampling.done()
            sampler.refresh(1)
        finally:
            on_worker("speed_up")
        turns = [turn.segment for turn in sampling.result()]
        scores = trainer.learner.logprobs([Sample.of(Window(prompt, (turn,))) for turn in turns])
    for turn, new in zip(turns, scores, strict=True):
        gaps = abs(turn.logprobs - new)
        assert gaps[:2].max() > 1e-2 and gaps[-20:].max() < 1e-3
        assert turn.versions[:2].tolist() == [0, 0] and turn.versions[-20:].tolist() == [1] * 20


@shared
def test_a_sequence_is_extended_with_an_image(checkpoint, tmp_path, server):
    keys = {**QUICK, "model.path": checkpoint(), "data.train": mixed_rows(), "reward": VARIED, "output": tmp_path}
    with ExitStack() as cleanup:
        trainer = open_trainer(load_config(None, {**keys, "rollout.url": server.url}), cleanup)
        assert_turns_match_transformers(assemble(checkpoint(), mixed_rows()), trainer.player.sampler.engine)


@shared
def test_episodes_with_an_environment_and_stop_strings(checkpoint, tmp_path, server):
    game = {"environment": f"{ROOT}/tests/helpers/games.py:Game", "rollout.max_turns": 3, "rollout.keep_images": 2}
    run = train(
        checkpoint(), tmp_path, server.url, **game, **{"rollout.stop": list("aeiou"), "rollout.max_new_tokens": 20}
    )
    assert largest_gap(run) < 1e-4 and run.metrics[0]["turns"] > 1
    episodes = [c for group in read_lines(tmp_path / "rollouts/step-000001.jsonl") for c in group["completions"]]
    said = [turn["text"] for episode in episodes for turn in episode["turns"] if turn["role"] == "assistant"]
    assert any(text[-1:] in "aeiou" for text in said) and not any(set(text[:-1]) & set("aeiou") for text in said)


@shared
def test_an_agent_that_owns_its_loop(checkpoint, tmp_path, server):
    keys = {"agent": f"{ROOT}/tests/helpers/own_loops.py:like_the_game", "rollout.max_turns": 3, "steps": 3}
    run = quick_train(checkpoint(), mixed_rows(video=False), tmp_path, None, **keys, **{"rollout.url": server.url})
    assert largest_gap(run) < 1e-4 and run.metrics[0]["turns"] > 1 and not run.metrics[0]["failed"]


def test_the_experts_that_a_server_reports_are_replayed(checkpoint, tmp_path):
    """vLLM reports them only on a GPU, so the proxy adds those of transformers, in vLLM's form."""
    folder = checkpoint("qwen3_vl_moe")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    chosen, lock = [], threading.Lock()
    for layer in model.model.language_model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, inputs, outputs: chosen.append(outputs[-1]))

    def with_experts(route, body, forward, shift):
        status, reply = forward()
        for choice in reply["choices"] if route == GENERATE and body else ():
            with lock, torch.no_grad():
                chosen.clear()
                model(torch.tensor([reply["prompt_token_ids"] + choice["token_ids"][:-1]]))
                np.save(file := io.BytesIO(), torch.stack(chosen, 1).roll(shift, 0).numpy().astype(np.uint8))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return status, reply

    keys = {
        "steps": 1,
        "environment": f"{ROOT}/tests/helpers/games.py:Game",
        "environment_kwargs": {"images": False},
        "rollout.max_turns": 3,
        "rollout.stop": list("aeiou"),
    }

    def train_with(shift):
        with proxy(server.url, partial(with_experts, shift=shift)) as url:
            given = {**keys, "rollout.url": url, "optim.lr": 1e-9}
            return quick_train(folder, mixed_rows("qwen3"), tmp_path / str(shift), None, **given).metrics[0]

    with serving(folder, tmp_path / "log") as server:
        right, shifted = train_with(0), train_with(1)
    assert right["rerouted"] == 0 and right["logprob_gap"] < 1e-4 and right["turns"] > 1
    assert shifted["rerouted"] > 0.1 and shifted["logprob_gap"] > 1e-2


def skip_the_weights(route, body, forward):
    return (200, None) if route == "/collective_rpc" and "tower" not in listing(body) else forward()


def listing(body):
    """Says "tower" for the first sync of a run, which sends every tensor."""
    files = Path(body["kwargs"]["weights_path"]).iterdir()
    return "tower" * any(b"visual" in file.read_bytes() for file in files)


def skip_the_flush(route, body, forward):
    if route == "/reset_prefix_cache":
        return 200, {"success": True}
    return forward()


def fail_the_flush(route, body, forward):
    return (200, {"success": False}) if route == "/reset_prefix_cache" else forward()


def expand_again(route, body, forward):
    status, reply = forward()
    if route == GENERATE and body:
        reply["prompt_token_ids"] += reply["prompt_token_ids"][-4:]
    return status, reply


def report_raw_logprobs(route, body, forward):
    status, reply = forward()
    if route == "/server_info":
        reply["vllm_config"]["model_config"]["logprobs_mode"] = "raw_logprobs"
    return status, reply


def swap_pixels(route, body, forward):
    status, reply = forward()
    if route == "/server_info":
        reply["vllm_config"]["model_config"]["multimodal_config"]["mm_device_do_normalize"] = False
    return status, reply


@shared
@pytest.mark.parametrize(
    ("meddle", "keys", "message"),
    [
        (skip_the_weights, {}, "step 1, .* did not load the new weights"),
        (skip_the_flush, {"data.system_prompt": "Long enough to fill a cached block. " * 8}, "Likely cause"),
        (fail_the_flush, {"rollout.vllm.retries": 1}, "retries=1: it could not flush"),
        (expand_again, {}, "expanded the placeholders a second time"),
        (report_raw_logprobs, {"rollout.group": 16}, "with --logprobs-mode processed_logprobs --max-num-seqs 16"),
        (swap_pixels, {}, "agree on text alone"),
        (None, {"rollout.vllm.max_gap": 1e-12}, "max_gap is 1e-12"),
        (None, {"rollout.max_new_tokens": 1000}, "takes 1024. Raise its --max-model-len"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_would_be_silent_stops_the_run(checkpoint, tmp_path, server, meddle, keys, message):
    with (
        proxy(server.url, meddle or (lambda route, body, forward: forward())) as url,
        pytest.raises(tapetum.UserError, match=message),
    ):
        train(checkpoint(), tmp_path, url, **keys)
    if meddle is skip_the_weights:
        assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000001"]


@shared
def test_a_sync_that_is_never_made_is_caught(checkpoint, tmp_path, server, monkeypatch):
    refresh = VllmEngine.refresh
    monkeypatch.setattr(VllmEngine, "refresh", lambda engine, version: version == 2 or refresh(engine, version))
    with pytest.raises(tapetum.UserError, match=r"Step 3 was sampled with the weights of step 1.*sync was missed"):
        train(checkpoint(), tmp_path, server.url)


@shared
def test_a_hung_request_is_tried_again_and_a_dead_server_ends_the_run(checkpoint, tmp_path, server):
    def hang_then_die(route, body, forward):
        if len(read_lines(tmp_path / "metrics.jsonl")) == 2:
            return 503, "gone"
        if route == GENERATE and body and not hung:
            hung.append(route)
            time.sleep(8)
        return forward()

    hung, keys = [], {"rollout.vllm.timeout": 6, "rollout.vllm.patience": 1}
    with proxy(server.url, hang_then_die) as url, pytest.raises(tapetum.UserError, match=r"silent for .*patience=1 s"):
        train(checkpoint(), tmp_path, url, **keys)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000002"]
    assert largest_gap(train(checkpoint(), tmp_path, server.url)) < 1e-4


@shared
@pytest.mark.exhaustive
def test_a_server_that_is_killed_and_returns_gets_the_weights_first(checkpoint, tmp_path, server):
    def kill_while_sampling(route, body, forward):
        if route == GENERATE and body and len(read_lines(tmp_path / "metrics.jsonl")) == 2 and not seen:
            seen.append("killed")
            os.killpg(server._child.pid, 9)
            server.stop()
            server.start()
        try:
            answer = forward()
        except Exception:
            return 502, "down"
        if seen and answer[0] == 200:
            seen.append(route)
        return answer

    seen = []
    with proxy(server.url, kill_while_sampling) as url:
        run = train(checkpoint(), tmp_path, url, steps=4, **{"rollout.vllm.patience": 300, "rollout.prompts": 1})
    assert largest_gap(run) < 1e-4 and seen.index("/collective_rpc") < seen.index(GENERATE)
