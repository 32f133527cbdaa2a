"""Masked attention against one dense mask, whichever queries it leaves to the causal kernel."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import relative_error

from tapetum.kernels import masked
from tapetum.kernels.attention import cached_attention, tree_attention
from tapetum.kernels.forest import Forest, Runs
from tapetum.kernels.types import Rule

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
IMAGES = [*range(3, 19), *range(42, 58), *range(75, 83)]  # in each prompt, and in the first branch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16] if GPU else [torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rule", "under_the_mask"),
    [
        (Rule(), 0),
        (Rule(80), 0),
        (Rule(79), 1),
        (Rule(0, "whole"), 40),
        (Rule(60, "whole"), 70),
        (Rule(8, "whole"), 180),
    ],
    ids=str,
)
@pytest.mark.parametrize("piece", [14, 1024])
def test_only_the_queries_that_need_it_go_under_the_mask(monkeypatch, rule, under_the_mask, piece, dtype):
    torch.manual_seed(0)
    forest = Forest([40, 30], [[40, 0, 25], [35, 10]], DEVICE)
    row = masked.MaskedRow.of_trees(forest, np.isin(np.arange(forest.tokens), IMAGES))
    monkeypatch.setattr(masked, "_QUERIES", dict.fromkeys(masked._QUERIES, piece))
    inputs = [torch.randn(180, heads, 256, device=DEVICE).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    found = row.attend(*inputs, rule, partial(tree_attention, forest=forest))

    tree = torch.tensor([0] * 40 + [1] * 30 + [0] * 65 + [1] * 45, device=DEVICE)
    tokens = torch.from_numpy(row.tokens).to(DEVICE)
    mask = masked.visible(tokens, tokens, rule) & (tree[:, None] == tree)
    heads_first = (x.float().transpose(0, 1)[None] for x in inputs)
    expected = F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)[0].transpose(0, 1)
    grad = torch.randn_like(found)
    ours, dense = ([out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))] for out in (found, expected))
    (pieces,) = row._pieces.values()
    assert (0 if pieces is None else len(pieces.results)) == under_the_mask
    for one, other in zip(ours, dense, strict=True):
        assert relative_error(one.float(), other.float()) < (1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16] if GPU else [torch.float32], ids=str)
@pytest.mark.parametrize("rule", [Rule(0, "whole"), Rule(60, "whole"), Rule(8, "whole"), Rule(8, cap=2.0)], ids=str)
def test_extensions_of_uneven_lengths_after_cached_keys(rule, dtype):
    torch.manual_seed(0)
    lengths, new = [70, 3, 66, 90], [30, 3, 25, 1]
    runs = Runs.extending(lengths, new, DEVICE)
    row = masked.MaskedRow.of_extensions(runs, np.isin(np.arange(sum(new)), [*range(2, 18), *range(40, 53)]))
    q = torch.randn(sum(new), 4, 256, device=DEVICE).to(dtype)
    k, v = torch.randn(2, sum(lengths), 2, 256, device=DEVICE).to(dtype)
    found = row.attend(q, k, v, rule, partial(cached_attention, runs=runs))

    tokens = torch.from_numpy(row.tokens).to(DEVICE).split(lengths, 1)
    keys, values = (x.float().repeat_interleave(2, 1).split(lengths) for x in (k, v))
    for out, queries, *own in zip(found.split(new), q.float().split(new), tokens, keys, values, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, own[1]) / 16
        scores = (scores / rule.cap).tanh() * rule.cap if rule.cap else scores
        scores = scores.masked_fill(~masked.visible(own[0][:, -len(queries) :], own[0], rule), -torch.inf)
        expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), own[2])
        assert relative_error(out.float(), expected) < (1e-5 if dtype == torch.float32 else 2e-2)
