"""transformers' own layers with our attention, through its attention interface. They then take trees and pages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor
from transformers import AttentionInterface

from tapetum.kernels.matmul import matmul_float32
from tapetum.kernels.softmax import draw, project_and_draw
from tapetum.kernels.types import Distribution, KvShape, Rule
from tapetum.model.hf.model import HfModel
from tapetum.model.native.head import logprobs_of
from tapetum.model.native.mixers import AttentionBackend, RotatedBackend
from tapetum.model.native.paged import Decoded, Drawn, PagedModel
from tapetum.model.vision.features import FeatureCache
from tapetum.types import Array, Media, Segment

ATTENTION = "tapetum"  # it has no mask function, so transformers builds no masks for it


class LayerAttention(NamedTuple):
    shape: KvShape
    rule: Rule
    cache: int  # its layer of the cache
    stores: bool  # false if an earlier layer has put the same keys and values there


class _Attend:
    """Travels to the layers as a keyword argument."""

    def __init__(self, layers: Mapping[int, LayerAttention], backend: RotatedBackend) -> None:
        self.layers = layers
        self.backend = backend


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, attend: _Attend, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
    layer = attend.layers[module.layer_idx]
    q, k, v = (x[0].transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v))
    gain = 1.0 if scaling is None else scaling * q.shape[2] ** 0.5  # the kernels have the usual scale
    if abs(gain - 1) > 1e-9:
        q = q * gain
    return attend.backend.attend_rotated(layer.cache, q, k, v, layer.rule, layer.stores)[None], None


AttentionInterface.register(ATTENTION, _attention)


class PackedModel(HfModel, PagedModel):
    """It takes over `model`'s modules. `attention` is by each layer's number."""

    rotary = None

    def __init__(self, model: HfModel, attention: Mapping[int, LayerAttention]) -> None:
        super().__init__(model.inner, model.spec, model.dtype, [])
        self.banned = model.banned
        self.padding_id = model.padding_id
        self.attention = attention
        self._plain_head = (
            self.logit_scale == 1 and not self.logit_cap and self.inner.get_output_embeddings().bias is None
        )

    @property
    def kv_shapes(self) -> list[KvShape]:
        return [layer.shape for layer in self.attention.values() if layer.stores]

    def positioned(self, segment: Segment) -> Segment:
        if not self.has_mrope or not segment.media:
            return segment
        ids = segment.ids[None]
        return replace(segment, positions=self.positions_of(ids, np.ones_like(ids), segment.media)[-3:, 0].numpy())

    def _inputs(self, backend: Any) -> dict[str, Any]:
        positions = cast(RotatedBackend, backend).positions
        positions = positions[:, None] if self.has_mrope else positions[:1]
        return {"position_ids": positions, "use_cache": False, "attend": _Attend(self.attention, backend)}

    def hidden_states(
        self, ids: Array, media: Sequence[Media], backend: Any, features: FeatureCache | None, recomputed: int = 0
    ) -> Tensor:
        return self.run(ids[None], media, features, recomputed, **self._inputs(backend))[0][0]

    def run_row(
        self, ids: Array, media: Sequence[Media], backend: AttentionBackend, replay: Tensor | None, rows: Tensor
    ) -> Decoded:
        return Decoded(self.hidden_states(ids, media, backend, self.features).index_select(0, rows), None)

    def run_text(self, tokens: Tensor, backend: Any) -> Tensor:
        """The language model alone. What surrounds it looks for images, and waits for the device to do so."""
        return self.decoder(input_ids=tokens[None], **self._inputs(backend))[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self.inner.get_output_embeddings().weight
        return matmul_float32(hidden.to(weight.dtype), weight.T) if self._plain_head else super().logits(hidden)

    def score(
        self, hidden: Tensor, targets: Tensor, temperature: float, keeps_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        if not self._plain_head:
            return super().score(hidden, targets, temperature)
        weight = self.inner.get_output_embeddings().weight
        return logprobs_of(hidden.to(weight.dtype), weight, targets, self.banned, temperature, keeps_logits)

    def draw_next(
        self,
        tokens: Tensor,
        backend: AttentionBackend,
        uniforms: Tensor,
        distribution: Distribution,
        spread: Tensor | None = None,
    ) -> Drawn:
        hidden = self.run_text(tokens, backend)
        weight = self.inner.get_output_embeddings().weight
        if spread is None and self._plain_head:
            return *project_and_draw(hidden.to(weight.dtype), weight, self.banned, uniforms, *distribution), None
        logits = self.logits(hidden)
        return *draw(logits if spread is None else logits[spread], self.banned, uniforms, *distribution), None
