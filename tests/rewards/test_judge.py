"""The built-in judge, through its real client, against a server on this machine."""

import base64
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from support import mixed_rows, quick_train

import tapetum
from tapetum.rewards.conventions import Answer
from tapetum.rewards.judge import Judge
from tapetum.types import Task

KEY = "sk-test-0123456789"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append((self.headers["Authorization"], request))
            number = len(server.requests)
            server.in_flight += 1
            server.most = max(server.most, server.in_flight)
        time.sleep(0.03)
        status, text = server.reply(number, request["messages"][0]["content"][-1]["text"])
        with server.lock:
            server.in_flight -= 1
        body = {"choices": [{"message": {"role": "assistant", "content": text}}]} if status == 200 else {"error": text}
        self.send_response(status if self.path == "/v1/chat/completions" else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(lock=threading.Lock(), requests=[], in_flight=0, most=0)
        server.kwargs = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m", "key_variable": "JUDGE_KEY"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_run_sends_images_retries_keeps_its_limit_and_never_writes_the_key(checkpoint, tmp_path, server):
    faults = {1: (429, "slow down"), 2: (500, "oops"), 9: (401, f"Incorrect key {KEY}")}
    server.reply = lambda number, text: faults.get(number, (200, "Not 3 but **Score:** 8/10"))
    kwargs = {**server.kwargs, "max_in_flight": 3, "max_image_side": 48, "request": {"temperature": 0}}
    run = quick_train(checkpoint(), mixed_rows()[1:2], tmp_path, [{"function": "judge", "kwargs": kwargs}], steps=1)
    assert (run.metrics[0]["reward"], run.metrics[0]["failed"]) == (pytest.approx(0.8), 1)
    assert len(server.requests) == 10 and server.most == 3
    authorization, request = server.requests[0]
    image, text = request["messages"][0]["content"]
    assert (authorization, request["model"], request["temperature"]) == (f"Bearer {KEY}", "m", 0)
    assert Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))).size == (32, 48)
    assert "What?" in text["text"] and "<reference_answer>\n1\n" in text["text"]
    assert "Incorrect key [key]" in (tmp_path / "rollouts/step-000001.jsonl").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_replies_are_read_or_fail_their_completion(server):
    replies = {
        "4": 0.8,
        '{"score": 5}': 1,
        "<think>Score: 1</think>My score is 2.5.": 0.5,
        "Good": None,
        "Score: 6": None,
    }
    server.reply = lambda number, text: (200, text.removeprefix("geo "))
    judge = Judge({**server.kwargs, "prompt": "{{ topic }} {{ response }}", "max_score": 5, "retries": 0, "timeout": 5})
    verdicts = judge(Task("?", None, {"topic": "geo"}), [Answer(text, []) for text in [*replies, "4"]])
    assert [verdict.score for verdict in verdicts] == [*replies.values(), 0.8] and len(server.requests) == len(replies)
    assert "no score from 0 to 5" in verdicts[3].error


@pytest.mark.parametrize(
    "kwargs",
    [{"api_key": KEY}, {"url": f"http://me:{KEY}@127.0.0.1/v1"}, {"key_variable": KEY}, {"token": KEY}, {"url": None}],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_a_key_in_the_config_is_refused_and_not_repeated(checkpoint, tmp_path, server, kwargs):
    with pytest.raises(tapetum.UserError, match="reward: judge") as caught:
        quick_train(checkpoint(), mixed_rows(), tmp_path, [{"function": "judge", "kwargs": server.kwargs | kwargs}])
    assert KEY not in str(caught.value) and not list(tmp_path.iterdir())
