"""LoRA: the module, which projections get one, and going on from an adapter."""

import math
import re
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from tapetum.config.schema import LoraConfig
from tapetum.errors import UserError
from tapetum.kernels.types import LowRank
from tapetum.model.architecture.families import Family
from tapetum.model.files.adapter import Adapter

LoraState = Literal["trained", "start", "off"]  # it computes as it does now, as it did before training, or nothing


class Lora(nn.Module):
    """One low-rank pair for each part of a projection, stacked so that all of them take two products.

    A part that is not `adapted` has two factors of zeros, and so gets no gradient.
    """

    blocks: Tensor

    def __init__(
        self,
        weight: Tensor,
        sizes: list[int],
        adapted: list[bool],
        rank: int,
        factor: float,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.adapted = adapted
        self.rank = rank
        self.factor = factor
        self.state: LoraState = "trained"
        self.start: tuple[Tensor, Tensor] | None = None  # None where that was nothing
        bound = 1 / math.sqrt(inputs)  # as PEFT starts
        like = weight.new_empty(0, device="cpu") if weight.is_meta else weight  # ranks copy their parts from these
        down = torch.empty(len(sizes), rank, inputs).uniform_(-bound, bound, generator=generator)
        down[~torch.tensor(adapted)] = 0
        self.down = nn.Parameter(down.flatten(0, 1).to(like))
        self.up = nn.Parameter(like.new_zeros(outputs, rank))
        self.set_sizes(sizes)

    def set_sizes(self, sizes: list[int]) -> None:
        self.sizes = sizes
        blocks = torch.eye(len(sizes)).repeat_interleave(torch.tensor(sizes), 0)
        self.register_buffer("blocks", blocks[:, :, None].to(self.up), persistent=False)

    def low_rank(self) -> LowRank | None:
        factors = {"trained": (self.down, self.up), "start": self.start, "off": None}[self.state]
        return None if factors is None else LowRank(*factors, self.blocks, self.factor)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """All that is added to the frozen weight's product.

        That product comes last and saves nothing new, so a layer that is recomputed stops before its final one.
        """
        if (factors := self.low_rank()) is None:
            return bias
        low, up = x @ factors.down.T, self._block_diagonal(factors.up)
        start = x.new_empty(()) if bias is None else bias
        return torch.addmm(start, low, up.T, beta=int(bias is not None), alpha=self.factor)

    def merged_into(self, weight: Tensor) -> Tensor:
        """In float32, since bf16 would round a small change away."""
        return torch.addmm(weight.float(), self._block_diagonal(self.up).float(), self.down.float(), alpha=self.factor)

    def _block_diagonal(self, up: Tensor) -> Tensor:
        return up if len(self.sizes) == 1 else (up[:, None] * self.blocks).flatten(1)

    def pairs(self, value: Callable[[Tensor], Tensor] = Tensor.detach) -> list[tuple[Tensor, Tensor]]:
        """PEFT's A and B for each part."""
        return list(zip(value(self.down).split(self.rank), value(self.up).split(self.sizes), strict=True))


def lora_choice(
    family: Family, known: list[str], settings: LoraConfig, adapter: Adapter | None
) -> tuple[int, float, set[str]]:
    """The rank, the scale, and which of the `known` projections are adapted."""
    if adapter is None:
        factor = (settings.alpha or 2 * settings.rank) / settings.rank
        return settings.rank, factor, _targeted(family, known, settings.targets or ["all-linear"])
    chosen = {name.removesuffix(".weight") for name in adapter.trained}
    if other := sorted(chosen - set(known)):
        raise UserError(f"model.lora.path: it adapts {other[0]}, which cannot have LoRA here. Merge it with PEFT.")
    return adapter.rank, adapter.scale, chosen


def start_from(adapter: Adapter, name: str, halves: tuple[Tensor, Tensor]) -> None:
    for ours, stored in zip(halves, adapter.uniform(f"{name}.weight"), strict=True):
        if ours.shape != stored.shape:
            raise UserError(f"model.lora.path: its factors of {name} do not fit. Was it trained on another model?")
        ours.copy_(stored)


def _targeted(family: Family, known: list[str], targets: list[str]) -> set[str]:
    """A target is the end of a module's name, or a regular expression for all of it."""
    chosen = set()
    modules = {family.module_name(name): name for name in known}
    for target in targets:
        try:
            pattern = re.compile(".*" if target == "all-linear" else rf"(.*\.)?({target})")
        except re.error as error:
            raise UserError(f"model.lora.targets: cannot read {target!r}: {error}") from error
        matches = {name for module, name in modules.items() if pattern.fullmatch(module)}
        if not matches:
            ends = ", ".join(sorted({name.rpartition(".")[2] for name in known}))
            raise UserError(f"model.lora.targets: {target} is no projection of the language model's layers: {ends}")
        chosen |= matches
    return chosen
