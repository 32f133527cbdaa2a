"""On-policy distillation against plain transformers."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from oracle import Oracle
from support import ROOT, VARIED, arguments, assemble, mixed_rows, noise, quick_train, sample, write_lines

import tapetum
from tapetum.cli import main
from tapetum.config.load import load_config
from tapetum.launch.run import open_trainer
from tapetum.methods.distillation import teacher_samples
from tapetum.run.folder import read_lines
from tools.make_checkpoint import FAMILIES, TEXT_ONLY

TEACHERS = {"qwen3_vl": "qwen2_5_vl", "qwen2_vl": "qwen3_5", "qwen2": "qwen3"}  # with other patch sizes


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_equal_transformers(checkpoint, family):
    rows = mixed_rows(family)
    teacher = checkpoint(TEACHERS[family]) if family in TEACHERS else checkpoint(family, seed=1)
    keys = {"teacher.path": teacher, "teacher.weight": 0.5, "rollout.temperature": 0.7}
    parts = assemble(checkpoint(family), rows, **keys, **{"model.train_vision": family not in TEXT_ONLY})
    learner, engine = parts.learner_and_engine(model := parts.model())
    groups = sample(parts, engine, limits=(4, 1, 6))
    episodes = [(rows[group.problem.row], episode) for group in groups for episode in group.episodes]
    learner.accumulate(groups, learner.micro_batches(groups))
    student, master = Oracle(checkpoint(family)), Oracle(teacher)
    for row, episode in episodes:
        with torch.no_grad():
            taught = master.logprobs(row, episode.ids, 0.7)
        assert np.abs(episode.teacher_logprobs - taught.numpy()).max() < 1e-4
        logprobs = student.logprobs(row, episode.ids, 0.7)
        advantages = episode.advantage + 0.5 * (taught - logprobs.detach())
        (-(advantages * logprobs).sum() / sum(one.length for _, one in episodes)).backward()
    student.assert_gradients(model)


@pytest.mark.slow
def test_a_teacher_sees_an_episodes_images_in_its_own_way(checkpoint, tmp_path):
    class Game:
        def reset(self, **row):
            return [noise(5)]

        def step(self, text):
            return [noise(6, (128, 64)), "Again"], 0.0, False

    row = {"problem": "Play"}
    keys = {
        "model.path": checkpoint(),
        "teacher.path": checkpoint("qwen2_5_vl"),
        "data.train": [row],
        "environment": Game,
    }
    keys |= {"rollout": {"prompts": 1, "group": 2, "max_new_tokens": 3, "max_turns": 2, "keep_images": 1}}
    with ExitStack() as cleanup:
        trainer = open_trainer(load_config(None, {**keys, "output": tmp_path, "model.dtype": "float32"}), cleanup)
        batch = trainer.source.batch(0)
        assert trainer.learner.update(batch.minibatches, 0.0)["grad_norm"] > 0
        (group,) = batch.trained
        supplies = trainer.source.supplies
        shown = supplies.thread.run(teacher_samples(supplies.teacher_rows, group, [0, 1]))
    oracle = Oracle(checkpoint("qwen2_5_vl"))
    for episode, seen, taught in zip(group.episodes, shown.values(), group.teacher_logprobs, strict=True):
        assert len(seen.tokens) != len(episode) and (seen.targets == episode.sampled.ids).all()
        opening = {"problem": "Play<image>", "images": [noise(5)]}
        expected = oracle.logprobs(opening, seen.tokens.ids, observed=[{"images": [noise(6, (128, 64))]}])[seen.mask]
        assert taught == pytest.approx(expected.detach().numpy(), abs=1e-4)


def test_alone_it_brings_the_student_closer_and_a_reward_only_evaluates(checkpoint, tmp_path):
    keys = {"teacher.path": checkpoint("qwen2", seed=1), "rollout.group": 1, "rollout.prompts": 16, "steps": 12}
    rows = mixed_rows("qwen2")
    with pytest.raises(tapetum.UserError, match=r"eval\.reward is not set"):
        quick_train(checkpoint("qwen2"), {"train": rows, "eval": rows}, tmp_path, None, **keys)
    run = quick_train(
        checkpoint("qwen2"), {"train": rows, "eval": rows}, tmp_path, None, **keys, **{"eval.reward": VARIED}
    )
    assert "reward" not in run.metrics[0] and run.evaluations[0]["reward"] > 0
    first, last = (np.mean([line["teacher_kl"] for line in lines]) for lines in (run.metrics[:3], run.metrics[-3:]))
    assert last < first
    completion = read_lines(tmp_path / "rollouts/step-000001.jsonl")[0]["completions"][0]
    assert len(completion["teacher_logprobs"]) == len(completion["ids"]) and completion["advantage"] == 0


def test_the_command_line_can_take_a_files_reward_away(checkpoint, tmp_path):
    (tmp_path / "c.yaml").write_text(f"reward: {VARIED}")
    rows = write_lines(tmp_path / "rows.jsonl", mixed_rows("qwen2"))
    keys = {"teacher.path": checkpoint("qwen2", seed=1), "reward": "null", "steps": 1}
    assert (
        main(["train", str(tmp_path / "c.yaml"), *arguments(checkpoint("qwen2"), rows, tmp_path / "run", **keys)]) == 0
    )
    assert "reward" not in read_lines(tmp_path / "run/metrics.jsonl")[0]


def test_tied_groups_all_train_and_are_not_refilled(checkpoint, tmp_path, caplog):
    keys = {"teacher": {"path": checkpoint(seed=1), "processor": {"max_pixels": 4096}}, "algorithm.max_refills": 3}
    run = quick_train(checkpoint(), mixed_rows(), tmp_path, lambda completions: [1.0] * len(completions), **keys)
    assert all(line["tied"] == 1 and line["groups"] == 2 and line["grad_norm"] > 0 for line in run.metrics)
    assert "no advantage" not in caplog.text


def test_spare_rows_of_a_wider_head_are_banned(checkpoint, tmp_path):
    wide = Oracle(checkpoint("qwen3"))
    wide.model.resize_token_embeddings(384, mean_resizing=False)
    wide.model.save_pretrained(shutil.copytree(checkpoint("qwen3"), tmp_path / "wide"))
    parts = assemble(checkpoint("qwen3"), mixed_rows("qwen3"), **{"teacher.path": tmp_path / "wide"})
    learner, engine = parts.learner_and_engine(parts.model())
    assert abs(learner.update(sample(parts, engine), 0.0)["teacher_kl"]) < 1e-6


def test_other_tokens_or_end_tokens_are_refused_with_the_difference(checkpoint, tmp_path):
    def refusal(student, teacher, rows=None):
        with pytest.raises(tapetum.UserError, match=r"^teacher\.path") as caught:
            quick_train(student, rows or mixed_rows("qwen2"), tmp_path / "run", **{"teacher.path": teacher})
        return str(caught.value)

    assert "'<end_of_utterance>' to the student and None to it" in refusal(checkpoint("idefics3"), checkpoint())
    base = shutil.copytree(checkpoint("qwen2"), tmp_path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps({**settings, "eos_token": "<|endoftext|>"}))
    assert "student's end token is <|endoftext|>" in refusal(base, checkpoint("qwen2"))
    assert "a qwen2 model cannot take" in refusal(checkpoint(), checkpoint("qwen2"), mixed_rows())
    assert "is not a folder" in refusal(checkpoint(), ROOT / "no such folder")


def hinted_rows(family):
    """A hint alone, a hint with a larger image, other images alone, and neither."""
    rows = mixed_rows(family)
    shown = [{"problem": "The answer is 0."}, {"problem": "<image>It is 1. What?"}, {}, {}]
    if family in TEXT_ONLY:
        shown[1] = {"problem": "It is 1."}
    else:
        shown[1]["images"] = [noise(7, (192, 128))]
        shown[2]["images"] = [noise(8, (64, 160)), noise(9, (96, 96))]
    names = {"problem": "teacher_prompt", "images": "teacher_images"}
    pairs = list(zip(rows, shown, strict=False))
    return [row | {names[key]: x for key, x in own.items()} for row, own in pairs], [row | own for row, own in pairs]


@pytest.mark.parametrize("family", FAMILIES)
def test_self_distillation_gradients_equal_transformers(checkpoint, family):
    rows, for_teacher = hinted_rows(family)
    parts = assemble(checkpoint(family), rows, **{"teacher.path": checkpoint(family)})
    learner, engine = parts.learner_and_engine(model := parts.model())
    groups = sample(parts, engine, limits=(4, 2))
    episodes = [(group.problem.row, episode) for group in groups for episode in group.episodes]
    learner.accumulate(groups, learner.micro_batches(groups))
    oracle = Oracle(checkpoint(family))
    for row, episode in episodes:
        taught = oracle.logprobs(for_teacher[row], episode.ids).detach()
        assert np.abs(episode.teacher_logprobs - taught.numpy()).max() < 1e-4
        logprobs = oracle.logprobs(rows[row], episode.ids)
        advantages = episode.advantage + taught - logprobs.detach()
        (-(advantages * logprobs).sum() / sum(one.length for _, one in episodes)).backward()
    oracle.assert_gradients(model)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.lora.rank": 4, "model.train_vision": True},
        {"model.lora.rank": 4, "model.implementation": "transformers"},
        {"model.lora.path": "adapter"},
        pytest.param({"model.lora.rank": 4, "parallel.processes": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_under_lora_the_teacher_is_the_base_and_no_second_copy(checkpoint, tmp_path, monkeypatch, keys):
    rows, for_teacher = hinted_rows("qwen3_vl")
    if "model.lora.path" in keys:
        first = quick_train(checkpoint(), rows, tmp_path / "first", **{"model.lora.rank": 4, "optim.lr": 1e-2})
        keys = {"model.lora.path": first.path / "adapter"}
    keys = {"teacher.path": f"{checkpoint()}/", "rollout.prompts": 4, "optim.lr": 1e-2, **keys}
    parts = assemble(checkpoint(), rows, **keys)
    assert "teacher" not in parts.memory.resident
    load = type(parts.loader).load
    monkeypatch.setattr(type(parts.loader), "load", lambda self, *rest: None if self.frozen else load(self, *rest))
    quick_train(checkpoint(), rows, tmp_path / "run", None, **keys)
    oracle = Oracle(checkpoint())
    for group in read_lines(tmp_path / "run/rollouts/step-000002.jsonl"):
        completion = group["completions"][0]
        expected = oracle.logprobs(for_teacher[group["row"]], completion["ids"]).tolist()
        assert completion["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_hint_replaces_the_last_question_also_in_an_episode(checkpoint, tmp_path):
    class Game:
        def reset(self, **row):
            return "Go"

        def step(self, text):
            return "", 0.0, True

    content = [{"type": "image", "image": noise(1)}, {"type": "text", "text": "What?"}]
    row = {"messages": [{"role": "user", "content": content}], "teacher_prompt": "It is 1."}
    sharper = noise(2, (128, 128))
    keys = {"teacher.path": checkpoint(), "environment": Game, "steps": 1, "data.shuffle": False}
    quick_train(checkpoint(), [row, row | {"teacher_images": [sharper]}], tmp_path, None, **keys)
    for group, image in zip(read_lines(tmp_path / "rollouts/step-000001.jsonl"), (noise(1), sharper), strict=True):
        completion = group["completions"][0]
        expected = Oracle(checkpoint()).logprobs({"problem": "<image>It is 1.Go", "images": [image]}, completion["ids"])
        assert completion["teacher_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_self_distillation_recipe_on_a_tiny_model(checkpoint, tmp_path):
    rows = [{"problem": "<image>What?", "images": [noise(n)], "teacher_images": [noise(n + 2)]} for n in range(2)]
    keys = {"config": ROOT / "recipes/self-distillation-qwen3-vl-8b-lora.yaml", "teacher.path": checkpoint()}
    (line,) = quick_train(checkpoint(), rows, tmp_path, None, steps=1, **keys).metrics
    assert line["teacher_kl"] != 0 and line["grad_norm"] > 0
