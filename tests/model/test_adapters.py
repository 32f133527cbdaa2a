"""Going on from adapters that PEFT wrote, and choosing LoRA's targets."""

import json

import numpy as np
import peft
import pytest
import torch
from chat_oracle import ChatOracle
from oracle import Oracle
from safetensors.torch import load_file, save_file
from support import assemble, final_weights, mixed_rows, quick_train, sample

import tapetum

ROWS = mixed_rows(video=False)[:2]


def oracle_of(folder):
    return (ChatOracle if "llava" in (folder / "config.json").read_text() else Oracle)(folder)


def write_adapter(base, folder, **settings):
    oracle = oracle_of(base)
    torch.manual_seed(0)
    oracle.model = peft.get_peft_model(oracle.model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings})).eval()
    with torch.no_grad():
        for weight in (weight for weight in oracle.model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight) * 0.03)
    oracle.model.save_pretrained(folder)
    return oracle


def error_against(oracle, model, **keys):
    parts = assemble(model, ROWS, **keys)
    groups = sample(parts, parts.engine(parts.model()), limits=(4,))
    with torch.no_grad():
        expected = [oracle.logprobs(row, group.episodes[0].ids) for row, group in zip(ROWS, groups, strict=True)]
    return np.abs(np.concatenate([group.episodes[0].logprobs for group in groups]) - torch.cat(expected).numpy()).max()


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
KINDS = {
    "q and v": ("qwen2_vl", ATTENTION),
    "all-linear, with the tower": ("qwen2_5_vl", {"target_modules": "all-linear"}),
    "smolvlm": ("idefics3", ATTENTION),
    "rsLoRA": ("qwen3_5", {"target_modules": ["in_proj_qkv", "o_proj", "up_proj"], "use_rslora": True}),
    "patterns": ("qwen3_vl", {**ATTENTION, "rank_pattern": {"1.self_attn.q_proj": 7}, "alpha_pattern": {"v_proj": 20}}),
    "a saved head": ("qwen3_vl", {**ATTENTION, "modules_to_save": ["lm_head"]}),
    "a saved head of another name": ("llava_onevision", {**ATTENTION, "modules_to_save": ["lm_head"]}),
    "a saved embedding": ("qwen3_vl", {**ATTENTION, "modules_to_save": ["embed_tokens", "merger"]}),
    "tied ends": ("qwen3_vl", {**ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "adapted ends": ("qwen3_vl", {"target_modules": ["k_proj", "lm_head", "embed_tokens"]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_logits_equal_pefts_before_training_and_after_export(checkpoint, tmp_path, kind):
    family, settings = KINDS[kind]
    base = checkpoint(family)
    oracle = write_adapter(base, tmp_path / "adapter", **settings)
    assert error_against(oracle, base) > 1e-2
    assert error_against(oracle, base, **{"model.lora.path": tmp_path / "adapter"}) < 1e-4
    run = quick_train(base, ROWS, tmp_path / "run", steps=1, **{"model.lora.path": tmp_path / "adapter"})
    trained = oracle_of(base)
    trained.model = peft.PeftModel.from_pretrained(trained.model, run.path / "adapter").eval()
    assert error_against(trained, run.path / "final") < 1e-4 < error_against(oracle, run.path / "final")
    assert error_against(oracle_of(run.path / "final"), run.path / "final") < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["gemma4", "internvl"])
@pytest.mark.parametrize("train_vision", [False, True])
def test_an_adapter_with_a_trained_tower_goes_on_and_loads_in_peft(checkpoint, tmp_path, family, train_vision):
    """Gemma 4's tower has buffers, and InternVL's has modules with both weights and submodules."""
    base, keys = checkpoint(family), {"steps": 1, "optim.lr": 1e-2}
    first = quick_train(base, ROWS, tmp_path / "first", **keys, **{"model.lora.rank": 2, "model.train_vision": True})
    keys |= {"model.lora.path": first.path / "adapter", "model.train_vision": train_vision}
    second = quick_train(base, ROWS, tmp_path / "second", **keys)
    trained = ChatOracle(base)
    trained.model = peft.PeftModel.from_pretrained(trained.model, second.path / "adapter").eval()
    assert error_against(trained, second.path / "final") < 1e-4 < error_against(trained, first.path / "final")
    assert error_against(ChatOracle(first.path / "final"), base, **keys) < 1e-4


def test_names_from_before_transformers_4_52(checkpoint, tmp_path):
    oracle = write_adapter(checkpoint("qwen2_5_vl"), tmp_path, target_modules="all-linear")
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    old = {
        k.replace("model.language_model.", "model.").replace("model.visual.", "visual."): v for k, v in tensors.items()
    }
    save_file(old, tmp_path / "adapter_model.safetensors")
    assert old.keys() != tensors.keys()
    assert error_against(oracle, checkpoint("qwen2_5_vl"), **{"model.lora.path": tmp_path}) < 1e-4


def test_the_kl_reference_has_the_adapter_and_a_resume_keeps_it(checkpoint, tmp_path):
    write_adapter(checkpoint(), tmp_path / "adapter", **ATTENTION)
    keys = {"model.lora.path": tmp_path / "adapter", "algorithm.kl": 0.1}
    whole = quick_train(checkpoint(), ROWS, tmp_path / "whole", **keys)
    assert whole.metrics[0]["kl"] == 0 < whole.metrics[1]["kl"]
    quick_train(checkpoint(), ROWS, tmp_path / "cut", **keys, steps=1)
    assert quick_train(checkpoint(), ROWS, tmp_path / "cut", **keys).metrics[1]["kl"] == whole.metrics[1]["kl"]
    torch.testing.assert_close(final_weights(tmp_path / "cut"), final_weights(whole.path), rtol=0, atol=0)
    write_adapter(checkpoint(), tmp_path / "adapter", **ATTENTION, lora_alpha=7)
    with pytest.raises(tapetum.UserError, match="an adapter with digest"):
        quick_train(checkpoint(), ROWS, tmp_path / "cut", **keys, steps=3)
    with pytest.raises(tapetum.UserError, match="already has the adapter"):
        assemble(whole.path / "final", ROWS, **{"model.lora.path": whole.path / "adapter"})


def test_what_cannot_be_continued_is_refused_by_name(checkpoint, tmp_path):
    write_adapter(checkpoint(), tmp_path, **ATTENTION)
    config = json.loads((tmp_path / "adapter_config.json").read_text())

    def refused(message, family="qwen3_vl", layers=4, **keys):
        with pytest.raises(tapetum.UserError, match=message):
            assemble(checkpoint(family, layers=layers), ROWS, **{"model.lora.path": tmp_path, **keys}).model()

    refused(r"model\.lora\.rank is 8, and that of the adapter .* is 4", **{"model.lora.rank": 8})
    refused(r"layers\.3\.self_attn\.q_proj, which cannot have LoRA here", layers=3)
    for field, value in {"use_dora": True, "init_lora_weights": "pissa", "peft_type": "IA3"}.items():
        (tmp_path / "adapter_config.json").write_text(json.dumps({**config, field: value}))
        refused(f"has {field}: {value}")
    with pytest.raises(tapetum.UserError, match=r"Give it as model\.lora\.path"):
        assemble(tmp_path, ROWS)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_only_the_targets_change(checkpoint, tmp_path, optimizer):
    keys = {"model.lora.rank": 4, "model.lora.targets": "q_proj, 0.mlp.down_proj", "optim.name": optimizer}
    run = quick_train(checkpoint(), ROWS, tmp_path, **keys)
    base = load_file(checkpoint() / "model.safetensors")
    changed = {name for name, tensor in final_weights(run.path).items() if not torch.equal(tensor, base[name])}
    layers = "model.language_model.layers"
    expected = {f"{layers}.0.mlp.down_proj", *(f"{layers}.{n}.self_attn.q_proj" for n in range(4))}
    assert changed == {f"{name}.weight" for name in expected}
    assert set(json.loads((run.path / "adapter/adapter_config.json").read_text())["target_modules"]) == expected
    with pytest.raises(tapetum.UserError, match=r"model\.lora\.targets: lm_head is no projection"):
        assemble(checkpoint(), ROWS, **{**keys, "model.lora.targets": "lm_head"}).model()
