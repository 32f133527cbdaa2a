"""The path on which transformers runs the model, as a whole product."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
import trl
from chat_oracle import ChatOracle
from episodes import oracle_logprobs, play
from safetensors.torch import load_file, save_file
from support import (
    ROOT,
    answered_rows,
    assemble,
    build_problems,
    exhaustive,
    final_weights,
    mixed_rows,
    quick_train,
    sample,
    write_lines,
)

import tapetum
from tapetum.cli import main
from tapetum.model.hf.cache import SPARE_TOKENS
from tapetum.model.hf.model import HfModel
from tapetum.model.native.head import CHUNK_LOGITS
from tapetum.run.folder import read_lines
from tools.other_families import HF_VISION

ROWS = mixed_rows(video=False)
PADDED = {"model.packed": False}
EPISODES = [pytest.param(family, {}, marks=[pytest.mark.slow] * ("qwen4" in family)) for family in HF_VISION]
GAME = {"environment": f"{ROOT}/tests/helpers/games.py:Game", "rollout.max_turns": 3}


def with_config(folder, copy, **changes):
    shutil.copytree(folder, copy)
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return copy


@pytest.mark.parametrize("keys", [{"model.train_vision": True}, {"model.lora.rank": 2}], ids=str)
def test_a_run_resumes_to_the_bit_and_exports(checkpoint, tmp_path, caplog, keys):
    keys = {**keys, "algorithm.kl": 0.1, "algorithm.entropy": 0.01, "data.eval": ROWS[1:2]}
    with caplog.at_level(logging.INFO, "tapetum"):
        run = quick_train(checkpoint("gemma4"), ROWS, tmp_path / "whole", **keys)
    assert caplog.text.count("transformers runs this model") == 1
    assert [line["kl"] > 1e-8 for line in run.metrics] == [False, True]
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    for steps in (1, 2):
        quick_train(checkpoint("gemma4"), ROWS, tmp_path / "cut", **{**keys, "steps": steps})
    tapetum.export(tmp_path / "cut", tmp_path / "exported/final")
    torch.testing.assert_close(final_weights(tmp_path / "exported"), final_weights(run.path), rtol=0, atol=0)


@pytest.mark.parametrize(("family", "keys"), [*EPISODES, ("gemma3", PADDED)], ids=str)
def test_episodes_equal_one_pass_over_each(checkpoint, family, keys):
    parts = assemble(checkpoint(family), ROWS[:2], **{"model.train_vision": True}, **keys)
    learner, engine = parts.learner_and_engine(model := parts.model())
    groups, seen = play(parts, engine)
    oracle = ChatOracle(checkpoint(family))
    for episode, logprobs in oracle.backward(ROWS, groups, observed=seen).items():
        assert np.abs(episode.logprobs - logprobs.numpy()).max() < 1e-4
    learner.accumulate(groups, learner.micro_batches(groups))
    oracle.assert_gradients(model)


def test_a_supervised_start_then_an_agent_with_a_teacher_and_staleness(checkpoint, tmp_path):
    model, rows = checkpoint("gemma3"), answered_rows("idefics3")
    keys = {"steps": 2, "sft.rows": 3, "optim.lr": 1e-2, "model.lora": {"rank": 2, "targets": "v_proj"}}
    start = tapetum.sft(model, {"train": rows, "eval": rows}, output=tmp_path / "sft", **keys)
    oracle = ChatOracle(model)
    ends = [oracle.tokenizer(row["response"] + "<end_of_turn>", add_special_tokens=False)["input_ids"] for row in rows]
    expected = -torch.cat([oracle.logprobs(row, ids) for row, ids in zip(rows, ends, strict=True)]).mean().item()
    assert start.evaluations[0]["loss"] == pytest.approx(expected, abs=1e-4) and start.evaluations[1]["loss"] < expected
    keys = {"model.lora.path": start.path / "adapter", "teacher.path": start.path / "final", "rollout.max_staleness": 1}
    first, second = quick_train(model, rows, tmp_path / "agent", **keys, **GAME).metrics
    assert abs(first["teacher_kl"]) < 1e-4 and first["logprob_gap"] < 1e-4 and first["turns"] > 1
    assert second["grad_norm"] > 0


@pytest.mark.parametrize("family", ["gemma4", pytest.param("internvl", marks=pytest.mark.slow)])
def test_a_run_in_bf16(checkpoint, tmp_path, family):
    keys = {"model.dtype": "bfloat16", "model.train_vision": True, "steps": 1, "rollout.prompts": 3}
    (line,) = quick_train(checkpoint(family, exaggerate=False), ROWS, tmp_path, **keys).metrics
    assert line["logprob_gap"] < 0.03 and line["grad_norm"] > 0


def test_work_is_shared_dropped_and_chunked(checkpoint, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "other", 320 * 2 * 12)
    parts = assemble(checkpoint("mistral3"), ROWS, **PADDED)
    learner, engine = parts.learner_and_engine(model := parts.model())
    batches, logits = [], []
    model.layers[0].register_forward_hook(lambda _, __, out: batches.append(tuple(out.shape[:2])))
    model.inner.lm_head.register_forward_hook(lambda _, __, out: logits.append(out.shape[:-1].numel()))
    groups = sample(parts, engine, limits=(1, 9, 2, 5))
    assert [rows for rows, _ in batches[2:]] == [3, 9, 6, 6, 6, 3, 3, 3, 3]  # after the two passes that check the head
    batches.clear()
    learner.accumulate(groups, learner.micro_batches(groups))
    assert sum(rows for rows, _ in batches) == len(learner.minibatch(groups).samples)
    distinct = {item.key: item.tokens for group in groups for item in group.problem.prompt.media}
    assert model.features.encoded_tokens == sum(distinct.values()) and max(logits) == 12


def test_the_cache_grows_past_its_room_while_rows_end(checkpoint):
    parts = assemble(checkpoint("mistral3"), ROWS[:2], **{"rollout.max_new_tokens": 150}, **PADDED)
    engine = parts.engine(parts.model())
    engine.stops = frozenset()
    limits = (3, SPARE_TOKENS + 5, 2 * SPARE_TOKENS + 9, SPARE_TOKENS)
    oracle = ChatOracle(checkpoint("mistral3"))
    for row, group in zip(ROWS, sample(parts, engine, limits=limits), strict=False):
        assert tuple(episode.length for episode in group.episodes) == limits
        for episode in group.episodes:
            assert np.abs(episode.logprobs - oracle.logprobs(row, episode.ids.tolist()).detach().numpy()).max() < 1e-4


def test_a_small_cache_and_batch_change_no_sample(checkpoint):
    samples = []
    for keys in ({}, {"rollout.max_batch": 3}, {"rollout.cache_gib": 1e-9}):
        parts = assemble(checkpoint("gemma3"), ROWS, **keys, **PADDED)
        groups = sample(parts, parts.engine(parts.model()), top_p=0.9)
        samples.append([episode.ids.tolist() for group in groups for episode in group.episodes])
    assert samples[0] == samples[1] == samples[2]


@pytest.mark.parametrize("fault", ["one-way images", "no logit cap"])
def test_what_would_fail_silently_shows(checkpoint, monkeypatch, fault):
    parts = assemble(checkpoint("gemma4"), ROWS[1:2], **PADDED)
    model = parts.model()
    if fault == "no logit cap":
        monkeypatch.setattr(HfModel, "logits", lambda self, hidden: self.inner.lm_head(hidden))
        with pytest.raises(tapetum.UserError, match="changes its logits"):
            sample(parts, parts.engine(model))
    else:
        model.token_types_name = None
        episode = sample(parts, parts.engine(model))[0].episodes[1]
        expected = oracle_logprobs(ChatOracle(checkpoint("gemma4")), ROWS[1], episode, ())
        assert np.abs(episode.logprobs - expected.detach().numpy()).max() > 1e-2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.implementation": "native"}, "model.implementation=native does not have the architecture 'gemma3'"),
        ({"parallel.processes": 2, "parallel.tensor": 2}, "parallel.tensor needs the native path"),
        ({"parallel.backend": "megatron"}, "parallel.backend=megatron needs the native path"),
        ({"model.text_only": True}, "model.text_only needs the native path"),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused_without_the_weights(checkpoint, tmp_path, keys, message):
    model = shutil.copytree(checkpoint("gemma3"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(tapetum.UserError, match=message):
        quick_train(model, ROWS, tmp_path / "run", **keys)


def test_other_architectures_and_missing_tensors_are_refused(checkpoint, tmp_path):
    for kind, message in {
        "mllama": "cross-attention",
        "bert": "no list of layers",
        "vit": "cannot build a vit",
    }.items():
        tf.AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
        with pytest.raises(tapetum.UserError, match=message):
            assemble(tmp_path / kind)
    model = shutil.copytree(checkpoint("granite"), tmp_path / "short")
    save_file(
        {k: v for k, v in load_file(checkpoint("granite") / "model.safetensors").items() if k != "model.norm.weight"},
        model / "model.safetensors",
    )
    with pytest.raises(tapetum.UserError, match=r"lacks tensor model\.norm\.weight"):
        assemble(model).model()


def test_a_run_keeps_to_its_path_and_check_names_it(checkpoint, tmp_path, capsys):
    rows = mixed_rows("qwen2")
    quick_train(checkpoint("qwen2"), rows, tmp_path / "run", steps=1)
    with pytest.raises(tapetum.UserError, match=r"model\.implementation: was 'native', now 'transformers'"):
        quick_train(checkpoint("qwen2"), rows, tmp_path / "run", **{"model.implementation": "transformers"})
    model = with_config(checkpoint("qwen2"), tmp_path / "gelu", hidden_act="gelu")
    file = write_lines(tmp_path / "rows.jsonl", rows)
    assert main(["check", f"model.path={model}", f"data.train={file}", "reward=math", "parallel.processes=2"]) == 0
    assert "does not have the activation 'gelu'" in capsys.readouterr().out


REMOTE = """
import os, pathlib, transformers
pathlib.Path(os.environ["RAN"]).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_asked(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    model = with_config(checkpoint("llama"), tmp_path / "model", model_type="own", auto_map=classes)
    (model / "own.py").write_text(REMOTE)
    with pytest.raises(tapetum.UserError, match=r"model\.trust_remote_code=true"):
        quick_train(model, mixed_rows("llama"), tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    run = quick_train(model, mixed_rows("llama"), tmp_path / "run", **{"model.trust_remote_code": True})
    assert run.metrics[1]["logprob_gap"] < 1e-4 and (run.path / "final/own.py").exists() and (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
        ("mistral3", "mistral_medium_3_5"),
        ("smolvlm", "smolvlm_v2"),
        ("qwen3_5", "qwen3_8"),
    ],
)
def test_real_templates_give_the_processors_ids_and_carry_tools(checkpoint, tmp_path, family, template):
    def look() -> list:
        """Look at the screen."""

    model = shutil.copytree(checkpoint(family), tmp_path / "model")
    shutil.copyfile(Path(trl.__file__).parent / f"chat_templates/{template}.jinja", model / "chat_template.jinja")
    parts = assemble(model, ROWS)
    oracle = ChatOracle(model)
    for row, problem in zip(ROWS, build_problems(parts), strict=True):
        assert problem.prompt.ids.tolist() == oracle.inputs(row)["input_ids"][0].tolist()
    builder = parts.problems("data.train").builder
    chat = [{"role": role, "content": [{"type": "text", "text": "Be brief."}]} for role in ("system", "user")]
    assert "Look at the screen" in builder.template.render(chat, [tf.utils.get_json_schema(look)])
    after = builder.template.continuation(
        [{"role": "tool", "content": [{"type": "text", "text": "Seen"}, {"type": "image"}]}]
    )
    assert "Seen" in after and len(builder._placeholder.findall(after)) == 1


def test_glm_stops_on_the_next_roles_tag_and_learns_it(checkpoint):
    turns = zip(("user", "assistant") * 2, "QARB", strict=True)
    parts = assemble(checkpoint("glm4v"), [{"messages": [{"role": r, "content": c} for r, c in turns]}], method="sft")
    (problem,) = build_problems(parts, "data.train/replies")
    texts = [parts.pretrained.detokenize(segment.ids.tolist()) for segment in problem.replies[0].segments]
    assert texts == ["A<|user|>", "\nR<|assistant|>\n", "B<|user|>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma4", {"model.train_vision": True, "algorithm.kl": 0.1, "optim.activation_checkpointing": True}),
        exhaustive("glm4v", {"model.lora.rank": 2, "teacher": True, **GAME}),
        exhaustive("llava_onevision", {"model.train_vision": True, "parallel.tensor": 2}),
    ],
    ids=str,
)
def test_two_ranks_give_one_processs_run(checkpoint, tmp_path, family, keys):
    keys = {**keys, "optim.eps": 1e-3, "rollout.prompts": 3}
    if keys.pop("teacher", None):
        keys["teacher.path"] = checkpoint(family, seed=1)
    one = quick_train(checkpoint(family), ROWS, tmp_path / "one", **{**keys, "parallel.tensor": 1})
    for steps in (1, 2):
        quick_train(checkpoint(family), ROWS, tmp_path / "two", **keys, **{"parallel.processes": 2, "steps": steps})
    for ours, theirs in zip(read_lines(tmp_path / "two/metrics.jsonl"), one.metrics, strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3) and ours["logprob_gap"] < 1e-4
    torch.testing.assert_close(final_weights(tmp_path / "two"), final_weights(one.path), rtol=0, atol=1e-5)
