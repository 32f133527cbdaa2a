"""How many tokens a micro-batch may hold, from an estimate of the activations that a token keeps."""

from bisect import bisect
from dataclasses import dataclass

from tapetum.config.schema import OptimConfig
from tapetum.model.architecture.spec import Spec
from tapetum.model.flops import tower_shape
from tapetum.model.native.head import CHUNKS_PER_BLOCK, chunk_tokens
from tapetum.utils.device import GIB

_RESERVE = 2 * GIB  # the output head's chunks and the optimizer's temporaries
_NEARLY_ENOUGH = 8192  # tokens; more gain less than recomputing logits would lose


@dataclass(frozen=True)
class TokenLimits:
    """The sizes of micro-batch that some amount of memory allows."""

    target: int  # trees are packed up to this many tokens
    limit: int  # a larger group is split, which repeats its prompt
    kept: int  # a larger micro-batch recomputes layers in the backward pass
    kept_logits: int  # a larger one recomputes all but a block of its logits
    most: int  # that fit when every layer is recomputed

    def recomputed_share(self, tokens: int) -> float:
        """The share of its layers that a micro-batch has to recompute."""
        if tokens <= self.kept:
            return 0.0
        return 1 - self.kept * (self.most - tokens) / (tokens * (self.most - self.kept)) if tokens < self.most else 1.0

    def halved(self, times: int) -> "TokenLimits":
        target, limit = (max(1, tokens >> times) for tokens in (self.target, self.limit))
        return TokenLimits(target, limit, self.kept >> times, self.kept_logits >> times, self.most >> times)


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


@dataclass(frozen=True)
class Activations:
    """What an update keeps for each token. `images` is always the share of its tokens that come from the tower."""

    spec: Spec
    optim: OptimConfig
    itemsize: int
    kept_itemsize: int  # of a recomputed layer's input
    trains_tower: bool
    on_gpu: bool
    degree: int  # ranks that share a micro-batch
    busy_host: bool  # during an update it also runs the tower and reads the next rows, so launches should be few

    def size(self, tokens: int, recompute: bool, images: float = 1.0) -> tuple[int, int]:
        """What a micro-batch keeps for its backward pass, and what one layer needs on top of that."""
        layers = _layer_values(self.spec)
        kept = self.kept_itemsize * self.spec.hidden * len(layers) if recompute else self.itemsize * sum(layers)
        if self.trains_tower:
            depth, hidden, mlp = tower_shape(self.spec)
            patches = getattr(self.spec.config, "scale_factor", 2) ** 2
            block = 10 * hidden + mlp
            kept += int(images * self.itemsize * patches * (depth * hidden + 3 * block if recompute else depth * block))
        return tokens * kept, tokens * self.itemsize * 2 * max(layers)

    def peak(self, tokens: int, recompute: bool, images: float = 1.0) -> int:
        """On a GPU. The head's logits, and the softmax's gradient for a block, are gone before the layers' turn."""
        kept, layer = self.size(tokens, recompute, images)
        chunk = chunk_tokens(self.spec.vocab, on_gpu=True)
        head = self.spec.vocab * (4 * chunk + self.itemsize * min(tokens, CHUNKS_PER_BLOCK * chunk))
        return kept + max(layer, head + 16 * tokens * self.spec.hidden)

    def _most_tokens(self, memory: int, images: float, recompute: bool) -> int:
        usable = memory * 4 // 5
        tokens = max(usable - (_RESERVE if self.on_gpu else 0), memory // 4) // sum(self.size(1, recompute, images))
        if self.on_gpu and usable < 3 * _RESERVE:  # a small micro-batch needs less than the whole reserve
            tokens = max(tokens, bisect(range(2**20), usable, key=lambda n: self.peak(n, recompute, images)) - 1)
        return max(1, tokens * self.degree)

    def limits(self, memory: int, images: float = 1.0) -> TokenLimits:
        """`memory` is free on each of the ranks that share a micro-batch."""
        spec = self.spec
        checkpointing = self.optim.activation_checkpointing
        kept, most = (self._most_tokens(memory, images, recompute) for recompute in (False, True))
        per_token = sum(self.size(1, recompute=False, images=images))
        kept_logits = kept * per_token // (per_token + spec.vocab * self.itemsize)
        kept_logits *= self.on_gpu and not checkpointing
        # Past these sizes, matrix products run no faster. Each expert sees only a share of the tokens.
        # A delta net launches many short kernels, which must each have enough to do.
        small = 16384 if self.busy_host else 12288
        enough = 32768 if spec.experts else 16384 if spec.delta else small if spec.hidden <= 2048 else _NEARLY_ENOUGH
        enough = enough * self.degree if self.on_gpu else 2048
        target = min(enough, kept, max(kept_logits, _NEARLY_ENOUGH * self.degree))
        limit = most
        if checkpointing is False:
            limit = kept
            kept = 2**62
        elif checkpointing or kept < enough // 3:
            target = min(enough, most)
            kept = 0 if checkpointing else kept
        chosen = self.optim.tokens_per_microbatch
        return TokenLimits(chosen or target, chosen or limit, kept, kept_logits, most)
