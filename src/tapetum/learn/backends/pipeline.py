"""Micro-batches through pipeline stages, one forward and one backward in turn."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from tapetum.learn.stage import Stage, StageInput

Forward = Callable[[StageInput, Tensor | None], Tensor | None]


class _InOrder(nn.Module):
    """A schedule passes only tensors, of fixed shapes. It runs micro-batches in order, so this knows the next."""

    def __init__(self, stage: Stage, inputs: list[StageInput], forward: Forward, rows: int) -> None:
        super().__init__()
        self.first = stage.first
        self.last = stage.last
        self.batches = iter(inputs)
        self.run = forward
        self.rows = rows

    def forward(self, incoming: Tensor) -> Tensor:
        out = self.run(next(self.batches), None if self.first else incoming)
        if out is None:
            return incoming.new_zeros(1)
        return out[None] if self.last else F.pad(out, (0, 0, 0, 0, 0, self.rows - len(out)))


def run_pipelined(stage: Stage, inputs: list[StageInput], forward: Forward, group: ProcessGroup) -> None:
    """Only what travels is padded to the longest micro-batch. The layers run on the real tokens."""
    rows = max(stage.tokens(one.batch) for one in inputs)
    training = torch.is_grad_enabled()
    device = stage.device

    def example(layer: int, inside: bool) -> Tensor:
        shape = (rows, stage.channels(layer), stage.model.spec.hidden) if inside else (1,)
        return torch.empty(shape, device=device, requires_grad=training and (inside or layer > 0))

    ends = example(stage.numbers.start, not stage.first), example(stage.numbers.stop, not stage.last)
    part = PipelineStage(_InOrder(stage, inputs, forward, rows), group.rank(), group.size(), device, *ends, group=group)
    schedule = Schedule1F1B(part, len(inputs), lambda loss, _: loss.sum(), scale_grads=False)
    blanks = torch.zeros(len(inputs), device=device)
    run = schedule.step if training else schedule.eval
    arguments = [blanks] if stage.first else []
    run(*arguments, target=blanks if stage.last else None)
