"""The machine's two ceilings, and the least time that a step could take under them."""

from time import perf_counter

import numpy as np
import torch

from tapetum.kernels.types import PAGE
from tapetum.model.flops import decoder_flops, layer_weights, tower_flops
from tapetum.model.trees import Tree
from tapetum.rollout.native.cache import page_bytes, slot_bytes


def seconds(work, repeats=10):
    """The quickest of three tries, each the mean of `repeats` calls."""
    tries = []
    for _ in range(3):
        wait()
        start = perf_counter()
        for _ in range(repeats):
            work()
        wait()
        tries.append((perf_counter() - start) / repeats)
    return min(tries)


def wait():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def ceilings(device, dtype):
    """FLOPs a second in a large matrix product, and bytes a second (read plus written) in a large copy."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    source, target = torch.rand((2, 2**28 if device.type == "cuda" else 2**25), device=device)
    return 2 * size**3 / seconds(lambda: matrix @ matrix), 2 * source.nbytes / seconds(lambda: target.copy_(source))


def trees_of(groups):
    return [Tree.of(group.problem.prompt, group.episodes) for group in groups]


def least_work(model, groups, lora):
    """FLOPs of vision, prefill and update, and bytes that decoding must move. A prompt counts once."""
    spec, trees = model.spec, trees_of(groups)
    flops = tower_flops(spec, (item for tree in trees for item in tree.media))
    flops += decoder_flops(spec, [Tree(tree.prompt, []) for tree in trees], 1, 1)
    flops += 2 * layer_weights(spec) * sum(tree.observed for tree in trees)
    flops += decoder_flops(spec, trees, 2 if lora else 3, 3)
    # The places of the tokens that a decode step reads in: those sampled, but for each turn's last.
    decoded = [[np.flatnonzero(e.mask[:-1] & e.mask[1:]) for e in group.episodes] for group in groups]
    longest = np.array([max(map(len, places)) for places in decoded])
    own = np.concatenate([places for group in decoded for places in group])
    keys = (longest * [len(tree.prompt) for tree in trees]).sum() + (own + 1).sum()
    head = model.inner.get_output_embeddings() if spec.family.plain else model.head
    weights = sum(weight.nbytes for part in (model.layers, head) for weight in part.parameters())
    states = 2 * len(own) * slot_bytes(spec, model.dtype)  # a delta net's state is read and written
    return flops, int(longest.max() * weights + keys * page_bytes(spec, model.dtype) // PAGE + states)
