"""The fast path in bf16. `test_exactness.py` and `test_kernels.py` also run on the GPU when there is one."""

import asyncio
from unittest import mock

import numpy as np
import pytest
import torch
from episodes import assert_turns_match_transformers
from oracle import Oracle
from ranks import follow_the_single_learner, on_ranks
from support import assemble, mixed_rows, noise, quick_train, relative_error, sample, samples_of, score_batch

import tapetum
from tapetum.config.schema import OptimConfig
from tapetum.learn.optimizer import Optimizer
from tapetum.learn.packing import MicroBatch
from tapetum.memory.cache import page_bytes
from tapetum.model.vision.towers import GridTower
from tapetum.rollout.native.runner import Runner
from tapetum.rollout.vllm.nccl import Communicator
from tapetum.rollout.vllm.server import Fault
from tapetum.utils.network import local_only
from tools.make_checkpoint import FAMILIES, make

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def families(*names):
    """One process tunes fla's kernels for all the tests that need them."""
    return [pytest.param(n, marks=[pytest.mark.xdist_group("fla")] * n.startswith("qwen3_5")) for n in names]


def vowels(completions, **_):
    return [sum(letter in "aeiouAEIOU" for letter in text) / 24 + len(set(text)) / 1000 for text in completions]


@pytest.mark.parametrize("family", families(*FAMILIES))
@pytest.mark.parametrize("rank", [0, 8])
def test_steps_agree_with_the_sampler(checkpoint, tmp_path, family, rank):
    run = tapetum.train(
        {"path": checkpoint(family, exaggerate=False), "lora": {"rank": rank}},
        mixed_rows(family),
        vowels,
        output=tmp_path,
        steps=3,
        rollout={"prompts": 4, "group": 6, "max_new_tokens": 80},
        optim={"lr": 1e-3},
        scoring={"workers": 1},
    )
    gaps = [line["logprob_gap"] for line in run.metrics]
    print(f"{family} rank {rank}: logprob_gap {max(gaps):.4f}, rerouted {run.metrics[-1].get('rerouted')}")
    assert max(gaps) < 0.03 and all(line["grad_norm"] > 0 for line in run.metrics)


@pytest.mark.parametrize(
    "keys",
    [{"rollout.max_staleness": 2}, {"rollout.device": "cpu"}, {"rollout.device": "cpu", "rollout.max_staleness": 1}],
    ids=str,
)
def test_sampling_ahead_and_on_another_device(checkpoint, tmp_path, keys):
    keys = {"steps": 6, "model.dtype": "bfloat16", "model.train_vision": True, "rollout.max_new_tokens": 24, **keys}
    run = quick_train(checkpoint(exaggerate=False), mixed_rows(), tmp_path, **keys)
    lag = max(line["staleness"] for line in run.metrics)
    assert lag in (range(1, keys["rollout.max_staleness"] + 1) if "rollout.max_staleness" in keys else [0])
    gaps = [line["logprob_gap"] for line in run.metrics]
    assert 0 < max(gaps) < 0.03, gaps
    assert all(line["grad_norm"] > 0 for line in run.metrics)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((family, {}) for family in ("smolvlm", "internvl", "llava_onevision", "gemma3", "gemma4", "glm4v")),
        ("qwen3_vl", {"model.implementation": "transformers"}),
        ("qwen3_vl", {"algorithm.entropy": 0.01}),
        ("qwen3_vl", {"rollout.precision": "fp8"}),
        ("qwen2_5_vl", {"rollout.precision": "fp8", "model.lora.rank": 8}),
        pytest.param("qwen3_5", {"rollout.precision": "fp8"}, marks=pytest.mark.xdist_group("fla")),
    ],
    ids=str,
)
def test_other_families_and_settings_in_bf16(checkpoint, tmp_path, family, keys):
    if "rollout.precision" in keys and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    keys = {"steps": 3, "model.dtype": "bfloat16", "rollout.max_new_tokens": 80, **keys}
    run = quick_train(checkpoint(family, exaggerate=False), mixed_rows(video=False), tmp_path, **keys)
    assert all(line["logprob_gap"] < 0.03 and line["grad_norm"] > 0 for line in run.metrics)


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_offloaded_moments_give_the_same_update(name):
    states = []
    for offload in (False, True):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(300, 200, device="cuda").bfloat16())
        optimizer = Optimizer({"weight": weight}, OptimConfig(name=name, offload=offload))
        for _ in range(3):
            weight.grad.normal_()
            optimizer.step(1e-2)
        assert all(tensor.is_cuda != offload for key, tensor in optimizer.state() if "exp_avg" in key)
        states.append({"weight": weight.cpu(), **{key: tensor.cpu() for key, tensor in optimizer.state()}})
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_the_calls_into_nccl_with_a_group_of_one(monkeypatch):
    """All of the sender that one GPU can run. NCCL refuses a second rank on the same GPU."""
    for name, value in local_only().items():
        monkeypatch.setenv(name, value)
    group = Communicator(torch.device("cuda", 0))
    group.join(1)
    tensors = [torch.randn(5, 7, device="cuda"), torch.randn(1001, device="cuda").bfloat16()]
    before = [tensor.clone() for tensor in tensors]
    group.broadcast(tensors)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    assert len(group.unique_id) == 128 and any(group.unique_id)
    group.abort()
    with pytest.raises(Fault, match="NCCL"):
        group.broadcast(tensors)


@pytest.mark.parametrize("family", families("qwen3_vl_moe", "qwen3_5"))
@pytest.mark.parametrize("backend", ["torch", "megatron"])
def test_one_nccl_rank_in_bf16(checkpoint, tmp_path, family, backend):
    if backend == "megatron":
        pytest.importorskip("megatron")
    keys = {"model.dtype": "bfloat16", "model.train_vision": True, "parallel.backend": backend}
    on_ranks(1, follow_the_single_learner, checkpoint(family, exaggerate=False), keys, tmp_path, device="cuda")


@pytest.mark.parametrize(
    ("family", "dtype", "kind"),
    [
        *(("qwen3_vl_moe", "bfloat16", kind) for kind in ("tensor", "context", "expert")),
        ("qwen3_5", "float32", "context"),
    ],
)
def test_two_ranks_that_share_the_gpu_over_gloo(checkpoint, tmp_path, family, dtype, kind):
    """So that the GPU's kernels meet the shapes and strides that these layouts give them."""
    keys = {"model.dtype": dtype, "device": "cuda", f"parallel.{kind}": 2}
    on_ranks(2, follow_the_single_learner, checkpoint(family, exaggerate=False), keys, tmp_path)


def test_reward_rises_so_the_graphs_see_new_weights(checkpoint, tmp_path):
    settings = {"rollout": {"prompts": 4, "group": 16, "max_new_tokens": 24}, "optim": {"lr": 3e-3}}
    run = tapetum.train(checkpoint(exaggerate=False), mixed_rows(), vowels, output=tmp_path, steps=40, **settings)
    first, last = run.metrics[0]["reward"], run.metrics[-1]["reward"]
    print(f"reward {first:.3f} -> {last:.3f}, largest gap {max(line['logprob_gap'] for line in run.metrics):.4f}")
    assert last > first + 0.4
    assert max(line["logprob_gap"] for line in run.metrics) < 0.03


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"))
def test_gradients_follow_float32_transformers(checkpoint, family, recompute):
    folder, rows = checkpoint(family, exaggerate=False), mixed_rows(family)
    keys = {"model.dtype": "bfloat16", "model.train_vision": True, "optim.activation_checkpointing": recompute}
    parts = assemble(folder, rows, **keys)
    model = parts.model()
    learner, engine = parts.learner_and_engine(model)
    groups = sample(parts, engine, limits=(1, 90, 2, 40))
    assert engine.runner.decoder.graphed
    learner.accumulate(groups, learner.micro_batches(groups))
    oracle = Oracle(folder, "cuda")
    expected = oracle.backward(rows, groups)
    assert np.concatenate([abs(c.logprobs - right.numpy()) for c, right in expected.items()]).mean() < 0.03
    pairs = {name: (ours.flatten(), theirs.flatten()) for name, ours, theirs in oracle.gradient_pairs(model)}
    errors = {name: relative_error(*pair) for name, pair in pairs.items()}
    whole = relative_error(*(torch.cat(side) for side in zip(*pairs.values(), strict=True)))
    worst = max(errors, key=errors.get)
    print(f"{family}, {recompute=}: gradient error {whole:.4f}, worst {errors[worst]:.4f} in {worst}")
    assert whole < 0.05
    # Only the router and the experts feel the few tokens that float32 routes otherwise.
    assert all(
        error < (0.3 if "experts" in name or "mlp.gate." in name else 0.1 if model.spec.experts else 0.05)
        for name, error in errors.items()
    )


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("rows", [3, 100])
@torch.no_grad()
def test_the_skinny_decode_kernels_follow_float32_transformers(tmp_path, monkeypatch, rows, temperature):
    """Only a model this wide reaches the kernels that a real one decodes with."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("they are used on Hopper")
    from tapetum.kernels.fused import head_draw, skinny

    spies = {
        name: mock.Mock(wraps=getattr(module, name)) for module, name in ((skinny, "product"), (head_draw, "draw"))
    }
    monkeypatch.setattr(skinny, "product", spies["product"])
    monkeypatch.setattr(head_draw, "draw", spies["draw"])
    folder, problems = make("qwen3_vl", tmp_path, "wide"), mixed_rows()[1:2]
    parts = assemble(folder, problems, **{"model.dtype": "bfloat16", "rollout.temperature": temperature})
    engine = parts.engine(parts.model())
    engine.stops = frozenset()
    (group,) = sample(parts, engine, limits=(80,) * rows)
    assert {call.args[2] for call in spies["product"].call_args_list} == {"whole", "gated", "parts"}
    assert spies["draw"].called and engine.runner.decoder.graphed
    oracle = Oracle(folder, "cuda")
    expected = np.stack([oracle.logprobs(problems[0], e.ids, temperature).cpu().numpy() for e in group.episodes])
    gaps = abs(np.stack([episode.logprobs for episode in group.episodes]) - expected)
    print(f"mean gap {gaps.mean():.4f}, largest {gaps.max():.4f}; log-probabilities spread by {expected.std():.2f}")
    assert gaps.mean() < 0.015 and gaps.max() < 0.1 and expected.std() > 0.3


def test_lora_in_transformers_layers_decodes_as_it_trains(tmp_path, monkeypatch):
    """Through the skinny kernel, which only a model this wide reaches."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("it is used on Hopper")
    from tapetum.kernels.fused import skinny

    monkeypatch.setattr(skinny, "product", spy := mock.Mock(wraps=skinny.product))
    keys = {"model.implementation": "transformers", "model.dtype": "bfloat16", "model.lora.rank": 8, "optim.lr": 3e-3}
    folder = make("qwen3_vl", tmp_path / "model", "wide")
    run = quick_train(folder, mixed_rows(video=False), tmp_path / "run", steps=4, **keys, **{"algorithm.kl": 1e-3})
    print([(line["logprob_gap"], line["kl"]) for line in run.metrics])
    assert {call.args[2] for call in spy.call_args_list} == {"whole", "lora"}
    assert all(line["logprob_gap"] < 0.03 for line in run.metrics)
    assert run.metrics[-1]["kl"] > 0.005  # which is what a gap of 0.1 to the base would give


@pytest.mark.parametrize("family", families("qwen3_vl", "qwen3_vl_moe", "qwen3_5"))
def test_extended_sequences_in_bf16(checkpoint, family):
    parts = assemble(checkpoint(family, exaggerate=False), mixed_rows(), **{"model.dtype": "bfloat16"})
    assert_turns_match_transformers(parts, parts.engine(parts.model()), bound=0.05, limits=(3, 70, 20))


def test_a_turn_that_ends_between_two_decisions_leaves_its_whole_state(checkpoint):
    """In float32 and with slow decay, where one write that is lost or repeated would show."""
    parts = assemble(checkpoint("qwen3_5"), mixed_rows())
    engine = parts.engine(parts.model())
    assert_turns_match_transformers(parts, engine, limits=(70, 21, 3), turns=(2, 3, 3))
    assert engine.runner.decoder.graphed and not any(pending.any() for pending in engine.runner.cache.pending)


def test_distillation_in_bf16(checkpoint, tmp_path):
    folder, teacher, rows = checkpoint(exaggerate=False), checkpoint("qwen2_5_vl"), mixed_rows()
    keys = {"model.dtype": "bfloat16", "teacher.path": teacher}
    parts = assemble(folder, rows, **keys)
    learner, engine = parts.learner_and_engine(parts.model())
    oracle = Oracle(teacher, "cuda")
    for group in sample(parts, engine, limits=(40, 9, 70)):
        learner.minibatch([group])
        expected = torch.cat([oracle.logprobs(rows[group.problem.row], e.ids).detach() for e in group.episodes])
        scored = np.concatenate([episode.teacher_logprobs for episode in group.episodes])
        assert abs(scored - expected.cpu().numpy()).mean() < 0.03
    run = quick_train(folder, rows, tmp_path, None, **keys, steps=20, **{"rollout.max_new_tokens": 40})
    distances = [line["teacher_kl"] for line in run.metrics]
    print(f"teacher_kl {np.round(distances, 2)}")
    assert np.mean(distances[-3:]) < np.mean(distances[:3])
    assert max(line["logprob_gap"] for line in run.metrics) < 0.03


@pytest.mark.parametrize("family", families("qwen3_vl", "qwen3_5"))
@torch.no_grad()
def test_packed_equals_unpacked_in_every_slot(checkpoint, family):
    """With the exaggerated weights, whose slow decay would show a leaked state."""
    rows = [{"problem": f"<image>Row {n}?", "images": [noise(n, (128, 96))]} for n in range(8)]
    parts = assemble(checkpoint(family), rows, **{"model.dtype": "bfloat16"})
    model = parts.model()
    groups = sample(parts, parts.engine(model, 2**28), limits=(70, 100, 85, 64))
    packed_groups = [samples_of([group]) for group in groups]
    by_slot = []
    alone = [
        torch.cat([score_batch(model, MicroBatch([[one]]), 1.0).logprobs for one in siblings])
        for siblings in packed_groups
    ]
    for turn in range(8):  # every tree takes every slot, so that the slots differ in nothing else
        order = np.roll(range(8), turn)
        packed = score_batch(model, MicroBatch([packed_groups[n] for n in order]), 1.0).logprobs
        parts = packed.split([len(alone[n]) for n in order])
        by_slot.append([(part - alone[n]).abs().mean().item() for part, n in zip(parts, order, strict=True)])
    errors = np.mean(by_slot, 0)
    print(f"{family}: packed against unpacked, by slot: {np.round(errors, 4)}")
    assert errors.max() < 0.03
    assert errors[1:].max() <= errors[0] * 1.1 + 1e-6


@pytest.mark.parametrize(("staleness", "encoded"), [(0, 16), (2, 12)])
def test_images_are_encoded_once_and_the_next_steps_early(checkpoint, tmp_path, monkeypatch, staleness, encoded):
    monkeypatch.setattr("tapetum.memory.plan._SMALL_SPARE", 0)  # whatever else is on the GPU
    calls, forward = [], GridTower.forward
    monkeypatch.setattr(GridTower, "forward", lambda *given: calls.append(len(given[1])) or forward(*given))
    decode = Runner.decode

    async def slowly(*given):  # so that the next rows are built meanwhile, as they are for a real model
        await asyncio.sleep(0.3)
        await decode(*given)

    monkeypatch.setattr(Runner, "decode", slowly)
    rows = [{"problem": f"<image>Row {n}?", "images": [noise(n)], "answer": "1"} for n in range(16)]
    keys = {"steps": 3, "model.dtype": "bfloat16", "rollout.prompts": 4, "algorithm.updates": 2}
    run = quick_train(checkpoint(exaggerate=False), rows, tmp_path, **keys, **{"rollout.max_staleness": staleness})
    # The checks of a lagging sampler and of the last weights each read an earlier step's image again.
    assert encoded <= sum(calls) <= encoded + staleness + 1
    assert max(line["logprob_gap"] for line in run.metrics) < 0.03


def test_graphs_with_too_little_cache(checkpoint):
    parts = assemble(checkpoint(), mixed_rows())
    model = parts.model()
    engine = parts.engine(model, 24 * page_bytes(model.spec, model.dtype))
    engine.stops = frozenset()
    groups = sample(parts, engine, limits=(600, 500, 30, 450))
    assert engine.scheduler.preemptions
    with torch.no_grad():
        for group in groups:
            scored = score_batch(model, MicroBatch([samples_of([group])]), 1.0)
            assert (
                np.abs(scored.logprobs.cpu().numpy() - np.concatenate([c.logprobs for c in group.episodes])).max()
                < 1e-4
            )
