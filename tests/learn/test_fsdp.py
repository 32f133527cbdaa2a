"""Every layout gives one process's log-probabilities, gradients and weights, from a checkpoint of one process."""

from itertools import combinations

import pytest
from ranks import assert_matches_one_process
from support import exhaustive, mixed_rows, quick_train

from tapetum.learn.backends import fsdp

KINDS = ("data", "tensor", "context", "expert", "pipeline")
QUICK = [("qwen3_vl_moe", ("tensor", "expert")), ("qwen3_5_moe", ("context", "pipeline")), ("qwen3_5_moe", ("data",))]
LORA = {"model.lora.rank": 4}
TOWER = {"model.train_vision": True}
slow = pytest.mark.slow
rare = [slow, pytest.mark.exhaustive]


def case(family, kinds):
    marks = [] if (family, kinds) in QUICK else [slow]
    if marks and (family == "qwen3_vl_moe" or len(kinds) == 1):  # the other family's pairs cover these
        marks.append(pytest.mark.exhaustive)
    return pytest.param(family, kinds, marks=marks, id="-".join([family, *kinds]))


@pytest.mark.parametrize(
    ("family", "kinds"),
    [case(f, kinds) for f in ("qwen3_vl_moe", "qwen3_5_moe") for n in (1, 2) for kinds in combinations(KINDS, n)],
)
def test_each_kind_and_each_pair(checkpoint, tmp_path, family, kinds):
    layout = {kind: 2 for kind in kinds if kind != "data"}
    assert_matches_one_process(checkpoint(family), 2 ** len(kinds), layout, tmp_path)


@pytest.mark.parametrize(
    ("family", "size", "layout", "settings"),
    [
        pytest.param("qwen3_vl", 3, {"pipeline": 3}, TOWER, marks=slow),  # uneven, tied, DeepStack past the first stage
        ("qwen3_vl", 2, {"tensor": 2}, {}),  # a dense last layer, whose ranks score unequal numbers of tokens
        pytest.param("qwen3_vl_moe", 4, {"pipeline": 4}, TOWER, marks=rare),
        pytest.param("qwen3_5_moe", 4, {"tensor": 4}, {}, marks=rare),  # more ranks than key heads
        pytest.param("qwen3_5", 4, {"context": 4}, TOWER, marks=rare),
        pytest.param("qwen2_5_vl", 4, {"tensor": 4}, TOWER, marks=slow),  # with biases
        pytest.param("qwen3_5_moe", 3, {}, TOWER, marks=slow),  # uneven shards, and ranks without images
        pytest.param("qwen3_vl_moe", 4, {"expert": 4}, {"optim.tokens_per_microbatch": 4096}, marks=rare),
        pytest.param("qwen3_5_moe", 4, {"tensor": 4, "expert": 2}, {**LORA, "algorithm.kl": 0.1}, marks=slow),
        pytest.param(
            "qwen3_vl_moe", 4, {"context": 2, "pipeline": 2}, {**LORA, **TOWER, "algorithm.kl": 0.1}, marks=slow
        ),
        pytest.param("qwen3_vl", 4, {"pipeline": 2}, {"algorithm.kl": 0.1, "algorithm.loss": "gspo"}, marks=slow),
        pytest.param(
            "qwen3_5_moe", 4, {"tensor": 2, "expert": 4}, {"optim.activation_checkpointing": True}, marks=rare
        ),
        pytest.param("qwen3_vl", 2, {"context": 2}, {"algorithm.updates": 2, "optim.offload": True}, marks=slow),
    ],
    ids=str,
)
def test_edges(checkpoint, tmp_path, family, size, layout, settings):
    assert_matches_one_process(checkpoint(family), size, layout, tmp_path, **settings)


@slow
def test_episodes_of_several_turns(checkpoint, tmp_path):
    assert_matches_one_process(checkpoint("qwen3_5_moe"), 2, {"tensor": 2, "expert": 2}, tmp_path, turns=True, **TOWER)


def with_room_to_spare():
    fsdp.keeps_gathered = lambda *_: True


@pytest.mark.parametrize(
    "layout", [pytest.param({"pipeline": 2}, marks=slow), pytest.param({"expert": 2}, marks=slow)], ids=str
)
def test_weights_that_stay_gathered_through_a_step(checkpoint, tmp_path, layout):
    assert_matches_one_process(checkpoint("qwen3_vl_moe"), 4, layout, tmp_path, with_room_to_spare, **TOWER)


@pytest.mark.parametrize("layout", [{}, exhaustive({"tensor": 2}), exhaustive({"pipeline": 2})], ids=str)
@pytest.mark.parametrize("objective", ["supervised", "distillation"])
@slow
def test_other_objectives_on_two_ranks(checkpoint, tmp_path, objective, layout):
    taught = {"teacher.path": checkpoint("qwen2_5_vl"), "algorithm.entropy": 0.1}
    settings = {"method": "sft"} if objective == "supervised" else taught
    assert_matches_one_process(checkpoint("qwen3_5_moe"), 2, layout, tmp_path, **settings, **TOWER)


@slow
def test_an_adapter_is_the_kl_reference_on_two_ranks(checkpoint, tmp_path):
    start = quick_train(
        checkpoint(), mixed_rows(), tmp_path / "start", **LORA, **{"model.lora.targets": "v_proj,up_proj"}
    )
    settings = {"model.lora.path": start.path / "adapter", "algorithm.kl": 0.1}
    assert_matches_one_process(checkpoint(), 2, {"tensor": 2}, tmp_path / "ranks", **settings)
