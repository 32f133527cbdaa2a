"""The model: embedding, layers and head, with an optional vision tower before them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tapetum.kernels.norm import add_to_stream
from tapetum.kernels.softmax import draw, project_and_draw
from tapetum.kernels.types import Distribution, KvShape
from tapetum.model.architecture.spec import Spec
from tapetum.model.base import Tensors
from tapetum.model.files.source import Source
from tapetum.model.names import Entry, Value
from tapetum.model.native.experts import Experts
from tapetum.model.native.head import Head
from tapetum.model.native.layers import Embedding, Mlp, Norm, Rotary
from tapetum.model.native.mixers import Attention, AttentionBackend, DeltaNet
from tapetum.model.native.names import entries
from tapetum.model.native.paged import Decoded, Drawn, PagedModel
from tapetum.model.vision.features import FeatureCache
from tapetum.model.vision.towers import build_tower
from tapetum.types import Array, Media
from tapetum.utils.device import upload


def _recomputed(layer: nn.Module, kept: torch.dtype, hidden: Tensor, *arguments: Any) -> Any:
    """It keeps only `hidden`, rounded to `kept`. That changes no output."""

    def pack(saved: Tensor) -> tuple[Tensor, torch.dtype]:
        return saved.detach().to(kept) if saved.is_floating_point() else saved, saved.dtype

    # No layer draws random numbers, and the checks would cost the host more than a small micro-batch costs the GPU.
    with saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
        return checkpoint(
            layer, hidden, None, *arguments, use_reentrant=False, preserve_rng_state=False, determinism_check="none"
        )


class Visual(NamedTuple):
    places: Tensor  # of the placeholders in the row
    levels: tuple[Tensor, ...]


class Layer(nn.Module):
    def __init__(self, spec: Spec, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.mixer_norm = Norm(spec.hidden, spec.eps, spec.family.zero_centred, dtype)
        self.mixer: Attention | DeltaNet = (
            DeltaNet(spec, spec.delta_layers.index(index), dtype)
            if index in spec.delta_layers
            else Attention(spec, spec.attention_layers.index(index), dtype)
        )
        self.mlp_norm = Norm(spec.hidden, spec.eps, spec.family.zero_centred, dtype)
        self.mlp: Experts | Mlp = (
            Experts(spec, dtype)
            if index in spec.expert_layers
            else Mlp(spec.hidden, spec.mlp_width, dtype, spec.mlp_bias)
        )

    def forward(
        self,
        x: Tensor,
        stream: Tensor | None,
        backend: AttentionBackend,
        replay: Tensor | None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The hidden state is `x + stream`. The sum is left to the next norm, which fuses it.

        With `rows`, the other tokens are dropped once they have been mixed.
        """
        x, stream = self.mixer_norm(x, stream)
        x = self.mixer(x, backend)
        if rows is not None:
            x, stream = x.index_select(-2, rows), stream.index_select(0, rows)
        x, stream = self.mlp_norm(x, stream)
        x, preferred = self.mlp(x, replay) if isinstance(self.mlp, Experts) else (self.mlp(x, into_stream=True), None)
        return x, stream, preferred


class Model(PagedModel):
    rotary: Rotary

    def __init__(
        self, spec: Spec, dtype: torch.dtype, tied: bool, vision: bool = True, layers: int | None = None
    ) -> None:
        """With `layers`, only that many are made, and the caller adds the rest."""
        super().__init__(spec, dtype, tied)
        self.embedding = Embedding(spec, dtype)
        self.rotary = Rotary(spec)
        # Keyed by number, so that a range of them keeps its names.
        numbers = range(spec.layers if layers is None else layers)
        self.layers = nn.ModuleDict({str(index): Layer(spec, index, dtype) for index in numbers})
        self.head = Head(spec, self.embedding.weight if tied else None, dtype)
        self.tower = build_tower(spec, dtype) if vision and spec.family.tower else None

    @property
    def device(self) -> torch.device:
        return self.rotary.frequencies.device

    @property
    def trains_tower(self) -> bool:
        return self.tower is not None and any(weight.requires_grad for weight in self.tower.parameters())

    @property
    def recompute_dtype(self) -> torch.dtype:
        """The norms round to the model's dtype anyway. But a router must choose again just as it did."""
        return torch.float32 if self.spec.experts else self.dtype

    @property
    def offloadable_tower(self) -> nn.Module | None:
        return None if self.trains_tower else self.tower

    @property
    def offloadable_embedding(self) -> Tensor | None:
        return None if self.tied or self.embedding.weight.requires_grad else self.embedding.weight

    def name_table(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in entries(self)}

    def carried_names(self, source: Source) -> list[str]:
        family = self.spec.family
        unloaded = self.tower is None and family.tower
        text = (family.text_prefix, family.head)
        return sorted(n for n in source.names if n.startswith("mtp.") or (unloaded and not n.startswith(text)))

    def published_tensors(self, source: Source, value: Value | None, carried: bool = True) -> Tensors:
        """What was not trained is the source's, bit for bit."""
        for name, entry in self.name_table().items():
            if entry.trained and value is not None:
                yield name, entry.published(value)
            else:
                yield name, source.read(name).mT if entry.transposed else source.read(name)
        for name in self.carried_names(source) if carried else ():
            yield name, source.read(name)

    def trained_tensors(self, source: Source, value: Value) -> Tensors:
        """A frozen bias goes with its weight, since vLLM reloads whole layers."""
        table = self.name_table()
        for name, entry in table.items():
            if entry.trained or table.get(name.removesuffix("bias") + "weight", entry).trained:
                yield name, entry.published(value)

    def module_tensors(self, module: str, source: Source, value: Value) -> dict[str, Tensor]:
        return {name: source.read(name) for name in source.names if name.startswith(f"{module}.")}

    @property
    def banned(self) -> Tensor:  # type: ignore[override]
        return self.head.banned

    @property
    def kv_shapes(self) -> list[KvShape]:
        spec = self.spec
        return [KvShape(spec.heads, spec.kv_heads, spec.head_size)] * len(spec.attention_layers)

    def run_row(
        self, ids: Array, media: Sequence[Media], backend: AttentionBackend, replay: Tensor | None, rows: Tensor
    ) -> Decoded:
        x, visual = self.embed(ids, media, self.features)
        return self.run_layers(x, backend, visual, replay, rows=rows)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)

    def draw_next(
        self,
        tokens: Tensor,
        backend: AttentionBackend,
        uniforms: Tensor,
        distribution: Distribution,
        spread: Tensor | None = None,
    ) -> Drawn:
        head = self.head
        if spread is None:
            x, stream, routes = self.run_unsummed(self.embedding(tokens), backend)
            normed, _ = head.norm(x, stream)
            return *project_and_draw(normed, head.weight, head.banned, uniforms, *distribution), routes
        hidden, routes = self.run_layers(self.embedding(tokens), backend)
        ids, logprobs = draw(head.logits(hidden)[spread], head.banned, uniforms, *distribution)
        return ids, logprobs, None if routes is None else routes[spread]

    def embed(
        self,
        ids: Array,
        media: Sequence[Media],
        features: FeatureCache | None,
        own: slice = slice(0, None),
        recompute: bool = False,
    ) -> tuple[Tensor, Visual | None]:
        """The first layer's input for the stretch `own` of a row. The tower sees only media that have tokens in it."""
        x = self.embedding(upload(ids[own], self.device))
        places = np.flatnonzero(np.isin(ids, self.spec.placeholders))
        first, end = np.searchsorted(places, [own.start, own.start + len(x)])
        if first == end:
            return x, None
        assert features is not None, "a row has media, and the model has no tower"
        starts = np.cumsum([0, *(item.tokens for item in media)])
        low, high = np.searchsorted(starts, [first, end - 1], "right") - 1
        levels = features(media[low : high + 1], recompute)[first - starts[low] : end - starts[low]]
        visual = Visual(upload(places[first:end] - own.start, self.device), levels.unbind(1))
        return x.index_copy(0, visual.places, visual.levels[0]), visual

    def run_layers(
        self,
        x: Tensor,
        backend: AttentionBackend,
        visual: Visual | None = None,
        replay: Tensor | None = None,
        recompute: int = 0,
        rows: Tensor | None = None,
    ) -> Decoded:
        """The first `recompute` layers keep only their input. With `rows`, the hidden state is theirs alone."""
        early = self.spec.drops_unread
        x, stream, routes = self.run_unsummed(x, backend, visual, replay, recompute, rows if early else None)
        hidden = add_to_stream(x, stream)
        return Decoded(hidden if early or rows is None else hidden.index_select(0, rows), routes)

    def run_unsummed(
        self,
        x: Tensor,
        backend: AttentionBackend,
        visual: Visual | None = None,
        replay: Tensor | None = None,
        recompute: int = 0,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """As a layer leaves them: two tensors whose sum is the hidden state. Then the routes."""
        stream = None
        routes = []
        for count, (name, layer) in enumerate(self.layers.items()):
            index = int(name)
            own_rows = rows if index == self.spec.layers - 1 else None
            chosen = None
            if replay is not None and index in self.spec.expert_layers:
                chosen = replay[:, self.spec.expert_layers.index(index)]
            if count < recompute:  # only the sum is kept
                hidden = add_to_stream(x, stream)
                x, stream, preferred = _recomputed(layer, self.recompute_dtype, hidden, backend, chosen, own_rows)
            else:
                x, stream, preferred = layer(x, stream, backend, chosen, own_rows)
            if visual is not None and index + 1 < len(visual.levels):
                level = visual.levels[index + 1].float()
                if stream is None:
                    x = x.index_add(0, visual.places, level)
                else:
                    stream = stream.index_add(0, visual.places, level)
            if preferred is not None:
                routes.append(preferred)
        return x, stream, torch.stack(routes, 1) if routes else None
