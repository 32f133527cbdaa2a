"""Using a model after its run: `tapetum serve` and `tapetum predict`."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import openai
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import urllib3
from own_loops import image_part
from support import ROOT, assemble, encoded, image_rows_file, noise, quick_train, write_lines

import tapetum
from tapetum.cli import main
from tapetum.endpoint.served import ServedModel
from tapetum.endpoint.server import Endpoint
from tapetum.run.folder import read_lines

SETTINGS = {
    "model.lora.rank": 4,
    "model.processor.max_pixels": 4096,
    "data.system_prompt": "Be brief.",
    "optim.lr": 0.03,
}


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("used")
    rows = image_rows_file(folder)
    keys = {**SETTINGS, "data.eval": rows, "checkpoint.every": 1, "eval.every": 1}
    return quick_train(checkpoint(), rows, folder / "run", **keys).path


def evaluated(run, step):
    return [group["completions"][0]["text"] for group in read_lines(run / f"evaluations/step-{step:06}.jsonl")]


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def question(index):
    parts = [image_part(noise(index))] * (index % 3) + [{"type": "text", "text": f"Picture {index}?"}]
    return [{"role": "user", "content": parts}]


@contextmanager
def serving(*words, **variables):
    command = [sys.executable, "-m", "tapetum", "serve", *map(str, words), "serve.port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env={**os.environ, **variables}) as server:
        try:
            yield next(found[1] for line in server.stderr if (found := re.match("Serving at (.*)", line))), server
        finally:
            server.terminate()
        assert server.stderr.read() == "" and server.wait() == 0


@pytest.mark.xdist_group("used")
def test_predict_gives_the_answers_of_the_runs_evaluation_in_a_form_that_score_reads(run, capsys, tmp_path):
    assert evaluated(run, 1) != evaluated(run, 2)
    assert [line["response"] for line in tapetum.predict(run, step=1)] == evaluated(run, 1)
    assert main(["predict", str(run)]) == 0
    lines = printed(capsys)
    rows = read_lines(run.parent / "rows.jsonl")
    assert lines == [
        {**row, "response": text, "truncated": True} for row, text in zip(rows, evaluated(run, 2), strict=True)
    ]
    reward = f"reward={ROOT}/benchmarks/reward.py:reward"
    assert main(["score", str(write_lines(tmp_path / "answers.jsonl", lines)), reward]) == 0
    assert len(printed(capsys)) == 6


@pytest.mark.xdist_group("used")
def test_predict_and_eval_show_their_progress(run, caplog):
    tapetum.predict(run)
    tapetum.evaluate(run)
    assert "Answered 6/6 rows" in caplog.text and "Scored 6/6 rows" in caplog.text


@pytest.mark.xdist_group("used")
def test_a_folder_gives_a_line_for_each_file_and_a_bad_one_costs_only_its_own(run, capsys, tmp_path):
    (tmp_path / "b").mkdir()
    noise(1).save(tmp_path / "[1].PNG")
    noise(2).save(tmp_path / "b/two pages.pdf", save_all=True, append_images=[noise(3)])
    noise(2).save(tmp_path / "b/one page.pdf")
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    (tmp_path / "empty.jpg").touch()
    for stray in (".DS_Store", "answers.jsonl"):
        (tmp_path / stray).touch()
    assert main(["predict", str(run), f"data.eval={tmp_path}", "data.template=Picture 1?"]) == 0
    lines = printed(capsys)
    assert [line["file"] for line in lines] == [
        "[1].PNG",
        "b/one page.pdf",
        "b/two pages.pdf",
        "broken.pdf",
        "empty.jpg",
    ]
    assert lines[0] == {"file": "[1].PNG", "response": evaluated(run, 2)[1], "truncated": True}
    assert lines[1]["response"] != lines[2]["response"]
    assert all(line["response"] is None and line["file"] in line["error"] for line in lines[3:])
    same = tapetum.predict(run, str(tmp_path / "b/*.pdf"), **{"data.template": "{{ content }}Picture 1?"})
    assert [line["response"] for line in same] == [line["response"] for line in lines[1:3]]
    with pytest.raises(tapetum.UserError, match=r"data\.template is not set"):
        tapetum.predict(run, tmp_path)
    write_lines(tmp_path / "answers.jsonl", lines)
    with pytest.raises(tapetum.UserError, match="holds both rows"):
        tapetum.predict(run, tmp_path)


def test_predict_keeps_every_column_and_needs_no_run(checkpoint, capsys, tmp_path):
    rows = [
        {
            "problem": "What?",
            "image": {"bytes": encoded(noise(0)), "path": None},
            "response": "Mine",
            "x": float("nan"),
        },
        {"problem": "<image><image>", "image": None, "response": None, "x": 1.0},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    words = ["predict", f"model.path={checkpoint()}", "rollout.max_new_tokens=3"]
    assert main([*words, f"data.eval={tmp_path / 'rows.parquet'}"]) == 0
    good, bad = printed(capsys)
    assert (good["own_response"], good["x"], bad["x"], bad["response"]) == ("Mine", None, 1.0, None)
    assert "row 1" in bad["error"]
    assert main([*words, f"data.eval={write_lines(tmp_path / 'again.jsonl', [good])}"]) == 0
    assert printed(capsys)[0]["response"] == good["response"]
    assert main([*words, f"data.eval={write_lines(tmp_path / 'odd.jsonl', [{'words': 'What?'}])}"]) == 2
    assert "no row could be answered" in capsys.readouterr().err


@pytest.mark.slow
def test_predict_plays_a_runs_episodes(checkpoint):
    keys = {"agent": f"{ROOT}/tests/helpers/own_loops.py:appends", "rollout.max_new_tokens": 3}
    (line,) = tapetum.predict(checkpoint(), [{"problem": "Hi"}], **keys)
    assert [turn["role"] for turn in line["turns"]] == ["assistant", "user"] * 2 + ["assistant"]
    assert line["response"] == line["turns"][-1]["text"]


def test_serve_refuses_another_address_without_a_key(checkpoint, capsys, monkeypatch):
    monkeypatch.delenv("TAPETUM_API_KEY", raising=False)
    assert main(["serve", f"model.path={checkpoint()}", "serve.host=192.0.2.1"]) == 2
    assert "set a key in TAPETUM_API_KEY" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.xdist_group("used")
def test_serve_gives_the_answers_of_the_runs_evaluation_to_256_clients_at_once(run):
    async def answers(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="secret", max_retries=0) as client:
            asking = (client.chat.completions.create(model="m", messages=question(n % 6)) for n in range(256))
            return [reply.choices[0].message.content for reply in await asyncio.gather(*asking)]

    with serving(run, "step=1", TAPETUM_API_KEY="secret") as (url, _):
        assert asyncio.run(answers(url)) == (evaluated(run, 1) * 43)[:256]
        assert urllib3.request("GET", f"{url}/models").status == 401


@contextmanager
def served_here(model, **keys):
    parts = assemble(model, **keys)
    engine, endpoint = parts.engine(parts.load()), Endpoint("m")
    with parts.cleanup:
        served = ServedModel(parts.config, parts.sampler(engine), parts.preprocess, 4000)
        parts.thread.run(endpoint.start())
        with (
            endpoint.answering(None, served.respond),
            openai.OpenAI(base_url=endpoint.url, api_key="-", max_retries=0) as client,
        ):
            yield client, engine
        parts.thread.run(endpoint.close())


def test_serve_honours_the_request(checkpoint):
    with served_here(checkpoint(), **{"rollout.max_new_tokens": 4}) as (client, _):

        def texts(**parameters):
            reply = client.chat.completions.create(model="m", messages=question(1), **parameters)
            return [choice.message.content for choice in reply.choices]

        for same in ({"temperature": 0}, {"temperature": 1e-30}, {"top_p": 0}, {"extra_body": {"top_k": 1}}):
            assert texts(**same) == texts()
        assert texts(temperature=1.5, seed=-1, n=3) == texts(temperature=1.5, seed=-1, n=3) != texts(n=3, seed=2)
        assert len(set(texts(temperature=1.5, n=3, extra_body={"top_k": 10**9}))) == 3
        longer = client.chat.completions.create(model="m", messages=question(1), max_completion_tokens=9)
        assert (longer.usage.completion_tokens, longer.choices[0].finish_reason) == (9, "length")
        with pytest.raises(openai.BadRequestError, match="room for 4000"):
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": "a b " * 1000}])
        with pytest.raises(openai.PermissionDeniedError):
            texts(extra_headers={"Host": "example.test"})


@pytest.mark.parametrize(("implementation", "stream"), [("native", True), ("native", False), ("transformers", True)])
def test_a_client_that_hangs_up_frees_its_sequence(checkpoint, implementation, stream):
    with served_here(checkpoint(), **{"model.implementation": implementation}) as (client, engine):
        engine.stops = frozenset()
        asked = {"model": "m", "messages": question(0), "max_tokens": 3900}
        if stream:
            with client.chat.completions.create(**asked, stream=True) as chunks:
                next(chunk for chunk in chunks if chunk.choices[0].delta.content)
        else:
            with pytest.raises(openai.APITimeoutError):
                client.chat.completions.create(**asked, timeout=0.3)
        client.chat.completions.create(**{**asked, "max_tokens": 1})
        while engine.busy or (implementation == "native" and engine.scheduler.groups):
            time.sleep(0.01)
        assert engine.decode_steps < 3000


def growth(sizes):
    """From the first tenth of the work to the end, in MiB."""
    return (sizes[-1] - sizes[0]) / 2**20


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_memory_of_serve_does_not_grow(checkpoint):
    async def ask(url, start):
        async with openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0) as client:
            asking = (
                client.chat.completions.create(model="m", messages=question(3 * n + 1), temperature=n / 3000)
                for n in range(start, start + 256)
            )
            await asyncio.gather(*asking)

    sizes = []
    # The cache grows with the requests in flight, whose peak the host's load decides. The first part fills this one.
    with serving(f"model.path={checkpoint()}", "rollout.max_new_tokens=4", "rollout.cache_gib=0.03") as (url, server):
        for part in range(10):
            asyncio.run(ask(url, 256 * part))
            sizes.append(psutil.Process(server.pid).memory_info().rss)
    print("serve:", [size >> 20 for size in sizes])
    assert growth(sizes) < 20


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_memory_of_predict_does_not_grow(checkpoint, tmp_path):
    for number in range(2600):
        noise(number, (128, 128)).save(tmp_path / f"{number}.png")
    words = [f"model.path={checkpoint()}", "rollout.max_new_tokens=4", f"data.eval={tmp_path}", "data.template=What?"]
    sizes = []
    with subprocess.Popen([sys.executable, "-m", "tapetum", "predict", *words], stdout=subprocess.PIPE) as command:
        for number, _ in enumerate(command.stdout, 1):
            if number % 256 == 0:
                sizes.append(psutil.Process(command.pid).memory_info().rss)
    print("predict:", [size >> 20 for size in sizes])
    assert len(sizes) == 10 and growth(sizes) < 20
