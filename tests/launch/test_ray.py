"""A real Ray cluster of two nodes and a head, on loopback."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from support import ROOT, answered_rows, arguments, image_rows_file, quick_train, write_lines
from test_launch import STEADY, TRAIN, assert_same_run, gated_reward, wait_for_step
from vllm_support import ENVIRONMENT, managed

from tapetum.run.folder import read_lines

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
size = dict(num_gpus=0, object_store_memory=80_000_000, node_ip_address="127.0.0.1")
cluster.add_node(**size, num_cpus=0, include_dashboard=False)
nodes = [cluster.add_node(**size, num_cpus=1) for _ in range(2)]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def two_nodes(home):
    """Its address, and the environment for joining it. Each node has one CPU, so two workers span both."""
    # Without this file the head asks cloud metadata servers where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        **os.environ,
        **ENVIRONMENT,
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join([ENVIRONMENT["PYTHONPATH"], os.environ.get("PYTHONPATH", "")]),
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # or other tests would starve its workers
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it would swap loopback for an outside address, by probing
    }
    token = [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
    subprocess.run(token, env=environment, check=True, capture_output=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=environment, **pipes) as keeper:
        address, *raylets = keeper.stdout.readline().split()
        yield address, environment, [psutil.Process(int(pid)) for pid in raylets]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("home")) as running:
        yield running


def workers(node, kind="RunActor"):
    return [p for p in node.children() if kind in " ".join(p.cmdline())]


SPREAD = """
import os, time, zlib
from pathlib import Path
from games import Game

def note(kind, step):
    folder, node = Path(os.environ["NOTES"]), os.environ.get("RAY_RAYLET_PID")
    (folder / f"{kind}-on-{node}").touch()
    if (folder / f"hold-{kind}-{node}").exists() and step:
        (folder / f"held-{kind}-{os.getpid()}").touch()
        time.sleep(600)

class Noted(Game):
    async def step(self, text):
        note("episode", True)
        return await super().step(text)

def reward(completions, image_paths, trainer_state):
    note("reward", trainer_state.global_step)
    assert all(map(os.path.exists, image_paths[0]))
    return [zlib.crc32(text.encode()) % 100 / 100 for text in completions]
"""


def spread_run(folder):
    (folder / "spread.py").write_text(SPREAD)
    (folder / "games.py").write_text((ROOT / "tests/helpers/games.py").read_text())
    keys = {**STEADY, "steps": 4, "scoring.workers": 2, "rollout.max_turns": 2, "reward": f"{folder}/spread.py:reward"}
    return keys | {"environment": f"{folder}/spread.py:Noted"}


def test_work_spreads_and_outlives_an_actor_and_a_node(checkpoint, tmp_path, monkeypatch):
    def held(kind):
        while not (found := list(tmp_path.glob(f"held-{kind}-*"))):
            assert driver.poll() is None, driver.stderr.read()
            time.sleep(0.05)
        return psutil.Process(int(found[0].name.rpartition("-")[2]))

    model, rows, keys = checkpoint(), image_rows_file(tmp_path), spread_run(tmp_path)
    with two_nodes(tmp_path) as (address, environment, nodes):
        command = [*TRAIN, *arguments(model, rows, tmp_path / "run", **keys, **{"parallel.ray": address})]
        only_the_drivers = {**environment, "NOTES": str(tmp_path)}
        with subprocess.Popen(command, env=only_the_drivers, stderr=subprocess.PIPE, text=True) as driver:
            while not any(map(workers, nodes)):
                time.sleep(0.05)
            (scoring,) = (node for node in nodes if not workers(node))
            (hold := tmp_path / f"hold-reward-{scoring.pid}").touch()
            (actor,) = set(held("reward").parents()) & set(workers(scoring, "_Host"))
            hold.rename(tmp_path / f"hold-episode-{scoring.pid}")
            actor.kill()
            held("episode")
            assert len(workers(scoring, "_Host")) >= 2  # for episodes and for images
            for process in [scoring, *scoring.children()]:
                process.kill()
            errors = driver.communicate()[1]
    assert driver.returncode == 0 and "were lost" in errors and "all start again" not in errors, errors[-3000:]
    assert all((tmp_path / f"{kind}-on-{node.pid}").exists() for kind in ("reward", "episode") for node in nodes)
    assert not any(line["failed"] for line in read_lines(tmp_path / "run/metrics.jsonl"))
    monkeypatch.setenv("NOTES", str(tmp_path))
    quick_train(model, rows, tmp_path / "plain", **keys)
    assert_same_run(tmp_path / "run", tmp_path / "plain")


@pytest.mark.exhaustive
@pytest.mark.parametrize("spread", [False, True])
def test_work_stays_by_the_first_rank_if_told_to_or_if_other_nodes_cannot_load_it(
    checkpoint, tmp_path, cluster, spread
):
    address, environment, _ = cluster
    keys = {**spread_run(tmp_path), "steps": 1, "parallel.ray": address, "parallel.spread": spread}
    picky = "import psutil\nnode = psutil.Process(int(os.environ['RAY_RAYLET_PID']))\n"
    picky += "assert any('RunActor' in ' '.join(child.cmdline()) for child in node.children()), 'no such package'\n"
    (tmp_path / "spread.py").write_text(SPREAD + picky * spread)
    command = [*TRAIN, *arguments(checkpoint(), image_rows_file(tmp_path), tmp_path / "run", **keys)]
    ran = subprocess.run(command, env={**environment, "NOTES": str(tmp_path)}, capture_output=True, text=True)
    assert ran.returncode == 0 and ("is left out" in ran.stderr) == spread, ran.stderr[-3000:]
    assert len(list(tmp_path.glob("*-on-*"))) == 2


def test_a_lost_worker_costs_no_step_and_doubles_none(checkpoint, tmp_path, cluster):
    address, environment, nodes = cluster
    model, rows, run = checkpoint("qwen3_vl_moe"), image_rows_file(tmp_path), tmp_path / "run"
    keys = {**STEADY, "steps": 4, "reward": gated_reward(tmp_path), "checkpoint.every": 2}
    layout = {"parallel.ray": address, "parallel.processes": 2, "parallel.expert": 2, "parallel.restarts": 1}
    command = [*TRAIN, *arguments(model, rows, run, **keys, **layout)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as driver:
        wait_for_step(run, 2, driver)
        while not (run / "checkpoints/step-000002").exists():
            time.sleep(0.05)
        assert [len(workers(node)) for node in nodes] == [1, 1]
        everything = nodes[0].parent().children(recursive=True)
        listening = {c.laddr.ip for p in everything for c in p.net_connections() if c.status == "LISTEN"}
        workers(nodes[1])[0].kill()
        (tmp_path / "gate").unlink()
        errors = driver.communicate()[1]
    assert driver.returncode == 0 and "A worker was lost" in errors, errors[-3000:]
    assert all(ip.endswith("127.0.0.1") for ip in listening), listening
    quick_train(model, rows, tmp_path / "plain", **keys)
    assert_same_run(run, tmp_path / "plain")
    with subprocess.Popen(
        [*command, "steps=1000", "checkpoint.every=0"], env=environment, stderr=subprocess.PIPE
    ) as driver:
        wait_for_step(run, 5, driver)
        driver.terminate()
        assert b"The same command resumes" in driver.communicate()[1]
    assert (run / f"checkpoints/step-{len(read_lines(run / 'metrics.jsonl')):06}").exists()


@pytest.mark.exhaustive
def test_a_vllm_server_is_placed_beside_the_learner(checkpoint, tmp_path, cluster):
    address, environment, _ = cluster
    keys = {**managed(), "parallel.ray": address}
    command = [*TRAIN, *arguments(checkpoint("qwen3"), tmp_path / "rows.jsonl", tmp_path / "run", **keys)]
    (tmp_path / "rows.jsonl").write_text('{"problem": "Hi"}\n')
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    assert [line["logprob_gap"] < 1e-4 for line in read_lines(tmp_path / "run/metrics.jsonl")] == [True, True]
    assert "Application startup complete" in (tmp_path / "run/vllm-0.log").read_text()
    (tmp_path / "rows.jsonl").write_text('{"problem": "<image>", "images": []}\n')
    ran = subprocess.run([*command, "rollout.engine=native"], env=environment, capture_output=True, text=True)
    assert ran.returncode == 2 and "rows.jsonl" in ran.stderr and "Traceback" not in ran.stderr
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(checkpoint("qwen3")) in (p.info["cmdline"] or [])]


@pytest.mark.exhaustive
def test_supervised_training(checkpoint, tmp_path, cluster):
    address, environment, _ = cluster
    rows = write_lines(tmp_path / "rows.jsonl", answered_rows("qwen3"))
    words = [f"model.path={checkpoint('qwen3')}", f"data.train={rows}", f"output={tmp_path / 'run'}", "epochs=2"]
    command = [*TRAIN[:-1], "sft", *words, "sft.rows=2", f"parallel.ray={address}", "parallel.processes=2"]
    subprocess.run(command, env=environment, check=True)
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 3 and (tmp_path / "run/final").exists()
