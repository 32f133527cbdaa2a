"""Attention over whole rows: trees for the decoder, separate images for the vision tower."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import use_triton
from tapetum.kernels.forest import Forest, Runs

_BUNDLE = 128  # short branches share a masked call up to this many tokens


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)[0].transpose(0, 1)


def _bundles(forest: Forest) -> list[tuple[int, list[int]]]:
    bundles: list[tuple[int, list[int]]] = []
    for tree, lengths in enumerate(forest.branch_lengths):
        for length in filter(None, lengths):
            if bundles and bundles[-1][0] == tree and sum(bundles[-1][1]) + length <= _BUNDLE:
                bundles[-1][1].append(length)
            else:
                bundles.append((tree, [length]))
    return bundles


def eager_tree_attention(q: Tensor, k: Tensor, v: Tensor, forest: Forest) -> Tensor:
    bundles = _bundles(forest)
    trees = len(forest.prompt_lengths)
    sizes = forest.prompt_lengths + [sum(lengths) for _, lengths in bundles]
    qs, ks, vs = (x.split(sizes) for x in (q, k, v))
    outs = [_attend(qs[tree], ks[tree], vs[tree], causal=True) for tree in range(trees)]
    for part, (tree, lengths) in enumerate(bundles, trees):
        owner = torch.from_numpy(np.repeat(range(len(lengths)), lengths))
        mask = F.pad((owner[:, None] == owner).tril(), (sizes[tree], 0), value=True).to(q.device)
        outs.append(_attend(qs[part], torch.cat([ks[tree], ks[part]]), torch.cat([vs[tree], vs[part]]), mask))
    return torch.cat(outs)


def _has_flash(q: Tensor) -> bool:
    return q.is_cuda and q.dtype == torch.bfloat16 and q.shape[-1] % 8 == 0 and use_triton(q)


def _has_hopper_kernel(q: Tensor) -> bool:
    return _has_flash(q) and q.shape[-1] in (64, 128) and torch.cuda.get_device_capability(q.device)[0] == 9


def tree_attention(q: Tensor, k: Tensor, v: Tensor, forest: Forest) -> Tensor:
    """Causal attention in which a branch sees its prompt and itself. All are [tokens, heads, size]."""
    if _has_hopper_kernel(q):
        from tapetum.kernels.fused.hopper_attention import RunAttention

        return RunAttention.apply(q, k, v, forest.runs)
    if not _has_flash(q):
        return eager_tree_attention(q, k, v, forest)
    from tapetum.kernels.fused.attention import TreeAttention

    return TreeAttention.apply(q, k, v, forest)


def eager_cached_attention(q: Tensor, k: Tensor, v: Tensor, runs: Runs) -> Tensor:
    outs = []
    keys = runs.spans.lengths
    for own_q, own_k, own_v in zip(q.split(runs.query_spans.lengths), k.split(keys), v.split(keys), strict=True):
        visible = torch.ones(len(own_q), len(own_k), dtype=torch.bool, device=q.device).tril(len(own_k) - len(own_q))
        outs.append(_attend(own_q, own_k, own_v, visible))
    return torch.cat(outs)


def cached_attention(q: Tensor, k: Tensor, v: Tensor, runs: Runs) -> Tensor:
    """Causal attention for sequences whose queries are only their last tokens. It has no backward pass."""
    if _has_hopper_kernel(q):
        from tapetum.kernels.fused import hopper_attention

        return hopper_attention.forward(q, k, v, runs)[0]
    if not _has_flash(q):
        return eager_cached_attention(q, k, v, runs)
    from tapetum.kernels.fused import attention

    return attention.cached_attention(q, k, v, runs.query_spans, runs.spans)


def eager_block_attention(q: Tensor, k: Tensor, v: Tensor, runs: Runs) -> Tensor:
    sizes = np.diff(runs.bounds).tolist()
    return torch.cat([_attend(*block) for block in zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True)])


def block_attention(q: Tensor, k: Tensor, v: Tensor, runs: Runs) -> Tensor:
    """Full attention inside each run."""
    if _has_hopper_kernel(q):
        from tapetum.kernels.fused.hopper_attention import RunAttention

        return RunAttention.apply(q, k, v, runs)
    if not _has_flash(q):
        return eager_block_attention(q, k, v, runs)
    from tapetum.kernels.fused.attention import BlockAttention

    return BlockAttention.apply(q, k, v, runs.spans.bounds, max(runs.spans.lengths))
