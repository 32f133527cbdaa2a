"""The model that a user takes home is the one that was trained, under the default settings."""

import json

import pytest
import torch
import transformers as tf
from oracle import Oracle
from peft import PeftModel
from ruamel.yaml import YAML
from safetensors.torch import load_file, save_file
from support import VARIED, answered_rows, arguments, final_weights, image_rows_file, mixed_rows, noise, quick_train

import tapetum
from tapetum.cli import main
from tapetum.run.folder import read_lines

LORA = {"model.lora.rank": 4, "model.dtype": "bfloat16"}
SMALL_STEPS = {"steps": 20, "sft.rows": 4, "optim.lr": 1e-6}


def logprobs(oracle, rows):
    with torch.no_grad():
        replies = [oracle.tokenizer(row["response"])["input_ids"] for row in rows]
        return torch.cat([oracle.logprobs(row, ids) for row, ids in zip(rows, replies, strict=True)]).sum().item()


@pytest.fixture
def bf16_model(checkpoint, tmp_path):
    model = tf.AutoModelForImageTextToText.from_pretrained(checkpoint(exaggerate=False), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    tf.AutoProcessor.from_pretrained(checkpoint(exaggerate=False)).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.slow
def test_a_small_adapter_survives_its_merge_into_bf16(bf16_model, tmp_path, implementation):
    rows = answered_rows()[:3]
    keys = {**LORA, **SMALL_STEPS, "model.implementation": implementation}
    run = tapetum.sft(bf16_model, rows, output=tmp_path / "run", **keys).path
    oracle = Oracle(bf16_model)
    before = logprobs(oracle, rows)
    oracle.model = PeftModel.from_pretrained(oracle.model, run / "adapter").merge_and_unload()
    kept = (logprobs(Oracle(run / "final"), rows) - before) / (logprobs(oracle, rows) - before)
    assert 0.85 < kept < 1.15  # a model this small has few weights to average over
    tapetum.export(run, tmp_path / "again/final")
    torch.testing.assert_close(final_weights(tmp_path / "again"), final_weights(run), rtol=0, atol=0)


@pytest.mark.slow
def test_a_small_adapter_survives_its_merge_into_four_bits(bf16_model, tmp_path):
    keys = {**LORA, **SMALL_STEPS, "model.quantize": "int4"}
    run = tapetum.sft(bf16_model, answered_rows()[:3], output=tmp_path / "run", **keys).path
    base = tapetum.sft(bf16_model, answered_rows()[:3], output=tmp_path / "base-run", **keys | {"optim.lr": 0}).path
    adapter = load_file(run / "adapter/adapter_model.safetensors")
    module = "model.language_model.layers.1.mlp.down_proj"
    up, down = (adapter[f"base_model.model.{module}.lora_{half}.weight"].float() for half in "BA")
    change = final_weights(run)[f"{module}.weight"].float() - final_weights(base)[f"{module}.weight"].float()
    assert (change * (2 * up @ down)).sum() / (2 * up @ down).square().sum() == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_what_an_adapter_has_fixed_survives_too(bf16_model, tmp_path):
    run = tapetum.sft(bf16_model, answered_rows()[:1], output=tmp_path / "first", **LORA, steps=1).path
    tensors = load_file(run / "adapter/adapter_model.safetensors")
    name = "model.visual.merger.linear_fc1"
    base = load_file(bf16_model / "model.safetensors")[f"{name}.weight"]
    tensors[f"base_model.model.{name}.lora_A.weight"] = torch.full((4, base.shape[1]), 1e-3)
    tensors[f"base_model.model.{name}.lora_B.weight"] = torch.full((base.shape[0], 4), 1e-3)
    save_file(tensors, run / "adapter/adapter_model.safetensors")
    keys = {"model.lora.path": run / "adapter", "model.dtype": "bfloat16", "steps": 1}
    later = tapetum.sft(bf16_model, answered_rows()[:1], output=tmp_path / "later", **keys).path
    assert (final_weights(later)[f"{name}.weight"].bfloat16().float() - base.float()).mean() == pytest.approx(
        8e-6, rel=0.15
    )


@pytest.mark.parametrize(
    ("command", "rank", "rate"), [("train", 0, 1e-6), ("train", 4, 1e-5), ("sft", 0, 2e-5), ("sft", 4, 2e-4)]
)
def test_the_rate_suits_the_method_and_is_printed(checkpoint, tmp_path, caplog, command, rank, rate):
    (tmp_path / "rows.jsonl").write_text('{"problem": "Hi", "answer": "1", "response": "Ho"}')
    keys = {"model.lora.rank": rank, "steps": 1, "sft.rows": 1, "optim.lr": "null"}
    assert main([command, *arguments(checkpoint(), tmp_path / "rows.jsonl", tmp_path / "run", **keys)]) == 0
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["lr"] == rate
    assert f"learning rate of {rate:g}" in caplog.text


def test_a_resumed_run_keeps_the_rate_that_it_recorded(checkpoint, tmp_path):
    keys = {"output": tmp_path, "sft.rows": 1}
    tapetum.sft(checkpoint(), answered_rows()[:1], steps=1, **keys, **{"optim.lr": 3e-6})
    assert [line["lr"] for line in tapetum.sft(checkpoint(), answered_rows()[:1], steps=2, **keys).metrics] == [
        3e-6
    ] * 2


def test_an_adapter_brings_its_processor_settings(checkpoint, tmp_path):
    rows = [{"problem": "<image>What?", "images": [noise(1, (256, 256))], "answer": "1"}]
    run = quick_train(checkpoint(), rows, tmp_path / "a", **{"model.lora.rank": 2, "model.processor.max_pixels": 4096})
    trained = read_lines(run.path / "rollouts/step-000001.jsonl")[0]["prompt_ids"]
    oracle = Oracle(checkpoint())
    oracle.processor = tf.AutoProcessor.from_pretrained(run.path / "adapter")
    assert oracle.inputs(rows[0])["input_ids"][0].tolist() == trained
    later = quick_train(checkpoint(), rows, tmp_path / "b", **{"model.lora.path": run.path / "adapter"})
    assert read_lines(later.path / "rollouts/step-000001.jsonl")[0]["prompt_ids"] == trained


def test_a_run_that_sampled_in_fp8_exports_and_evaluates_on_any_machine(checkpoint, tmp_path):
    rows = image_rows_file(tmp_path)
    run = quick_train(checkpoint(), rows, tmp_path / "run", **{"data.eval": rows})
    settings = YAML().load((run.path / "config.yaml").read_text())
    settings["rollout"]["precision"] = "fp8"
    (run.path / "config.yaml").write_text(json.dumps(settings))
    tapetum.export(run.path, tmp_path / "mine/final")
    torch.testing.assert_close(final_weights(tmp_path / "mine"), final_weights(run.path), rtol=0, atol=0)
    assert tapetum.evaluate(run.path)["reward"] == run.evaluations[-1]["reward"]


def test_supervised_replies_see_only_the_newest_images(checkpoint, tmp_path):
    def loss(images, name, **keys):
        turns = [("user", "<image>One?"), ("assistant", "A"), ("user", "<image>Two?"), ("assistant", "B")]
        messages = [{"role": role, "content": text, "loss": text != "A"} for role, text in turns]
        messages[0]["content"] = messages[0]["content"] if len(images) == 2 else "One?"
        rows = [{"messages": messages, "images": images}]
        return tapetum.sft(checkpoint(), rows, output=tmp_path / name, steps=1, **keys).metrics[0]["loss"]

    kept = loss([noise(1), noise(2)], "kept", **{"rollout.keep_images": 1})
    assert kept == pytest.approx(loss([noise(2)], "without"), abs=1e-5)
    assert kept != pytest.approx(loss([noise(1), noise(2)], "all"), abs=1e-3)


def test_a_sampler_that_disagrees_with_the_trainer_stops_the_run(checkpoint, tmp_path, monkeypatch):
    from tapetum.types import Segment

    sampled = Segment.sampled
    monkeypatch.setattr(
        Segment, "sampled", lambda ids, logprobs, versions: sampled(ids, [x - 0.08 for x in logprobs], versions)
    )
    with pytest.raises(tapetum.UserError, match=r"logprob_gap: the sampler differs from the trainer by 0\.08"):
        quick_train(checkpoint(), mixed_rows(), tmp_path, VARIED)
    assert not (tmp_path / "final").exists()


def test_a_gradient_that_is_never_finite_stops_the_run(checkpoint, tmp_path):
    keys = {"algorithm.loss": lambda logprobs: logprobs * torch.inf, "steps": 12}
    with pytest.raises(tapetum.UserError, match="not been finite for 10 steps"):
        quick_train(checkpoint(), mixed_rows()[:1], tmp_path, **keys)
