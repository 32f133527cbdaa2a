"""A run holds no more memory than it needs, stops when it is told to, and leaves no process behind."""

import gc
import signal
import socket
import time

import psutil
import pytest
from ranks import ForkedCommand
from support import arguments, mixed_rows, noise, quick_train, write_lines

import tapetum
from tapetum.types import Media

GAME = """
import subprocess, sys, time
from pathlib import Path

class Table:
    def __reduce__(self):
        Path(__file__).with_name("copied").touch()
        return Table, ()

TABLE = Table()

class Game:
    def reset(self):
        self.score = 3
        return "Go."
    def step(self, text):
        return None, float(bool(TABLE)), True

class Stuck(Game):
    def step(self, text):
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        children = [subprocess.Popen(sleep, start_new_session=apart) for apart in (False, True)]
        with Path(__file__).with_name("children").open("a") as file:
            file.write("".join(f"{child.pid} " for child in children))
        time.sleep(600)
"""


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda completions, **columns: [0.0] * len(completions), 1),
        (lambda completions, **columns: [game.score for game in columns["environments"]], 4),
    ],
)
@pytest.mark.slow
def test_an_environments_globals_are_not_copied_for_its_rewards(checkpoint, tmp_path, reward, expected):
    (tmp_path / "game.py").write_text(GAME)
    run = quick_train(checkpoint(), None, tmp_path / "run", reward, environment=f"{tmp_path}/game.py:Game", steps=1)
    assert run.metrics[0]["reward"] == expected and not (tmp_path / "copied").exists()


@pytest.mark.slow
def test_an_evaluation_lets_go_of_its_episodes(checkpoint, tmp_path, monkeypatch):
    class Screens:
        def reset(self):
            return "Go."

        def step(self, text):
            return noise(1), 0.0, False

    held = []
    media = Media.__init__

    def counted(self, *arguments, **keywords):
        media(self, *arguments, **keywords)
        held.append(sum(type(item) is Media for item in gc.get_objects()))

    monkeypatch.setattr(Media, "__init__", counted)
    keys = {"environment": Screens, "rollout": {"max_turns": 2, "max_new_tokens": 1}, "scoring.workers": 1}
    assert tapetum.evaluate(checkpoint(), [{"problem": "Hi"}] * 80, **keys)["rows"] == 80
    assert max(held) - held[0] < 40


def stuck_run(model, tmp_path, **keys):
    (tmp_path / "game.py").write_text(GAME)
    rows = write_lines(tmp_path / "rows.jsonl", mixed_rows()[:1])
    small = {"rollout.prompts": 1, "rollout.group": 2, "rollout.env_timeout": 500}
    return ForkedCommand("train", *arguments(model, rows, tmp_path / "run", **small, **keys))


@pytest.mark.parametrize(("number", "staleness"), [(signal.SIGTERM, 1), (signal.SIGKILL, 0)])
@pytest.mark.slow
def test_a_hung_step_neither_delays_the_end_nor_outlives_it(checkpoint, tmp_path, number, staleness):
    keys = {"environment": f"{tmp_path}/game.py:Stuck", "rollout.max_staleness": staleness}
    with stuck_run(checkpoint(), tmp_path, **keys) as command:
        wait_for(lambda: (tmp_path / "children").exists() and len((tmp_path / "children").read_text().split()) >= 4)
        command.send_signal(number)
        wait_for(lambda: command.poll() is not None, 25)  # a scheduler allows 30 seconds
        wait_for(lambda: not any(is_running(int(pid)) for pid in (tmp_path / "children").read_text().split()), 25)


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.slow
def test_a_judge_that_does_not_answer_does_not_delay_the_end(checkpoint, tmp_path, staleness):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        judge = f"[{{function: judge, kwargs: {{url: 'http://127.0.0.1:{listener.getsockname()[1]}/v1', model: m}}}}]"
        keys = {"reward": judge, "rollout.max_staleness": staleness}
        with stuck_run(checkpoint(), tmp_path, **keys) as command, listener.accept()[0]:
            command.send_signal(signal.SIGTERM)
            wait_for(lambda: command.poll() is not None, 25)
    assert command.returncode == 143
