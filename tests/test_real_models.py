"""Pretrained models from the hub."""

import os
import random
import subprocess
import sys

import pytest
import torch
from oracle import Oracle
from support import OUTSIDE_DATA, ROOT, assemble, sample

import tapetum
from tapetum import demo
from tapetum.run.folder import read_lines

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
