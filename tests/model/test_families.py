"""Families beyond Qwen's, on the native path and on transformers', against transformers run one sample at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from chat_oracle import ChatOracle
from safetensors.torch import load_file
from support import (
    assemble,
    build_problems,
    final_weights,
    mixed_rows,
    noise,
    quick_train,
    relative_error,
    sample,
    samples_of,
)

from tapetum.model.hf.model import HfModel
from tapetum.model.hf.packed import PackedModel
from tools.other_families import HF_TEXT, HF_VISION, TILED

TEMPERATURE = 0.7


def rows_for(family):
    """No image, one and two; and a clip, where the family takes one."""
    if family in HF_TEXT:
        return mixed_rows("qwen2")
    clip = [{"problem": "See <video>", "videos": [[noise(10 + frame, (64, 64)) for frame in range(4)]]}]
    return mixed_rows(video=False) + (clip if family not in ("gemma3", "mistral3") else [])


def assert_exact(folder, rows, **keys):
    parts = assemble(folder, rows, **{"rollout.temperature": TEMPERATURE, **keys})
    learner, engine = parts.learner_and_engine(model := parts.model())
    groups = sample(parts, engine)
    oracle = ChatOracle(folder, parts.device)
    for group in groups:
        assert group.problem.prompt.ids.tolist() == oracle.inputs(rows[group.problem.row])["input_ids"][0].tolist()
    expected = oracle.backward(rows, groups, TEMPERATURE)
    assert max(np.abs(episode.logprobs - logprobs.numpy()).max() for episode, logprobs in expected.items()) < 1e-4
    for recompute in (False, True):
        batches = [replace(batch, recomputed_share=float(recompute)) for batch in learner.micro_batches(groups)]
        found = learner.logprobs(samples_of(groups))
        assert np.abs(np.concatenate(found) - torch.cat(list(expected.values())).numpy()).max() < 1e-4
        learner.backend.optimizer.grads.zero_()
        learner.accumulate(groups, batches)
        oracle.assert_gradients(model)
    return model


@pytest.mark.parametrize("family", [*TILED, *HF_VISION, *HF_TEXT])
def test_logprobs_and_gradients_equal_transformers(checkpoint, family):
    model = assert_exact(checkpoint(family), rows_for(family), **{"model.train_vision": family not in HF_TEXT})
    assert isinstance(model, HfModel) == (family not in TILED)
    if not torch.cuda.is_available():
        assert isinstance(model, PackedModel) == (family not in TILED and not family.startswith("qwen4"))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe", "internvl"])
def test_the_two_paths_agree(checkpoint, family):
    results = []
    for implementation in ("native", "transformers"):
        keys = {"model.implementation": implementation, "model.train_vision": True}
        parts = assemble(checkpoint(family), mixed_rows(), **keys)
        learner, engine = parts.learner_and_engine(model := parts.model())
        groups = sample(parts, engine)
        learner.accumulate(groups, learner.micro_batches(groups))
        table = model.name_table().items()
        grads = {parts.spec.family.module_name(name): e.parameter.grad[e.rows or slice(None)] for name, e in table}
        results.append(([episode for group in groups for episode in group.episodes], grads))
    (native, native_grads), (hf, hf_grads) = results
    for ours, theirs in zip(hf, native, strict=True):
        assert ours.ids.tolist() == theirs.ids.tolist() and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    errors = {
        name: relative_error(hf_grads[name], grad) for name, grad in native_grads.items() if "k_proj.bias" not in name
    }
    assert hf_grads.keys() == native_grads.keys() and max(errors.values()) < 1e-3


@pytest.mark.parametrize("family", [*TILED, *HF_VISION])
def test_a_lora_run_exports_what_it_trained_under_the_published_names(checkpoint, tmp_path, family):
    import peft

    rows = rows_for(family)[:3]
    keys = {"model.lora.rank": 2, "model.train_vision": True, "optim.lr": 1e-2, "steps": 1, "rollout.prompts": 3}
    run = quick_train(checkpoint(family), rows, tmp_path, **keys)
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert final_weights(run.path).keys() == load_file(checkpoint(family) / "model.safetensors").keys()
    base, merged = ChatOracle(checkpoint(family)), ChatOracle(run.path / "final")
    ids = [5, 6, 7]
    with torch.no_grad():
        before, after = base.logprobs(rows[2], ids), merged.logprobs(rows[2], ids)
        base.model = peft.PeftModel.from_pretrained(base.model, run.path / "adapter")
        assert (after - before).abs().max() > 1e-2 and (base.logprobs(rows[2], ids) - after).abs().max() < 1e-4


@pytest.mark.parametrize("family", TILED)
def test_checkpoints_as_transformers_holds_them(checkpoint, family):
    tensors = [
        dict(assemble(checkpoint(family, layout)).model().named_parameters()) for layout in ("published", "resaved")
    ]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_llava_onevision_tiles_only_a_lone_image(checkpoint):
    _, one, two = build_problems(assemble(checkpoint("llava_onevision"), mixed_rows(video=False)))
    assert [item.tokens for item in two.prompt.media] == [17, 17] and one.prompt.media[0].tokens > 17
