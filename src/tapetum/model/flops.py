"""The arithmetic that a model needs: two FLOPs a multiply-add, nothing recomputed, a shared prompt counted once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from time import perf_counter
from typing import Any

import torch

from tapetum.model.architecture.spec import Spec
from tapetum.model.native.trees import Tree
from tapetum.types import Media

# Dense bf16 rates from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312, "B200": 2250}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A known GPU's rated speed. Any other device is rated by timing one matrix product."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype == torch.bfloat16 else ""
    rated = next((rate * 1e12 for known, rate in _PEAK_TFLOPS.items() if known in name), None)
    return rated or measured_flops(device, dtype, 4096 if device.type == "cuda" else 1024)


@cache
def measured_flops(device: torch.device, dtype: torch.dtype, size: int, repeats: int = 5) -> float:
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    seconds = []
    for _ in range(repeats + 1):
        start = perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(perf_counter() - start)
    return 2 * size**3 / min(seconds)


def layer_weights(spec: Spec) -> int:
    """Weights that one token multiplies in all layers: only its active experts, and the router."""
    queries = spec.heads * spec.head_size
    hidden = spec.hidden
    attention = hidden * (queries * (3 if spec.family.output_gate else 2) + 2 * spec.kv_heads * spec.head_size)
    total = attention * len(spec.attention_layers) + 3 * hidden * spec.mlp_width * (
        spec.layers - len(spec.expert_layers)
    )
    if delta := spec.delta:
        values = delta.value_heads * delta.value_size
        total += len(spec.delta_layers) * hidden * (delta.channels + 2 * values + 2 * delta.value_heads)
    if experts := spec.experts:
        width = experts.active * experts.width + experts.shared_width
        total += len(spec.expert_layers) * hidden * (3 * width + experts.count + bool(experts.shared_width))
    return total


def mixing_flops(spec: Spec, trees: Sequence[Tree]) -> int:
    """Forward FLOPs of attention over the visible pairs, and of the delta rule's three products with its state."""
    pairs = 0
    for tree in trees:
        prompt = len(tree.prompt)
        pairs += prompt * (prompt + 1) // 2 + sum(len(b) * prompt + len(b) * (len(b) + 1) // 2 for b in tree.branches)
    total = 4 * pairs * spec.heads * spec.head_size * len(spec.attention_layers)
    if delta := spec.delta:
        per_token = 6 * delta.value_heads * delta.key_size * delta.value_size + 2 * delta.width * delta.channels
        total += per_token * len(spec.delta_layers) * sum(map(len, trees))
    return total


def decoder_flops(spec: Spec, trees: Sequence[Tree], weight_passes: int, mixing_passes: int, head: bool = True) -> int:
    """Forward alone is 1 and 1 passes. Training is 3 and 3, or 2 and 3 where the weights are frozen."""
    predicted = sum(tree.predicted for tree in trees) if head else 0
    weights = layer_weights(spec) * sum(map(len, trees)) + spec.vocab * spec.hidden * predicted
    return 2 * weights * weight_passes + mixing_flops(spec, trees) * mixing_passes


def spared_flops(spec: Spec, trees: Sequence[Tree]) -> int:
    """Of one pass in `decoder_flops`: the last feed-forward block, for the tokens that predict nothing."""
    unread = sum(len(tree) - tree.predicted for tree in trees) if spec.drops_unread else 0
    return 2 * 3 * spec.hidden * spec.mlp_width * unread


def tower_flops(spec: Spec, media: Iterable[Media]) -> int:
    """Forward FLOPs of the tower and its projectors, for each distinct item."""
    by_size = defaultdict(list)
    for item in {item.key: item for item in media}.values():
        by_size[item.grid, item.tokens, item.pixels.numel()].append(item)
    return sum(len(items) * _tower_flops(spec, items[0]) for items in by_size.values())


def tower_shape(spec: Spec) -> tuple[int, int, int]:
    """Depth, width, and the summed widths of a block's feed-forward matrices."""
    vision: Any = getattr(spec.config, "vision_config", None)
    depth = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 0)
    if spec.config.model_type == "qwen2_vl":
        return depth, vision.embed_dim, 2 * int(vision.embed_dim * vision.mlp_ratio)
    hidden = getattr(vision, "hidden_size", spec.hidden)
    matrices = 3 if spec.config.model_type == "qwen2_5_vl" else 2
    return depth, hidden, matrices * getattr(vision, "intermediate_size", 4 * hidden)


def _tower_flops(spec: Spec, item: Media) -> int:
    vision: Any = getattr(spec.config, "vision_config", None)
    depth, hidden, mlp = tower_shape(spec)
    frames, height, width = item.grid
    patches = frames * height * width
    merged = hidden * patches // item.tokens
    projector = merged * (spec.hidden if spec.family.tiled else merged + spec.hidden)
    projectors = 1 + spec.deepstack
    weights = item.pixels.numel() * hidden + patches * depth * hidden * (4 * hidden + mlp)
    full = len(getattr(vision, "fullatt_block_indexes", range(depth)))
    pairs = full * (height * width) ** 2
    if full < depth:
        side = vision.window_size // vision.patch_size
        rows, columns = (length // side * side**2 + (length % side) ** 2 for length in (height, width))
        pairs += (depth - full) * rows * columns
    return 2 * (weights + item.tokens * projectors * projector) + 4 * frames * pairs * hidden
