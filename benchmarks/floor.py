"""The machine's two ceilings, and the least time that a step could take under them."""

from time import perf_counter

import numpy as np
import torch

from tapetum.algorithm.objectives import needs_old_pass
from tapetum.kernels.types import PAGE
from tapetum.memory.cache import page_bytes, state_bytes
from tapetum.model.flops import decoder_flops, layer_weights, tower_flops
from tapetum.model.native.trees import Tree
from tapetum.types import Sample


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
    return [Tree.of([Sample.of(window) for one in group.episodes for window in one.windows]) for group in groups]


def matrix_flops(spec, groups, config):
    """Of vision, prefill and update. A prompt counts once."""
    trees, algorithm = trees_of(groups), config.algorithm
    old_policy = (algorithm.updates - 1) / algorithm.updates if needs_old_pass(config) else 0
    forward_only = bool(algorithm.kl) + old_policy
    tower_passes = 4 + forward_only if config.model.train_vision else 1
    flops = tower_passes * tower_flops(spec, (item for tree in trees for item in tree.media))
    flops += decoder_flops(spec, [Tree(tree.prompt, []) for tree in trees], 1, 1)
    flops += 2 * layer_weights(spec) * sum(tree.observed for tree in trees)
    return flops + decoder_flops(spec, trees, (2 if config.model.lora.enabled else 3) + forward_only, 3 + forward_only)


def decode_work(model, groups):
    """FLOPs and bytes at each decode position, with everything unquantised. A prompt's keys are read once."""
    spec = model.spec
    # The places of the tokens that a decode step reads in: those sampled, but for each turn's last.
    decoded = [[np.flatnonzero(e.mask[:-1] & e.mask[1:]) for e in group.episodes] for group in groups]
    rows, keys = np.zeros((2, max(len(places) for group in decoded for places in group)))
    for group, own in zip(groups, decoded, strict=True):
        keys[: max(map(len, own))] += len(group.problem.prompt)
        for places in own:
            rows[: len(places)] += 1
            keys[: len(places)] += places + 1
    head = model.inner.get_output_embeddings() if spec.family.hf else model.head
    weights = sum(
        w.nbytes for part in (model.layers, head) for name, w in part.named_parameters() if "packed" not in name
    )
    states = 2 * rows * state_bytes(spec, model.dtype)  # a delta net's state is read and written
    flops = 2 * rows * (layer_weights(spec) + spec.vocab * spec.hidden)
    return flops, weights + keys * page_bytes(spec, model.dtype) / PAGE + states


def least_seconds(work, rate, bandwidth):
    flops, decode_flops, decode_bytes = work
    return flops / rate + float(np.maximum(decode_flops / rate, decode_bytes / bandwidth).sum())
