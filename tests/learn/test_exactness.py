"""Sampler and trainer against plain transformers, in float32."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from episodes import play
from oracle import Oracle
from support import Completion, Parts, assemble, mixed_rows, noise, relative_error, sample, samples_of, score_batch

from tapetum.algorithm.selection import minibatch
from tapetum.config.load import completed
from tapetum.kernels.forest import Forest
from tapetum.learn.packing import MicroBatch, by_prompt
from tapetum.memory.activations import Activations, TokenLimits
from tapetum.model.native import head, trees
from tapetum.model.native.trees import TreeRow, filler
from tools.make_checkpoint import FAMILIES, QWEN_VL

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEMPERATURE = 0.7


class Case:
    def __init__(self, folder, family, rows=None, turns=False, **keys):
        self.rows = rows or mixed_rows(family)
        self.parts = assemble(folder, self.rows, **{"rollout.temperature": TEMPERATURE, **keys})
        self.model = self.parts.model()
        self.learner, engine = self.parts.learner_and_engine(self.model)
        self.groups, self.observed = play(self.parts, engine) if turns else (sample(self.parts, engine), None)
        self.oracle = Oracle(folder, DEVICE)
        self.expected = self.oracle.backward(self.rows, self.groups, TEMPERATURE, self.observed)

    def sampler_error(self):
        return max(np.abs(c.logprobs - expected.numpy()).max() for c, expected in self.expected.items())

    @torch.no_grad()
    def trainer_error(self):
        errors = []
        for batch in self.learner.micro_batches(self.groups):
            by_ids = {(id(c.windows[0].prompt), c.ids.tobytes()): x for c, x in self.expected.items()}
            expected = torch.cat([by_ids[id(one.prompt), one.tokens.ids.tobytes()] for one in batch.samples])
            errors.append((score_batch(self.model, batch, TEMPERATURE).logprobs.cpu() - expected).abs().max())
        return max(errors)

    def assert_gradients(self):
        self.learner.backend.optimizer.grads.zero_()
        self.learner.accumulate(self.groups, self.learner.micro_batches(self.groups))
        for name, ours, theirs in self.oracle.gradient_pairs(self.model):
            if "vision_model" in name and name.endswith("k_proj.bias"):  # softmax ignores it: both are rounding
                assert max(ours.norm(), theirs.norm()) < 1e-7
            else:
                assert relative_error(ours, theirs) < 1e-3, name

    def assert_exact(self):
        assert self.sampler_error() < 1e-4
        assert self.trainer_error() < 1e-4
        self.assert_gradients()

    def use_budget(self, tokens, recompute=False):
        keys = {"optim.tokens_per_microbatch": tokens, "optim.activation_checkpointing": recompute}
        self.learner.backend.memory = Parts(completed(self.parts.config, keys)).memory


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_at_every_budget(checkpoint, family):
    case = Case(checkpoint(family), family, **{"model.train_vision": family in (*QWEN_VL, "idefics3")})
    case.assert_exact()
    assert len(case.learner.micro_batches(case.groups)) == 1
    for budget, recompute in ((len(case.groups[1].problem.prompt) + 9, False), (1, False), (250, True)):
        case.use_budget(budget, recompute)
        if not recompute:
            assert sum(len(batch.groups) for batch in case.learner.micro_batches(case.groups)) > len(case.groups)
        case.assert_exact()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_only_the_layers_that_do_not_fit_are_recomputed(checkpoint, monkeypatch, family):
    case = Case(checkpoint(family), family, **{"model.train_vision": True})
    tokens = sum(map(len, case.learner.micro_batches(case.groups)))
    budget = TokenLimits(tokens, tokens, kept=tokens * 3 // 5, kept_logits=tokens, most=100 * tokens)
    monkeypatch.setattr(Activations, "limits", lambda *_, **__: budget)
    monkeypatch.setattr("tapetum.model.native.head.CHUNK_LOGITS", {"cuda": 1, "other": 1})
    runs = []
    for name, layer in case.model.layers.items():
        layer.mixer.register_forward_hook(lambda *_, name=name: runs.append(name))
    case.assert_gradients()
    assert runs == ["0", "1", "2", "3", "1", "0"]


@pytest.mark.parametrize("family", [*QWEN_VL, "idefics3"])
def test_resaved_layout_with_a_frozen_tower(checkpoint, family):
    case = Case(checkpoint(family, "resaved"), family)
    case.assert_exact()
    case.use_budget(len(case.groups[1].problem.prompt) + 9)
    case.assert_exact()
    assert all(weight.grad is None for weight in case.model.tower.parameters())
    assert not [name for name, _ in case.learner.backend.state() if "tower" in name]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "idefics3"])
def test_episodes_with_observations_train_on_sampled_tokens_only(checkpoint, family):
    case = Case(checkpoint(family), family, mixed_rows(family)[:2], turns=True, **{"model.train_vision": True})
    case.assert_exact()
    case.use_budget(1)
    case.assert_exact()


def test_equal_ids_with_other_images_are_not_merged(checkpoint):
    parts = assemble(checkpoint(), mixed_rows()[:1])
    (group,), _ = play(parts, parts.engine(parts.model()))
    episode = group.episodes[0]
    segments = [replace(s, media=tuple(replace(item, key="other") for item in s.media)) for s in episode.segments]
    variants = episode.segments, episode.segments, segments
    group.episodes = [Completion.of(group.problem.prompt, own, reward=1.0, advantage=1.0) for own in variants]
    assert episode.media and [one.copies for one in minibatch([group.frozen], parts.config).samples] == [2, 1]


def test_config_keys_for_packing_and_checkpointing(checkpoint):
    keys = {"optim.tokens_per_microbatch": 70, "optim.activation_checkpointing": True}
    case = Case(checkpoint(), "qwen3_vl", **keys)
    assert len(case.learner.micro_batches(case.groups)) > 4
    calls = []
    case.model.layers["0"].mixer.register_forward_hook(lambda *_: calls.append(1))
    case.assert_gradients()
    assert len(calls) == 2 * len(case.learner.micro_batches(case.groups))
    case.assert_exact()


def test_a_head_in_many_chunks(checkpoint, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 320 * 2))
    Case(checkpoint(), "qwen3_vl").assert_exact()


def test_a_frozen_head_in_many_blocks_passes_the_same_gradient_back(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 50 * 2))
    torch.manual_seed(0)
    x, weight, factors = (torch.randn(shape, device=DEVICE) for shape in ((41, 8), (50, 8), (2, 41)))
    targets, banned = torch.arange(41, device=DEVICE), torch.arange(50, device=DEVICE) > 45
    ours = head.logprobs_of(x.requires_grad_(), weight, targets, banned, TEMPERATURE, keeps_logits=True)
    logprobs = (x @ weight[:46].T / TEMPERATURE).log_softmax(-1)
    theirs = logprobs[targets, targets], -(logprobs.exp() * logprobs).sum(-1)
    gradients = [torch.autograd.grad((torch.stack(both) * factors).sum(), x) for both in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("keys", [{}, {"model.quantize": "int4"}], ids=str)
def test_recomputing_lora_layers_skips_their_last_product_and_holds_no_float32_input(checkpoint, keys):
    keys = {"model.dtype": "bfloat16", "model.lora.rank": 4, **keys}
    parts = assemble(checkpoint(exaggerate=False), mixed_rows()[:1], **keys)
    model = parts.model()
    learner, engine = parts.learner_and_engine(model)
    groups = sample(parts, engine)
    inputs, ended, held, results = [], [], [], []
    model.layers["2"].register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0])))
    model.layers["2"].mlp.down.register_forward_hook(lambda *_: ended.append(1))
    model.head.register_forward_hook(lambda *_: held.append(inputs[-1]() is not None))
    for share in (0.0, 1.0):
        (batch,) = learner.micro_batches(groups)
        grads = learner.backend.optimizer.grads.zero_()
        results.append((learner.accumulate(groups, [replace(batch, recomputed_share=share)]), grads.clone()))
    assert (len(inputs), len(ended), held[1]) == (3, 2, False)
    assert results[0][0] == results[1][0] and relative_error(results[1][1], results[0][1]) < 0.02


def test_equal_completions_run_once(checkpoint):
    case = Case(checkpoint(), "qwen3_vl")
    distinct = sum(len(batch.samples) for batch in case.learner.micro_batches(case.groups))
    for group in case.groups:
        group.episodes += [group.episodes[1]] * 2
    case.oracle.backward(case.rows, case.groups, TEMPERATURE)
    assert sum(len(batch.samples) for batch in case.learner.micro_batches(case.groups)) == distinct
    case.assert_gradients()


@pytest.mark.parametrize("fault", ["text positions for images", "branches restart at zero", "one branch", "one prompt"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_broken_positions_or_boundaries_fail_the_comparison(checkpoint, monkeypatch, family, fault):
    case = Case(checkpoint(family), family)
    assert case.trainer_error() < 1e-4
    right = trees.row_positions

    def flat(row):
        return np.tile(right(row)[:1], (3, 1))

    def restarted(row):
        positions = right(row)
        positions[:, sum(len(tree.prompt) for tree in row) :] -= 7
        return positions

    def leaking(prompts, branches, device):
        if fault == "one branch":
            forest = Forest(prompts, [[sum(tree)] for tree in branches], device)
        else:
            forest = Forest([sum(prompts)], [[length for tree in branches for length in tree]], device)
        forest.paths = Forest(prompts, branches, device).paths
        return forest

    if fault.startswith("one"):
        monkeypatch.setattr(trees, "Forest", leaking)
    else:
        monkeypatch.setattr(trees, "row_positions", flat if fault.startswith("text") else restarted)
    assert case.trainer_error() > 1e-2
    with pytest.raises(AssertionError):
        case.assert_gradients()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
@torch.no_grad()
def test_changing_a_neighbour_moves_nothing(checkpoint, family):
    def last_tree(first_row):
        parts = assemble(checkpoint(family), [first_row, mixed_rows()[1]])
        model = parts.model()
        groups = sample(parts, parts.engine(model, 2**26))
        batch = MicroBatch(by_prompt(samples_of(groups)))
        row = TreeRow([*batch.trees, filler(13)], model)
        x, visual = model.embed(row.ids, row.media, model.features)
        padded, _ = model.run_layers(x, row, visual)
        assert len(padded) == len(batch) + 13 and padded.isfinite().all()
        return score_batch(model, batch, 1.0).logprobs[-sum(len(c.ids) for c in groups[1].episodes) :]

    one, other = (last_tree({"problem": f"<image>{text}", "images": [noise(ord(text[0]))]}) for text in ("aaa", "bbb"))
    assert (one - other).abs().max() < 1e-5
