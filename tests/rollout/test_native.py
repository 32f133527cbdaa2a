"""The native engine: what it draws, and that memory limits change nothing."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import Oracle
from support import (
    assemble,
    build_problems,
    final_weights,
    generate,
    mixed_rows,
    noise,
    quick_train,
    request_for,
    sample,
    tokens,
)
from torch.utils._python_dispatch import TorchDispatchMode

import tapetum
from tapetum.kernels import paged
from tapetum.memory.cache import page_bytes
from tapetum.model.native.head import Head
from tapetum.rollout.engine import SamplingParams
from tapetum.rollout.native import decode
from tapetum.rollout.native.engine import NativeEngine
from tapetum.trainer import parts as trainer_parts


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_a_small_cache_changes_no_token(checkpoint, monkeypatch, family):
    monkeypatch.setattr("tapetum.rollout.native.scheduler._HEADROOM", 1)  # so that short completions run out of pages
    parts = assemble(checkpoint(family), mixed_rows()[:2], **{"rollout.temperature": 0.05})
    model, limits = parts.model(), (70, 68, 5)
    roomy, small = parts.engine(model, 2**28), parts.engine(model, 4 * page_bytes(model.spec, model.dtype))
    roomy.stops = small.stops = frozenset()
    small.scheduler.limits = small.scheduler.limits._replace(sequences=3, slot_bytes=0)  # all goes to pages
    expected, groups = sample(parts, roomy, limits), sample(parts, small, limits)
    assert small.scheduler.preemptions and not roomy.scheduler.preemptions
    assert tokens(groups) == tokens(expected)
    cache = small.scheduler
    assert sorted(cache.free_pages) == list(range(1, cache.pages + 1)) and cache.pages <= 4
    for ours, theirs in zip(groups, expected, strict=True):
        for one, other in zip(ours.episodes, theirs.episodes, strict=True):
            assert np.abs(one.logprobs - other.logprobs).max() < 1e-3
            assert np.array_equal(one.routes, other.routes)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_small_card_gives_its_cache_up_for_each_update(checkpoint, family):
    parts = assemble(checkpoint(family), mixed_rows())
    model = parts.model()
    roomy, small = parts.engine(model), parts.engine(model, 2**30, kept=0)

    def held(engine):
        return sum(
            tensor.nbytes for tensor in [*(layer.data for layer in engine.runner.cache.kv), *engine.runner.cache.states]
        )

    empty = held(small)
    for seed in range(3):
        assert tokens(sample(parts, small, seed=seed)) == tokens(sample(parts, roomy, seed=seed))
        with small.during_update(), roomy.during_update():
            assert held(small) == empty < held(roomy) / 10 and small.runner.decoder is None


def test_a_cache_that_outgrows_its_share_is_given_up_for_each_update(checkpoint):
    parts = assemble(checkpoint(), mixed_rows()[:2], **{"rollout.temperature": 0.05})
    model = parts.model()
    engine = parts.engine(model, 2**28, kept=5 * page_bytes(model.spec, model.dtype))
    engine.stops, pages, sampled = frozenset(), [], []
    for limits in ((3,), (70, 68), (70, 68)):
        sampled.append(tokens(sample(parts, engine, limits)))
        pages.append(engine.scheduler.pages)
        with engine.during_update():
            pages.append(engine.scheduler.pages)
    assert 5 >= pages[0] == pages[1] > 0 and pages[3::2] == [0, 0] and min(pages[2::2]) > 5
    assert sampled[1] == sampled[2] and not engine.scheduler.preemptions


def test_gradients_can_be_freed_between_updates(checkpoint, tmp_path, monkeypatch):
    """Evaluations, checkpoints and the export must do without them."""
    keys = {"steps": 2, "data.eval": mixed_rows(), "eval.every": 1, "checkpoint.every": 1, "algorithm.updates": 2}
    quick_train(checkpoint(), mixed_rows(), tmp_path / "kept", **keys)
    plan_memory, held = trainer_parts.plan_memory, []
    monkeypatch.setattr(trainer_parts, "plan_memory", lambda *given: replace(plan_memory(*given), frees_gradients=True))

    def note(self, version):
        held.append(self.model.head.weight.grad.untyped_storage().nbytes())
        self.version = version

    monkeypatch.setattr(NativeEngine, "refresh", note)
    quick_train(checkpoint(), mixed_rows(), tmp_path / "freed", **keys)
    assert held == [0, 0, 0]
    torch.testing.assert_close(final_weights(tmp_path / "freed"), final_weights(tmp_path / "kept"))


def test_the_graph_captured_ahead_is_the_next_that_a_shrinking_batch_needs():
    sizes = sorted({decode._padded(rows) for rows in range(1, 1025)})
    assert [decode._next_smaller(size) for size in sizes] == [sizes[0], *sizes[:-1]]


def test_the_cache_grows_as_it_fills(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.scheduler.MOST_STEPS", 64)
    parts = assemble(checkpoint(), mixed_rows()[1:2], **{"rollout.temperature": 0.05})
    model, sizes = parts.model(), set()
    whole, growing = parts.engine(model, 2**28, kept=0), parts.engine(model, 2**28)
    whole.stops = growing.stops = frozenset()
    model.layers["0"].register_forward_pre_hook(lambda *_: sizes.add(growing.scheduler.pages))
    limits = (260,) * 6 + (1,) * 2
    assert tokens(sample(parts, growing, limits)) == tokens(sample(parts, whole, limits))
    assert len(sizes) > 1 and min(sizes) < whole.scheduler.pages / 2 and not growing.scheduler.preemptions


@pytest.mark.parametrize("short_of", ["slots", "pages"])
def test_a_large_batch_is_topped_up_by_many_at_once(checkpoint, monkeypatch, short_of):
    parts = assemble(checkpoint(), [{"problem": f"Question {n}"} for n in range(45)])
    model, launched = parts.model(), []
    roomy = parts.engine(model, 2**30)
    small = parts.engine(model, 2**30 if short_of == "slots" else 96 * page_bytes(model.spec, model.dtype))
    small.scheduler.limits = small.scheduler.limits._replace(sequences=64 if short_of == "slots" else 1024)
    roomy.stops = small.stops = frozenset()
    launch = small.runner.prefill
    monkeypatch.setattr(small.runner, "prefill", lambda own, *more: launched.append(len(own)) or launch(own, *more))
    sampled = []
    for engine in (roomy, small):  # a group ends at every token
        requests = [request_for(one, (0, one.row), SamplingParams(2, 2 + one.row)) for one in build_problems(parts)]
        sampled.append(tokens([group for _, group in sorted(generate(engine, requests), key=lambda pair: pair[0])]))
    assert launched == [64, 8, 8, 8, 2]
    assert sampled[0] == sampled[1]


def test_thousands_of_completions_within_a_budget(checkpoint):
    rows = [{"problem": f"Question {n}"} for n in range(64)]
    parts = assemble(checkpoint(), rows, **{"rollout.cache_gib": 0.02, "rollout.max_batch": 100})
    model, batches = parts.model(), []
    engine = parts.engine(model, 2**30)
    model.layers["0"].register_forward_pre_hook(lambda _, inputs: batches.append(getattr(inputs[2], "rows", 0)))
    groups = sample(parts, engine, limits=(3,) * 40)
    assert sum(len(group.episodes) for group in groups) == 2560
    assert sum(layer.data.nbytes for layer in engine.runner.cache.kv) <= 0.02 * 2**30 + page_bytes(
        model.spec, model.dtype
    )
    assert 40 < max(batches) <= 100


def test_a_cache_too_small_for_one_completion(checkpoint):
    parts = assemble(checkpoint(), mixed_rows(), **{"rollout.cache_gib": 1e-4})
    with pytest.raises(tapetum.UserError, match=r"Raise rollout\.cache_gib"):
        sample(parts, parts.engine(parts.model(), 2**30))


def test_a_prompt_and_its_image_run_once_and_finished_samples_leave(checkpoint):
    parts = assemble(checkpoint(), [mixed_rows()[1], {**mixed_rows()[1], "problem": "<image>Again?"}])
    model, rows = parts.model(), []
    learner, engine = parts.learner_and_engine(model)
    model.layers["0"].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    groups = sample(parts, engine, limits=(2, 4, 3))
    prompts = sum(len(group.problem.prompt) for group in groups)
    learner.update(groups, 1e-3)
    assert rows == [prompts, 6, 4, 2, prompts + 12]
    assert model.features.encoded_tokens == groups[0].problem.prompt.media[0].tokens


def test_no_features_outlive_a_trained_tower(checkpoint):
    parts = assemble(checkpoint(), mixed_rows()[1:2], **{"model.train_vision": True})
    model = parts.model()
    learner, engine = parts.learner_and_engine(model)
    learner.update(sample(parts, engine), 1e-2)
    engine.refresh(learner.version)
    assert learner.update(sample(parts, engine, seed=1), 1e-2)["logprob_gap"] < 1e-5


def test_the_feature_cache_stays_inside_its_budget(checkpoint):
    parts = assemble(checkpoint(), [{"problem": "?", "images": [noise(n)]} for n in range(6)])
    features = parts.model().features
    media = [problem.prompt.media[0] for problem in build_problems(parts)]
    expected = features.tower(media)
    features.budget = expected.nbytes // 2
    torch.testing.assert_close(features(media), expected)
    features(media)
    assert features.encoded_tokens == len(expected) * 3 // 2  # the half that fitted was found again
    features.begin_step(1)
    features(media[3:])
    assert list(features._kept) == [item.key for item in media[3:]]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_draws_follow_the_distribution_and_equal_prefixes_share_rows(checkpoint, family):
    rows = mixed_rows()[1:2]
    parts = assemble(checkpoint(family), rows, **{"rollout.temperature": 0.2})
    (group,) = sample(parts, parts.engine(parts.model(), 2**30), limits=(3,) * 1000)
    oracle = Oracle(checkpoint(family))
    with torch.no_grad():
        expected = oracle.distributions(rows[0], [0], 0.2)[0].exp().numpy()
        for completion in group.episodes[::100]:
            assert np.abs(completion.logprobs - oracle.logprobs(rows[0], completion.ids, 0.2).numpy()).max() < 1e-4
    counts = np.bincount([completion.ids[0] for completion in group.episodes], minlength=len(expected))
    assert (np.abs(counts - 1000 * expected) < 4 * np.sqrt(1000 * expected) + 2).all()


@pytest.mark.parametrize("narrowed", [{"top_p": 0.8}, {"top_k": 3}, {"top_k": 1}])
def test_top_p_and_top_k_narrow_the_draw_but_not_the_logprob(checkpoint, narrowed):
    rows = mixed_rows()[1:2]
    parts = assemble(checkpoint(), rows, **{"rollout.temperature": 0.6})
    learner, engine = parts.learner_and_engine(parts.model())
    groups, oracle = sample(parts, engine, limits=(12, 11, 10, 9), **narrowed), Oracle(checkpoint())
    for completion in groups[0].episodes:
        probs = oracle.distributions(rows[0], completion.ids, 0.6).exp()
        likelier = probs > probs[range(len(probs)), completion.ids][:, None]
        assert likelier.sum(1).max() < narrowed.get("top_k", 320) and (probs * likelier).sum(1).max() < narrowed.get(
            "top_p", 1
        )
    assert learner.update(groups, 0.0)["logprob_gap"] < 1e-5


def test_favoured_placeholders_and_spare_rows_are_never_drawn(checkpoint):
    parts = assemble(checkpoint("qwen3_vl_moe"), mixed_rows()[:2])
    model = parts.model()
    banned = [
        *parts.pretrained.tokenizer.convert_tokens_to_ids(
            ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
        ),
        300,
        319,
    ]
    model.head.weight.data[banned] = torch.randn(3, 128).repeat(2, 1) * torch.tensor([9, 9, 9, -9, -9, -9])[:, None]
    learner, engine = parts.learner_and_engine(model)
    groups = sample(parts, engine, limits=(20,) * 4)
    assert not np.isin(np.concatenate([c.ids for group in groups for c in group.episodes]), banned).any()
    learner.accumulate(groups, learner.micro_batches(groups))
    assert not model.head.weight.grad[banned].any()
    assert learner.update(groups, 0.0)["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    "generation", [None, {"do_sample": True, "top_k": 1, "temperature": 0.01, "eos_token_id": 256}]
)
def test_generation_config_is_ignored_and_the_turn_still_ends(checkpoint, tmp_path, generation):
    folder = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "m")
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    parts = assemble(folder, mixed_rows()[1:2])
    (group,) = sample(parts, parts.engine(parts.model(), 2**29), limits=(40,) * 64)
    end = parts.pretrained.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert len({completion.ids[0] for completion in group.episodes}) > 20
    assert any(completion.ids[-1] == end and not completion.truncated for completion in group.episodes)
    assert not any(end in completion.ids[:-1] for completion in group.episodes)


def test_full_logits_never_exist(checkpoint):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    spec = assemble(checkpoint()).spec
    with torch.device("meta"), Largest() as largest:  # shapes alone, at the real size
        head = Head(type(spec)(**{**vars(spec), "vocab": 151936}), None, torch.float32)
        logprobs, _ = head(torch.empty(32768, 128, requires_grad=True), torch.zeros(32768, dtype=torch.int64), 1.0)
        logprobs.sum().backward()
    assert head.weight.grad is not None and largest.size < 32768 * 151936 / 100


def test_memory_does_not_grow_with_the_group(checkpoint):
    parts = assemble(checkpoint(), [{"problem": "?", "images": [noise(0, (512, 512))]}])
    engine, (problem,) = parts.engine(parts.model(), 2**28), build_problems(parts)
    list(generate(engine, [request_for(problem, (0,), SamplingParams(2, 2))]))
    tracemalloc.start()
    ((_, group),) = generate(engine, [request_for(problem, (0,), SamplingParams(256, 2))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert group.problem is problem and peak < problem.prompt.media[0].pixels.nbytes
    assert engine.scheduler.pages < 1.3 * (256 + 6)  # a page each, and the prompt's once


@pytest.mark.parametrize("seed", range(20))
def test_the_split_reads_every_sequence_once_for_each_row(seed):
    rng = np.random.default_rng(seed)
    members = rng.integers(1, 20, rng.integers(1, 12))
    own, prompts = rng.integers(1, 3000, members.sum()), rng.integers(1, 9000, len(members))
    rows = len(own) + int(rng.integers(5))
    pieces, counts = paged.split_kv(
        own, [paged.Shared(prompts, members)], rows, int(rng.integers(1, 17)), int(rng.choice([1, 2, 8]))
    )
    read = [[] for _ in range(rows)]
    for first, served, sequence, piece, cuts, place in pieces:
        for row in range(first, first + served):
            read[row].append((place, sequence, piece, cuts))
    for row, prompt in enumerate(np.repeat(range(len(members)), members)):
        assert [place for place, *_ in sorted(read[row])] == list(range(counts[row])) and counts[
            row
        ] <= 2 * paged.MAX_PIECES
        for sequence in (row, rows + prompt):
            own_pieces = sorted(entry[2:] for entry in read[row] if entry[1] == sequence)
            assert own_pieces and own_pieces == [(n, len(own_pieces)) for n in range(len(own_pieces))]
    assert not counts[len(own) :].any()
