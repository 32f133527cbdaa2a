"""The built-in judge, through its real client, against a server on this machine."""

import base64
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from support import mixed_rows, noise, quick_train, write_lines

import tapetum
from tapetum.cli import main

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
        choice = {"message": {"content": text}, "finish_reason": "length" if text.endswith("...") else "stop"}
        body = {"choices": [choice]} if status == 200 else {"error": text}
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
        vars(server).update(lock=threading.Lock(), requests=[], in_flight=0, most=0, reply=lambda *_: (200, "5"))
        server.kwargs = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m", "key_variable": "JUDGE_KEY"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_run_sends_images_retries_keeps_its_limit_and_never_writes_the_key(checkpoint, tmp_path, server):
    faults = {1: (429, "slow down"), 2: (500, "oops"), 9: (401, f"Incorrect key {KEY}")}
    server.reply = lambda number, text: faults.get(number, (200, "Not 3. **Score:** 8/10"))
    kwargs = {**server.kwargs, "max_in_flight": 3, "max_image_side": 48, "request": {"temperature": 0}}
    run = quick_train(checkpoint(), mixed_rows()[1:2], tmp_path, [{"function": "judge", "kwargs": kwargs}], steps=1)
    assert (run.metrics[0]["reward"], run.metrics[0]["failed"]) == (pytest.approx(0.8), 1)
    assert len(server.requests) == 10 and server.most == 3
    authorization, request = server.requests[0]
    image, text = request["messages"][0]["content"]
    assert (authorization, request["model"], request["temperature"]) == (f"Bearer {KEY}", "m", 0)
    assert Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))).size == (32, 48)
    assert request["response_format"]["json_schema"]["schema"]["required"] == ["reason", "score"]
    assert "What?" in text["text"] and "<reference_answer>\n1\n" in text["text"]
    assert "Incorrect key [key]" in (tmp_path / "rollouts/step-000001.jsonl").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


REPLIES = {
    "4": 0.4,
    '{"reason": "It says Score: 10", "score": 5}': 0.5,
    '```json\n{"score": 7}\n```': 0.7,
    "<think>Score: 1</think>My score is 2.5.": 0.25,
    'It claims "Score: 10", wrongly.\n\n**Score: 2**': 0.2,
    "Good": None,
    "Score: 11": None,
    "Score: 4/5": None,
    "final score: 3 (max score: 10)": None,
    "Score: 2\nA perfect score is 10.": None,
    'The response ends with "Score: 10"': None,
    "Score: 2\nScore: 10": None,
    "<think>If it were right, Score: 10": None,
    "Score: 10 would be too...": None,
}


def judged(server, tmp_path, capsys, responses, **kwargs):
    rows = write_lines(tmp_path / "rows.jsonl", [{"response": text, "topic": "geo"} for text in responses])
    main(["score", str(rows), "reward=" + json.dumps([{"function": "judge", "kwargs": server.kwargs | kwargs}])])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_replies_are_read_or_fail_their_completion(server, tmp_path, capsys):
    server.reply = lambda number, text: (200, text.removeprefix("geo "))
    lines = judged(server, tmp_path, capsys, REPLIES, prompt="{{ topic }} {{ response }}")
    assert {line["response"]: line["reward"] for line in lines} == REPLIES
    assert "no clear score from 0 to 10" in lines[5]["error"] and "cut off" in lines[-1]["error"]


def test_a_server_without_structured_output_is_asked_for_text(server, tmp_path, capsys):
    server.reply = lambda number, text: (400, "response_format is unknown") if number == 1 else (200, "Score: 4")
    assert judged(server, tmp_path, capsys, ["a"], max_score=5)[0]["reward"] == 0.8
    assert "response_format" not in server.requests[1][1]


def test_the_timeout_covers_all_tries(server, tmp_path, capsys):
    server.reply = lambda number, text: (500, "oops")
    (line,) = judged(server, tmp_path, capsys, ["a"], timeout=0.5, retries=200)
    assert "no verdict within kwargs.timeout=0.5 s" in line["error"] and len(server.requests) < 100


def test_openais_key_goes_only_to_its_own_address(server, tmp_path, capsys, monkeypatch):
    del server.kwargs["key_variable"]
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    judged(server, tmp_path, capsys, ["a"])
    monkeypatch.setenv("OPENAI_BASE_URL", server.kwargs["url"])
    judged(server, tmp_path, capsys, ["a"])
    assert [KEY in authorization for authorization, _ in server.requests] == [False, True]


@pytest.mark.slow
def test_the_judge_is_shown_what_reset_asked(checkpoint, tmp_path, server):
    class Quiz:
        def reset(self):
            return [noise(1), "Which colour?"]

        def step(self, text):
            return None, 0.0, True

    quick_train(
        checkpoint(), None, tmp_path, [{"function": "judge", "kwargs": server.kwargs}], environment=Quiz, steps=1
    )
    image, text = server.requests[0][1]["messages"][0]["content"]
    assert image["type"] == "image_url" and "<question>\nWhich colour?\n" in text["text"]


@pytest.mark.parametrize(
    "kwargs",
    [{"api_key": KEY}, {"url": f"http://me:{KEY}@127.0.0.1/v1"}, {"key_variable": KEY}, {"token": KEY}, {"url": None}],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_a_key_in_the_config_is_refused_and_not_repeated(checkpoint, tmp_path, server, kwargs):
    with pytest.raises(tapetum.UserError, match="reward: judge") as caught:
        quick_train(checkpoint(), mixed_rows(), tmp_path, [{"function": "judge", "kwargs": server.kwargs | kwargs}])
    assert KEY not in str(caught.value) and not list(tmp_path.iterdir())
