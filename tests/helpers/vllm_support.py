"""Real vLLM servers on this CPU, and a proxy that spoils their answers."""

import json
import os
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import urllib3

from tapetum.config.load import load_config
from tapetum.rollout.vllm.process import Process
from tapetum.rollout.vllm.server import Fault, Server
from tools import setup_vllm

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # a server starts in half the time once its modules are compiled
    "PYTHONPATH": str(Path(__file__).with_name("server_side")),
}
CPU_FLAGS = [
    *("--enforce-eager", "--skip-mm-profiling", "--kv-cache-memory-bytes", "200000000", "--max-model-len", "1024"),
    *("--worker-extension-cls", "cpu_worker.Extension"),
]


def managed():
    """The keys that let tapetum start such a server itself."""
    if (command := setup_vllm.command()) is None:
        pytest.skip("python -m tools.setup_vllm sets up the server")
    return {"rollout.engine": "vllm", "rollout.vllm.command": command, "rollout.vllm.args": CPU_FLAGS}


def wait_for(process):
    while True:
        with suppress(Fault):
            return Server(process.url, 60).get("/health")
        assert process.running, process.last_words()
        time.sleep(0.5)


@contextmanager
def serving(model, log, *flags, dtype="float32"):
    """A server as a user would start it, with flags of its own."""
    config = load_config(None, {**managed(), "model.lora.rank": 4, "rollout.vllm.lora": "adapter"})
    needed = ["--enable-scale-out", "--logprobs-mode", "processed_logprobs", "--dtype", dtype]
    with mock.patch.dict(os.environ, ENVIRONMENT):
        process = Process(config, ["serve", str(model), *needed, *flags], log)
    try:
        process.start()
        wait_for(process)
        yield process
    finally:
        process.stop(for_good=True)


@contextmanager
def answering(respond):
    """An HTTP server on loopback. `respond(method, route, body)` gives a status and a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = respond(self.command, self.path, json.loads(body) if body else None)
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def proxy(url, meddle):
    """`meddle(route, body, forward)` answers each request; `forward()` asks the real server."""

    def respond(method, route, body):
        def forward():
            reply = urllib3.request(method, url + route, json=body, retries=False, timeout=60)
            return reply.status, reply.json() if "json" in reply.headers.get("Content-Type", "") else None

        return meddle(route.partition("?")[0], body, forward)

    return answering(respond)
