"""Supervised training against plain transformers, and how conversations become targets."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import trl
from oracle import Oracle
from support import (
    answered_rows,
    assemble,
    build_problems,
    final_weights,
    mixed_rows,
    noise,
    relative_error,
    replies,
    write_lines,
)

import tapetum
from tapetum.cli import main
from tapetum.run.folder import read_lines
from tools.make_checkpoint import FAMILIES, TEXT_ONLY

REPLIES = "data.train/replies"
SMALL = {"steps": 3, "sft.rows": 2, "model.dtype": "float32", "optim.lr": 1e-3, "scoring.workers": 1}


def chat(*turns):
    roles = ("user", "assistant") * len(turns)
    return [
        turn if isinstance(turn, dict) else {"role": role, "content": turn}
        for role, turn in zip(roles, turns, strict=False)
    ]


def with_template(folder, tmp_path, name):
    copy = shutil.copytree(folder, tmp_path / name)
    shutil.copyfile(Path(trl.__file__).parent / f"chat_templates/{name}.jinja", copy / "chat_template.jinja")
    return copy


def targets(model, row, **keys):
    """The prompt's text, and each later segment's, with those that are trained on in brackets."""
    parts = assemble(model, [row], method="sft", **keys)
    (problem,) = build_problems(parts, REPLIES)
    texts = [(parts.pretrained.detokenize(s.ids.tolist()), s.is_sampled) for s in problem.replies[0].segments]
    return problem.text, [[text] if trained else text for text, trained in texts]


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_transformers(checkpoint, family):
    rows = answered_rows(family)
    parts = assemble(checkpoint(family), rows, method="sft", **{"model.train_vision": family not in TEXT_ONLY})
    learner, _ = parts.learner_and_engine(model := parts.model())
    groups = replies(parts)
    loss = learner.accumulate(groups, learner.micro_batches(groups))
    oracle = Oracle(checkpoint(family))
    written = [oracle.tokenizer(row["response"] + "<|im_end|>")["input_ids"] for row in rows]
    expected = -torch.cat([oracle.logprobs(row, ids) for row, ids in zip(rows, written, strict=True)]).mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    oracle.assert_gradients(model)


def test_several_turns_with_images_equal_one_pass_over_the_whole_chat(checkpoint):
    row = {"messages": chat("<image>One?", "Yes", "And <image>?", "No"), "images": [noise(1), noise(2, (96, 64))]}
    parts = assemble(checkpoint(), [row], method="sft", **{"model.train_vision": True})
    learner, _ = parts.learner_and_engine(model := parts.model())
    (group,) = replies(parts)
    learner.accumulate([group], learner.micro_batches([group]))
    (episode,) = group.episodes
    assert parts.pretrained.detokenize(episode.sampled.ids.tolist()) == "Yes<|im_end|>No<|im_end|>"
    oracle = Oracle(checkpoint())
    first = {"problem": "<image>One?", "images": row["images"][:1]}
    logprobs = oracle.logprobs(first, episode.ids, observed=[{"images": row["images"][1:]}])
    (-logprobs[episode.mask].mean()).backward()
    assert max(relative_error(ours, theirs) for _, ours, theirs in oracle.gradient_pairs(model)) < 1e-3


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "Q", "response": "A"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": chat("Q"), "completion": [{"role": "assistant", "content": "A"}]},
        {"query": "Q", "response": "A", "history": []},
        {"messages": chat("Q", "A"), "answer": "other"},
        {"messages": chat("Q", "A", "unanswered")},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    ],
    ids=lambda row: "-".join(row),
)
def test_peers_rows(checkpoint, row):
    assert targets(checkpoint(), row) == ("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", [["A<|im_end|>"]])


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss": 0}, {"weight": 0}])
def test_a_reply_marked_as_context_is_not_trained(checkpoint, flag):
    row = {"messages": chat("Q", {"role": "assistant", "content": "bad", **flag}, "Again", "good")}
    between = "\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n"
    assert targets(checkpoint(), row)[1] == ["bad<|im_end|>", between, ["good<|im_end|>"]]


def test_thinking_is_kept_in_every_reply_after_the_prompt_that_sampling_has(checkpoint, tmp_path, caplog):
    model = with_template(checkpoint("qwen3_5"), tmp_path, "qwen3_6")
    sampled = build_problems(assemble(model, [{"problem": "Q"}]))[0].text
    assert sampled.endswith("<think>\n")
    for reply, thought in (("<think>\nhm\n</think>\n\nA", "hm"), ("hm</think>A", "hm"), ("A", "")):
        assert targets(model, {"problem": "Q", "response": reply}) == (
            sampled,
            [[f"{thought}\n</think>\n\nA<|im_end|>"]],
        )
    row = {"messages": chat("<image>Q", "<think>one</think>A", "R", "<think>two</think>B"), "images": [noise(0)]}
    first, between, second = targets(model, row)[1]
    assert first == ["one\n</think>\n\nA<|im_end|>"] and second == ["two\n</think>\n\nB<|im_end|>"]
    assert between == "\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n<think>\n" and not caplog.text
    off = {"model.template_kwargs.enable_thinking": False}
    with pytest.raises(tapetum.UserError, match="leaves the model no place to think"):
        assemble(model, [{"problem": "Q", "response": "hm</think>A"}], **off).problems("data.train/replies").vet()


@pytest.mark.parametrize(("reply", "target"), [("<think>hm</think>A", "hm</think>A"), ("hm</think>A", "hm</think>A")])
def test_a_response_prefix_is_not_written_twice(checkpoint, reply, target):
    prompt, rest = targets(checkpoint(), {"problem": "Q", "response": reply}, **{"data.response_prefix": "<think>"})
    assert prompt.endswith("assistant\n<think>") and rest == [[f"{target}<|im_end|>"]]


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen2_5_vl"])
def test_stored_tool_calls_are_rendered_as_objects(checkpoint, tmp_path, template):
    def row(name, arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
        return {"messages": chat("Q", call, {"role": "tool", "content": "7"}, "Seven")}

    model = with_template(checkpoint(), tmp_path, template)
    pq.write_table(pa.Table.from_pylist([row("add", {"a": 1}), row("find", {"b": "x"})]), tmp_path / "rows.parquet")
    parts = assemble(model, tmp_path / "rows.parquet", method="sft")
    expected = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert (
        parts.pretrained.detokenize(build_problems(parts, REPLIES)[0].replies[0].segments[0].ids.tolist()) == expected
    )
    call, result, answer = targets(model, row("add", '{"a": 1}'))[1]
    assert call == [expected] and "<tool_response>\n7\n</tool_response>" in result and answer == ["Seven<|im_end|>"]


def test_boxes_are_rescaled_where_declared_and_else_check_asks(checkpoint, tmp_path, capsys, caplog):
    noise(0, (2000, 1000)).save(tmp_path / "a.png")
    row = {"messages": chat("<image>Find <ref-object>", "<bbox>"), "images": [str(tmp_path / "a.png")]}
    row["objects"] = {"ref": ["it"], "bbox": [[500, 250, 2000, 1000]]}
    small = {"model.processor.max_pixels": 224 * 112}
    _, reply = targets(checkpoint("qwen2_5_vl"), row, **small)
    assert reply == [["[56, 28, 224, 112]<|im_end|>"]] and not caplog.text
    assert targets(checkpoint(), row, **small)[1] == [["[250, 250, 1000, 1000]<|im_end|>"]]
    rows = write_lines(
        tmp_path / "rows.jsonl", [{"problem": "?", "image": "a.png", "response": "[500, 250, 900, 900]"}]
    )
    words = [f"model.path={checkpoint('qwen2_5_vl')}", f"data.train={rows}", "model.processor.max_pixels=25088"]
    assert main(["check", *words]) == 2 and "from 2000 x 1000 to 224 x 112" in capsys.readouterr().err
    assert main(["check", *words, "data.boxes=model"]) == 0
    assert "[[[500, 250, 900, 900]<|im_end|>]]" in capsys.readouterr().out


def test_a_run_learns_resumes_exports_and_starts_grpo(checkpoint, tmp_path):
    rows = [*answered_rows(), {"messages": chat("Q", {"role": "assistant", "content": "A", "loss": False})}]
    keys = {**SMALL, "data.eval": {"text": rows[:1], "rest": rows[1:]}, "model.lora.rank": 4, "checkpoint.best": "loss"}
    run = tapetum.sft(checkpoint(), rows, output=tmp_path / "whole", **keys)
    before, after = run.evaluations
    assert after["loss"] < before["loss"] and (after["rows"], after["rest/skipped_rows"]) == (4, 1)
    assert run.metrics[-1]["bad_rows"] == 1 and "reward" not in run.metrics[0]
    oracle = Oracle(checkpoint())
    expected = -oracle.logprobs(rows[0], oracle.tokenizer("It is<|im_end|>")["input_ids"]).mean().item()
    assert before["text/loss"] == pytest.approx(expected, abs=1e-4)
    (completion,) = read_lines(run.path / "rollouts/step-000001.jsonl")[0]["completions"]
    assert completion["text"].startswith("It is") and all(completion["mask"])

    tapetum.sft(checkpoint(), rows, output=tmp_path / "cut", callbacks=lambda event, line: line["step"] == 1, **keys)
    tapetum.sft(checkpoint(), rows, output=tmp_path / "cut", **keys)
    assert main(["export", str(tmp_path / "cut"), str(tmp_path / "exported/final"), "step=best"]) == 0
    torch.testing.assert_close(final_weights(tmp_path / "exported"), final_weights(run.path), rtol=0, atol=0)
    assert tapetum.evaluate(run.path, {"eval": {"all": rows}})["loss"] == pytest.approx(after["loss"], abs=1e-5)

    grpo = {"steps": 1, "rollout": {"prompts": 1, "group": 2, "max_new_tokens": 2}, "scoring.workers": 1}
    with pytest.raises(tapetum.UserError, match="method: was 'sft', now 'grpo'"):
        tapetum.train(checkpoint(), rows, "exact_match", output=run.path, **grpo, **{"model.lora.rank": 4})
    model = {"path": checkpoint(), "lora": {"path": run.path / "adapter"}}
    started = tapetum.train(model, rows[:1], "exact_match", output=tmp_path / "grpo", **grpo)
    torch.testing.assert_close(final_weights(started.path), final_weights(run.path), rtol=0, atol=1e-6)


def test_the_command_takes_epochs_and_scores_held_out_answers(checkpoint, tmp_path, capsys):
    rows = write_lines(
        tmp_path / "rows.jsonl", [{"problem": f"Q{n}", "response": "A", "answer": "A"} for n in range(5)]
    )
    keys = {"model.path": checkpoint(), "data.train": rows, "data.eval": rows, "reward": "exact_match", "epochs": 6}
    keys |= {**SMALL, "optim.lr": 3e-3, "rollout.max_new_tokens": 3, "output": tmp_path / "run"}
    assert main(["sft", *(f"{key}={value}" for key, value in keys.items())]) == 2
    assert "epochs=6 is 15 steps, not 3" in capsys.readouterr().err
    assert main(["sft", *(f"{key}={value}" for key, value in keys.items() if key != "steps")]) == 0
    assert "Held-out reward: 0.000 before, 1.000 after" in capsys.readouterr().out
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 15
    assert main(["eval", str(tmp_path / "run"), "step=15"]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == 1


def test_rows_without_replies_are_refused(checkpoint, tmp_path):
    with pytest.raises(tapetum.UserError, match=r"no reply to train on.*data\.columns\.response"):
        tapetum.sft(checkpoint(), mixed_rows(), output=tmp_path, **SMALL)
    assert targets(checkpoint(), {"problem": "Q", "answer": 3}, **{"data.columns.response": "answer"})[1] == [
        ["3<|im_end|>"]
    ]
