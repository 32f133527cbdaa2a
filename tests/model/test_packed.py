"""transformers' layers with our attention: what the probe finds, and that each part of it matters."""

import logging

import numpy as np
import pytest
import torch
import transformers as tf
from chat_oracle import ChatOracle
from support import NotingReads, assemble, build_problems, mixed_rows, noise, relative_error, sample, samples_of, tokens
from test_families import assert_exact, rows_for
from test_transformers_path import with_config

import tapetum
from tapetum.kernels import masked
from tapetum.kernels.types import KvShape, Rule
from tapetum.model.hf.packed import PackedModel
from tapetum.model.native.trees import Tree, TreeRow
from tapetum.types import Segment
from tools.other_families import CHATML, CHATML_TURN, HF_VISION, TEXT, template, tokenizer

ROWS = mixed_rows(video=False)
PACKED = {"model.packed": True}
PLAIN_LAYERS = [family for family in HF_VISION if not family.startswith("qwen4")]


def test_the_probe_reads_windows_images_shared_keys_and_head_sizes(checkpoint):
    gemma3, gemma4, gemma2 = (assemble(checkpoint(f"gemma{n}"), **PACKED).model() for n in (3, 4, 2))
    assert [layer.rule.window for layer in gemma4.attention.values()] == [16, 0, 16, 0]
    assert gemma4.attention[0].rule.images != "causal" and gemma3.attention[1].rule.images != "causal"
    assert [(layer.cache, layer.stores) for layer in gemma4.attention.values()] == [(0, 1), (1, 1), (0, 0), (1, 0)]
    assert gemma4.kv_shapes == [KvShape(4, 2, 32), KvShape(4, 2, 64)]
    assert gemma2.attention[0].rule == Rule(16, "causal", 1.0)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
@pytest.mark.parametrize("dropped", [{"window": 0}, {"images": "causal"}], ids=str)
def test_a_dropped_window_or_image_mask_would_show(checkpoint, family, dropped):
    parts = assemble(checkpoint(family), ROWS[1:2], **PACKED)
    model = parts.model()
    model.attention = {n: layer._replace(rule=layer.rule._replace(**dropped)) for n, layer in model.attention.items()}
    learner, engine = parts.learner_and_engine(model)
    (group,) = sample(parts, engine)
    oracle = ChatOracle(checkpoint(family))
    expected = np.concatenate([oracle.logprobs(ROWS[1], one.ids.tolist()).detach() for one in group.episodes])
    for found in ([one.logprobs for one in group.episodes], learner.logprobs(samples_of([group]))):
        assert np.abs(np.concatenate(found) - expected).max() > 1e-2


@pytest.mark.parametrize("family", ["gemma4", "gemma2"])
def test_pieces_that_cut_images_and_branches(checkpoint, monkeypatch, family):
    monkeypatch.setitem(masked._QUERIES, "other", 7)
    monkeypatch.setitem(masked._QUERIES, "cuda", 7)
    assert isinstance(assert_exact(checkpoint(family), rows_for(family)[:3], **PACKED), PackedModel)


@pytest.mark.parametrize("family", ["gemma4", "glm4v"])
def test_completions_past_a_page_and_the_window_with_preemption(checkpoint, monkeypatch, family):
    monkeypatch.setattr("tapetum.rollout.native.scheduler._HEADROOM", 1)
    parts = assemble(checkpoint(family), ROWS[1:2], **PACKED)
    model, limits = parts.model(), (70, 68, 5)
    roomy = parts.engine(model, 2**28)
    pages = -(-len(build_problems(parts)[0].prompt) // 64) + 3
    small = parts.engine(model, pages * roomy.runner.cache.page_bytes)
    roomy.stops = small.stops = frozenset()
    groups = sample(parts, small, limits)
    assert small.scheduler.preemptions and tokens(groups) == tokens(sample(parts, roomy, limits))
    oracle = ChatOracle(checkpoint(family))
    for episode in groups[0].episodes:
        assert np.abs(episode.logprobs - oracle.logprobs(ROWS[1], episode.ids.tolist()).detach().numpy()).max() < 1e-4


def test_a_prompt_runs_once_and_nothing_is_padded(checkpoint):
    parts = assemble(checkpoint("gemma3"), ROWS, **PACKED)
    learner, engine = parts.learner_and_engine(model := parts.model())
    groups, shapes = sample(parts, engine, limits=(1, 9, 2, 5)), []
    model.layers[0].register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2])))
    learner.accumulate(groups, learner.micro_batches(groups))
    assert shapes == [(1, sum(len(g.problem.prompt) + sum(len(one) - 1 for one in g.episodes) for g in groups))]


@pytest.mark.parametrize("family", PLAIN_LAYERS)
def test_a_step_of_decoding_reads_nothing_back_from_the_device(checkpoint, family):
    """Or a CUDA graph could not hold it."""
    model = assemble(checkpoint(family), device="cpu", **PACKED).model()
    row = TreeRow([Tree(Segment.text([5, 6]), [])], model)
    row.attend_rotated = lambda index, q, *_: q
    ids = torch.tensor([5, 6])
    with NotingReads() as reads, torch.no_grad():
        assert len(model.run_text(ids, row)) == 2
    assert not reads.found


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("qwen3_5", {}, "linear attention layers"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "change with the"),
        ("gemma2", {"use_bidirectional_attention": True, "is_causal": False}, "a kind of attention|other results"),
    ],
)
def test_what_our_attention_lacks_runs_padded_and_says_so(checkpoint, tmp_path, caplog, family, changes, reason):
    folder = with_config(checkpoint(family), tmp_path / "model", **changes)
    keys = {"model.implementation": "transformers", "device": "cpu"}
    with pytest.raises(tapetum.UserError, match=rf"model\.packed: .*({reason})"):
        assemble(folder, **keys, **PACKED).model()
    with caplog.at_level(logging.INFO, "tapetum"):
        assert not isinstance(assemble(folder, **keys).model(), PackedModel)
    assert "runs on padded rows" in caplog.text


@pytest.mark.parametrize(
    ("kind", "own", "reason"),
    [
        ("cohere2", {}, None),
        ("mixtral", {"num_local_experts": 4}, None),
        ("gpt_oss", {"num_local_experts": 4}, "attention that takes s_aux"),
        ("deepseek_v3", {"num_key_value_heads": 4, "head_dim": 64, "first_k_dense_replace": 4}, "of different sizes"),
    ],
)
def test_architectures_that_nobody_has_listed(tmp_path, kind, own, reason):
    tokenizer(CHATML, template(CHATML_TURN), "<|im_end|>").save_pretrained(tmp_path)
    config = tf.AutoConfig.for_model(kind, **TEXT | own, sliding_window=16, pad_token_id=None, eos_token_id=258)
    torch.manual_seed(0)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    if reason is None:
        assert_exact(tmp_path, mixed_rows("qwen2"), **PACKED)
    else:
        with pytest.raises(tapetum.UserError, match=reason):
            assemble(tmp_path, **PACKED, **{"model.dtype": "bfloat16"}).model()


def test_a_layer_that_mixes_tokens_outside_attention_is_caught(checkpoint, monkeypatch):
    mlp = tf.models.granite.modeling_granite.GraniteMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1)))
    parts = assemble(checkpoint("granite"), mixed_rows("qwen2"), **PACKED)
    with pytest.raises(tapetum.UserError, match="give other results with our attention"):
        parts.model()


@pytest.mark.parametrize("family", [*PLAIN_LAYERS, "internvl", "llava_onevision"])
def test_a_tower_takes_a_batch_in_one_call(checkpoint, family):
    rows = [{"problem": "<image>", "images": [noise(seed)]} for seed in range(3)]
    parts = assemble(checkpoint(family), rows)
    tower, calls = parts.model().features.tower, []
    media = [item for problem in build_problems(parts) for item in problem.prompt.media]
    with torch.no_grad():
        alone = torch.cat([tower([item]) for item in media])
        tower(media)  # the first batch is checked
        encode, tower._encode = tower._encode, lambda *batch: calls.append(len(batch)) or encode(*batch)
        assert relative_error(tower(media), alone) < 1e-5
    assert calls == ([1, 1, 1] if family == "mistral3" else [len(media)])
