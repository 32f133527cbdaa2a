"""Sampling that overlaps updates."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support import (
    assemble,
    build_problems,
    image_rows_file,
    mixed_rows,
    quick_train,
    request_for,
    sample,
    step,
    tokens,
)

import tapetum
from tapetum.data.loader import PromptLoader
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.rollout.engine import Request, SamplingParams, SequenceId, Turn
from tapetum.rollout.native.engine import NativeEngine
from tapetum.rollout.native.runner import Runner
from tapetum.rollout.sampler import Sampler
from tapetum.run.folder import read_lines
from tapetum.types import Segment
from tapetum.utils.event_loop import EventLoopThread


def steps_of(run):
    return [read_lines(file) for file in sorted(run.path.glob("rollouts/*.jsonl"))]


def rows_of(run):
    return [[group["row"] for group in groups] for groups in steps_of(run)]


def test_a_device_that_is_not_there(checkpoint, tmp_path):
    with pytest.raises(tapetum.UserError, match=r"rollout.device: this machine has no cuda:99"):
        quick_train(checkpoint(), mixed_rows(), tmp_path, **{"rollout.device": "cuda:99"})


@pytest.mark.parametrize("keys", [{"model.train_vision": True}, {"model.lora.rank": 4, "algorithm.kl": 0.1}], ids=str)
def test_the_sampler_keeps_its_weights_until_it_is_refreshed(checkpoint, keys):
    parts = assemble(checkpoint("qwen3_5"), mixed_rows()[:2], **{"rollout.max_staleness": 1, **keys})
    learner, engine = parts.learner_and_engine(parts.model())
    first = sample(parts, engine)
    assert learner.update(first, 1e-2)["logprob_gap"] < 1e-5
    stale = sample(parts, engine)
    torch.testing.assert_close(*([c.logprobs for g in groups for c in g.episodes] for groups in (stale, first)))
    assert learner.update(stale, 1e-2)["logprob_gap"] is None
    engine.refresh(learner.version)
    fresh = sample(parts, engine)
    assert fresh[0].episodes[0].version == 2 and learner.update(fresh, 0.0)["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    ("limits", "keys", "waits"), [((1, 9), {}, True), ((9, 9), {}, False), ((1, 9), {"tools": ["zoom"]}, False)]
)
def test_stragglers_let_an_update_go_first(checkpoint, limits, keys, waits):
    keys = {"rollout.max_staleness": 1, "rollout.prompts": 1, "rollout.group": 2, **keys}
    parts = assemble(checkpoint(), mixed_rows()[:1], **keys)
    _, engine = parts.learner_and_engine(parts.model())
    engine.stops = frozenset()
    engine.submit(request_for(build_problems(parts)[0], (0,), SamplingParams(2, 9), limits))
    assert len(step(engine)) == limits.count(1)
    with engine.during_update():
        step(engine)
    assert engine.decode_steps == (0 if waits else 1)


def overlapping(checkpoint):
    keys = {"rollout.max_staleness": 2, "rollout.prompts": 1, "rollout.group": 8}
    parts = assemble(checkpoint("qwen3"), [{"problem": "Question"}], **keys)
    _, engine = parts.learner_and_engine(parts.model())
    engine.stops = frozenset()
    return parts, engine


def test_the_cache_takes_little_more_from_the_update_than_it_fills(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.decode._CPU_STEPS", 256)
    parts, engine = overlapping(checkpoint)
    whole, cache, filled = parts.engine(parts.model(), 2**30, kept=0), engine.scheduler, []
    whole.stops = frozenset()
    engine.model.layers["0"].register_forward_pre_hook(lambda *_: filled.append(cache.pages - len(cache.free_pages)))
    limits = (500,) + (200,) * 5 + (1,) * 2
    assert tokens(sample(parts, engine, limits)) == tokens(sample(parts, whole, limits))
    assert not engine.scheduler.preemptions
    assert max(filled) <= cache.pages <= 1.25 * max(filled) and cache.pages < whole.scheduler.pages / 2


def test_the_cache_grows_only_between_updates(checkpoint):
    parts, engine = overlapping(checkpoint)
    engine.submit(request_for(build_problems(parts)[0], (0,), SamplingParams(8, 9)))
    with engine.during_update():
        assert step(engine) == [] and engine.scheduler.pages == 0
    step(engine)
    assert engine.scheduler.pages > 0


def test_more_batches_under_way_keep_the_decode_graphs(checkpoint):
    parts, engine = overlapping(checkpoint)
    sample(parts, engine, (200,) * 8)
    decoder = engine.runner.decoder
    for seed, size in enumerate((8, 8, 8, 1)):  # the last is the probe
        engine.submit(request_for(build_problems(parts)[0], (seed,), SamplingParams(size, 9)))
    step(engine)
    assert len(engine.scheduler.running) == 25 and engine.runner.decoder is decoder


def test_an_update_never_waits_for_many_decode_steps(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.decode._CPU_STEPS", 256)
    parts, engine = overlapping(checkpoint)
    engine.submit(request_for(build_problems(parts)[0], (0,), SamplingParams(1, 200)))
    runs = []
    while engine.busy:
        before = engine.decode_steps
        step(engine)
        runs.append(engine.decode_steps - before)
    assert max(runs) == 48 and sum(runs) == 199


def test_few_steps_follow_new_weights(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.decode._CPU_STEPS", 256)
    parts, engine = overlapping(checkpoint)
    engine.submit(request_for(build_problems(parts)[0], (0,), SamplingParams(1, 200)))
    while engine.decode_steps < 64:
        step(engine)
    before = engine.decode_steps
    engine.refresh(1)
    step(engine)
    assert engine.decode_steps - before == 16


def test_weights_never_change_inside_a_step():
    events, inside, go_on = [], threading.Event(), threading.Event()

    async def slow_step():
        inside.set()
        await asyncio.to_thread(go_on.wait, 60)
        events.append("step")
        engine.busy = len(events) < 3
        return [] if engine.busy else [Turn(SequenceId(request.id, 0), Segment.sampled([1], [0], 0), False)]

    async def generate():
        return await sampler.generate(request)[0]

    engine = Mock(step=slow_step, refresh=events.append)
    request = Request(Segment.text([1]), (0,), SamplingParams(1, 1))
    sampler = Sampler(engine, thread := EventLoopThread(), on_gpu=False)
    turn = thread.start(generate())
    assert inside.wait(60)
    with ThreadPoolExecutor(1) as learner:
        assert not wait([learner.submit(sampler.refresh, 1)], 0.3).done
        go_on.set()
    turn.result(60)
    thread.close()
    assert events == ["step", 1, "step"]


def test_later_rows_are_prepared_behind_the_prefill(checkpoint, tmp_path, monkeypatch):
    events, prefill = [], Runner.prefill
    monkeypatch.setattr(Runner, "prefill", lambda *given: events.append("prefill") or prefill(*given))
    monkeypatch.setattr(PromptLoader, "prefetched", lambda _: events.append("look ahead") or [])
    quick_train(checkpoint("qwen3"), mixed_rows("qwen3"), tmp_path)
    assert events == ["prefill", "look ahead"] * 2


@pytest.mark.parametrize("staleness", [1, 2])
@pytest.mark.slow
def test_a_slow_prompt_is_still_trained_on_within_the_lag(checkpoint, tmp_path, monkeypatch, staleness):
    rows, submit = image_rows_file(tmp_path), NativeEngine.submit

    def slow_on_row_4(self, request):
        time.sleep(0.5 * (request.prompt.origin.row == 4))
        submit(self, request)

    def slow_at_first(completion_ids, trainer_state):
        time.sleep(0.5 * (trainer_state.global_step == 0))  # so that the sampler gets as far ahead as it may
        return [ids[0] for ids in completion_ids]

    monkeypatch.setattr(NativeEngine, "submit", slow_on_row_4)
    keys = {"steps": 6, "rollout.max_staleness": staleness, "data.shuffle": False, "data.eval": rows, "eval.every": 3}
    run = quick_train(checkpoint(), rows, tmp_path / "run", slow_at_first, **keys)
    assert rows_of(run) == [[0, 1], [2, 3], [4, 5]] * 2
    lags = [
        {step - c["version"] for g in groups for c in g["completions"]} for step, groups in enumerate(steps_of(run))
    ]
    assert list(map(max, lags)) == [line["staleness"] for line in run.metrics] and max(map(max, lags)) == staleness
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-5
    assert [line["step"] for line in run.evaluations] == [0, 3, 6]


def test_steps_share_a_decode_batch_and_weights_change_under_a_long_completion(checkpoint, tmp_path, monkeypatch):
    submit, engine_step, together = NativeEngine.submit, NativeEngine.step, set()

    def one_long(self, request):
        self.stops = frozenset()
        long = request.seed[1:] == (0, 4)  # the first row of the third batch
        submit(self, replace(request, limits=[40, 1, 1, 1]) if long else request)

    async def held_until_the_weights_change(self):
        draws = {group.id for group in self.scheduler.groups.values() if group.size > 1}
        together.add(len(draws))
        if (
            self.version < 2
            and [len(sequence.ids) > 10 for sequence in self.scheduler.running] == [True]
            and len(self.scheduler.groups) == 1
        ):
            await asyncio.sleep(0.01)
            return []
        return await engine_step(self)

    monkeypatch.setattr(NativeEngine, "submit", one_long)
    monkeypatch.setattr(NativeEngine, "step", held_until_the_weights_change)
    run = quick_train(checkpoint("qwen3"), mixed_rows("qwen3"), tmp_path, **{"steps": 3, "rollout.max_staleness": 2})
    long = steps_of(run)[2][0]["completions"][0]
    assert max(together) == 6 and len(long["ids"]) == 40 and (long["versions"][0], long["versions"][-1]) == (0, 2)
    assert run.metrics[2]["staleness"] == 2 and max(line["logprob_gap"] for line in run.metrics) < 1e-5


def test_a_sampler_that_misses_its_weights_shows_in_the_gap(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(SingleDeviceBackend, "copy_weight", lambda *_: None)
    with pytest.raises(tapetum.UserError, match="logprob_gap"):
        quick_train(checkpoint("qwen3"), mixed_rows("qwen3"), tmp_path, **{"steps": 3, "rollout.max_staleness": 2})
    assert [line["logprob_gap"] > 1e-2 for line in read_lines(tmp_path / "metrics.jsonl")] == [False, True]


@pytest.mark.parametrize("refills", [0, 2])
def test_resuming_neither_skips_nor_repeats_a_row(checkpoint, tmp_path, refills):
    def judge(completion_ids, answer, trainer_state):
        assert trainer_state.global_step != 2 or (tmp_path / "mended").exists(), "the judge is down"
        return [place * (int(row) % 2) for place, row in enumerate(answer)]

    rows, keys = image_rows_file(tmp_path, 7), {"steps": 5, "algorithm.max_refills": refills}
    with pytest.raises(tapetum.UserError, match="the judge is down"):
        quick_train(checkpoint(), rows, tmp_path / "broken", judge, **keys, **{"rollout.max_staleness": 2})
    assert [path.name for path in tmp_path.glob("broken/checkpoints/*")] == ["step-000002"]
    (tmp_path / "mended").touch()
    resumed = quick_train(checkpoint(), rows, tmp_path / "broken", judge, **keys, **{"rollout.max_staleness": 2})
    assert rows_of(resumed) == rows_of(quick_train(checkpoint(), rows, tmp_path / "whole", judge, **keys))
