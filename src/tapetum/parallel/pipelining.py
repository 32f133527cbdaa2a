"""Micro-batches through pipeline stages, one forward and one backward in turn."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from tapetum.learn.packing import MicroBatch
from tapetum.parallel.stage import Stage

Forward = Callable[[MicroBatch, Tensor | None], Tensor | None]


class _Turns(nn.Module):
    """A schedule passes only tensors, of fixed shapes. It runs micro-batches in order, so this knows the next."""

    def __init__(self, stage: Stage, plan: list[MicroBatch], forward: Forward, rows: int) -> None:
        super().__init__()
        self.first, self.last, self.batches, self.run, self.rows = stage.first, stage.last, iter(plan), forward, rows

    def forward(self, incoming: Tensor) -> Tensor:
        out = self.run(next(self.batches), None if self.first else incoming)
        if out is None:
            return incoming.new_zeros(1)
        return out[None] if self.last else F.pad(out, (0, 0, 0, 0, 0, self.rows - len(out)))


def run_pipelined(stage: Stage, plan: list[MicroBatch], forward: Forward, group: ProcessGroup) -> None:
    """Only what travels is padded to the longest micro-batch. The layers run on the real tokens."""
    rows, training, device = max(map(stage.tokens, plan)), torch.is_grad_enabled(), stage.device

    def example(layer: int, inside: bool) -> Tensor:
        shape = (rows, stage.channels(layer), stage.spec.hidden) if inside else (1,)
        return torch.empty(shape, device=device, requires_grad=training and (inside or layer > 0))

    ends = example(stage.numbers.start, not stage.first), example(stage.numbers.stop, not stage.last)
    part = PipelineStage(_Turns(stage, plan, forward, rows), group.rank(), group.size(), device, *ends, group=group)
    schedule = Schedule1F1B(part, len(plan), lambda loss, _: loss.sum(), scale_grads=False)
    blanks = torch.zeros(len(plan), device=device)
    (schedule.step if training else schedule.eval)(*[blanks] * stage.first, target=blanks if stage.last else None)
