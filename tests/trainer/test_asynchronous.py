"""Sampling that overlaps updates."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support import assemble, build_problems, image_rows_file, mixed_rows, quick_train, sample, tokens

import tapetum
from tapetum.data.loader import PromptLoader
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.rollout.native.engine import NativeEngine
from tapetum.rollout.native.replica import ReplicaEngine
from tapetum.run.folder import read_lines
from tapetum.trainer.collector import Collector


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
    engine.engine.stops = frozenset()
    engine.submit(Request(build_problems(parts)[0], (0,), SamplingParams(2, 9), limits))
    assert len(engine.step()) == limits.count(1)
    with ThreadPoolExecutor(1) as sampler:
        with engine.resting():
            step = sampler.submit(engine.step)
            wait([step], 0.3 if waits else 60)
            assert step.done() != waits
        assert step.result(60) == []


def overlapping(checkpoint):
    keys = {"rollout.max_staleness": 2, "rollout.prompts": 1, "rollout.group": 8}
    parts = assemble(checkpoint("qwen3"), [{"problem": "Question"}], **keys)
    _, engine = parts.learner_and_engine(parts.model())
    engine.engine.stops = frozenset()
    return parts, engine


def test_the_cache_takes_little_more_from_the_update_than_it_fills(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.decode.CPU_BURST", 256)
    parts, engine = overlapping(checkpoint)
    whole, cache, filled = parts.engine(parts.model()), engine.engine.cache, []
    whole.stops = frozenset()
    engine.engine.model.layers["0"].register_forward_pre_hook(
        lambda *_: filled.append(cache.pages - len(cache.free_pages))
    )
    limits = (500,) + (200,) * 5 + (1,) * 2
    assert tokens(sample(parts, engine, limits)) == tokens(sample(parts, whole, limits))
    assert not engine.engine.scheduler.ran_short
    assert max(filled) <= cache.pages <= 1.25 * max(filled) and cache.pages < whole.cache.pages / 2


def test_the_cache_grows_only_between_updates(checkpoint):
    parts, engine = overlapping(checkpoint)
    engine.submit(Request(build_problems(parts)[0], (0,), SamplingParams(8, 9)))
    with ThreadPoolExecutor(1) as sampler:
        with engine.resting():
            step = sampler.submit(engine.step)
            wait([step], 0.3)
            assert engine.engine.cache.pages == 0
        step.result(60)
    assert engine.engine.cache.pages > 0


def test_more_batches_under_way_keep_the_decode_graphs(checkpoint):
    parts, engine = overlapping(checkpoint)
    sample(parts, engine, (200,) * 8)
    decoder = engine.engine.decoder
    for seed, size in enumerate((8, 8, 8, 1)):  # the last is the probe
        engine.submit(Request(build_problems(parts)[0], (seed,), SamplingParams(size, 9)))
    engine.step()
    assert len(engine.engine.scheduler.running) == 25 and engine.engine.decoder is decoder


def test_an_update_never_waits_for_a_long_burst(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.decode.CPU_BURST", 256)
    parts, engine = overlapping(checkpoint)
    engine.submit(Request(build_problems(parts)[0], (0,), SamplingParams(1, 200)))
    bursts = []
    while engine.busy:
        before = engine.engine.decode_steps
        engine.step()
        bursts.append(engine.engine.decode_steps - before)
    assert max(bursts) == 48 and sum(bursts) == 199


def test_the_burst_after_new_weights_is_short(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.decode.CPU_BURST", 256)
    parts, engine = overlapping(checkpoint)
    engine.submit(Request(build_problems(parts)[0], (0,), SamplingParams(1, 200)))
    while engine.engine.decode_steps < 64:
        engine.step()
    before = engine.engine.decode_steps
    engine.refresh(1)
    engine.step()
    assert engine.engine.decode_steps - before == 16


@pytest.mark.parametrize("buffered", [False, True])
def test_weights_never_change_inside_a_step(buffered):
    weight, seen, inside, go_on = torch.zeros(1), [], threading.Event(), threading.Event()

    def step(_):
        inside.set()
        go_on.wait(60)
        seen.append(weight.item())
        return []

    replica = Mock(trained_weights=lambda: {"w": weight}, device=weight.device, features=None)
    engine = ReplicaEngine(replica, lambda _, to: to.fill_(1), lambda _: Mock(step=step), buffered, 0, threading.Lock())
    with ThreadPoolExecutor(2) as threads:
        steps = threads.submit(lambda: engine.step() + engine.step())
        assert inside.wait(60)
        refresh = threads.submit(engine.refresh, 1)
        wait([refresh], 60 if buffered else 0.3)
        assert refresh.done() == buffered
        while not buffered and not engine._turnstile.locked():
            time.sleep(0.01)
        go_on.set()
        steps.result(60)
    assert seen == [0, 1]
    engine.engine.refresh.assert_called_once_with(1)


def test_later_rows_are_prepared_behind_the_prefill(checkpoint, tmp_path, monkeypatch):
    events, launch = [], NativeEngine._launch

    def noted(self, kind, sequences):
        self.stops = frozenset()
        if any(sequence.group.size > 1 for sequence in sequences):  # not the probe's
            events.append("prefill")
        return launch(self, kind, sequences)

    monkeypatch.setattr(NativeEngine, "_launch", noted)
    monkeypatch.setattr(PromptLoader, "prepare", lambda _: events.append("prepare"))
    keys = {"steps": 3, "rollout.max_staleness": 1, "rollout.max_new_tokens": 24}
    quick_train(checkpoint("qwen3"), mixed_rows("qwen3"), tmp_path, **keys)
    assert events[0] == "prefill" and events[-1] == "prepare" and events.count("prepare") <= 3


@pytest.mark.parametrize("staleness", [1, 2])
def test_a_slow_prompt_is_still_trained_on_within_the_lag(checkpoint, tmp_path, monkeypatch, staleness):
    rows, submit = image_rows_file(tmp_path), NativeEngine.submit

    def slow_on_row_4(self, request):
        time.sleep(0.5 * (request.problem.row == 4))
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
    submit, step, together = NativeEngine.submit, NativeEngine.step, set()

    def one_long(self, request):
        self.stops = frozenset()
        long = request.seed[1:] == (0, 4)  # the first row of the third batch
        submit(self, replace(request, limits=[40, 1, 1, 1]) if long else request)

    def held_until_the_weights_change(self, *on_idle):
        draws = {group.id for group in self._groups.values() if group.size > 1}
        together.add(len(draws))
        if (
            self.version < 2
            and [len(sequence.ids) > 10 for sequence in self.scheduler.running] == [True]
            and len(self._groups) == 1
        ):
            time.sleep(0.01)
            return []
        return step(self, *on_idle)

    def slow_to_start(self, select_gpu, serve=Collector._serve):
        while self._new.qsize() < 3:
            time.sleep(0.01)
        serve(self, select_gpu)

    monkeypatch.setattr(NativeEngine, "submit", one_long)
    monkeypatch.setattr(NativeEngine, "step", held_until_the_weights_change)
    monkeypatch.setattr(Collector, "_serve", slow_to_start)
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
