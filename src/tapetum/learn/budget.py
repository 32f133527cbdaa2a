"""How many tokens a micro-batch may hold, from an estimate of the activations that a token keeps."""

from bisect import bisect
from dataclasses import dataclass

import torch

from tapetum.config.schema import Config
from tapetum.model.flops import tower_shape
from tapetum.model.head import CHUNKS_PER_BLOCK, chunk_tokens
from tapetum.model.spec import Spec
from tapetum.utils.device import GIB

_RESERVE = 2 * GIB  # the output head's chunks and the optimizer's temporaries
_NEARLY_ENOUGH = 8192  # tokens; more gain less than recomputing logits would lose


@dataclass(frozen=True)
class Budget:
    target: int  # trees are packed up to this many tokens
    limit: int  # a larger group is split, which repeats its prompt
    kept: int  # a larger micro-batch recomputes layers in the backward pass
    roomy: int = 0  # a larger one recomputes all but a block of its logits
    most: int = 0  # that fit when every layer is recomputed

    def kept_share(self, tokens: int) -> float:
        """Of the layers, that a micro-batch has room not to recompute."""
        if tokens <= self.kept:
            return 1.0
        return self.kept * (self.most - tokens) / (tokens * (self.most - self.kept)) if tokens < self.most else 0.0

    def halved(self, times: int) -> "Budget":
        target, limit = (max(1, tokens >> times) for tokens in (self.target, self.limit))
        return Budget(target, limit, self.kept >> times, self.roomy >> times, self.most >> times)


def _layer_values(spec: Spec) -> list[int]:
    values = []
    for index in range(spec.layers):
        queries = spec.heads * spec.head_size
        keys = spec.kv_heads * spec.head_size
        mixer = (6 if spec.family.output_gate else 3) * queries + 3 * keys
        if spec.delta and index in spec.delta_layers:
            mixer = 3 * spec.delta.channels + 7 * spec.delta.value_heads * spec.delta.value_size
        mlp = 3 * spec.mlp_width
        if (experts := spec.experts) and index in spec.expert_layers:
            mlp = experts.active * (spec.hidden + 4 * experts.width) + 3 * experts.shared_width + spec.hidden
        values.append(4 * spec.hidden + mixer + mlp)
    return values


def activation_bytes(spec: Spec, config: Config, tokens: int, recompute: bool, images: float = 1.0) -> tuple[int, int]:
    """What a micro-batch keeps for its backward pass, and what one layer needs on top of that.

    `images` is the share of its tokens that come from the tower.
    """
    itemsize = 4 if config.model.dtype == "float32" else 2
    layers = _layer_values(spec)
    kept = 4 * spec.hidden * len(layers) if recompute else itemsize * sum(layers)
    if config.model.train_vision:
        depth, hidden, mlp = tower_shape(spec)
        patches = getattr(spec.config, "scale_factor", 2) ** 2
        block = 10 * hidden + mlp
        kept += int(images * itemsize * patches * (depth * hidden + 3 * block if recompute else depth * block))
    return tokens * kept, tokens * itemsize * 2 * max(layers)


def peak_bytes(spec: Spec, config: Config, tokens: int, recompute: bool, images: float = 1.0) -> int:
    """On a GPU. The head's logits, and the softmax's gradient for a block, are gone before the layers' turn."""
    kept, layer = activation_bytes(spec, config, tokens, recompute, images)
    chunk = chunk_tokens(spec.vocab, on_gpu=True)
    itemsize = 4 if config.model.dtype == "float32" else 2
    head = spec.vocab * (4 * chunk + itemsize * min(tokens, CHUNKS_PER_BLOCK * chunk))
    return kept + max(layer, head + 16 * tokens * spec.hidden)


def _most_tokens(
    spec: Spec, config: Config, on_gpu: bool, memory: int, ways: int, images: float, recompute: bool
) -> int:
    usable = memory * 4 // 5
    per_token = sum(activation_bytes(spec, config, 1, recompute, images))
    tokens = max(usable - (_RESERVE if on_gpu else 0), memory // 4) // per_token
    if on_gpu and usable < 3 * _RESERVE:  # a small micro-batch needs less than the whole reserve
        fitting = bisect(range(2**20), usable, key=lambda n: peak_bytes(spec, config, n, recompute, images)) - 1
        tokens = max(tokens, fitting)
    return max(1, tokens * ways)


def choose_budget(
    spec: Spec, config: Config, device: torch.device, memory: int, ways: int = 1, images: float = 1.0
) -> Budget:
    """`memory` is spare on each of the `ways` ranks that share a micro-batch."""
    kept = _most_tokens(spec, config, device.type == "cuda", memory, ways, images, recompute=False)
    recomputed = _most_tokens(spec, config, device.type == "cuda", memory, ways, images, recompute=True)
    per_token = sum(activation_bytes(spec, config, 1, recompute=False, images=images))
    slope = spec.vocab * (4 if config.model.dtype == "float32" else 2)
    saves_memory = device.type != "cuda" or config.optim.activation_checkpointing
    roomy = 0 if saves_memory else kept * per_token // (per_token + slope)
    # Past these sizes, matrix products run no faster. Each expert sees only a share of the tokens.
    # A delta net launches many short kernels, which must each have enough to do.
    enough = 32768 if spec.experts else 16384 if spec.delta else 12288 if spec.hidden <= 2048 else _NEARLY_ENOUGH
    if config.method == "sft" and spec.hidden <= 2048:  # the host also runs the tower, and reads the next rows
        enough = max(enough, 16384)
    enough = enough * ways if device.type == "cuda" else 2048
    unrecomputed = min(enough, kept, max(roomy, _NEARLY_ENOUGH * ways))
    if config.optim.activation_checkpointing is False:
        target = unrecomputed
        limit = kept
        kept = 2**62
    elif config.optim.activation_checkpointing or kept < enough // 3:
        target = min(enough, recomputed)
        limit = recomputed
        kept = 0 if config.optim.activation_checkpointing else kept
    else:
        target = unrecomputed
        limit = recomputed
    chosen = config.optim.tokens_per_microbatch
    return Budget(chosen or target, chosen or limit, kept, roomy, recomputed)
