"""Speculation changes no token, and leaves no trace of what it rejects."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from episodes import assert_turns_match_transformers, play
from support import NotingReads, assemble, final_weights, mixed_rows, quick_train, sample, tokens

from tapetum import kernels
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.rollout.native import drafts, verify
from tapetum.rollout.native.decode import Decoder
from tapetum.rollout.native.drafts import CONTEXT, NO_GUESS, Drafter
from tapetum.rollout.sequence import SequenceGroup
from tapetum.types import Segment
from tools.make_checkpoint import FAMILIES
from tools.other_families import HF_TEXT, HF_VISION

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PACKED = [name for name in (*HF_VISION, *HF_TEXT) if not name.startswith("qwen4")]
ON, OFF = {"rollout.speculate": True}, {"rollout.speculate": False}


def inform(drafter, groups, width):
    """It reads the very completions that will be drawn, and nothing else. A quarter of its guesses are then spoilt."""
    for group in groups:
        prompt = group.problem.prompt
        key = SequenceGroup(Request(prompt, (), SamplingParams(1, 1)), str).digest
        texts = [[0] * CONTEXT + prompt.ids.tolist() + episode.ids.tolist() for episode in group.episodes]
        drafter._add(texts, np.full(len(texts), key, np.uint64))
    rng = np.random.default_rng(0)
    spoilt = np.flatnonzero(drafter._table)
    spoilt = spoilt[rng.random(len(spoilt)) < 0.25]
    drafter._table[spoilt] = drafter._table[spoilt] & ~drafts._TOKEN | rng.integers(200, size=len(spoilt), dtype="u8")
    drafter.width = lambda sequences: width
    drafter.forget = drafter.catch_up = lambda: None


def with_and_without(model, rows, run, width=4, **keys):
    """`run(parts, engine)` gives groups."""
    plain, fast = (assemble(model, rows, **keys, **choice) for choice in (OFF, ON))
    weights = plain.model()
    with torch.no_grad():
        for name, weight in weights.named_parameters():
            weight += 0.02 * torch.randn_like(weight) * name.endswith("lora.up")
    expected = run(plain, plain.engine(weights))
    engine = fast.engine(weights)
    inform(engine.runner.drafter, expected, width)
    return run(fast, engine), expected, engine


def assert_same(groups, expected):
    assert tokens(groups) == tokens(expected)
    for ours, theirs in zip(groups, expected, strict=True):
        for one, other in zip(ours.episodes, theirs.episodes, strict=True):
            assert np.abs(one.logprobs - other.logprobs).max() < 1e-4
            assert np.array_equal(one.routes, other.routes)


def as_with_graphs(monkeypatch):
    """Batches are padded and kept, and each first takes a step while it is empty."""

    def start(self, *arguments):
        begin(self, *arguments)
        self.graphed = True

    def captured(step, *_, is_new):
        step()
        return SimpleNamespace(replay=step)

    begin = Decoder.__init__
    monkeypatch.setattr(Decoder, "__init__", start)
    monkeypatch.setattr("tapetum.rollout.native.decode.captured", captured)


def long_turns(parts, engine, limits=(70, 9, 2), **params):
    engine.stops = frozenset()
    return sample(parts, engine, limits, **params)


@pytest.mark.parametrize("family", [*FAMILIES, *PACKED])
def test_every_family_greedy_and_at_temperature_one(checkpoint, family):
    def run(parts, engine):
        return [*long_turns(parts, engine, (12, 5), top_k=1), *long_turns(parts, engine, (14, 9, 2))]

    rows = mixed_rows("qwen2" if family in HF_TEXT else family, video=False)[-1:]
    groups, expected, engine = with_and_without(checkpoint(family), rows, run, **{"model.packed": True})
    assert_same(groups, expected)
    assert engine.tokens_per_pass() > 1.5


@pytest.mark.parametrize(
    ("family", "width", "steps", "params", "keys"),
    [
        ("qwen3_vl", 8, 256, {"top_p": 0.9, "top_k": 20}, {"model.lora.rank": 4}),
        ("qwen3_5_moe", 8, 256, {}, {}),
        ("qwen3_5", 2, 1, {"top_p": 0.8}, {"rollout.max_batch": 2}),
        ("gemma4", 4, 256, {}, {"model.packed": True}),
    ],
    ids=str,
)
def test_past_a_page_and_over_many_passes(checkpoint, monkeypatch, family, width, steps, params, keys):
    monkeypatch.setattr("tapetum.rollout.native.decode._CPU_STEPS", steps)
    if steps > 1 and not torch.cuda.is_available():
        as_with_graphs(monkeypatch)
    rows, limits, step = mixed_rows(video=False)[:2], (140, 66, 2), verify.DraftBatch.step
    if INTERPRETED:  # which is slow, so only for a few passes: an early one, and those past a full page

        def interpreted_step(batch):
            passes.append(batch)
            kernels._INTERPRETED = len(passes) in (1, 3) or bool(batch.reads.lengths[batch.rows + 1])
            with NotingReads() as reads:
                step(batch)
            assert not (kernels._INTERPRETED and reads.found), "a CUDA graph could not hold it"
            kernels._INTERPRETED = False

        monkeypatch.setattr("tapetum.rollout.native.scheduler.DRAFTED_PASSES", 2)
        monkeypatch.setattr(kernels, "_INTERPRETED", False)
        monkeypatch.setattr(verify.DraftBatch, "step", interpreted_step)
        rows, limits, passes = rows[:1], (80, 6), []
    groups, expected, engine = with_and_without(
        checkpoint(family), rows, lambda *given: long_turns(*given, limits, **params), width, **keys
    )
    assert_same(groups, expected)
    assert engine.tokens_per_pass() > 1.4


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available() or not kernels.HAS_TRITON, reason="the kernels run directly, or cannot")
def test_with_the_gpus_kernels_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "past_a_page and 256 or drafts_come"]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
@pytest.mark.parametrize("ending", ["limits", "end tokens", "stop strings"])
def test_in_episodes(checkpoint, family, ending):
    def run(parts, engine):
        engine.stops = frozenset(range(0, 256, 9) if ending == "end tokens" else ())
        if ending == "stop strings":
            submit = engine.submit
            engine.submit = lambda one: submit(replace(one, params=replace(one.params, stop=tuple("aeiouAEIOU0123"))))
        if parts.config.rollout.speculate:
            return assert_turns_match_transformers(parts, engine, limits=(9, 14, 1))
        return play(parts, engine, limits=(9, 14, 1))[0]

    groups, expected, engine = with_and_without(checkpoint(family), mixed_rows()[:2], run)
    assert_same(groups, expected)
    assert engine.tokens_per_pass() > 1.4


@pytest.mark.parametrize("trace", ["state", "window", "cache"])
def test_a_trace_of_a_rejected_token_would_show(checkpoint, monkeypatch, trace):
    settle, step = verify.settle_first, verify.DraftBatch.step
    if trace == "state":
        monkeypatch.setattr(verify, "settle_first", lambda *given: settle(*given[:3], given[3] + 1))
    elif trace == "window":
        monkeypatch.setattr(torch.Tensor, "take_along_dim", lambda x, at, axis: x[:, -at.shape[1] :])
    else:

        def keeping_one_more(self):
            tails = self.sequences.tensors["newest"][1]
            tails += tails < 30
            step(self)

        monkeypatch.setattr(verify.DraftBatch, "step", keeping_one_more)
    groups, expected, _ = with_and_without(
        checkpoint("qwen3_5"), mixed_rows()[:1], lambda *given: long_turns(*given, (20,))
    )
    with pytest.raises(AssertionError):
        assert_same(groups, expected)


def drafted(drafter, contexts, keys, width):
    salts = drafter.salts(np.array(keys, np.uint64)).view(np.int64)
    given = (torch.tensor(values, device=drafter._factors.device) for values in (contexts, salts))
    return drafter.draft(*given, width).tolist()


def test_drafts_come_from_the_prompt_from_other_completions_and_from_no_other_row_first(checkpoint):
    drafter = Drafter(assemble(checkpoint()).model())
    text, other = list(range(1, 30)), [*range(1, 12), *range(100, 118)]
    drafter._add([[0] * CONTEXT + text, [0] * CONTEXT + other], np.array([1, 2], np.uint64))
    *found, unknown = drafted(drafter, [text[3:11], text[3:11], [7] * 4 + text[15:19], [999] * 8], [1, 2, 3, 1], 4)
    assert found == [[11, 12, 13, 14], [11, 100, 101, 102], [19, 20, 21, 22]] and unknown[:2] == [999, NO_GUESS]
    assert drafted(drafter, [[999] * 7 + [20]], [1], 8) == [list(range(20, 28))]
    drafter._add([[50] * CONTEXT + drafter._placeholders[:1]], np.array([1], np.uint64))
    assert drafted(drafter, [[50] * CONTEXT], [1], 2) == [[50, NO_GUESS]]


def test_drafts_are_sized_by_live_rows_and_acceptance(checkpoint):
    drafter = Drafter(assemble(checkpoint()).skeleton())
    drafter.costs = drafts.Costs(256, 0.25)

    def width(*acceptance):
        return drafter.width([SimpleNamespace(acceptance=share) for share in acceptance])

    widths = {share: [width(*[share] * rows) for rows in (4, 64, 128, 512)] for share in (0, 0.5, 0.95)}
    assert widths == {0: [1, 1, 1, 1], 0.5: [8, 2, 1, 1], 0.95: [8, 4, 2, 1]}
    assert width(0.95, 0.95, 0.95, 0.05) == 1  # the batch would still wait for the last


def test_a_new_sequence_starts_with_the_acceptance_of_those_before(checkpoint):
    """A GPU runs a whole turn between two decisions where the last batch's turns were all long."""
    drafter = Drafter(assemble(checkpoint()).skeleton())
    drafter.costs = drafts.Costs(256, 0.25)
    widths = []
    for seed in range(2):
        request = Request(Segment.text(list(range(1, 260))), (seed,), SamplingParams(32, 256))
        drafter.note_prompt(group := SequenceGroup(request, str))
        sequences = list(group.sequences.values())
        widths.append(drafter.width(sequences))
        for sequence in sequences:
            sequence.append(list(range(1, 250)), [0.0] * 249, 0, frozenset())
        drafter.note_drawn(sequences)
        drafter.catch_up()
    assert widths == [1, 8]


def test_the_rate_may_be_taken_while_a_pass_is_under_way(checkpoint, monkeypatch):
    """As the learner's thread does when later steps are being sampled."""
    parts = assemble(checkpoint(), mixed_rows()[:1], **OFF)
    engine, run, rates = parts.engine(parts.model()), Decoder.run, []

    async def interrupted(*given):
        rates.append(engine.tokens_per_pass())
        return await run(*given)

    monkeypatch.setattr(Decoder, "run", interrupted)
    long_turns(parts, engine, (5, 5))
    assert rates and set(rates) | {engine.tokens_per_pass()} == {1}


def test_a_run_logs_its_gain_learns_the_same_and_resumes_to_the_bit(checkpoint, tmp_path):
    """Nearly greedy, a random model soon repeats itself."""
    keys = {"rollout.temperature": 0.05, "rollout.prompts": 1, "rollout.group": 2, "rollout.max_new_tokens": 80}
    keys |= {"device": "cpu", "optim.eps": 1e-3, "data.eval": mixed_rows("qwen3")[:1], "eval.every": 1}
    model, rows = checkpoint("qwen3", exaggerate=False), mixed_rows("qwen3")
    plain = quick_train(model, rows, tmp_path / "plain", **keys, **OFF)
    fast = quick_train(model, rows, tmp_path / "fast", **keys)
    assert [line["tokens_per_pass"] for line in plain.metrics] == [1, 1]
    assert all(line["tokens_per_pass"] > 1.2 and line["logprob_gap"] < 1e-4 for line in fast.metrics)
    torch.testing.assert_close(final_weights(fast.path), final_weights(plain.path), rtol=0, atol=1e-5)
    for steps in (1, 2):
        cut = quick_train(model, rows, tmp_path / "cut", **keys, steps=steps)
    torch.testing.assert_close(final_weights(cut.path), final_weights(fast.path), rtol=0, atol=0)
    assert cut.metrics[1]["tokens_per_pass"] == fast.metrics[1]["tokens_per_pass"]
