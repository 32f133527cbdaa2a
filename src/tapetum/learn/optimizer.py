"""AdamW, or Adafactor where memory is short, on float32 master weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor

from tapetum.config.schema import OptimConfig
from tapetum.kernels.adamw import adamw_step, join, split
from tapetum.kernels.types import Step

_BLOCK = 2**27  # values updated at once, which bounds the float32 temporaries


def learning_rate(step: int, steps: int, config: OptimConfig) -> float:
    """For `step`, counted from 1. A decay reaches zero just after the last step."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


def norm_of(grads: Iterable[Tensor]) -> Tensor:
    """In pieces, since a CPU loses digits over one long sum."""
    pieces = (piece for grad in grads for piece in grad.flatten().split(2**30 if grad.is_cuda else 2**16))
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(piece) for piece in pieces]))


def clipping(norm: float, config: OptimConfig) -> float:
    return min(1.0, config.max_grad_norm / (norm + 1e-6)) if config.max_grad_norm else 1.0


class Block:
    """The rows of one weight from `row` on, with their optimizer state."""

    def __init__(self, weight: Tensor, grad: Tensor, row: int, config: OptimConfig) -> None:
        self.weight = weight
        self.grad = grad
        self.row = row
        self.adam = config.name == "adamw"
        self.state = {} if weight.dtype == torch.float32 else {"remainder": torch.zeros_like(weight, dtype=torch.int16)}
        shapes = {"exp_avg": grad.shape, "exp_avg_sq": grad.shape} if self.adam else {"exp_avg_sq": grad.shape}
        if not self.adam and grad.dim() > 1:
            shapes = {"exp_avg_sq_row": grad.shape[:-1], "exp_avg_sq_col": grad.shape[:-2] + grad.shape[-1:]}
        self._offloaded = list(shapes) if config.offload else []
        home = torch.device("cpu") if config.offload else grad.device
        for name, shape in shapes.items():
            self.state[name] = torch.zeros(shape, device=home, pin_memory=config.offload and grad.is_cuda)

    def update(self, step: Step) -> None:
        """Offloaded moments visit the device a block at a time."""
        visiting = {
            name: self.state[name].to(self.grad.device, non_blocking=True, copy=True) for name in self._offloaded
        }
        self._update(self.state | visiting, step)
        for name, moment in visiting.items():
            self.state[name].copy_(moment, non_blocking=moment.is_cuda)

    def _update(self, state: dict[str, Tensor], step: Step) -> None:
        remainder = state.get("remainder")
        if self.adam:
            return adamw_step(self.weight, remainder, self.grad, state["exp_avg"], state["exp_avg_sq"], step)
        from transformers.optimization import Adafactor

        master = join(self.weight, remainder).detach()
        master.grad = self.grad.mul_(step.grad_scale)
        optimizer = Adafactor(
            [master], step.lr, weight_decay=step.weight_decay, scale_parameter=False, relative_step=False
        )
        optimizer.state[master] = {**state, "step": step.number - 1}
        optimizer.step()
        split(master, self.weight, remainder)
        self.grad.zero_()


class Optimizer:
    """Owns float32 gradients for `weights`, whatever their dtype, in one buffer."""

    def __init__(self, weights: Mapping[str, Tensor], config: OptimConfig) -> None:
        self.config = config
        self.steps = torch.zeros((), dtype=torch.int64)
        sizes = [-(-weight.numel() // 64) * 64 for weight in weights.values()]  # aligned for the matrix kernels
        self.grads = next(iter(weights.values())).new_zeros(sum(sizes), dtype=torch.float32)
        self.blocks: dict[str, list[Block]] = {}
        for (name, weight), space in zip(weights.items(), self.grads.split(sizes), strict=True):
            weight.grad_dtype = torch.float32  # type: ignore[attr-defined]
            # `.data` gives each gradient its own version counter, which autograd would otherwise share.
            weight.grad = grad = space[: weight.numel()].view_as(weight).data
            rows = max(1, _BLOCK * len(weight) // max(1, weight.numel()))
            self.blocks[name] = [
                Block(weight.detach()[row : row + rows], grad[row : row + rows], row, config)
                for row in range(0, len(weight), rows)
            ]

    def step(self, lr: float, norm: float | None = None) -> float:
        """Clip, update, and clear the gradients. Gives their norm; if that is not finite, nothing is updated.

        Ranks that share a model pass the `norm` of all its gradients.
        """
        config = self.config
        norm = norm_of([self.grads]).item() if norm is None else norm
        if not math.isfinite(norm):
            self.grads.zero_()
            return norm
        self.steps += 1
        step = Step(int(self.steps), lr, config.betas, config.eps, config.weight_decay, clipping(norm, config))
        for block in chain(*self.blocks.values()):
            block.update(step)
        if config.offload and self.grads.is_cuda:
            torch.cuda.synchronize(self.grads.device)  # a checkpoint may read the host's copy next
        return norm

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors themselves, so writing to them restores a saved state."""
        yield "steps", self.steps
        for name, blocks in self.blocks.items():
            for number, block in enumerate(blocks):
                yield from ((f"{name}/{number}/{key}", tensor) for key, tensor in block.state.items())
