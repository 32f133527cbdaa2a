"""What is known of a layout before any weight is read: its pieces, its faults and its memory."""

import math
import re
import subprocess
import sys

import pytest
import torch
from support import OUTSIDE_DATA, ROOT, arguments, assemble, exhaustive, image_rows_file, mixed_rows, quick_train

import tapetum
from tapetum.cli import main
from tapetum.config.load import load_config
from tapetum.model.architecture.spec import read_spec
from tapetum.parallel.layout import Layout, choose_layout
from tapetum.parallel.sharding import ShardingPlan
from tapetum.trainer.devices import require_ranks
from tapetum.utils.device import Room
from tools.make_checkpoint import FAMILIES, make_without_weights

RECIPES = {
    "30b": ROOT / "recipes/geometry3k-qwen3-vl-30b-a3b-full.yaml",
    "235b": ROOT / "recipes/geometry3k-qwen3-vl-235b-a22b.yaml",
}
MEGATRON = {
    "30b": "optim.offload=false parallel.processes=16 parallel.tensor=2 parallel.pipeline=2",
    "235b": "parallel.tensor=4 parallel.pipeline=8 parallel.expert=16",
}


@pytest.mark.parametrize(
    "layout",
    [Layout(3), Layout(8, tensor=4, expert=2), Layout(12, 2, 1, 4, 3), Layout(16, 2, 2, 4, 2), Layout(7)],
    ids=str,
)
def test_the_pieces_cover_every_value_once(checkpoint, layout):
    model = assemble(checkpoint("qwen3_5_moe"), **{"model.lora.rank": 3, "model.train_vision": True}).skeleton()
    covered = {name: torch.zeros(weight.shape) for name, weight in model.named_parameters()}
    for name, box in ShardingPlan(model, layout, sharded=True).holders():
        covered[name][box.within()] += 1
    assert all(counts.eq(1).all() for counts in covered.values())


def test_layers_that_do_not_divide_evenly():
    assert [len(Layout(8, pipeline=8).layers(stage, 94)) for stage in range(8)] == [11, 12, 12, 12, 12, 12, 12, 11]
    for stages in range(1, 8):
        assert [n for stage in range(stages) for n in Layout(stages, pipeline=stages).layers(stage, 7)] == list(
            range(7)
        )


@pytest.mark.parametrize(
    ("family", "words", "reason"),
    [
        ("qwen3_vl", "parallel.tensor=2", "multiple of 2 ranks, and there are 1. Set parallel.processes"),
        ("qwen3_vl_moe", "parallel.processes=2 parallel.pipeline=2 parallel.expert=2", "multiple of 4 ranks"),
        ("qwen3_vl", "parallel.processes=3 parallel.tensor=3", "3 does not divide the 4 attention heads"),
        ("qwen3_5", "parallel.processes=8 parallel.tensor=2 parallel.context=4", "8 does not divide the 4"),
        ("qwen3_vl", "parallel.processes=2 parallel.expert=2", "this model is dense"),
        ("qwen3_vl_moe", "parallel.processes=3 parallel.expert=3", "does not divide the 4 experts"),
        ("qwen3_vl", "parallel.processes=5 parallel.pipeline=5", "more than the model's 4 layers"),
        ("qwen3_vl", "parallel.processes=2 optim.name=adafactor", "Use optim.offload=true"),
        ("qwen3_vl", "parallel.processes=2 rollout.device=cpu", "rollout.device is for one process"),
        ("qwen3_vl", "parallel.ray=local", "joins a running cluster"),
        ("qwen3_vl", "parallel.ray=auto rollout.vllm.gpus=0", "picks GPUs"),
        ("qwen3_vl", "parallel.backend=megatron model.lora.rank=4", "have no adapters. Use parallel.backend=torch"),
        ("qwen3_vl", "parallel.backend=megatron optim.offload=true", "cannot do optim.offload"),
        ("qwen3_vl", "parallel.backend=megatron optim.name=adafactor", "cannot do optim.name"),
        ("qwen3_5", "parallel.backend=megatron parallel.processes=4 parallel.tensor=4", "cannot replicate heads"),
    ],
)
@pytest.mark.parametrize("command", ["check", "train"])
def test_a_layout_that_cannot_work_is_refused_without_weights(tmp_path, capsys, command, family, words, reason):
    model = make_without_weights(family, tmp_path, "tiny")
    assert main([command, *arguments(model, image_rows_file(tmp_path), tmp_path / "run"), *words.split()]) == 2
    assert reason in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_estimate_counts_what_one_process_allocates(checkpoint, family):
    parts = assemble(checkpoint(family), **{"model.dtype": "bfloat16"})
    learner, _ = parts.learner_and_engine(parts.model())
    held = [
        *learner.model.parameters(),
        learner.backend.optimizer.grads,
        *dict(learner.backend.optimizer.state()).values(),
    ]
    assert sum(parts.memory.resident.values()) == pytest.approx(sum(x.nbytes for x in held), rel=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_megatron_without_a_gpu_is_refused(checkpoint, tmp_path):
    with pytest.raises(tapetum.UserError, match=r"megatron needs (a CUDA GPU|Python 3.12)"):
        quick_train(checkpoint(), mixed_rows(), tmp_path, **{"parallel.backend": "megatron"})


def test_too_few_gpus_and_a_replica_that_does_not_fit(checkpoint, monkeypatch):
    parts = assemble(checkpoint(), **{"parallel.processes": 2})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(Room, "of", lambda _: Room.of_gpu(8 * 10**6))
    with pytest.raises(tapetum.UserError, match="4 ranks need a GPU each, and there are 2"):
        require_ranks(parts.config, torch.device("cuda"), parts.memory, 4)
    with pytest.raises(tapetum.UserError, match=r"whole copy of the model.*Set rollout.engine=vllm"):
        require_ranks(parts.config, torch.device("cuda"), parts.memory, 2)


@pytest.fixture(scope="module", params=RECIPES)
def large(request, tmp_path_factory):
    return request.param, make_without_weights("qwen3_vl_moe", tmp_path_factory.mktemp("large"), request.param)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "megatron"])
def test_check_accepts_the_large_recipes(large, tmp_path, capsys, backend):
    size, model = large
    layout = ["parallel.backend=megatron", *MEGATRON[size].split()] if backend == "megatron" else []
    rows = image_rows_file(tmp_path)
    assert (
        main(["check", str(RECIPES[size]), f"model.path={model}", f"data.train={rows}", "data.eval=null", *layout]) == 0
    )
    shown = capsys.readouterr().out
    assert 20 < float(re.search(r"ranks.*about ([\d.]+) GiB", shown)[1]) < 74 and "does not fit" not in shown


@pytest.mark.slow
def test_the_large_shapes_are_the_published_ones(large):
    (folder,) = [*OUTSIDE_DATA.glob(f"published/Qwen3-VL-{large[0].upper()}-*-Instruct")] or [pytest.skip("no data")]
    ours, theirs = (vars(read_spec(path)) | {"config": None} for path in (large[1], folder))
    assert ours == theirs and choose_layout(load_config(RECIPES[large[0]]), read_spec(folder), None).expert == 8


@pytest.mark.slow
@pytest.mark.parametrize(("size", "gib"), [("30b", 49.3), exhaustive("235b", 55.5)])
def test_a_step_of_the_large_recipes_on_fake_tensors(size, gib):
    command = [sys.executable, "-m", "tools.fake_step", size, RECIPES[size]]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr[-3000:]
    assert math.isclose(float(re.search(r"fake tensors\D*([\d.]+) GiB", shown.stdout)[1]), gib, rel_tol=0.05)
