"""Pretrained models from the hub."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import Oracle
from PIL import Image, ImageDraw
from support import OUTSIDE_DATA, ROOT, assemble, sample

import tapetum
from tapetum import demo
from tapetum.run.folder import read_lines
from tapetum.utils.network import free_port

pytestmark = pytest.mark.slow


def test_the_demo_learns_from_an_installed_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, next(tmp_path.glob("*.whl"))], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    code = (
        "import sys, tapetum.cli; assert tapetum.__file__.startswith(sys.argv[1]); sys.exit(tapetum.cli.main(['demo']))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "site"], cwd=tmp_path, env=environment, check=True)
    before, after = read_lines(tmp_path / "runs/demo/eval.jsonl")
    assert after["reward"] >= before["reward"] + 0.3
    assert all((tmp_path / "runs/demo" / name).exists() for name in ("report.html", "final", "adapter"))


@pytest.mark.skipif(not OUTSIDE_DATA.exists(), reason="set TAPETUM_TEST_DATA")
@pytest.mark.exhaustive
def test_smolvlm_trains_on_mathvision_as_it_stands(tmp_path):
    run = tapetum.train(
        config=demo.write_task(tmp_path / "task"),
        data={"train": OUTSIDE_DATA / "mathvision/problems.jsonl", "eval": None},
        reward={"math": 1, lambda completions: [-len(text) / 100 for text in completions]: 1},
        output=tmp_path / "run",
        steps=2,
        rollout={"prompts": 2, "group": 4, "max_new_tokens": 8},
    )
    assert all(line["grad_norm"] > 0 and line["failed"] == line["bad_rows"] == 0 for line in run.metrics)
    assert all(line["logprob_gap"] < (0.03 if torch.cuda.is_available() else 1e-4) for line in run.metrics)


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_sampling_equals_transformers(name):
    picture = {"problem": "<image>What is this?", "images": [demo.draw_problem(random.Random(0), "top left")[0]]}
    row = picture if "VLM" in name else {"problem": "Name a fruit."}
    whole = {"do_image_splitting": False} if "VLM" in name else {}
    parts = assemble(f"HuggingFaceTB/{name}", [row], **{"model.processor": whole})
    (group,) = sample(parts, parts.engine(parts.model(), 2**28), limits=(6, 4))
    oracle = Oracle(parts.pretrained.source.folder)
    if whole:
        oracle.processor.image_processor.do_image_splitting = False
        oracle.tokenizer.chat_template = oracle.processor.chat_template
    for completion in group.episodes:
        assert completion.logprobs == pytest.approx(oracle.logprobs(row, completion.ids).numpy(), abs=1e-4)


@pytest.mark.exhaustive
def test_smolvlm2_learns_the_order_of_frames(tmp_path):
    """Both colours are in every clip, so a model that ignores the order gets half at best."""
    rng = random.Random(0)

    def circle(color):
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).circle((rng.randint(90, 166), rng.randint(90, 166)), rng.randint(50, 80), color)
        return image

    def clip():
        colors = rng.sample(demo.COLORS, 2)
        question = "<video>What color is the circle at the end? Answer with one word."
        return {"problem": question, "videos": [list(map(circle, colors))], "answer": colors[1]}

    def picture():
        color = rng.choice(demo.COLORS)
        return {
            "problem": "<image>What color is the circle? Answer with one word.",
            "images": [circle(color)],
            "answer": color,
        }

    held_out = [clip() for _ in range(64)]
    backwards = [{**row, "videos": [row["videos"][0][::-1]]} for row in held_out]
    run = tapetum.train(
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        {
            "train": [picture() if n % 8 == 0 else clip() for n in range(96)],
            "eval": {"clips": held_out, "backwards": backwards},
        },
        config=demo.write_task(tmp_path / "task"),
        output=tmp_path / "run",
        steps=60,
    )
    before, after = run.evaluations
    gap = max(line["logprob_gap"] for line in run.metrics)
    print(before, after, gap)
    assert gap < 1e-3 and after["clips/reward"] >= before["clips/reward"] + 0.2 and after["backwards/reward"] < 0.3


@pytest.mark.exhaustive
def test_the_manuals_walk_through(tmp_path):
    section = (ROOT / "docs/supervised.md").read_text().partition("## A walk through")[2]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.S))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)
    alone, grpo, distilled = (
        [line["reward"] for line in read_lines(tmp_path / f"runs/{name}/eval.jsonl")]
        for name in ("alone", "grpo", "distilled")
    )
    sampled = "".join(
        c["text"]
        for file in tmp_path.glob("runs/alone/rollouts/*.jsonl")
        for g in read_lines(file)
        for c in g["completions"]
    )
    assert "reward" not in read_lines(tmp_path / "runs/distilled/metrics.jsonl")[0]
    assert alone == [0, 0] and "<answer>" not in sampled
    assert grpo[1] >= grpo[0] + 0.15 > 0.5 and distilled[1] >= distilled[0] + 0.25


@pytest.mark.exhaustive
def test_the_demo_learns_in_four_bits(tmp_path):
    run = tapetum.train(
        config=demo.write_task(tmp_path / "task"), output=tmp_path / "run", **{"model.quantize": "int4"}
    )
    before, after = run.evaluations
    print(before, after)
    assert after["reward"] >= before["reward"] + 0.3


@pytest.mark.exhaustive
def test_the_manuals_way_from_pdfs_to_a_served_model(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/using.md").read_text(), re.S))
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PORT": str(free_port("127.0.0.1"))}
    subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env={**os.environ, **variables}, check=True)
    before, after = read_lines(tmp_path / "runs/invoices/eval.jsonl")
    print(f"json_fields: {before['reward']:.3f} before, {after['reward']:.3f} after")
    answers = read_lines(tmp_path / "answers.jsonl")
    assert after["reward"] > before["reward"] + 0.5 and [line["file"] for line in answers] == [
        f"{n}.pdf" for n in range(4)
    ]
    assert json.loads(answers[0]["response"]) == read_lines(tmp_path / "new.jsonl")[0]["answer"]
    assert (
        json.loads((tmp_path / "reply.json").read_text())["choices"][0]["message"]["content"] == answers[0]["response"]
    )
