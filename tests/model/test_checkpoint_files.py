"""Reading Hugging Face folders, and writing them back."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from oracle import Oracle
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support import OnGroups, assemble, mixed_rows, quick_train, relative_error, sample

import tapetum
from tapetum.algorithm.objectives import PolicyGradient
from tapetum.config.load import completed
from tapetum.learn.learner import LocalLearner
from tapetum.model import export
from tools import make_checkpoint
from tools.make_checkpoint import FAMILIES, QWEN_VL, deepen


def edited(source, folder, tensors=None, config=None):
    shutil.copytree(source, folder)
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    if config:
        values = json.loads((folder / "config.json").read_text())
        config(values)
        (folder / "config.json").write_text(json.dumps(values))
    return folder


def stored(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_weights(one, other):
    torch.testing.assert_close(*(assemble(folder).model().state_dict() for folder in (one, other)), rtol=0, atol=0)


@pytest.mark.parametrize("family", QWEN_VL)
def test_a_resaved_model_is_exported_as_published(checkpoint, tmp_path, family):
    parts = assemble(checkpoint(family, "resaved"))
    parts.export(parts.model(), tmp_path / "out")
    published = {name: tensor for name, tensor in stored(checkpoint(family)).items() if not name.startswith("mtp.")}
    torch.testing.assert_close(stored(tmp_path / "out"), published, rtol=0, atol=0)
    if family == "qwen3_vl_moe":
        assert json.loads((tmp_path / "out/config.json").read_text())["text_config"]["num_experts"] == 4


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen2_5_vl"])
def test_shards_both_ways(checkpoint, tmp_path, monkeypatch, family):
    Oracle(checkpoint(family)).model.save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    for file in checkpoint(family).glob("*"):
        if file.name != "model.safetensors":
            shutil.copy(file, tmp_path / "sharded")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 3
    assert_same_weights(tmp_path / "sharded", checkpoint(family))
    monkeypatch.setattr(export, "SHARD_BYTES", 300_000)
    parts = assemble(checkpoint(family))
    parts.export(parts.model(), tmp_path / "out")
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) > 3
    torch.testing.assert_close(*(Oracle(f).model.state_dict() for f in (tmp_path / "out", checkpoint(family))))


def test_qwen2_vl_under_the_names_of_transformers_4_52(checkpoint, tmp_path):
    def rename(tensors):
        return {"model." + (k if k.startswith("visual") else "language_" + k): v for k, v in tensors.items()}

    assert_same_weights(edited(checkpoint("qwen2_vl"), tmp_path / "m", rename), checkpoint("qwen2_vl"))


@pytest.mark.parametrize("width", [64, 128])
def test_square_experts_in_either_axis_order(tmp_path, monkeypatch, width):
    text, *rest = make_checkpoint.shapes("qwen3_vl_moe", "tiny")
    monkeypatch.setattr(make_checkpoint, "shapes", lambda *_: ({**text, "moe_intermediate_size": width}, *rest))
    assert_same_weights(
        *(make_checkpoint.make("qwen3_vl_moe", tmp_path / k, layout=k) for k in ("published", "resaved"))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {k: v for k, v in t.items() if "1.self_attn.k_proj" not in k},
            "lacks tensor .*layers.1.self_attn.k_proj",
        ),
        (lambda t: {**t, "value_head.weight": torch.ones(3)}, "unexpected tensor value_head.weight"),
        (lambda t: {**t, "model.language_model.norm.weight": torch.ones(1)}, r"norm.weight .* is \[1\].*\[128\]"),
    ],
)
def test_every_tensor_is_accounted_for(checkpoint, tmp_path, change, message):
    with pytest.raises(tapetum.UserError, match=message):
        assemble(edited(checkpoint(), tmp_path / "m", change)).model()


def test_one_missing_expert_is_named(checkpoint, tmp_path):
    def drop(tensors):
        return {k: v for k, v in tensors.items() if "layers.2.mlp.experts.3.up_proj" not in k}

    with pytest.raises(tapetum.UserError, match=r"layers\.2\.mlp\.experts\.3\.up_proj"):
        assemble(edited(checkpoint("qwen3_5_moe", "resaved"), tmp_path / "m", drop)).model()


def test_half_a_weights_file(checkpoint, tmp_path):
    file = edited(checkpoint(), tmp_path / "m") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(tapetum.UserError, match=r"cannot read the weights in .*model\.safetensors"):
        assemble(file.parent).model()


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, "short_factor": [1.0], "long_factor": [2.0]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "unheard_of"}, "'unheard_of' is not supported by this transformers"),
        ({"model_type": "gemma2"}, "native does not have the architecture 'gemma2'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized weights"),
        ({"hidden_act": "gelu"}, "native does not have the activation 'gelu'"),
        ({"rope_parameters": LONGROPE}, "native does not have the rotary scaling 'longrope'"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(checkpoint, tmp_path, config, message):
    folder = edited(checkpoint("qwen3"), tmp_path / "m", config=lambda values: values.update(config))
    with pytest.raises(tapetum.UserError, match=message):
        assemble(folder, **{"model.implementation": "native"})


@pytest.mark.parametrize(("family", "tied"), [("qwen3_vl", True), ("qwen3_vl_moe", False)])
@pytest.mark.parametrize("outer", [False, True])
def test_the_stored_tensors_decide_on_tying(checkpoint, tmp_path, family, tied, outer):
    def disagree(config):
        config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = outer, not outer

    parts = assemble(edited(checkpoint(family), tmp_path / "m", config=disagree))
    model = parts.model()
    assert (model.head.weight is model.embedding.weight) == tied
    parts.export(model, tmp_path / "out")
    theirs = Oracle(tmp_path / "out").model
    assert torch.equal(theirs.lm_head.weight, model.head.weight)


def test_text_only_leaves_the_tower_on_disk_and_exports_it(checkpoint, tmp_path):
    source, rows = checkpoint("qwen3_5"), mixed_rows("qwen3")
    assert assemble(source, **{"model.text_only": True}).model().tower is None
    run = quick_train(source, rows, tmp_path / "run", **{"model.text_only": True})
    before, after = stored(source), stored(run.path / "final")
    assert before.keys() == after.keys() and "mtp.norm.weight" in after
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        n for n in before if "language" in n
    }
    with pytest.raises(tapetum.UserError, match=r"row 1: it has images, and model\.text_only"):
        quick_train(source, mixed_rows(), tmp_path / "other", **{"model.text_only": True})


@pytest.mark.parametrize(
    ("family", "tower"), [*((family, False) for family in FAMILIES), ("qwen2_vl", True), ("idefics3", True)]
)
def test_lora_merged_equals_base_plus_adapter_in_peft(checkpoint, tmp_path, family, tower):
    source, rows = checkpoint(family), mixed_rows(family, video=False)
    keys = {"model.lora": {"rank": 4, "alpha": 12}, "model.train_vision": tower, "optim.lr": 1e-2, "rollout.prompts": 3}
    run = quick_train(source, rows, tmp_path, **keys)
    assert run.metrics[-1]["logprob_gap"] < 1e-4
    adapted, completion = Oracle(source), [5, 9, 77, 3]
    with torch.no_grad():
        base = adapted.logprobs(rows[-1], completion)
        adapted.model = PeftModel.from_pretrained(adapted.model, run.path / "adapter")
        merged = Oracle(run.path / "final").logprobs(rows[-1], completion)
        assert (merged - base).abs().max() > 1e-2
        assert (merged - adapted.logprobs(rows[-1], completion)).abs().max() < 1e-4
    if family.startswith("qwen3_5"):
        assert sum("linear_attn" in name for name in stored(run.path / "adapter")) == 3 * 5 * 2


def test_lora_gradients_and_an_untouched_base(checkpoint, tmp_path):
    rows = mixed_rows()
    parts = assemble(checkpoint("qwen3_5_moe"), rows, **{"model.lora.rank": 4, "algorithm.kl": 0.1})
    model = parts.model()
    learner, engine = parts.learner_and_engine(model)
    assert learner.frozen["reference"].stage.model.embedding.weight is model.embedding.weight
    before = {name: entry.view.clone() for name, entry in model.name_table().items()}
    learner.update(sample(parts, engine), 1e-2)
    parts.export(model, tmp_path / "merged")
    assert all(torch.equal(entry.view, before[name]) for name, entry in model.name_table().items())

    learner = OnGroups(
        LocalLearner(learner.backend, PolicyGradient(completed(parts.config, {"algorithm.kl": 0.0}))), parts
    )
    groups = sample(parts, engine)
    learner.accumulate(groups, learner.micro_batches(groups))
    oracle = Oracle(tmp_path / "merged")
    oracle.backward(rows, groups)
    for name, entry in model.name_table().items():
        if lora := entry.lora:  # by the chain rule through merged = base + factor * up @ down
            merged, (down, up) = oracle.model.get_parameter(name).grad, lora.pairs()[entry.part]
            assert relative_error(lora.up.grad[entry.rows], lora.factor * merged @ down.T) < 1e-3
            assert relative_error(lora.down.grad.split(4)[entry.part], lora.factor * up.T @ merged) < 1e-3


def test_a_deepened_checkpoint_repeats_its_layers(checkpoint, tmp_path):
    folder = deepen(shutil.copytree(checkpoint("qwen3_vl_moe"), tmp_path / "model"), 9)
    layers = assemble(folder).model().layers
    assert len(layers) == 9
    torch.testing.assert_close(layers["8"].state_dict(), layers["0"].state_dict())
