"""The real models' configs, tensor names and chat templates, and real problems."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from oracle import Oracle
from support import OUTSIDE_DATA, assemble, build_problems, mixed_rows

from tapetum.cli import main
from tapetum.model.architecture.spec import read_spec
from tapetum.model.flops import layer_weights
from tapetum.model.native.decoder import Model

PUBLISHED = OUTSIDE_DATA / "published"
outside = pytest.mark.skipif(not OUTSIDE_DATA.exists(), reason="set TAPETUM_TEST_DATA")


def build(folder):
    spec = read_spec(folder)
    with torch.device("meta"):
        return Model(spec, torch.bfloat16, spec.config.tie_word_embeddings)


@outside
@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in PUBLISHED.glob("*/config.json")), ids=lambda p: p.name
)
def test_configs_build_at_their_named_size(folder):
    model = build(folder)
    billions, *active = map(float, re.findall(r"([\d.]+)B", folder.name))
    assert 0.95 < sum(weight.numel() for weight in model.parameters()) / 1e9 / billions < 1.3
    if active:
        assert 0.85 < (layer_weights(model.spec) + model.head.weight.numel()) / 1e9 / active[0] < 1.15


@outside
@pytest.mark.parametrize("names", sorted(PUBLISHED.glob("*/tensor_names.txt")), ids=lambda p: p.parent.name)
def test_tensor_names(names):
    # Qwen3.6's config is not in the set, and its architecture is Qwen3.5's.
    model = build(PUBLISHED / names.parent.name.replace("3.6", "3.5"))
    ours = {re.sub(r"(layers|blocks|list)\.\d+", r"\1.N", name) for name in model.name_table()}
    assert ours == {name for name in names.read_text().split() if not name.startswith("mtp.")}


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen2_vl", "qwen2_5_vl"),
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_think"),
        ("qwen3_5", "qwen3_5_nothink"),
        ("qwen3_5_moe", "qwen3_6"),
        ("qwen3", "qwen3"),
    ],
)
def test_prompts_equal_the_processors_under_real_templates(checkpoint, tmp_path, family, template):
    folder = shutil.copytree(checkpoint(family), tmp_path / "m")
    shutil.copy(
        Path(find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja", folder / "chat_template.jinja"
    )
    oracle, rows, texts = Oracle(folder), mixed_rows(family), set()
    for switch in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        for row, problem in zip(
            rows, build_problems(assemble(folder, rows, **{"model.template_kwargs": switch})), strict=True
        ):
            assert problem.prompt.ids.tolist() == oracle.inputs(row, **switch)["input_ids"][0].tolist()
        texts.add(problem.text)
    assert len(texts) == (1 if "vl" in family else 2)


@outside
def test_score_agrees_with_mathvisions_own_verdicts(capsys):
    assert main(["score", str(OUTSIDE_DATA / "mathvision/graded.jsonl"), "reward=math"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 200 and sum(line["reward"] == line["correct"] for line in lines) == 200
