"""Sampling in FP8. Without a GPU, the same rounding is simulated in float32."""

import shutil

import numpy as np
import pytest
import torch
from episodes import assert_turns_match_transformers
from safetensors.torch import load_file, save_file
from support import assemble, mixed_rows, quick_train, sample

import tapetum
from tapetum.kernels import fp8
from tapetum.model.native.fp8 import Fp8Linear
from tapetum.model.native.layers import Linear
from tapetum.trainer import devices

FP8 = {"rollout.precision": "fp8"}
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setattr("tapetum.trainer.build.require_fp8", lambda device: None)


def gap_of(folder, family, **keys):
    parts = assemble(folder, mixed_rows(family), **FP8, **keys)
    learner, engine = parts.learner_and_engine(parts.model())
    return learner.gap(sample(parts, engine, limits=(12, 9, 2, 20))), engine


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen2_5_vl"])
def test_the_gap_is_that_of_rounding(checkpoint, simulated, family):
    gap, engine = gap_of(checkpoint(family, exaggerate=False), family)
    print(f"{family}: {gap:.4f}")
    assert 1e-3 < gap < 0.05
    assert (engine.runner.cache.kv[0].data.dtype == torch.float8_e4m3fn) == (family != "qwen2_5_vl")
    assert sum(part.nbytes for layer in engine.runner.cache.kv for part in layer if part is not None) == (
        (engine.scheduler.pages + 1) * engine.scheduler.limits.page_bytes
    )


def test_sparing_the_first_layer_narrows_the_gap(checkpoint, simulated, monkeypatch):
    def gap():
        parts = assemble(checkpoint(), mixed_rows()[:2], **FP8)
        learner, engine = parts.learner_and_engine(parts.model())
        return learner.gap(sample(parts, engine, limits=(40,) * 8))

    spared = gap()
    monkeypatch.setattr(
        "tapetum.model.native.fp8._projections",
        lambda model: [module for module in model.layers.modules() if isinstance(module, Linear)],
    )
    assert spared < 0.85 * gap()


def edited(folder, target, change):
    tensors = load_file(shutil.copytree(folder, target) / "model.safetensors")
    for name, tensor in tensors.items():
        change(name, tensor)
    save_file(tensors, target / "model.safetensors")
    return target


def test_keys_with_outliers_keep_their_precision(checkpoint, simulated, tmp_path):
    def raise_biases(name, tensor):
        if name.endswith("k_proj.bias"):
            tensor[15::16] = 400  # the slowest to turn, as in the published models

    folder = edited(checkpoint("qwen2_5_vl", exaggerate=False), tmp_path / "m", raise_biases)
    assert gap_of(folder, "qwen2_5_vl")[0] < 0.05


def test_rows_of_zeros_and_values_far_out_of_range(checkpoint, simulated, tmp_path):
    def change(name, tensor):
        if "layers.0.mlp.down_proj" in name or "in_proj_z" in name:
            tensor[:32] = 0
        for part, factor in (("self_attn.v_proj", 1e4), ("self_attn.o_proj", 1e-4)):
            tensor.mul_(factor if part in name else 1)

    assert gap_of(edited(checkpoint("qwen3_5", exaggerate=False), tmp_path / "m", change), "qwen3_5")[0] < 0.05


def test_turns_read_the_eight_bit_cache(checkpoint, simulated):
    parts = assemble(checkpoint(exaggerate=False), mixed_rows(), **FP8)
    assert_turns_match_transformers(parts, parts.engine(parts.model()), bound=0.1)


@pytest.mark.parametrize("rank", [0, 8])
def test_a_refresh_rescales_in_place(checkpoint, simulated, rank):
    parts = assemble(checkpoint(exaggerate=False), mixed_rows(), **FP8, **{"model.lora.rank": rank})
    learner, engine = parts.learner_and_engine(parts.model())
    copies = [module for module in engine.runner.fp8_model.modules() if isinstance(module, Fp8Linear)]
    places = [(copy.codes.data_ptr(), copy.scales.data_ptr()) for copy in copies]
    learner.update(sample(parts, engine), 2e-2)
    stale = learner.gap(sample(parts, engine, limits=(20,) * 4))
    engine.refresh(learner.version)
    assert learner.gap(sample(parts, engine, limits=(20,) * 4)) < stale / 4
    assert places == [(copy.codes.data_ptr(), copy.scales.data_ptr()) for copy in copies] and len(copies) == 12


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_tiny_model_learns(checkpoint, simulated, tmp_path, staleness):
    def vowels(completions):
        return [sum(letter in "aeiouAEIOU" for letter in text) / 8 for text in completions]

    keys = {"steps": 20, "rollout.group": 16, "rollout.max_new_tokens": 8, "optim.lr": 3e-3, **FP8}
    keys["rollout.max_staleness"] = staleness
    run = quick_train(checkpoint(exaggerate=False), mixed_rows()[:2], tmp_path, vowels, **keys)
    rewards, gaps = ([line[name] for line in run.metrics] for name in ("reward", "logprob_gap"))
    print(f"reward {rewards[0]:.2f} -> {rewards[-1]:.2f}, largest gap {max(gaps):.3f}")
    assert np.mean(rewards[-3:]) > rewards[0] + 0.4 and max(gaps) < 0.1


def test_a_large_gap_stops_the_run_and_saves_it(checkpoint, simulated, tmp_path, monkeypatch):
    with monkeypatch.context() as faulty:
        faulty.setattr(fp8, "linear", lambda x, *weight: -fp8.eager_linear(x, *weight))
        with pytest.raises(tapetum.UserError, match=r"differs from the trainer by .* rollout\.precision=null"):
            quick_train(checkpoint(), mixed_rows(), tmp_path, **FP8)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]
    assert quick_train(checkpoint(), mixed_rows(), tmp_path).metrics[-1]["logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout.engine": "vllm"}, "needs the native engine"),
        ({"model.implementation": "transformers"}, "needs the native path"),
        ({"model.quantize": "int4"}, "four-bit weights"),
        ({"algorithm.importance_cap": None}, "needs a correction"),
    ],
)
def test_what_it_cannot_serve_is_refused(checkpoint, simulated, keys, message):
    with pytest.raises(tapetum.UserError, match=f"rollout.precision .*{message}"):
        assemble(checkpoint(), **FP8, **keys)


def test_hardware_without_fp8_is_refused(checkpoint, tmp_path, monkeypatch):
    with pytest.raises(tapetum.UserError, match="needs an NVIDIA Ada, Hopper or Blackwell GPU, not this CPU"):
        quick_train(checkpoint(), mixed_rows(), tmp_path, **FP8, device="cpu")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(tapetum.UserError, match="not this NVIDIA A100"):
        devices.require_fp8(torch.device("cuda"))


def test_the_product_is_called_as_its_schema_asks():
    with torch._subclasses.FakeTensorMode():
        x, weight = (fp8.eager_quantize(torch.empty(shape, device="meta")) for shape in ((3, 64), (32, 64)))
        assert fp8.scaled_product(*x, *weight).shape == (3, 32)
