"""LoRA on a four-bit base, and what else makes a model fit a small card."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from oracle import Oracle
from safetensors.torch import load_file
from support import assemble, final_weights, mixed_rows, quick_train, relative_error, sample, write_lines

import tapetum
from tapetum.cli import main
from tapetum.learn.optimizer import Optimizer
from tapetum.learn.stage import Stage
from tapetum.model import int4
from tapetum.model.native import load
from tapetum.run.export import write_adapter
from tools.make_checkpoint import make_without_weights

INT4 = {"model.quantize": "int4", "model.lora.rank": 4}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe"])
def test_gradients_equal_transformers_on_the_unpacked_weights(checkpoint, tmp_path, family):
    parts = assemble(checkpoint(family), mixed_rows(), **INT4)
    learner, engine = parts.learner_and_engine(model := parts.model())
    parts.export(model, tmp_path / "base")
    learner.update(sample(parts, engine), 3e-3)  # away from the start, where half of LoRA has no gradient
    engine.refresh(1)
    write_adapter(model, parts.pretrained, tmp_path / "adapter")
    groups = sample(parts, engine, seed=1)
    learner.accumulate(groups, learner.micro_batches(groups))
    oracle = Oracle(tmp_path / "base", parts.device)
    adapted = (
        peft.PeftModel.from_pretrained(oracle.model, tmp_path / "adapter", is_trainable=True).eval().base_model.model
    )
    for episode, logprobs in oracle.backward(mixed_rows(), groups).items():
        assert np.abs(episode.logprobs - logprobs.numpy()).max() < 1e-4
    entries = [entry for entry in model.name_table().values() if entry.lora is not None]
    for entry in entries:
        module = adapted.get_submodule(parts.spec.family.module_name(entry.name).removesuffix(".weight"))
        theirs = module.lora_A.default.weight.grad, module.lora_B.default.weight.grad
        assert max(map(relative_error, entry.lora.pairs(lambda weight: weight.grad)[entry.part], theirs)) < 1e-3
    assert entries


def test_layers_and_experts_are_packed_as_they_load_and_the_tower_is_not(checkpoint, tmp_path, monkeypatch):
    def counting(module, name):
        layers.append(len(built))
        return int4.pack(module, name)

    layers, built, layer = [], [], load.Layer
    monkeypatch.setattr(load, "pack", counting)
    monkeypatch.setattr(load, "Layer", lambda *arguments: built.append(1) or layer(*arguments))
    parts = assemble(checkpoint("qwen3_vl_moe"), **INT4)
    model = parts.model()
    assert sorted(set(layers)) == [1, 2, 3, 4]
    held = sum(weight.untyped_storage().nbytes() for weight in model.layers.parameters() if not weight.requires_grad)
    original = load_file(checkpoint("qwen3_vl_moe") / "model.safetensors")
    values = sum(tensor.numel() for name, tensor in original.items() if "language_model.layers" in name)
    assert 0.56 < held / values < 0.62
    parts.export(model, tmp_path / "final")
    for name, tensor in final_weights(tmp_path).items():
        packed = "language_model.layers" in name and "proj" in name
        assert 0.05 < relative_error(tensor, original[name]) < 0.12 if packed else torch.equal(tensor, original[name])


def test_a_run_resumes_to_the_bit_and_its_export_names_its_base(checkpoint, tmp_path):
    keys = {**INT4, "algorithm.kl": 0.1, "device": "cpu"}
    run = quick_train(checkpoint(), mixed_rows(), tmp_path / "whole", **keys)
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4 and run.metrics[0]["kl"] == 0
    for steps in (1, 2):
        quick_train(checkpoint(), mixed_rows(), tmp_path / "cut", **keys, steps=steps)
    tapetum.export(tmp_path / "cut", tmp_path / "exported/final")
    torch.testing.assert_close(final_weights(tmp_path / "exported"), final_weights(run.path), rtol=0, atol=0)
    assert "merged into the base as that was quantised" in (run.path / "final/README.md").read_text()
    with pytest.raises(tapetum.UserError, match=r"model\.quantize: was 'int4', now None"):
        quick_train(checkpoint(), mixed_rows(), tmp_path / "cut", **{"model.lora.rank": 4})


def test_refusals_say_what_to_use(checkpoint, tmp_path):
    refused = {
        "needs model.lora.rank": {"model.quantize": "int4"},
        "is for one process": {**INT4, "parallel.processes": 2},
        "needs the native engine": {**INT4, "rollout.engine": "vllm"},
        "needs the native path": {**INT4, "model.implementation": "transformers"},
    }
    for message, keys in refused.items():
        with pytest.raises(tapetum.UserError, match=message):
            quick_train(checkpoint(), mixed_rows(), tmp_path / "run", **keys)
    for suffix in ("-FP8", "-unsloth-bnb-4bit", "-GPTQ-Int4"):
        folder = shutil.copytree(checkpoint(), tmp_path / f"Qwen3-VL-8B-Instruct{suffix}")
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "any"}}
        (folder / "config.json").write_text(json.dumps(config))
        with pytest.raises(tapetum.UserError, match=r"Qwen3-VL-8B-Instruct, with model\.quantize=int4"):
            assemble(folder)


def test_a_micro_batch_that_runs_out_of_memory_is_retried_smaller(checkpoint, tmp_path, monkeypatch, caplog):
    def limited(self, inputs, incoming=None):
        calls.append(torch.is_grad_enabled() and bool(stepped))
        if sum(calls) > 1 and calls[-1] and len(inputs.batch.samples) > room:  # in the second update, part way
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, inputs, incoming)

    keys = {
        "algorithm.updates": 2,
        "rollout.prompts": 8,
        "steps": 1,
        "optim.eps": 1e-3,
        "optim.tokens_per_microbatch": 150,
        "rollout.max_new_tokens": 8,
    }
    expected = quick_train(checkpoint("qwen2"), mixed_rows("qwen2"), tmp_path / "roomy", **keys)
    calls, stepped, forward, step, room = [], [], Stage.forward, Optimizer.step, 0
    monkeypatch.setattr(Optimizer, "step", lambda *given: stepped.append(1) or step(*given))
    monkeypatch.setattr(Stage, "forward", limited)
    with pytest.raises(tapetum.UserError, match="Out of memory"):
        quick_train(checkpoint("qwen2"), mixed_rows("qwen2"), tmp_path / "none", **keys)
    calls, stepped, room = [], [], 2
    caplog.clear()
    run = quick_train(checkpoint("qwen2"), mixed_rows("qwen2"), tmp_path / "small", **keys)
    assert "starts again with smaller ones" in caplog.text
    torch.testing.assert_close(final_weights(run.path), final_weights(expected.path), rtol=0, atol=1e-6)
    assert run.metrics[0]["entropy"] == pytest.approx(expected.metrics[0]["entropy"])


def test_check_names_the_keys_that_would_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tapetum.commands.check.ASSUMED_GPU", 16 * 2**30)
    (tmp_path / "model").mkdir()
    model = make_without_weights("qwen3_vl", tmp_path / "model", "8b")
    rows = write_lines(tmp_path / "rows.jsonl", [{"problem": "?", "answer": "1"}])
    assert main(["check", f"model.path={model}", f"data.train={rows}", "reward=exact_match", "device=cpu"]) == 0
    assert "It would with model.lora.rank=16 model.quantize=int4 (" in capsys.readouterr().out
