"""Advantages and losses, each against its formula."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import Oracle
from support import (
    Completion,
    Sampled,
    assemble,
    mixed_rows,
    quick_train,
    relative_error,
    sample,
    samples_of,
    set_advantages,
)

from tapetum.algorithm.objectives import needs_old_pass
from tapetum.config.load import load_config
from tapetum.config.schema import AlgorithmConfig
from tapetum.types import Segment


def advantages(rewards, lengths=None, **settings):
    completions = [
        Completion.of(None, [Segment.sampled([0] * n, [0] * n, 0)], reward=r)
        for r, n in zip(rewards, lengths or [1] * 99, strict=False)
    ]
    set_advantages(Sampled(None, completions), AlgorithmConfig(**settings), limit=10)
    return [completion.advantage for completion in completions]


def test_advantages():
    assert advantages([1, 0, 0, 0]) == pytest.approx(np.array([0.75, -0.25, -0.25, -0.25]) / (0.5 + 1e-6), abs=1e-12)
    assert advantages([1, 0, 0, 0], advantage="dr_grpo") == [0.75, -0.25, -0.25, -0.25]
    assert advantages([3, 1, 2], advantage="rloo") == [3 - 1.5, 1 - 2.5, 2 - 2]
    assert advantages([0.9] * 8) == advantages([0.1] * 3 + [None] * 5) == [0] * 8
    assert advantages([-1, -1, None]) == advantages([1, None, None]) == [0, 0, 0]
    assert advantages([2, None, 0], advantage="dr_grpo") == [1, 0, -1]
    penalised = advantages([1, 1, 1, 1], [3, 6, 8, 10], advantage="dr_grpo", overlong_buffer=4, overlong_penalty=2)
    assert penalised == [0.75, 0.75, -0.25, -1.25]


def clipped(ratio, advantage, low=0.2, high=0.2):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def token_mean(values):
    return torch.cat(values).mean()


def sequence_mean(values):
    return torch.stack([value.mean() for value in values]).mean()


def sapo(ratio, advantage, positive=1.0, negative=1.05):
    tau = positive if advantage > 0 else negative
    return torch.sigmoid(tau * (ratio - 1)) * 4 / tau * advantage


# Settings; the objective of one completion from its log-probabilities, ratios and advantage; the average.
FORMULAS = {
    "grpo": ({}, lambda p, r, a: clipped(r, a), token_mean),
    "grpo by sequence": ({"average": "sequence"}, lambda p, r, a: clipped(r, a), sequence_mean),
    "dr_grpo": ({"advantage": "dr_grpo"}, lambda p, r, a: clipped(r, a), lambda v: torch.cat(v).sum() / (len(v) * 512)),
    "clip higher": ({"clip_low": 0.1, "clip_high": 0.28}, lambda p, r, a: clipped(r, a, 0.1, 0.28), token_mean),
    "dual clip": (
        {"dual_clip": 1.3},
        lambda p, r, a: clipped(r, a).clamp(min=1.3 * a) if a < 0 else clipped(r, a),
        token_mean,
    ),
    "gspo": ({"loss": "gspo"}, lambda p, r, a: clipped(r.log().mean().exp(), a, 3e-4, 4e-4), sequence_mean),
    "cispo": ({"loss": "cispo", "clip_high": 0.3}, lambda p, r, a: r.clamp(max=1.3).detach() * a * p, token_mean),
    "sapo": ({"loss": "sapo"}, lambda p, r, a: sapo(r, a), sequence_mean),
    "sapo's temperatures": (
        {"loss": "sapo", "sapo_tau_positive": 2, "sapo_tau_negative": 3},
        lambda p, r, a: sapo(r, a, 2, 3),
        sequence_mean,
    ),
}


class Batch:
    def __init__(self, folder, optim=None, **algorithm):
        self.rows = mixed_rows()[:2]
        self.parts = assemble(
            folder, self.rows, algorithm=algorithm, optim=optim, **{"optim.tokens_per_microbatch": 60}
        )
        self.model = self.parts.model()
        self.learner, self.engine = self.parts.learner_and_engine(self.model)
        self.groups, self.oracle = sample(self.parts, self.engine), Oracle(folder)
        self.samples = [(self.rows[g.problem.row], c) for g in self.groups for c in g.episodes]

    def assert_loss(self, plan, expected, old=None):
        loss = self.learner.accumulate(self.groups, plan, old)
        expected.backward()
        assert loss.item() == pytest.approx(expected.item(), abs=2e-6)
        assert max(relative_error(ours, theirs) for _, ours, theirs in self.oracle.gradient_pairs(self.model)) < 1e-3


@pytest.mark.parametrize("name", FORMULAS)
def test_losses_off_policy(checkpoint, name):
    settings, objective, average = FORMULAS[name]
    batch, rng = Batch(checkpoint(), **settings), np.random.default_rng(0)
    for _, completion in batch.samples:  # as if sampled by other weights
        completion.segments[0].logprobs[:] += rng.normal(0, 0.4, len(completion.ids)).astype(np.float32)
    plan = batch.learner.micro_batches(batch.groups)
    old = {one.number: torch.tensor(one.logprobs) for part in plan for one in part.samples}
    values = []
    for row, completion in batch.samples:
        logprobs = batch.oracle.logprobs(row, completion.ids)
        values.append(objective(logprobs, (logprobs - torch.tensor(completion.logprobs)).exp(), completion.advantage))
    batch.assert_loss(plan, -average(values), old)


def test_the_ratio_against_the_sampler_clips_in_a_single_update(checkpoint):
    batch, rng, values = Batch(checkpoint(), ratio="sampler"), np.random.default_rng(0), []
    for row, episode in batch.samples:  # as if sampled by older weights
        episode.segments[0].logprobs[:] += rng.normal(0, 0.4, episode.length).astype(np.float32)
        ratio = (batch.oracle.logprobs(row, episode.ids) - torch.tensor(episode.logprobs)).exp()
        values.append(clipped(ratio, episode.advantage))
    batch.assert_loss(batch.learner.micro_batches(batch.groups), -token_mean(values))


@pytest.mark.parametrize(("more", "said"), [({}, True), ({"ratio": "sampler"}, False), ({"updates": 2}, False)])
def test_settings_without_effect_are_pointed_out(checkpoint, tmp_path, caplog, more, said):
    quick_train(checkpoint(), mixed_rows(), tmp_path, steps=1, algorithm={"loss": "gspo", **more})
    assert ("the ratio is always 1" in caplog.text) == said


def test_the_reference_chooses_its_own_experts(checkpoint):
    batch = Batch(checkpoint("qwen3_vl_moe"), kl=0.1)
    samples = samples_of(batch.groups)
    for one in samples:
        one.routes.prompt[:] = one.routes.rest[:] = [0, 2]  # as if the policy's router had moved
    for (row, episode), found in zip(batch.samples, batch.learner.logprobs(samples, "reference"), strict=True):
        assert (torch.tensor(found) - batch.oracle.logprobs(row, episode.ids)).abs().max() < 1e-4


@pytest.mark.parametrize("cap", [2.0, 1.2, None])
def test_importance_correction(checkpoint, cap):
    batch, values = Batch(checkpoint(), **({} if cap == 2 else {"importance_cap": cap})), []
    for row, completion in batch.samples:
        shift = torch.linspace(-1, 1, len(completion.ids))
        completion.segments[0].logprobs[:] -= shift.numpy()
        logprobs = batch.oracle.logprobs(row, completion.ids)
        values.append(
            (shift.exp().clamp(max=cap) if cap else 1) * completion.advantage * (logprobs - logprobs.detach()).exp()
        )
    batch.assert_loss(batch.learner.micro_batches(batch.groups), -token_mean(values))


def test_kl_pulls_towards_the_first_weights_even_in_tied_groups(checkpoint, tmp_path):
    batch, first = Batch(checkpoint(), kl=0.5), Oracle(checkpoint())
    assert batch.learner.update(batch.groups, 1e-3)["kl"] == pytest.approx(0, abs=1e-9)
    batch.parts.export(batch.model, tmp_path / "moved")
    batch.oracle, values = Oracle(tmp_path / "moved"), []
    for row, completion in batch.samples:
        completion.advantage = 0.0
        away = first.logprobs(row, completion.ids).detach() - batch.oracle.logprobs(row, completion.ids)
        values.append(0.5 * (away.exp() - away - 1))
    batch.assert_loss(batch.learner.micro_batches(batch.groups), token_mean(values))


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_stays_put_when_the_tower_is_trained(checkpoint, rank):
    keys = {"algorithm.kl": 0.1, "model.train_vision": True, "model.lora.rank": rank}
    parts = assemble(checkpoint(), mixed_rows()[1:2], **keys)
    learner, engine = parts.learner_and_engine(parts.model())
    groups = sample(parts, engine)
    before = np.concatenate(learner.logprobs(samples_of(groups), "reference"))
    learner.update(groups, 1e-2)
    assert np.array_equal(np.concatenate(learner.logprobs(samples_of(groups), "reference")), before)
    assert learner.update(groups, 0.0)["kl"] > 1e-3


def test_tied_failed_and_masked_completions(checkpoint):
    batch = Batch(checkpoint(), mask_truncated=True)
    for _, completion in batch.samples:
        completion.episode = replace(completion.episode, truncated=False)
    tied, other = batch.groups
    for completion in tied.episodes:
        completion.advantage = 0.0
    other.episodes[0].reward = None
    other.episodes[1].episode = replace(other.episodes[1].episode, truncated=True)
    plan = batch.learner.micro_batches(batch.groups)
    trained = [one.targets.tolist() for part in plan for one in part.samples]
    assert trained == [completion.ids.tolist() for completion in other.episodes[2:]]
    logprobs = [(c, batch.oracle.logprobs(row, c.ids)) for row, c in batch.samples if c not in other.episodes[:2]]
    batch.assert_loss(plan, -token_mean([c.advantage * (p - p.detach()).exp() for c, p in logprobs]))


@pytest.mark.parametrize(
    ("keys", "needed"),
    [
        ({}, False),
        ({"algorithm.loss": "cispo", "model.lora.rank": 4}, False),
        ({"algorithm.ratio": "sampler", "rollout.max_staleness": 1}, False),
        ({"algorithm.ratio": "trainer"}, True),
        ({"algorithm.loss": "gspo"}, True),
        ({"algorithm.loss": "mine.py:loss"}, True),
        ({"algorithm.clip_low": 0.02}, True),
        ({"model.dtype": "float32"}, True),
        ({"rollout.max_staleness": 1}, True),
        ({"rollout.precision": "fp8"}, True),
        ({"rollout.engine": "vllm"}, True),
        ({"teacher.path": "teacher"}, True),
    ],
    ids=str,
)
def test_where_later_updates_need_a_pass_of_their_own(keys, needed):
    assert needs_old_pass(load_config(None, {"model.dtype": "bfloat16", **keys})) == needed


def test_in_bf16_later_updates_take_their_ratio_against_the_sampler(checkpoint, monkeypatch):
    parts = assemble(checkpoint(), mixed_rows()[:2], **{"model.dtype": "bfloat16", "algorithm.updates": 2})
    model, passes, seen = parts.model(), [], []
    learner, engine = parts.learner_and_engine(model)
    groups = sample(parts, engine)
    losses = learner.objective.token_losses
    monkeypatch.setattr(learner.objective, "token_losses", lambda tokens: seen.append(tokens) or losses(tokens))
    model.head.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    metrics = learner.update(groups, 1e-2)
    first, second = seen
    assert passes == [True, True] and metrics["clipped"] > 0
    assert torch.equal(first.old, first.logprobs) and torch.equal(second.old, second.sampled)
    assert metrics["logprob_gap"] == pytest.approx((first.old - first.sampled).abs().mean().item(), abs=1e-6)


@pytest.mark.parametrize("ratio", ["auto", "trainer", "sampler"])
def test_two_updates_against_adamw_on_transformers(checkpoint, ratio):
    optim = {"eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "betas": (0.8, 0.9)}
    batch = Batch(checkpoint(), optim, updates=2, ratio=ratio)
    theirs = batch.oracle.model.model.language_model
    adamw, norms, start = (
        torch.optim.AdamW(theirs.parameters(), 2e-3, (0.8, 0.9), 1e-4, 0.1),
        [],
        theirs.layers[1].mlp.down_proj.weight.clone(),
    )
    with torch.no_grad():
        entropy = torch.cat(
            [torch.special.entr(batch.oracle.distributions(r, c.ids).exp()).sum(1) for r, c in batch.samples[:4]]
        )
    for row, group in zip(batch.rows, batch.groups, strict=True):
        ratios = [(batch.oracle.logprobs(row, c.ids) - torch.tensor(c.logprobs)).exp() for c in group.episodes]
        (-token_mean([clipped(r, c.advantage) for r, c in zip(ratios, group.episodes, strict=True)])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).item())
        adamw.step()
        adamw.zero_grad()
    one_group = copy.copy(batch.groups[0])
    assert Batch(checkpoint()).learner.update([one_group], 0.0)["entropy"] == pytest.approx(
        entropy.mean().item(), abs=1e-4
    )
    calls = []
    batch.model.head.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    metrics = batch.learner.update(batch.groups, 2e-3)
    assert all(calls) == (ratio == "sampler")  # which needs no pass for the old log-probabilities
    assert metrics["grad_norm"] == pytest.approx(np.mean(norms), rel=1e-3) and min(norms) > 0.5
    assert metrics["clipped"] > 0 and metrics["logprob_gap"] < 1e-5
    assert (
        relative_error(batch.model.layers["1"].mlp.down.weight - start, theirs.layers[1].mlp.down_proj.weight - start)
        < 1e-3
    )


def test_a_gradient_that_is_not_finite_is_skipped(checkpoint):
    batch = Batch(checkpoint())
    before, good = copy.deepcopy(dict(batch.learner.backend.state())), batch.groups[0].episodes[1].advantage
    batch.groups[0].episodes[1].advantage = 1e300
    with np.errstate(over="ignore"):
        metrics = batch.learner.update(batch.groups, 1e-2)
    assert (metrics["skipped_updates"], metrics["grad_norm"], metrics["loss"]) == (1, None, None)
    torch.testing.assert_close(dict(batch.learner.backend.state()), before, rtol=0, atol=0)
    batch.groups[0].episodes[1].advantage = good
    assert math.isfinite(batch.learner.update(batch.groups, 1e-2)["grad_norm"])


@pytest.mark.parametrize("replay", [True, False])
def test_routing_replay_keeps_the_samplers_experts(checkpoint, replay):
    parts = assemble(checkpoint("qwen3_vl_moe"), mixed_rows()[:2], **{"model.routing_replay": replay})
    model, ran = parts.model(), []
    learner, engine = parts.learner_and_engine(model)
    groups = sample(parts, engine)
    assert learner.update(groups, 0.0)["rerouted"] == 0
    own = np.isin(range(4), np.concatenate([c.routes[:, 3] for g in groups for c in g.episodes])).tolist()
    assert own != [True, False, True, False]
    for one in samples_of(groups):
        one.routes.prompt[:, 3] = one.routes.rest[:, 3] = [0, 2]
    model.layers["3"].mlp.down.register_hook(lambda grad: ran.append(grad.flatten(1).any(1).tolist()))
    assert 0.1 < learner.update(groups, 0.0)["rerouted"] <= 0.25
    assert ran == [[True, False, True, False] if replay else own]
