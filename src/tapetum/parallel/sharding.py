"""Which part of each parameter every rank holds. Pure arithmetic, so that it also serves a memory estimate."""

import copy
import math
from collections import defaultdict
from functools import cache
from itertools import accumulate, product
from typing import Literal, NamedTuple

from tapetum.model.base import TrainableModel
from tapetum.model.hf.model import HfModel
from tapetum.model.native.decoder import Model
from tapetum.model.native.experts import Experts
from tapetum.model.native.layers import Linear, Mlp
from tapetum.model.native.mixers import Attention, DeltaNet
from tapetum.parallel.layout import Layout
from tapetum.utils.regions import Box

# FSDP2 shards a layer over the ranks with the same tensor cut, experts over those with the same expert cut, and the
# root over its whole stage. What is small stays on every rank.
Unit = Literal["layer", "experts", "root", "small"]
Segments = tuple[tuple[int, int], ...]  # along an axis: each segment's size, and the number of heads in it


class Cut(NamedTuple):
    axis: int
    segments: Segments


class Piece(NamedTuple):
    whole: Box  # in the unsharded parameter
    local: Box  # in the rank's tensor

    def narrowed(self, local: Box) -> "Piece | None":
        """The part of it that lies in a box of the rank's tensor."""
        if (shared := self.local.overlap(local)) is None:
            return None
        start = tuple(w + s - own for w, s, own in zip(self.whole.start, shared.start, self.local.start, strict=True))
        return Piece(Box(start, shared.shape), shared)


def spans(segments: Segments, index: int, degree: int) -> list[tuple[int, int]]:
    """The start and size of one rank's share of each segment. With fewer heads than ranks, neighbours hold the same."""
    ends = accumulate(size for size, _ in segments)
    return [
        (end - size + index * heads // degree * (size // heads), size // min(heads, degree))
        for (size, heads), end in zip(segments, ends, strict=True)
    ]


def _projection_cuts(path: str, linear: Linear, segments: Segments | None = None) -> dict[str, Cut]:
    """With `segments` the outputs are divided, and else the inputs."""
    if segments is None:
        cut = Cut(1, ((linear.weight.shape[1],) * 2,))
        return {f"{path}.weight": cut, f"{path}.lora.down": cut}
    return {f"{path}.{name}": Cut(0, segments) for name in ("weight", "bias", "lora.up")}


def _cuts(model: Model) -> dict[str, Cut]:
    cuts: dict[str, Cut] = {}
    for path, module in model.layers.named_modules(prefix="layers"):
        if isinstance(module, Attention):
            counts = model.spec.heads, model.spec.kv_heads, model.spec.kv_heads
            cuts |= _projection_cuts(f"{path}.qkv", module.qkv, tuple(zip(module.qkv.sizes, counts, strict=True)))
            cuts |= _projection_cuts(f"{path}.out", module.out)
        elif isinstance(module, DeltaNet):
            delta = module.shape
            keys = delta.key_heads * delta.key_size, delta.key_heads
            values = (delta.value_heads * delta.value_size, delta.value_heads)
            heads = (delta.value_heads,) * 2
            cuts |= _projection_cuts(f"{path}.inputs", module.inputs, (keys, keys, values, values, heads, heads))
            cuts |= _projection_cuts(f"{path}.out", module.out)
            cuts[f"{path}.convolution"] = Cut(0, (keys, keys, values))
            cuts[f"{path}.a_bias"] = cuts[f"{path}.log_rate"] = Cut(0, (heads,))
        elif isinstance(module, Mlp):
            cuts |= _projection_cuts(f"{path}.gate_up", module.gate_up, tuple((n, n) for n in module.gate_up.sizes))
            cuts |= _projection_cuts(f"{path}.down", module.down)
        elif isinstance(module, Experts):
            cuts[f"{path}.gate_up"] = cuts[f"{path}.down"] = Cut(0, ((module.shape.count,) * 2,))
    return cuts


def shard_axis(shape: tuple[int, ...], shards: int) -> int:
    """FSDP2 pads uneven shards, and takes those on the first axis only. A rank may have fewer experts than shards."""
    return 1 if shape[0] % shards and shape[1] % shards == 0 else 0


@cache
def _pieces(shape: tuple[int, ...], cut: Cut | None, index: int, degree: int, shard: int, shards: int) -> list[Piece]:
    whole = Box.of(shape)
    pieces = []
    taken = 0
    axis, shares = (cut.axis, spans(cut.segments, index, degree)) if cut and degree > 1 else (0, [(0, shape[0])])
    for start, size in shares:
        pieces.append(Piece(whole.along(axis, start, size), whole.along(axis, taken, size)))
        taken += size
    if shards == 1:
        return pieces
    local = whole.along(axis, 0, taken)
    axis = shard_axis(local.shape, shards)
    size = -(-local.shape[axis] // shards)
    kept = filter(None, (piece.narrowed(local.along(axis, shard * size, size)) for piece in pieces))
    return [Piece(box, at.along(axis, at.start[axis] - shard * size, at.shape[axis])) for box, at in kept]


class ShardingPlan:
    """`model` is whole, and may be a skeleton. Without `sharded`, data-parallel ranks each hold all of their cut."""

    layer_prefix = "layers."

    def __init__(self, model: TrainableModel, layout: Layout, sharded: bool) -> None:
        self.model = model
        self.layout = layout
        self.sharded = sharded
        self.parameters = dict(model.named_parameters())
        self.cuts = _cuts(model) if isinstance(model, Model) else {}
        self.units = {name: self._unit(name) for name in self.parameters}

    def _unit(self, name: str) -> Unit:
        weight = self.parameters[name]
        if name.startswith("layers."):
            if name.endswith(("mlp.gate_up", "mlp.down")):
                return "experts"
            return "layer" if name.endswith(".weight") and weight.dim() == 2 else "small"
        # A frozen tower runs only where there are images, so it must need no collective.
        return "small" if weight.dim() == 1 or (name.startswith("tower.") and not weight.requires_grad) else "root"

    def names(self, stage: int) -> list[str]:
        layers = self.layout.layers(stage, self.model.spec.layers)
        last = stage == self.layout.pipeline - 1
        held = {"embedding": stage == 0 or (last and self.model.tied), "tower": stage == 0, "head": last}
        paths = ((name, *name.split(".")[:2]) for name in self.parameters)
        return [name for name, part, index in paths if (int(index) in layers if part == "layers" else held[part])]

    def _share(self, name: str, rank: int) -> tuple[int, int, int, int]:
        """Gives its index and the degree of the cut, and the same for FSDP2's sharding."""
        layout = self.layout
        within = rank % self.layout.stage_ranks
        unit = self.units[name]
        degree = layout.expert if unit == "experts" else layout.tensor if name in self.cuts else 1
        if unit == "small" or not self.sharded:
            return within % degree, degree, 0, 1
        return within % degree, degree, within // degree, layout.stage_ranks // degree

    def frozen(self) -> "ShardingPlan":
        """For a reference model."""
        model = copy.deepcopy(self.model, {id(self.model.spec): self.model.spec}).requires_grad_(False)
        return type(self)(model, self.layout, self.sharded)

    def part_sizes(self, path: str, linear: Linear) -> list[int]:
        """The widths of a stacked projection's parts on one rank. The delta net's first part has three segments."""
        cut = self.cuts[f"{path}.weight"]
        if cut.axis:
            return linear.sizes
        sizes = [size for _, size in spans(cut.segments, 0, self.layout.tensor)]
        joined = len(sizes) - len(linear.sizes) + 1
        return [sum(sizes[:joined]), *sizes[joined:]]

    def cut_shape(self, name: str) -> tuple[int, ...]:
        """What a rank computes with, once FSDP2 has gathered it."""
        shape = list(self.parameters[name].shape)
        cut = self.cuts.get(name)
        degree = self._share(name, 0)[1]
        if cut is not None:
            shape[cut.axis] = sum(size for _, size in spans(cut.segments, 0, degree))
        return tuple(shape)

    def pieces(self, name: str, rank: int) -> list[Piece]:
        return _pieces(tuple(self.parameters[name].shape), self.cuts.get(name), *self._share(name, rank))

    def _unsharded_bytes(self, names: list[str]) -> int:
        """In the dtype that they are computed in, with float32 gradients."""
        weights = [(name, self.parameters[name]) for name in names if self.units[name] != "small"]
        return sum(math.prod(self.cut_shape(name)) * (x.element_size() + 4 * x.requires_grad) for name, x in weights)

    def fits_gathered(self, memory: int) -> bool:
        """Whether a rank's cut of the model is small enough to stay unsharded for a whole step."""
        return max(self._unsharded_bytes(self.names(stage)) for stage in range(self.layout.pipeline)) < memory

    def gathered_bytes(self, stage: int, keep_gathered: bool) -> int:
        """What FSDP2 holds during an update only: all of the stage, or its two ends, a layer and the next one."""
        names = self.names(stage)
        last = self.layout.layers(stage, self.model.spec.layers)[-1]
        layer = [name for name in names if name.startswith(f"{self.layer_prefix}{last}.")]
        ends = [name for name in names if not name.startswith(self.layer_prefix)]
        return self._unsharded_bytes(names if keep_gathered else ends + 2 * layer)

    def holders(self) -> dict[tuple[str, Box], tuple[int, ...]]:
        """The ranks that hold each piece of a parameter."""
        holders = defaultdict(list)
        for stage, size in ((stage, self.layout.stage_ranks) for stage in range(self.layout.pipeline)):
            for name, rank in product(self.names(stage), range(stage * size, (stage + 1) * size)):
                for piece in self.pieces(name, rank):
                    holders[name, piece.whole].append(rank)
        return {key: tuple(ranks) for key, ranks in holders.items()}


class HfShardingPlan(ShardingPlan):
    """For a model that transformers runs, which FSDP2 alone divides."""

    def __init__(self, model: HfModel, layout: Layout, sharded: bool) -> None:
        self.layer_prefix = f"inner.{model.spec.family.layer_prefix}"
        super().__init__(model, layout, sharded)

    def _unit(self, name: str) -> Unit:
        weight = self.parameters[name]
        if weight.dim() < 2 or ".lora." in name or weight.dtype != self.model.dtype:
            return "small"
        if name.startswith(self.layer_prefix):
            return "layer"
        family = self.model.spec.family
        in_text = name.removeprefix("inner.").startswith((family.text_prefix, family.head))
        return "root" if in_text or weight.requires_grad else "small"

    def names(self, stage: int) -> list[str]:
        return list(self.parameters)


def plan_for(model: TrainableModel, layout: Layout, sharded: bool) -> ShardingPlan:
    if isinstance(model, HfModel):
        return HfShardingPlan(model, layout, sharded)
    return ShardingPlan(model, layout, sharded)
