"""The Megatron learner against the PyTorch learner: on gloo ranks with stand-ins for CUDA, and unpatched on a GPU."""

import importlib.util
import sys
from functools import partial

import pytest
import torch
from ranks import assert_matches_one_process, follow_the_single_learner, on_ranks
from support import ROOT, exhaustive, final_weights, mixed_rows, quick_train

import tapetum

GPU = torch.cuda.is_available()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
]
TOWER = {"model.train_vision": True}


def stand_in_for_cuda():
    sys.path.append(str(ROOT / "tests/helpers/megatron_side"))
    importlib.import_module("cuda_stand_ins")


@pytest.mark.parametrize(
    ("family", "size", "layout", "settings"),
    [
        exhaustive("qwen3_vl", 2, {"tensor": 2}, TOWER),
        exhaustive("qwen3_5", 2, {"tensor": 2}, {"optim.weight_decay": 0.5}),
        exhaustive("qwen3_vl_moe", 2, {"tensor": 2}, {}),
        exhaustive("qwen3_5_moe", 2, {"expert": 2}, {}),
        exhaustive("qwen3_vl_moe", 4, {"tensor": 2, "expert": 2}, TOWER),
        ("qwen3_5_moe", 4, {"tensor": 2, "expert": 2}, {"optim.activation_checkpointing": True}),
        ("qwen3_vl:3", 4, {"pipeline": 2}, {**TOWER, "algorithm.kl": 0.1}),
        exhaustive("qwen3_vl_moe:3", 4, {"pipeline": 2, "expert": 2}, {}),
        ("qwen2_5_vl", 4, {"tensor": 2, "context": 2}, {"optim.max_grad_norm": 0.01}),
    ],
    ids=str,
)
def test_layouts_on_gloo(checkpoint, tmp_path, family, size, layout, settings):
    family, _, layers = family.partition(":")
    model = checkpoint(family, layers=int(layers or 4))
    assert_matches_one_process(model, size, {**layout, "backend": "megatron"}, tmp_path, stand_in_for_cuda, **settings)


def test_episodes_of_several_turns(checkpoint, tmp_path):
    model, layout = checkpoint("qwen3_5_moe"), {"tensor": 2, "backend": "megatron"}
    assert_matches_one_process(model, 2, layout, tmp_path, stand_in_for_cuda, turns=True, **TOWER)


@pytest.mark.parametrize(
    ("objective", "layout"),
    [exhaustive("supervised", "pipeline"), ("distillation", "tensor"), exhaustive("distillation", "pipeline")],
)
def test_other_objectives(checkpoint, tmp_path, objective, layout):
    taught = {"teacher.path": checkpoint("qwen2_5_vl"), "algorithm.entropy": 0.1}
    settings = {"method": "sft"} if objective == "supervised" else taught
    layout = {layout: 2, "backend": "megatron"}
    assert_matches_one_process(checkpoint(), 2, layout, tmp_path, stand_in_for_cuda, **settings)


def in_bf16(model, folder):
    stand_in_for_cuda()
    follow_the_single_learner(
        model, {"model.dtype": "bfloat16", "parallel.backend": "megatron", "device": "cpu"}, folder
    )


def test_bf16_beside_the_delta_nets_float32_weights(checkpoint, tmp_path):
    on_ranks(1, in_bf16, checkpoint("qwen3_5", exaggerate=False), tmp_path)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_unpatched_on_a_gpu(checkpoint, tmp_path, family):
    assert_matches_one_process(checkpoint(family), 1, {"backend": "megatron"}, tmp_path, device="cuda", **TOWER)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_run_on_a_gpu_stops_resumes_and_exports(checkpoint, tmp_path):
    def judge(completion_ids, trainer_state):
        assert trainer_state.global_step != 1 or (tmp_path / "mended").exists(), "the judge is down"
        return [ids[0] for ids in completion_ids]

    run = partial(quick_train, checkpoint("qwen3_vl_moe"), mixed_rows(), tmp_path / "run", judge, steps=3)
    with pytest.raises(tapetum.UserError, match="the judge is down"):
        run(parallel={"backend": "megatron"})
    (tmp_path / "mended").touch()
    assert [line["logprob_gap"] < 1e-4 for line in run(parallel={"backend": "megatron"}).metrics] == [True] * 3
    tapetum.export(tmp_path / "run", tmp_path / "final")
    torch.testing.assert_close(final_weights(tmp_path), final_weights(tmp_path / "run"), rtol=0, atol=0)
