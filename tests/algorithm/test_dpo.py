"""DPO against plain transformers and TRL, and the layouts in which pairs come."""

import json
import math

import pytest
import torch
from oracle import Oracle
from support import (
    ROOT,
    assemble,
    build_problems,
    encoded,
    exhaustive,
    final_weights,
    noise,
    paired_rows,
    relative_error,
    replies,
    write_lines,
)

import tapetum
from tapetum.cli import main
from tapetum.model.files.pretrained import Pretrained
from tapetum.run.folder import read_lines
from tools.make_checkpoint import FAMILIES, TEXT_ONLY

SMALL = {"steps": 3, "dpo.rows": 2, "model.dtype": "float32", "optim.lr": 1e-3, "scoring.workers": 1}
PROMPT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def said(text):
    return [{"role": "assistant", "content": text}]


def moved_on(checkpoint, family, rows, **keys):
    """A learner whose weights have left their reference, since every loss is log 2 until they do."""
    parts = assemble(checkpoint(family), rows, method="dpo", **keys)
    learner, _ = parts.learner_and_engine(model := parts.model())
    other = assemble(checkpoint(family, seed=1), rows, **keys).model()
    model.load_state_dict(other.state_dict())
    return parts, learner, model


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_vl", {"optim.tokens_per_microbatch": 1}),
        ("qwen3_vl", {"model.implementation": "transformers"}),
        ("qwen3_vl", {"model.implementation": "transformers", "optim.tokens_per_microbatch": 1}),
    ],
    ids=str,
)
def test_loss_and_gradients_equal_transformers(checkpoint, family, keys):
    rows = paired_rows(family)
    keys = {"model.train_vision": family not in TEXT_ONLY, "dpo.beta": 0.05, **keys}
    parts, learner, model = moved_on(checkpoint, family, rows, **keys)
    groups = replies(parts)
    assert all(len({one.windows[0].prompt for one in group.episodes}) == 1 for group in groups)
    loss = learner.accumulate(groups, learner.micro_batches(groups))
    policy = Oracle(checkpoint(family, seed=1))
    expected = policy.dpo_loss(Oracle(checkpoint(family)), rows, 0.05)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4) and abs(loss.item() - math.log(2)) > 1e-3
    policy.assert_gradients(model)


def test_one_batch_agrees_with_trl(checkpoint, tmp_path, monkeypatch):
    """But for two things that no model samples: TRL counts banned tokens, and the line break after the end token."""
    import trl
    from datasets import Dataset

    rows = [
        {"prompt": chat(f"What is {n}?"), "images": [noise(n)], "chosen": said("So" * n), "rejected": said("No")}
        for n in (1, 2, 3)
    ]
    monkeypatch.setattr(Pretrained, "banned", [])
    parts, learner, model = moved_on(checkpoint, "qwen3_vl", rows, **{"model.train_vision": True})
    groups = replies(parts)
    loss = learner.accumulate(groups, learner.micro_batches(groups))

    policy, reference = Oracle(checkpoint(seed=1)), Oracle(checkpoint())
    settings = trl.DPOConfig(
        tmp_path, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", max_length=None
    )
    trainer = trl.DPOTrainer(
        policy.model,
        reference.model,
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=policy.processor,
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    batch["completion_mask"][range(6), batch["completion_mask"].cumsum(1).argmax(1)] = 0
    theirs = trainer.compute_loss(policy.model, batch)
    theirs.backward()
    assert loss.item() == pytest.approx(theirs.item(), abs=1e-4)
    policy.assert_gradients(model)


def read(model, row, **keys):
    parts = assemble(model, [row], method="dpo", **keys)
    (problem,) = build_problems(parts, "data.train/replies")
    return problem.text, *(parts.pretrained.detokenize(one.sampled.ids.tolist()) for one in problem.replies)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": chat("Q"), "chosen": said("A"), "rejected": said("B")},
        {"chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {"chosen": json.dumps(chat("Q", "A")), "rejected": json.dumps(chat("Q", "B")), "id": 1},
        {
            "prompt": "Q",
            "chosen": chat("Q", "A"),
            "rejected": chat("Q", "B"),
            "messages": chat("Q", "A"),
            "score_chosen": 8,
        },
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B", "split": "hh"},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        {"messages": chat("Q", "A"), "rejected_response": "B"},
        {"messages": chat("Q", "A"), "rejected_response": said("B"), "rejected_images": None},
        {"messages": chat("Q", "A"), "rejected_messages": chat("Q", "B")},
        {"input": {"messages": chat("Q")}, "preferred_output": said("A"), "non_preferred_output": said("B")},
        {"conversations": chat("Q", "A"), "rejected_conversations": chat("Q", "B")},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"text": json.dumps({"question": "Q", "chosen": "A", "rejected": "B"})},
    ],
    ids=lambda row: "-".join(row),
)
def test_peers_pairs(checkpoint, row):
    assert read(checkpoint(), row) == (PROMPT, "A<|im_end|>", "B<|im_end|>")


def test_whole_conversations_with_an_image_between_tags(checkpoint, tmp_path):
    noise(0).save(path := tmp_path / "a.png")
    tagged = {"chosen": chat(f"<img>{path}</img>Q", "A"), "rejected": chat(f"<img>{path}</img>Q", "B")}
    ours = {"prompt": "<image>Q", "images": [str(path)], "chosen": "A", "rejected": "B"}
    assert read(checkpoint(), tagged) == read(checkpoint(), ours)


def test_shared_turns_are_the_prompt_whatever_their_layout(checkpoint):
    system = [{"role": "system", "content": "S"}]
    image = {"bytes": encoded(noise(0)), "path": None}
    inline = [{"type": "image", "image": image}, {"type": "text", "text": "Q"}]
    rows = [
        {
            "chosen": system + chat("<image>Q", "x", "R", "A"),
            "rejected": system + chat("<image>Q", "x", "R", "B"),
            "images": [image],
        },
        {"prompt": system, "chosen": chat(inline, "x", "R", "A"), "rejected": chat(inline, "x", "R", "B")},
        {
            "system": "S",
            "messages": chat("Q", "x", "R", "A"),
            "rejected_response": "B",
            "image": image,
            "rejected_images": [image],
        },
        {"system": "S", "query": "R", "history": [["Q", "x"]], "good": "A", "bad": "B", "image": image},
    ]
    named = {"data.columns": {"chosen": "good", "rejected": "bad"}}
    (found,) = {read(checkpoint(), row, **(named if "good" in row else {})) for row in rows}
    assert found[0].count("<|image_pad|>") == 1 and "system\nS" in found[0] and "assistant\nx<|im_end|>" in found[0]
    assert found[1:] == ("A<|im_end|>", "B<|im_end|>")


def test_rlaif_v(checkpoint):
    row = {"ds_name": "RLAIF-V", "image": {"bytes": encoded(noise(0), "JPEG"), "path": "1.jpg"}, "question": "Q"}
    row |= {"chosen": "A", "rejected": "B", "origin_split": '{"model": "x"}', "idx": "1", "image_path": "coco/1.jpg"}
    prompt, *pair = read(checkpoint(), row)
    assert prompt.count("<|image_pad|>") == 1 and pair == ["A<|im_end|>", "B<|im_end|>"]


def test_a_reply_may_span_tool_calls_whose_results_are_not_trained(checkpoint):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    row = {"messages": [*chat("Q"), call, {"role": "tool", "content": "777"}, *said("A")], "rejected_response": "B"}
    prompt, chosen, rejected = read(checkpoint(), row)
    assert (prompt, rejected) == (PROMPT, "B<|im_end|>")
    assert '"name": "f"' in chosen and chosen.endswith("A<|im_end|>") and "777" not in chosen


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "are the same"),
        (
            {"prompt": "Q", "chosen": "A", "rejected": [{"role": "assistant", "content": "A", "name": "b"}]},
            "are the same",
        ),
        ({"prompt": "Q", "chosen": "A"}, "missing or empty"),
        ({"prompt": "Q", "chosen": None, "rejected": "B"}, "missing or empty"),
        ({"prompt": "Q", "chosen": "A", "rejected": " "}, "missing or empty"),
        ({"chosen": chat("Q", "A"), "rejected": chat("Q")}, "missing or empty"),
        ({"chosen": chat("Q", "A"), "rejected": chat("R", "B")}, "share no prompt"),
        ({"chosen": chat("Q", "A"), "rejected": said("B"), "prompt": "Q"}, "only a reply"),
        ({"prompt": chat("Q", "C"), "chosen": "A", "rejected": "B"}, "not the chosen one"),
        (
            {"messages": chat("Q", "A"), "rejected_response": "B", "images": [noise(1)], "rejected_images": [noise(2)]},
            "share no prompt",
        ),
    ],
)
def test_bad_pairs_are_named(checkpoint, row, cause):
    with pytest.raises(AssertionError, match=cause):
        read(checkpoint(), row)


def test_bad_pairs_are_skipped_and_counted_and_check_shows_the_rest(checkpoint, tmp_path, capsys):
    good = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    rows = write_lines(tmp_path / "rows.jsonl", [good, good | {"rejected": "A"}, {"chosen": chat("Q", "A")}, good])
    words = [f"model.path={checkpoint()}", f"data.train={rows}"]
    assert main(["check", *words]) == 2
    shown = capsys.readouterr()
    assert "2 row(s) cannot be used" in shown.err and "[[A<|im_end|>]]" in shown.out and "[[B<|im_end|>]]" in shown.out
    assert main(["dpo", *words, "steps=2", "dpo.rows=2", f"output={tmp_path / 'run'}"]) == 0
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["bad_rows"] == 2


@pytest.mark.parametrize("start", ["adapter", *(pytest.param(one, marks=pytest.mark.slow) for one in ("full", "int4"))])
def test_a_run_starts_at_log_two_and_keeps_its_reference_when_resumed(checkpoint, tmp_path, start):
    rows = paired_rows()
    keys = {**SMALL, "data.eval": rows, "checkpoint.best": "accuracy"}
    if start == "adapter":
        first = tapetum.dpo(checkpoint(), rows, output=tmp_path / "first", **SMALL, **{"model.lora.rank": 4})
        keys["model.lora.path"] = first.path / "adapter"
    elif start == "int4":
        keys |= {"model.lora.rank": 4, "model.quantize": "int4"}
    run = tapetum.dpo(checkpoint(), rows, output=tmp_path / "whole", **keys)
    before, after = run.evaluations
    assert [run.metrics[0]["loss"], before["loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert after["loss"] < 0.68 and after["accuracy"] == 1 and before["accuracy"] == 0.5
    assert after["margin"] == pytest.approx(after["chosen_reward"] - after["rejected_reward"])
    pair = read_lines(run.path / "rollouts/step-000001.jsonl")[0]["completions"]
    assert [(one["preference"], one["text"][:2]) for one in pair] == [("chosen", "It"), ("rejected", "No")]

    tapetum.dpo(checkpoint(), rows, output=tmp_path / "cut", callbacks=lambda event, line: line["step"] == 1, **keys)
    tapetum.dpo(checkpoint(), rows, output=tmp_path / "cut", **keys)
    torch.testing.assert_close(final_weights(tmp_path / "cut"), final_weights(run.path), rtol=0, atol=0)
    assert tapetum.evaluate(run.path, rows)["loss"] == pytest.approx(after["loss"], abs=1e-5)


def test_metrics_are_means_over_pairs_and_a_reward_scores_held_out_answers(checkpoint, tmp_path):
    rows = [{"chosen": chat(f"Q{n}", "A" * 9**n), "rejected": chat(f"Q{n}", "B"), "answer": "A"} for n in range(3)]
    keys = {**SMALL, "dpo.rows": 3, "data.eval": rows, "eval.every": 1, "rollout.max_new_tokens": 2}
    run = tapetum.dpo(checkpoint(), rows, reward="exact_match", output=tmp_path, **keys)
    for name in ("loss", "margin", "accuracy", "chosen_reward"):
        assert run.metrics[2][name] == pytest.approx(run.evaluations[2][name], abs=1e-4)
    assert "reward" in run.evaluations[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"optim.tokens_per_microbatch": 1},
        {"parallel.pipeline": 2, "model.lora.rank": 4},
        {"model.implementation": "transformers"},
        *(exhaustive({f"parallel.{kind}": 2}) for kind in ("tensor", "context", "expert")),
    ],
    ids=str,
)
def test_two_ranks_match_one_process(checkpoint, tmp_path, layout):
    model, rows = checkpoint("qwen3_vl_moe"), paired_rows()
    keys = {**SMALL, "dpo.rows": 3, "optim.eps": 1e-3, "data.eval": rows, "device": "cpu"}
    keys["model.lora.rank"] = layout.get("model.lora.rank", 0)
    one = tapetum.dpo(model, rows, output=tmp_path / "one", **keys)
    two = tapetum.dpo(model, rows, output=tmp_path / "two", **{**keys, "parallel.processes": 2, **layout})
    for name in ("loss", "grad_norm", "margin"):
        assert [line[name] for line in two.metrics] == pytest.approx([line[name] for line in one.metrics], 1e-3, 1e-4)
    assert two.evaluations[-1]["loss"] == pytest.approx(one.evaluations[-1]["loss"], abs=1e-4)
    ours = final_weights(two.path)
    assert all(relative_error(ours[name], weight) < 1e-4 for name, weight in final_weights(one.path).items())


def test_the_recipe_on_a_tiny_model(checkpoint, tmp_path):
    rows = write_lines(
        tmp_path / "pairs.jsonl", [{"prompt": f"Q{n}", "chosen": "A", "rejected": "B"} for n in range(64)]
    )
    recipe = ROOT / "recipes/dpo-qwen3-vl-8b-lora.yaml"
    assert not main(["dpo", str(recipe), f"model.path={checkpoint()}", f"data.train={rows}", f"output={tmp_path}/run"])
    first, second = read_lines(tmp_path / "run/metrics.jsonl")
    assert first["margin"] == 0 < second["margin"] and (tmp_path / "run/adapter").is_dir()
