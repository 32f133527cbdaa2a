"""What every back end on several ranks does: balance the work, and load, gather, save and restore by pieces."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tapetum.config.schema import Config
from tapetum.kernels import adamw
from tapetum.learn.backends.base import Backend
from tapetum.learn.packing import MicroBatch, Siblings, by_prompt, split, tokens_in
from tapetum.learn.stage import BaseStage, ScoringModel, Stage
from tapetum.memory.activations import TokenLimits
from tapetum.memory.plan import MemoryPlan
from tapetum.model.export import write_shards
from tapetum.model.flops import decoder_flops
from tapetum.model.loader import ModelLoader
from tapetum.model.native.trees import Tree
from tapetum.model.vision.features import FeatureCache
from tapetum.parallel.collectives import TokenSplit
from tapetum.parallel.partition import local_model
from tapetum.parallel.sharding import Piece, ShardingPlan
from tapetum.run.checkpoints import Checkpoint, piece_name
from tapetum.types import Array, Sample
from tapetum.utils.device import GIB, Room
from tapetum.utils.regions import Box

State = tuple[str, Box, dict[str, Tensor]]  # for a box of a rank's tensor: "weights", and the optimizer's by kind
Tensors = Mapping[str, Tensor]  # what a rank holds of each parameter


class Share(NamedTuple):
    batches: list[MicroBatch]
    embeds: bool  # the rank runs the first stage, and so needs their pixels


class Courier(Protocol):
    """Between the first rank and the others. All ranks call each method together."""

    def scatter(self, shares: Sequence[Share]) -> list[MicroBatch]:
        """The first rank gives every rank's share, and each gets its own."""

    def gather(self, value: Any) -> list[Any]:
        """Gives the first rank every rank's value, and the others nothing."""


class DistributedBackend(Backend):
    """`model` is a skeleton. A subclass gives `tensors` and `steps` their values."""

    tensors: Tensors
    steps: Tensor
    gathered_bytes = 0  # taken during an update, besides activations

    def __init__(
        self,
        plan: ShardingPlan,
        loader: ModelLoader,
        config: Config,
        memory: MemoryPlan,
        device: torch.device,
        courier: Courier,
    ) -> None:
        super().__init__(plan.model, loader, config, memory, device)
        self.plan = plan
        self.layout = plan.layout
        self.rank = dist.get_rank()
        self.place = self.layout.place(self.rank)
        self.reports = self.place.stage == self.layout.pipeline - 1 and self.rank % self.layout.degree == 0
        self.holders = plan.holders()
        self._courier = courier
        self._names: dict[Tensor, str] = {weight: name for name, weight in plan.parameters.items()}

    def _empty_stage(self, plan: ShardingPlan, split: TokenSplit) -> Stage:
        model = local_model(plan, self.place.stage, self.loader.pretrained.banned, self.device)
        return Stage(model, split, 0 if self.loader.settings.text_only else plan.model.spec.deepstack)

    def _policy(self, stage: BaseStage, frozen_tower: FeatureCache | None) -> ScoringModel:
        """With `frozen_tower`, that of a sampler on the same device serves here too."""
        features = stage.model.features
        if stage.first and features is None:
            features = frozen_tower or self.loader.load_frozen_tower(self.device, self.memory.features)
        return ScoringModel(stage, features, self.config.model.routing_replay)

    @abstractmethod
    def states(self, writing: bool) -> Iterator[State]:
        """All ranks go through these together. If `writing`, what was written to one is kept before the next comes."""

    def pieces(self, name: str, box: Box, owned: bool = False) -> list[Piece]:
        """Those in a box of this rank's tensor. Of the ranks that hold a piece, the first owns it."""
        held = self.plan.pieces(name, self.rank)
        if owned:
            held = [piece for piece in held if self.holders[name, piece.whole][0] == self.rank]
        return [part for piece in held if (part := piece.narrowed(box))]

    def all_reduce(self, figures: Array) -> Array:
        total = torch.from_numpy(figures).to(self.device)
        dist.all_reduce(total)
        return total.cpu().numpy()

    def collect(self, found: dict[int, Array]) -> dict[int, Array]:
        return {key: value for one in self._courier.gather(found if self.reports else {}) for key, value in one.items()}

    def free_bytes(self) -> int:
        """The least on any rank, so that all of them pack alike."""
        least = torch.tensor(max(Room.of(self.device).free - self.gathered_bytes, GIB // 4), device=self.device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def pack(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        """Only the first rank's `samples` count. It works out the micro-batches of all, and sends each its own."""
        limits = self.memory.activations.limits(self.free_bytes())
        if self.rank:
            return self._courier.scatter([])
        by_rank = self._pack_all(samples, limits) if samples else [[]] * self.layout.data
        places = map(self.layout.place, range(self.layout.ranks))
        return self._courier.scatter([Share(by_rank[place.data], place.stage == 0) for place in places])

    def _pack_all(self, samples: Sequence[Sample], limits: TokenLimits) -> list[list[MicroBatch]]:
        """For each data-parallel rank."""
        layout = self.layout
        trees = [part for siblings in by_prompt(samples) for part in split(siblings, limits.limit)]
        if layout.pipeline > 1:  # short rows keep a pipeline full, where there are few trees
            per_row = math.ceil(sum(map(tokens_in, trees)) / layout.data / (2 * layout.pipeline - 1))
            limits = replace(limits, target=min(limits.target, per_row))
        by_rank = [self.policy.stage.pack(share, limits) for share in self._balance(trees)]
        count = max(layout.pipeline, *map(len, by_rank))
        for batches in by_rank:
            batches.sort(key=len, reverse=True)
            batches += [MicroBatch()] * (count - len(batches))
        # Recomputing repeats collectives, so all ranks do or none.
        longest = [max(map(len, together)) for together in zip(*by_rank, strict=True)]
        keeping = [(float(tokens > limits.kept), tokens <= limits.kept_logits) for tokens in longest]
        return [[MicroBatch(one.groups, *kept) for one, kept in zip(own, keeping, strict=True)] for own in by_rank]

    def _balance(self, trees: list[Siblings]) -> list[list[Siblings]]:
        """The costliest tree goes first, to the data-parallel rank with the least so far."""
        costs = [decoder_flops(self.model.spec, [Tree.of(siblings)], 1, 1) for siblings in trees]
        shares: list[list[Siblings]] = [[] for _ in range(self.layout.data)]
        loads = np.zeros(self.layout.data)
        for index in np.argsort(np.negative(costs), kind="stable"):
            lightest = loads.argmin()
            shares[lightest].append(trees[index])
            loads[lightest] += costs[index]
        return shares

    @torch.no_grad()
    def load(self, tensors: Tensors, plan: ShardingPlan) -> None:
        """Checkpoint files are mapped, so a rank reads only its own share of them."""
        for entry in self.model.name_table().values():
            name = self._names[entry.parameter]
            stored = Box.of(entry.view.shape, entry.rows.start if entry.rows else 0)
            for piece in plan.pieces(name, self.rank) if name in tensors else ():
                if wanted := piece.whole.overlap(stored):
                    rows, *rest = wanted.within(stored)
                    values = self.loader.pretrained.source.read(entry.name, rows)[:, *rest].to(entry.parameter.dtype)
                    tensors[name][piece.local.within()][wanted.within(piece.whole)] = values
        for name in (name for name in tensors if ".lora." in name):
            for piece in plan.pieces(name, self.rank):
                tensors[name][piece.local.within()] = plan.parameters[name][piece.whole.within()]

    @torch.no_grad()
    def copy_weight(self, name: str, target: Tensor) -> None:
        """Owners write their pieces over zeros, and the bytes are summed: exact, and the same for every layout."""
        if self.layout.ranks > 1:
            target.zero_()
        if (tensor := self.tensors.get(name)) is not None:
            for piece in self.pieces(name, Box.of(tensor.shape), owned=True):
                target[piece.whole.within()] = tensor[piece.local.within()]
        if self.layout.ranks > 1:
            dist.all_reduce(target.view(-1).view(torch.uint8))

    def gather(self, name: str) -> Tensor:
        whole = torch.empty_like(self.plan.parameters[name], device=self.device)
        self.copy_weight(name, whole)
        return whole

    def _saved_form(self, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A float32 master of a bf16 weight is stored as that weight and its remainder."""
        master = state["weights"]
        dtype = self.plan.parameters[name].dtype
        if master.dtype != dtype:
            state = state | {"weights": torch.empty_like(master, dtype=dtype)}
            state["remainder"] = torch.empty_like(master, dtype=torch.int16)
            adamw.split(master, state["weights"], state["remainder"])
        return {f"weights/{name}" if kind == "weights" else f"optimizer/{name}/{kind}": x for kind, x in state.items()}

    def state(self) -> Iterator[tuple[str, Tensor]]:
        if self.rank == 0:
            yield "optimizer/steps", self.steps
        for name, box, state in self.states(writing=False):
            for key, tensor in self._saved_form(name, state).items():
                for piece in self.pieces(name, box, owned=True):
                    yield piece_name(key, piece.whole), tensor[piece.local.within(box)]

    @torch.no_grad()
    def save(self, folder: Path) -> list[str]:
        state = self.state()
        try:
            return [path.name for path, _ in write_shards(state, folder, f"tensors-rank{self.rank}")]
        finally:
            for _ in state:  # after a failed write, the other ranks still need this one
                pass

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.read_into(self.steps, "optimizer/steps", Box.of(()))
        for name, box, state in self.states(writing=True):
            saved = self._saved_form(name, state)
            for key, tensor in saved.items():
                for piece in self.pieces(name, box):
                    checkpoint.read_into(tensor[piece.local.within(box)], key, piece.whole)
            if (weights := saved[f"weights/{name}"]) is not state["weights"]:
                state["weights"].copy_(adamw.join(weights, saved[f"optimizer/{name}/remainder"]))
