"""transformers' vision towers behind one call: media in, features [tokens, levels, hidden] out.

Level 0 takes the place of a placeholder's embedding. Later levels are DeepStack's.
"""

import copy
import importlib
import inspect
from collections.abc import Collection, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig
from transformers.initialization import no_init_weights
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from tapetum.errors import UserError
from tapetum.kernels.forest import Runs
from tapetum.model.architecture.spec import Spec
from tapetum.model.vision.layers import replace_layers
from tapetum.types import Array, Media
from tapetum.utils.device import upload


class Tower(nn.Module):
    def __init__(self, encoder: Any, connector: nn.Module | None = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.connector = connector
        self._can_recompute = False

    def _pixels(self, media: Sequence[Media], recompute: bool) -> Tensor:
        """On the device, with the encoder set to recompute or not."""
        if recompute and not self._can_recompute:
            self.encoder.main_input_name = "pixel_values"  # or checkpointing would look for token embeddings, and warn
            enable = getattr(self.encoder, "activation_checkpointing_enable", None)  # its name in newer releases
            (enable or self.encoder.gradient_checkpointing_enable)()
            self._can_recompute = True
        self.encoder.train(recompute)  # transformers checkpoints in training mode only; these towers have no dropout
        weight = next(self.parameters())
        return torch.cat([upload(item.pixels, weight.device) for item in media]).to(weight.dtype)


@lru_cache(256)
def _patch_places(grid: tuple[int, int, int], merge: int, learned: tuple[int, str, bool] | None) -> dict[str, Array]:
    """The inputs that transformers takes precomputed. `learned` says how a table of positions is resampled."""
    sizes = torch.tensor([grid])
    places = {"position_ids": get_vision_position_ids(sizes, merge)}
    if learned is not None:
        indices, weights = get_vision_interpolation_indices_and_weights(sizes, *learned, merge)
        places |= {"interp_indices": indices, "interp_weights": weights}
    return {name: values.numpy() for name, values in places.items()}


class GridTower(Tower):
    """Qwen's, for images of any size."""

    def __init__(self, encoder: Any) -> None:
        super().__init__(encoder)
        replace_layers(encoder)

    def forward(self, media: Sequence[Media], recompute: bool = False) -> Tensor:
        pixels = self._pixels(media, recompute)
        # Whatever follows from the sizes is worked out on the host, so that it never waits for the device.
        encoder = self.encoder
        learned = None
        if hasattr(encoder, "pos_embed"):
            learned = encoder.num_grid_per_side, encoder.interpolation_mode, encoder.interpolation_align_corners
        each = [_patch_places(item.grid, encoder.spatial_merge_size, learned) for item in media]
        places = {name: upload(np.concatenate([one[name] for one in each]), pixels.device) for name in each[0]}
        runs_of = cache(partial(Runs.apart, device=pixels.device))  # layers share their bounds
        out = encoder(pixels, torch.tensor([item.grid for item in media]), runs_of=runs_of, **places)
        return torch.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or [])], 1)


class TileTower(Tower):
    """SmolVLM's, for square tiles."""

    def forward(self, media: Sequence[Media], recompute: bool = False) -> Tensor:
        assert self.connector is not None
        return self.connector(self.encoder(self._pixels(media, recompute)).last_hidden_state).flatten(0, 1)[:, None]


_MOST_VALUES = 2**25  # of a batch's pixels: 13 images of 896 a side


class OpaqueTower(Tower):
    """Any model of transformers, through its own call for features, and without its language model."""

    def __init__(self, base: Any, modules: Collection[str]) -> None:
        encoder = copy.copy(base)  # with the same modules and weights
        encoder._modules = {name: module for name, module in base._modules.items() if name in modules}
        super().__init__(encoder.eval())
        self._unsplit: dict[bool, list[bool]] = {}  # for clips and for images: which levels come as one tensor
        # Pixtral would put all the images under one square mask.
        pixtral = getattr(getattr(base.config, "vision_config", None), "model_type", None) == "pixtral"
        self._takes_batches = False if pixtral else None

    def forward(self, media: Sequence[Media], recompute: bool = False) -> Tensor:
        encode = partial(checkpoint, self._encode, use_reentrant=False) if recompute else self._encode
        return torch.cat([encode(*batch) for batch in self._batches(media)])

    def _batches(self, media: Sequence[Media]) -> list[list[Media]]:
        """Neighbouring images whose tensors can be joined along their first axis."""

        def form(item: Media) -> object:
            return item if item.clip else {name: x.shape[1:] for name, x in {"": item.pixels, **item.inputs}.items()}

        batches = [[media[0]]]
        for item in media[1:]:
            last = batches[-1]
            if form(item) == form(last[0]) and sum(one.pixels.numel() for one in [*last, item]) <= _MOST_VALUES:
                if self._takes_batches is None:
                    self._takes_batches = self._gives_the_same_together(last[0], item)
                if self._takes_batches:
                    last.append(item)
                    continue
            batches.append([item])
        return batches

    @torch.no_grad()
    def _gives_the_same_together(self, *media: Media) -> bool:
        """Nothing says that a model's inputs may be joined, and sampler and trainer would share the mistake."""
        alone = torch.cat([self._encode(item) for item in media]).float()
        try:
            together = self._encode(*media)
        except (UserError, RuntimeError, ValueError, IndexError):
            return False
        return bool((together - alone).norm() <= (1e-4 if together.dtype == torch.float32 else 0.05) * alone.norm())

    def _encode(self, *media: Media) -> Tensor:
        item = media[0]
        tokens = sum(one.tokens for one in media)
        call = self.encoder.get_video_features if item.clip else self.encoder.get_image_features
        device = next(self.parameters()).device
        taken = inspect.signature(call).parameters

        def joined(values: list[Tensor]) -> Tensor:
            uploaded = [upload(value, device) for value in values]
            return uploaded[0] if len(uploaded) == 1 else torch.cat(uploaded)

        inputs = {name: joined([one.inputs[name] for one in media]) for name in item.inputs if name in taken}
        out = call(joined([one.pixels for one in media]), **inputs, return_dict=True)
        levels = [out.pooler_output, *(getattr(out, "deepstack_features", None) or [])]
        self._unsplit[item.clip] = [isinstance(level, Tensor) for level in levels]
        flat = [
            level.flatten(0, -2) if isinstance(level, Tensor) else torch.cat([*level]).flatten(0, -2)
            for level in levels
        ]
        if item.clip and len(flat[0]) == tokens - 1 and hasattr(self.encoder, "image_newline"):
            flat[0] = torch.cat([flat[0], self.encoder.image_newline[None]])  # transformers 5.17 adds it later
        if len(flat[0]) != tokens:
            raise UserError(
                f"model.processor: it gives an image or clip {tokens} tokens, and the tower {len(flat[0])}. "
                "Its settings must agree with config.json."
            )
        return torch.stack(flat, 1)

    def as_output(self, features: Tensor, clip: bool) -> Any:
        """Features in the form in which the model's own call gives them, as if they were those of one item."""
        whole = self._unsplit[clip]
        first, *deeper = (
            level if tensor else (level,) for level, tensor in zip(features.unbind(1), whole, strict=True)
        )
        output = BaseModelOutputWithPooling(pooler_output=first[None] if isinstance(first, Tensor) else first)
        output.deepstack_features = deeper or None
        return output


def build_tower(spec: Spec, dtype: torch.dtype) -> Tower:
    """Its weights are left unset."""
    family = spec.family
    assert family.tower is not None
    config = spec.config
    modeling = importlib.import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
    kind = getattr(modeling, family.tower)
    config.vision_config._attn_implementation = "sdpa"
    tower: Tower
    with no_init_weights():
        if family.opaque:
            config = copy.copy(config)
            config.text_config = LlamaConfig(
                vocab_size=3, hidden_size=spec.hidden, num_hidden_layers=0, num_attention_heads=1
            )
            tower = OpaqueTower(kind(config), family.tower_modules)
        elif family.tiled:
            connector = getattr(modeling, family.tower.replace("VisionTransformer", "Connector"))
            tower = TileTower(kind(config.vision_config), connector(config))
        else:
            tower = GridTower(kind(config.vision_config))
    for weight in tower.parameters():  # not `.to(dtype)`, which would round the rotary frequencies too
        weight.data = weight.data.to(dtype)
    return tower
