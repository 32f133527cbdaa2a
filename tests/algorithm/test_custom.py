"""A user's own advantage and loss, the entropy bonus, and callbacks."""

import pytest
import torch
from oracle import Oracle
from support import assemble, final_weights, mixed_rows, quick_train, sample

import tapetum
from tapetum.model.native import head
from tapetum.run.folder import read_lines

CODE = """
import torch

def clip(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.999, 1.001) * advantages)

def grpo(rewards):
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
"""
ROWS = mixed_rows("qwen2")


def test_restating_clip_and_grpo_gives_the_same_run(checkpoint, tmp_path):
    (tmp_path / "own.py").write_text(CODE)
    usual = {"algorithm": {"updates": 2, "clip_low": 0.001, "clip_high": 0.001}, "optim.eps": 1e-4}
    own = {"algorithm": {"updates": 2, "loss": f"{tmp_path}/own.py:clip", "advantage": f"{tmp_path}/own.py:grpo"}}
    built_in = quick_train(checkpoint("qwen2"), ROWS, tmp_path / "a", **usual)
    restated = quick_train(checkpoint("qwen2"), ROWS, tmp_path / "b", **{**usual, **own})
    assert built_in.metrics[0]["clipped"] > 0
    assert [line["loss"] for line in restated.metrics] == pytest.approx(
        [line["loss"] for line in built_in.metrics], abs=1e-6
    )
    torch.testing.assert_close(final_weights(restated.path), final_weights(built_in.path), rtol=0, atol=1e-6)


def test_a_custom_loss_gets_every_completion_and_what_it_names(checkpoint, tmp_path):
    seen = []

    def loss(logprobs, reference_logprobs, sequences, **rest):
        seen.append((len(sequences.unique()), (logprobs - reference_logprobs).abs().max().item(), set(rest)))
        return -logprobs

    def advantage(lengths, scores, truncated):
        assert len(scores) == len(truncated) == 4
        return lengths * 0

    keys = {"steps": 1, "algorithm.loss": loss, "algorithm.advantage": advantage, "rollout.top_k": 1}
    run = quick_train(checkpoint("qwen2"), ROWS, tmp_path, **keys)
    assert seen == [(8, 0, {"old_logprobs", "sampler_logprobs", "advantages", "entropy", "lengths"})]
    assert run.metrics[0]["grad_norm"] > 0
    tapetum.export(tmp_path, tmp_path / "exported")


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("loss", lambda logprobs: logprobs.mean(), "a loss for each token, not the shape"),
        ("loss", lambda advantages: advantages, "no gradient"),
        ("loss", lambda log_probs: 0, "it asks for log_probs, and can have logprobs"),
        ("loss", lambda teacher_logprobs: 0, "needs teacher.path"),
        ("loss", "nowhere.py:f", "no such file"),
        ("advantage", lambda rewards: rewards[1:], "a finite number for each reward"),
        ("advantage", lambda rewards: rewards * float("nan"), "a finite number for each reward"),
        ("advantage", lambda rewards: 1 / 0, r"ZeroDivisionError.*test_custom.py, line"),
    ],
)
def test_mistakes_name_their_key(checkpoint, tmp_path, key, function, message):
    with pytest.raises(tapetum.UserError, match=rf"algorithm\.{key}.*{message}"):
        quick_train(checkpoint("qwen2"), ROWS, tmp_path, **{f"algorithm.{key}": function})


def test_the_entropy_bonus_has_transformers_gradient(checkpoint, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 320 * 2))
    rows = mixed_rows()[:2]
    parts = assemble(checkpoint(), rows, **{"algorithm.entropy": 3.0, "rollout.temperature": 0.7})
    learner, engine = parts.learner_and_engine(model := parts.model())
    groups = sample(parts, engine)
    for episode in groups[0].episodes:
        episode.advantage = 0.0
    learner.accumulate(groups, learner.micro_batches(groups))
    oracle = Oracle(checkpoint())
    oracle.backward(rows, groups, 0.7)
    tokens = sum(episode.length for group in groups for episode in group.episodes)
    for row, group in zip(rows, groups, strict=True):
        for episode in group.episodes:
            logprobs = oracle.distributions(row, episode.ids, 0.7).clamp(min=-1e4)
            (3.0 * (logprobs.exp() * logprobs).sum() / tokens).backward()
    oracle.assert_gradients(model)


def test_a_callback_sees_every_line_and_ends_the_run_with_a_model(checkpoint, tmp_path):
    events = []

    def watch(event, line):
        events.append((event, line["step"]))
        return event == "step" and line["step"] == 2

    run = quick_train(checkpoint("qwen2"), {"train": ROWS, "eval": ROWS}, tmp_path, steps=9, callbacks=[watch])
    assert events == [("eval", 0), ("step", 1), ("step", 2), ("eval", 2)]
    assert (run.path / "final").exists() and len(read_lines(run.path / "metrics.jsonl")) == 2
