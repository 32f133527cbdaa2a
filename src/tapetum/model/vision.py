"""transformers' vision towers behind one call: media in, features [tokens, levels, hidden] out.

Level 0 takes the place of a placeholder's embedding. Later levels are DeepStack's.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from tapetum.kernels.attention import block_attention
from tapetum.kernels.rotary import norm_rotate
from tapetum.model.spec import Spec
from tapetum.types import Media
from tapetum.utils.device import upload


class _PatchEmbedding(nn.Module):
    """A convolution whose stride is its size is a matrix product, and on some releases far slower than one."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class _PackedAttention(nn.Module):
    """The tower's own projections, with one attention call for all images where it would loop over them."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv = original.qkv
        self.proj = original.proj
        self.heads = original.num_heads

    def forward(
        self, x: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], longest: int, **_: Any
    ) -> Tensor:
        qk, v = self.qkv(x).unflatten(1, (3 * self.heads, -1)).split([2 * self.heads, self.heads], 1)
        cos, sin = position_embeddings
        q, k = norm_rotate(qk, None, cos.float(), sin.float()).chunk(2, 1)
        return self.proj(block_attention(q, k, v, cu_seqlens, longest).flatten(1))


class Tower(nn.Module):
    def __init__(self, spec: Spec, dtype: torch.dtype) -> None:
        super().__init__()
        assert spec.family.tower is not None
        kind = spec.config.model_type
        self.tiled = spec.family.tiled
        modeling = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        spec.config.vision_config._attn_implementation = "sdpa"
        with no_init_weights():
            self.encoder = getattr(modeling, spec.family.tower)(spec.config.vision_config)
            self.connector = modeling.Idefics3Connector(spec.config) if self.tiled else None
        self.encoder.main_input_name = "pixel_values"  # or checkpointing would look for token embeddings, and warn
        if not self.tiled:
            self.encoder.patch_embed = _PatchEmbedding(self.encoder.patch_embed.proj)
            for block in self.encoder.blocks:
                block.attn = _PackedAttention(block.attn)
        self._can_recompute = False
        for weight in self.parameters():  # not `.to(dtype)`, which would round the rotary frequencies too
            weight.data = weight.data.to(dtype)

    def forward(self, media: Sequence[Media], recompute: bool = False) -> Tensor:
        if recompute and not self._can_recompute:
            enable = getattr(self.encoder, "activation_checkpointing_enable", None)  # its name in newer releases
            (enable or self.encoder.gradient_checkpointing_enable)()
            self._can_recompute = True
        self.encoder.train(recompute)  # transformers checkpoints in training mode only; these towers have no dropout
        weight = next(self.parameters())
        pixels = torch.cat([upload(item.pixels, weight.device) for item in media]).to(weight.dtype)
        if self.connector is not None:
            return self.connector(self.encoder(pixels).last_hidden_state).flatten(0, 1)[:, None]
        grids = upload(torch.tensor([item.grid for item in media]), weight.device)
        out = self.encoder(pixels, grids, longest=max(item.grid[1] * item.grid[2] for item in media))
        return torch.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or [])], 1)
