"""Real MCP servers as tools."""

import asyncio
import io
import json
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack, closing

import psutil
import pytest
from games import picture
from mcp import Client, StdioServerParameters
from PIL import Image
from support import ROOT, arguments, image_rows_file, noise, quick_train, write_lines

import tapetum
from tapetum.chat.formats import QWEN
from tapetum.cli import main
from tapetum.envs.mcp import McpServer
from tapetum.envs.session import Session, Setup
from tapetum.run.folder import read_lines
from tapetum.utils.network import free_port

SERVER = f"{ROOT}/tests/helpers/mcp_server.py"
slow = pytest.mark.slow


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(session, *calls):
    return [message["content"] for message in session.step("".join(calls), False).messages]


def servers():
    return [child for child in psutil.Process().children(recursive=True) if SERVER in child.cmdline()]


@slow
def test_each_episode_has_its_own_server_whose_images_errors_and_death_are_shown():
    with closing(
        Session(Setup(None, {}, [], [McpServer(["python", SERVER], {"WORD": "a word"}, {})], QWEN, 10**6))
    ) as session:
        schemas = session.tool_schemas()
        assert [schema["function"]["name"] for schema in schemas] == ["look", "header", "refuse", "die"]
        for _ in range(2):
            session.reset({}, 0, [], schemas)
            _, second, refused = results(session, call("look", seed=1), call("look", seed="2"), call("refuse"))
            assert [part.get("text") for part in second] == ["call 2", "\na word", None]
            assert Image.open(io.BytesIO(second[2]["image"])).tobytes() == picture(2).tobytes()
            assert "Not today" in refused[0]["text"] and len(servers()) == 1
            session.finish(False)
            assert not servers()
        session.reset({}, 0, [], schemas)
        assert session.step(call("die") + call("look", seed=1), False).call_errors == 2
        session.finish(False)


@slow
def test_a_server_at_a_url_gets_its_headers(monkeypatch):
    port = free_port("127.0.0.1")
    monkeypatch.setenv("WORD", "please")
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            address = McpServer(f"http://127.0.0.1:{port}/mcp", {}, {"X-Word": "${WORD}"})
            with closing(Session(Setup(None, {}, [], [address], QWEN, 10**6))) as session:
                session.reset({}, 0, [], session.tool_schemas())
                assert results(session, call("header")) == [[{"type": "text", "text": "please"}]]
        finally:
            server.terminate()


def test_an_async_environment_lives_in_one_task_so_it_can_hold_the_standard_client():
    class WithClient:
        async def reset(self):
            self.task, self.open = asyncio.current_task(), AsyncExitStack()
            server = StdioServerParameters(command=sys.executable, args=[SERVER])
            self.client = await self.open.enter_async_context(Client(server))

        async def step(self, text):
            result = await self.client.call_tool("look", {"seed": 1})
            return result.content[0].text, float(asyncio.current_task() is self.task), False

        async def close(self):
            await self.open.aclose()

    session = Session(Setup(WithClient, {}, [], [], QWEN, 10**6))
    session.reset({}, 0, [], [])
    reply = session.step("Hi", False)
    session.finish(False)
    assert (reply.reward, reply.messages[0]["content"][0]["text"]) == (1, "call 1") and not servers()


@slow
def test_the_python_recipe_shows_the_model_its_crop_inside_a_training_run(checkpoint, tmp_path):
    """A random model calls nothing, so the call is the start of every reply."""
    noise(0, (200, 100)).save(tmp_path / "0.png")
    rows = write_lines(tmp_path / "rows.jsonl", [{"problem": "What?", "image": "0.png", "answer": "1"}])
    keys = {
        "config": ROOT / "recipes/python-qwen3-vl-8b-lora.yaml",
        "data.response_prefix": call("python", code="print(image.size); show(image.crop((0, 0, 64, 32)))"),
        "rollout": {"prompts": 1, "group": 2, "max_turns": 2, "max_new_tokens": 4},
        "steps": 1,
    }
    run = quick_train(checkpoint(), rows, tmp_path / "run", **keys)
    line = run.metrics[0]
    assert (line["tool_calls"], line["tool_errors"], line["failed"]) == (2, 0, 0) and line["grad_norm"] > 0
    for episode in read_lines(run.path / "rollouts/step-000001.jsonl")[0]["completions"]:
        _, result, _ = episode["turns"]
        assert result["text"] == "(200, 100)\n" and Image.open(run.path / "rollouts" / result["images"][0]).size == (
            64,
            32,
        )
    assert line["logprob_gap"] < 1e-5


@slow
def test_a_servers_secrets_are_not_written_and_its_faults_are_named(checkpoint, tmp_path, capsys):
    rows = image_rows_file(tmp_path)
    tools = [{"mcp": f"python {SERVER}", "env": {"SEARCH_API_KEY": "a-very-secret-value"}}]
    run = quick_train(checkpoint(), rows, tmp_path / "run", tools=tools, steps=1)
    assert not any(b"a-very-secret" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())
    assert '"mcp"' not in read_lines(run.path / "rollouts/step-000001.jsonl")[0]["prompt"]
    assert main(["check", *arguments(checkpoint(), rows, tmp_path / "other", tools="[{mcp: no-such-program}]")]) == 2
    assert "tools: the MCP server no-such-program does not list its tools" in capsys.readouterr().err
    with pytest.raises(tapetum.UserError, match="two tools are named look"):
        quick_train(checkpoint(), rows, tmp_path / "other", tools=tools * 2)
