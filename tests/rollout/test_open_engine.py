"""Requests that join a running engine, and sequences that go on after an observation."""

import numpy as np
import pytest
from episodes import assert_turns_match_transformers, observations, play
from support import assemble, build_problems, generate, mixed_rows, request_for, step, tokens

from tapetum.memory.cache import page_bytes
from tapetum.rollout.engine import SamplingParams
from tapetum.rollout.native import scheduler
from tools.make_checkpoint import FAMILIES


def assert_all_memory_is_free(engine):
    assert sorted(engine.scheduler.free_pages) == list(range(1, engine.scheduler.pages + 1))
    assert sorted(engine.scheduler.free_slots) == list(range(1, engine.scheduler.slots + 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_joined_and_extended_sequences_equal_one_plain_pass(checkpoint, family):
    parts = assemble(checkpoint(family), mixed_rows(family), **{"rollout.temperature": 0.7})
    model = parts.model()
    engine = parts.engine(model)
    ran = []
    model.layers["0"].register_forward_pre_hook(lambda _, inputs: ran.append(len(inputs[0])))
    groups = assert_turns_match_transformers(parts, engine)
    assert_all_memory_is_free(engine)
    if parts.device.type == "cpu":  # no token ran twice; a GPU pads its batches
        assert sum(ran) <= sum(len(g.problem.prompt) + sum(len(e) - 1 for e in g.episodes) for g in groups)
    if model.features is not None:
        media = {item.key: item for g in groups for e in g.episodes for item in (*g.problem.prompt.media, *e.media)}
        assert model.features.encoded_tokens == sum(item.tokens for item in media.values())


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
@pytest.mark.parametrize("pages", [7, 12])
def test_preemption_between_and_inside_turns_changes_nothing(checkpoint, monkeypatch, family, pages):
    monkeypatch.setattr(scheduler, "_HEADROOM", 1)
    monkeypatch.setattr("tapetum.rollout.native.engine.slot_bytes", lambda *_: 0)  # the whole budget goes to pages
    parts = assemble(checkpoint(family), mixed_rows()[:3], **{"rollout.temperature": 0.05})
    model = parts.model()
    roomy = parts.engine(model)
    small = parts.engine(model, pages * page_bytes(model.spec, model.dtype))
    expected, groups = (play(parts, engine, limits=(30, 7, 25))[0] for engine in (roomy, small))
    assert small.scheduler.preemptions and not roomy.scheduler.preemptions
    assert tokens(groups) == tokens(expected)
    assert_all_memory_is_free(small)
    for ours, theirs in zip(groups, expected, strict=True):
        for one, other in zip(ours.episodes, theirs.episodes, strict=True):
            assert np.abs(one.logprobs - other.logprobs).max() < 1e-3
            assert np.array_equal(one.routes, other.routes)


@pytest.mark.parametrize("pages", [7, 12, 100])
def test_observations_that_wait_for_decoding_change_nothing(checkpoint, monkeypatch, pages):
    """As on a GPU, where a few of them do not interrupt decoding twice in a row."""
    monkeypatch.setattr(scheduler, "_HEADROOM", 1)
    parts = assemble(checkpoint(), mixed_rows()[:3], **{"rollout.temperature": 0.05})
    model = parts.model()
    patient, waited = parts.engine(model, pages * page_bytes(model.spec, model.dtype)), []
    patient.scheduler.limits = patient.scheduler.limits._replace(extend_tokens=4096)
    schedule = patient.scheduler.schedule_decode
    patient.scheduler.schedule_decode = lambda width: waited.extend(patient.scheduler.extended) or schedule(width)
    options = {"limits": (1, 2, 3, 30), "turns": (4, 4, 3, 2)}
    assert tokens(play(parts, patient, **options)[0]) == tokens(play(parts, parts.engine(model), **options)[0])
    assert waited
    assert_all_memory_is_free(patient)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl_moe"])
def test_a_turn_that_ends_between_two_decisions_keeps_its_state(checkpoint, monkeypatch, family):
    """A CPU decodes one token at a time, so here it runs ahead as a GPU does."""
    monkeypatch.setattr("tapetum.rollout.native.decode._CPU_STEPS", 16)
    parts = assemble(checkpoint(family), mixed_rows()[:2])
    engine = parts.engine(parts.model())
    engine.stops = frozenset(range(0, 256, 9))
    groups = assert_turns_match_transformers(parts, engine, limits=(12, 14, 2), turns=(3, 3, 3))
    first_turns = [episode.segments[0] for group in groups for episode in group.episodes]
    assert any(1 < len(turn) < 12 and turn.ids[-1] in engine.stops for turn in first_turns)


def test_a_waiting_sequence_is_the_first_to_give_up_its_memory(checkpoint):
    parts = assemble(checkpoint(), mixed_rows()[1:2], **{"rollout.max_batch": 1})
    engine = parts.engine(parts.model())
    (problem,) = build_problems(parts)
    engine.submit(request_for(problem, (0,), SamplingParams(1, 1), multi_turn=True))
    (turn,) = step(engine)
    assert len(list(generate(engine, [request_for(problem, (1,), SamplingParams(1, 3))]))) == 1
    assert engine.scheduler.preemptions == 1
    engine.extend(turn.sequence, observations(parts)[1].segment, 1)
    assert [later.sequence for later in step(engine)] == [turn.sequence]


def test_each_token_carries_the_version_that_sampled_it(checkpoint):
    parts = assemble(checkpoint(), mixed_rows()[:1])
    engine = parts.engine(parts.model())
    engine.stops = frozenset()
    engine.submit(request_for(build_problems(parts)[0], (0,), SamplingParams(1, 40)))
    assert not step(engine)
    engine.refresh(5)
    while not (turns := step(engine)):
        pass
    assert turns[0].segment.versions.tolist() == [0] + [5] * 39


def test_greedy_and_sampled_requests_run_side_by_side(checkpoint):
    parts = assemble(checkpoint(), mixed_rows()[:2])
    engine = parts.engine(parts.model())
    kinds = SamplingParams(1, 6, top_k=1), SamplingParams(3, 4, temperature=0.5)
    requests = [
        request_for(problem, (7,), params) for problem, params in zip(build_problems(parts), kinds, strict=True)
    ]
    together = dict(generate(engine, requests))
    alone = [group for request in requests for _, group in generate(engine, [request])]
    assert tokens([together[0], together[1]]) == tokens(alone)
