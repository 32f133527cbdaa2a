"""A model that transformers runs: padded rows in, hidden states out, and an output head that works in chunks."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapetum.errors import UserError
from tapetum.model.architecture.spec import Spec
from tapetum.model.architecture.structure import cache_name
from tapetum.model.base import Tensors, TrainableModel
from tapetum.model.files.source import Source
from tapetum.model.hf.export import buffers_of, in_stored_layout
from tapetum.model.lora import Lora
from tapetum.model.names import Entry, Value
from tapetum.model.native.head import CHUNK_LOGITS
from tapetum.model.vision.features import FeatureCache
from tapetum.model.vision.towers import OpaqueTower
from tapetum.types import Array, Media, Segment
from tapetum.utils.arrays import pad
from tapetum.utils.device import upload

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # they decide M-RoPE, and two-way attention inside images


class Context(NamedTuple):
    """Rows that the model has read."""

    cache: Any
    mask: Tensor  # [rows, tokens], 0 for padding
    next_positions: Tensor  # [rows, 1], or with M-RoPE [3, rows, 1]

    def select(self, rows: Tensor) -> "Context":
        """Repeats or drops rows. The cache changes in place."""
        positions = getattr(self.cache, "position_ids", None)
        self.cache.reorder_cache(rows)
        if positions is not None and self.cache.position_ids is positions:  # Qwen4's, which transformers 5.17 overlooks
            self.cache.position_ids = positions[:, rows]
        return Context(self.cache, self.mask[rows], self.next_positions[..., rows, :])


@contextmanager
def _overridden(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """On this one object."""
    vars(module)[name] = method
    try:
        yield
    finally:
        del vars(module)[name]


class HfModel(TrainableModel):
    banned: Tensor

    def __init__(self, inner: Any, spec: Spec, dtype: torch.dtype, banned: list[int]) -> None:
        head = inner.get_output_embeddings()
        super().__init__(spec, dtype, head.weight is inner.get_input_embeddings().weight)
        self.inner = inner.eval()  # no dropout, so that sampler and trainer agree
        mask = torch.zeros(len(head.weight), dtype=torch.bool)
        mask[banned] = True
        self.register_buffer("banned", mask, persistent=False)
        self.padding_id = int(mask.byte().argmin())
        self._cache_name = str(cache_name(inner))
        taken = inspect.signature(inner.base_model.forward).parameters
        self.token_types_name = next((name for name in _TOKEN_TYPES if name in taken and spec.family.tower), None)
        text = spec.text
        self.logit_scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
        self.logit_cap = getattr(text, "final_logit_softcapping", None)
        self.has_mrope = hasattr(inner.base_model, "get_rope_index")
        self._head_checked = False

    @property
    def device(self) -> torch.device:
        return self.banned.device

    @property
    def layers(self) -> nn.ModuleList:
        return self.inner.get_submodule(self.spec.family.layer_prefix.removesuffix("."))

    @property
    def decoder(self) -> Any:
        return self.inner.get_submodule(self.spec.family.text_prefix.removesuffix("."))

    def tower(self) -> OpaqueTower | None:
        family = self.spec.family
        return OpaqueTower(self.inner.base_model, family.tower_modules) if family.tower else None

    @cached_property
    def trains_tower(self) -> bool:
        tower = self.tower()
        return tower is not None and any(weight.requires_grad for weight in tower.parameters())

    def name_table(self) -> dict[str, Entry]:
        """The names are those of its modules. transformers knows the published ones."""
        table = {}
        for name, weight in self.inner.named_parameters():
            path, _, leaf = name.rpartition(".")
            if not isinstance(module := self.inner.get_submodule(path), Lora):
                table[name] = Entry(name, weight, lora=getattr(module, "lora", None) if leaf == "weight" else None)
        return table

    def published_tensors(self, source: Source, value: Value | None, carried: bool = True) -> Tensors:
        if value is None:
            return source.as_stored()
        return in_stored_layout(self.inner, self.name_table(), source, value, carried=carried)

    def trained_tensors(self, source: Source, value: Value) -> Tensors:
        return in_stored_layout(self.inner, self.name_table(), source, value, only_trained=True)

    def module_tensors(self, module: str, source: Source, value: Value) -> dict[str, Tensor]:
        inside = {name: e.published(value) for name, e in self.name_table().items() if name.startswith(f"{module}.")}
        return inside | {name: x for name, x in buffers_of(self.inner).items() if name.startswith(f"{module}.")}

    def stored_buffers(self) -> dict[str, Tensor]:
        tower = tuple(f"{self.inner.base_model_prefix}.{module}." for module in self.spec.family.tower_modules)
        return {name: buffer for name, buffer in buffers_of(self.inner).items() if name.startswith(tower)}

    def read(
        self, rows: Sequence[Segment], features: FeatureCache | None, keep: bool, recompute: bool = False
    ) -> tuple[Tensor, Context]:
        """Hidden states for whole rows, padded on the right; or on the left, to `keep` them for `extend`."""
        self.check_head()
        ids = pad([row.ids for row in rows], self.padding_id, keep)
        mask = pad([np.ones(len(row), np.int64) for row in rows], 0, keep)
        media = [item for row in rows for item in row.media]
        positions = upload(self.positions_of(ids, mask, media), self.device)
        attention_mask = upload(mask, self.device)
        recomputed = len(self.layers) * recompute
        out = self.run(
            ids, media, features, recomputed, position_ids=positions, attention_mask=attention_mask, use_cache=keep
        )
        last = positions.amax(-1, keepdim=True)
        following = 1 + (last.amax(0, keepdim=True).expand_as(last) if last.dim() == 3 else last)
        return out[0], Context(getattr(out, self._cache_name, None), attention_mask, following)

    def run(
        self, ids: Array, media: Sequence[Media], features: FeatureCache | None, recomputed: int, **inputs: Any
    ) -> Any:
        """The model but for its head, on [rows, tokens]. The first `recomputed` layers keep only their input."""
        inputs["input_ids"] = upload(ids, self.device)
        if self.token_types_name:
            inputs[self.token_types_name] = upload(self._token_types(ids, media), self.device)
        starts = np.cumsum([0, *(item.tokens for item in media)])[:-1]
        placeholders = ids[np.isin(ids, self.spec.placeholders)][starts].tolist()
        with ExitStack() as overrides:
            inputs |= self._supply_features(media, placeholders, features, recomputed > 0, overrides)
            for layer in self.layers[:recomputed]:  # transformers' own switch would turn dropout on
                recomputing = partial(checkpoint, layer.forward, use_reentrant=False)
                overrides.enter_context(_overridden(layer, "forward", recomputing))
            return self.inner.base_model(**inputs)

    def _token_types(self, ids: Array, media: Sequence[Media]) -> Array:
        """0 for text, 1 for an image and 2 for a clip."""
        types = np.isin(ids, self.spec.placeholders).astype(np.int64)
        if media:
            types[types > 0] += np.repeat([item.clip for item in media], [item.tokens for item in media])
        return types

    def extend(self, ids: Tensor, context: Context) -> tuple[Tensor, Context]:
        """Hidden states for one more token of each row of `context`, as [rows, 1]."""
        mask = torch.cat([context.mask, torch.ones_like(ids)], 1)
        positions = context.next_positions
        cache = {self._cache_name: context.cache}
        out = self.inner.base_model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, **cache)
        return out[0], Context(context.cache, mask, positions + 1)

    def positions_of(self, ids: Array, mask: Array, media: Sequence[Media]) -> Tensor:
        """Always given, since a model with M-RoPE would otherwise reuse the offsets of its last batch."""
        base = self.inner.base_model
        if not self.has_mrope:
            return torch.from_numpy((mask.cumsum(1) - 1) * mask)
        taken = inspect.signature(base.get_rope_index).parameters
        names = {name for item in media for name in item.inputs if name in taken}
        inputs = {name: torch.cat([item.inputs[name] for item in media if name in item.inputs]) for name in names}
        types = self._token_types(ids, media)
        inputs |= {"attention_mask": torch.from_numpy(mask), "mm_token_type_ids": torch.from_numpy(types)}
        return base.get_rope_index(torch.from_numpy(ids), **inputs)[0]

    def _supply_features(
        self,
        media: Sequence[Media],
        placeholders: list[int],
        features: FeatureCache | None,
        recompute: bool,
        overrides: ExitStack,
    ) -> Mapping[str, Tensor]:
        """Each image is encoded once. The model gets a stand-in for the pixels, and our features when it asks."""
        stand_ins = {}
        # GLM's clips have the placeholder of its images, and it can fill that from one call only.
        as_clips = [placeholder != self.spec.config.image_token_id for placeholder in placeholders]
        for clip, pixels, call in ((False, "pixel_values", "image"), (True, "pixel_values_videos", "video")):
            if own := [item for item, as_clip in zip(media, as_clips, strict=True) if as_clip == clip]:
                assert features is not None and isinstance(features.tower, OpaqueTower)
                output = features.tower.as_output(features(own, recompute), own[0].clip)
                give = partial(lambda output, *_, **__: output, output)
                overrides.enter_context(_overridden(self.inner.base_model, f"get_{call}_features", give))
                stand_ins[pixels] = torch.ones(1, dtype=self.dtype, device=self.device)
        return stand_ins

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32, for [tokens, hidden]."""
        head = self.inner.get_output_embeddings()
        logits = head(hidden.to(head.weight.dtype)).float()
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return (logits / self.logit_cap).tanh() * self.logit_cap if self.logit_cap else logits

    def score(
        self, hidden: Tensor, targets: Tensor, temperature: float, keeps_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and the entropy there. The backward pass computes the logits again."""

        def score_chunk(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logprobs = (self.logits(hidden) / temperature).masked_fill(self.banned, -torch.inf).log_softmax(-1)
            entropy = -(logprobs.exp() * logprobs.masked_fill(self.banned, 0)).sum(-1)
            return logprobs.gather(1, targets[:, None])[:, 0], entropy

        size = max(1, CHUNK_LOGITS["cuda" if hidden.is_cuda else "other"] // 2 // len(self.banned))
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        scores = [checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        logprobs, entropy = map(torch.cat, zip(*scores, strict=True))
        return logprobs, entropy

    @torch.no_grad()
    def check_head(self) -> None:
        """Sampler and trainer share `logits`, so their gap would not show a step of the model's that it lacks."""
        if self._head_checked:
            return
        self._head_checked = True
        inputs = {"input_ids": torch.full((1, 2), self.padding_id, device=self.device), "use_cache": False}
        ours = self.logits(self.inner.base_model(**inputs)[0][0])[:, ~self.banned]
        theirs = self.inner(**inputs).logits[0][:, ~self.banned]
        if (ours - theirs).norm() > (1e-4 if self.dtype == torch.float32 else 0.03) * theirs.norm():
            kind = self.spec.config.model_type
            raise UserError(f"model.path: a {kind} model changes its logits in a way that is not supported")
