"""What every learner on several ranks does: deal out work, and load, gather, save and restore by pieces."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tapetum.assembly import Assembly
from tapetum.device import GIB, spare_memory
from tapetum.kernels import adamw
from tapetum.learn.budget import choose_budget
from tapetum.learn.grpo import GrpoLearner
from tapetum.learn.packing import Bough, MicroBatch, pack, split
from tapetum.model.export import write_shards
from tapetum.model.flops import decoder_flops
from tapetum.model.names import name_table
from tapetum.parallel.plan import Piece, Plan
from tapetum.regions import Box
from tapetum.run.checkpoints import Checkpoint, piece_name
from tapetum.types import Array, Problem

Restore = Callable[[list[Problem]], list[Problem]]  # gives problems their pixels back
State = tuple[str, Box, dict[str, Tensor]]  # for a box of a rank's tensor: "weights", and the optimizer's by kind
Tensors = Mapping[str, Tensor]  # what a rank holds of each parameter


class RankedLearner(GrpoLearner):
    """`model` is a skeleton. A back end gives `tensors` and `steps` their values."""

    tensors: Tensors
    steps: Tensor
    passing_bytes = 0  # taken during an update, besides activations

    def __init__(self, parts: Assembly, plan: Plan, with_pixels: Restore) -> None:
        super().__init__(plan.model, parts.config, parts.device)
        self.parts, self.sharding, self.layout, self.rank = parts, plan, plan.layout, dist.get_rank()
        self.place, self._with_pixels = self.layout.place(self.rank), with_pixels
        self.counts = self.place.stage == self.layout.pipeline - 1 and self.rank % self.layout.ways == 0
        self.holders = plan.holders()
        self._names: dict[Tensor, str] = {weight: name for name, weight in plan.parameters.items()}

    @abstractmethod
    def states(self, writing: bool) -> Iterator[State]:
        """All ranks go through these together. If `writing`, what was written to one is kept before the next comes."""

    def pieces(self, name: str, box: Box, owned: bool = False) -> list[Piece]:
        """Those in a box of this rank's tensor. Of the ranks that hold a piece, the first owns it."""
        held = [
            p for p in self.sharding.pieces(name, self.rank) if not owned or self.holders[name, p.whole][0] == self.rank
        ]
        return [part for piece in held if (part := piece.narrowed(box))]

    def summed(self, figures: Array) -> Array:
        total = torch.from_numpy(figures).to(self.device)
        dist.all_reduce(total)
        return total.cpu().numpy()

    def spare_memory(self) -> int:
        """The least on any rank, so that all of them pack alike."""
        least = torch.tensor(max(spare_memory(self.device) - self.passing_bytes, GIB // 4), device=self.device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def deal(self, boughs: list[Bough]) -> list[MicroBatch]:
        """Every rank works out the whole deal. The costliest tree goes first, to the rank with the least so far."""
        if not boughs:
            return []
        layout, spec = self.layout, self.model.spec
        budget = choose_budget(spec, self.config, self.device, self.spare_memory(), layout.ways)
        trees = [part for bough in boughs for part in split(bough, budget.limit)]
        costs = [decoder_flops(spec, MicroBatch([tree]).trees, 1, 1) for tree in trees]
        hands, loads = [list[Bough]() for _ in range(layout.data)], np.zeros(layout.data)
        for index in np.argsort(np.negative(costs), kind="stable"):
            hands[loads.argmin()].append(trees[index])
            loads[loads.argmin()] += costs[index]
        # Short rows keep a pipeline full, where there are few trees.
        target = min(budget.target, math.ceil(sum(map(len, trees)) / layout.data / (2 * layout.pipeline - 1)))
        plans = [pack(hand, budget.target if layout.pipeline == 1 else target, budget.limit) for hand in hands]
        count = max(layout.pipeline, *map(len, plans))
        plans = [
            sorted(plan, key=len, reverse=True) + [MicroBatch() for _ in range(count - len(plan))] for plan in plans
        ]
        own = plans[self.place.data]
        for batch, *together in zip(own, *plans, strict=True):  # recomputing repeats collectives, so all do or none
            batch.recompute = max(map(len, together)) > budget.kept
        if self.place.stage == 0:
            boughs = [bough for batch in own for bough in batch.boughs]
            for bough, problem in zip(boughs, self._with_pixels([b.group.problem for b in boughs]), strict=True):
                bough.group = replace(bough.group, problem=problem)
        return own

    @torch.no_grad()
    def load(self, tensors: Tensors, plan: Plan) -> None:
        """Checkpoint files are mapped, so a rank reads only its own share of them."""
        for entry in name_table(self.model).values():
            name, stored = self._names[entry.parameter], Box.of(entry.view.shape, entry.rows.start if entry.rows else 0)
            for piece in plan.pieces(name, self.rank) if name in tensors else ():
                if wanted := piece.whole.overlap(stored):
                    rows, *rest = wanted.within(stored)
                    values = self.parts.source.read(entry.name, rows)[:, *rest].to(entry.parameter.dtype)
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
        self.copy_weight(name, whole := torch.empty_like(self.sharding.parameters[name], device=self.device))
        return whole

    def _saved_form(self, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A float32 master of a bf16 weight is stored as that weight and its remainder."""
        master, dtype = state["weights"], self.sharding.parameters[name].dtype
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
        self.version = checkpoint.state["step"]
