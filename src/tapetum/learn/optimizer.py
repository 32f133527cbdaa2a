"""AdamW, or Adafactor where memory is short, on float32 master weights."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tapetum.config import OptimConfig
from tapetum.kernels.adamw import Step, adamw_step, join, split

_BLOCK = 2**27  # values updated at once, which bounds the float32 temporaries


def learning_rate(step: int, steps: int, config: OptimConfig) -> float:
    """For `step`, counted from 1. A decay reaches zero just after the last step."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


class _Block:
    """Some rows of one weight, with their optimizer state."""

    def __init__(self, weight: Tensor, grad: Tensor, adam: bool) -> None:
        self.weight, self.grad, self.adam = weight, grad, adam
        self.state = {} if weight.dtype == torch.float32 else {"remainder": torch.zeros_like(weight, dtype=torch.int16)}
        shapes = {"exp_avg": grad.shape, "exp_avg_sq": grad.shape} if adam else {"exp_avg_sq": grad.shape}
        if not adam and grad.dim() > 1:
            shapes = {"exp_avg_sq_row": grad.shape[:-1], "exp_avg_sq_col": grad.shape[:-2] + grad.shape[-1:]}
        self.state |= {name: grad.new_zeros(shape) for name, shape in shapes.items()}

    def update(self, step: Step) -> None:
        remainder = self.state.get("remainder")
        if self.adam:
            return adamw_step(self.weight, remainder, self.grad, self.state["exp_avg"], self.state["exp_avg_sq"], step)
        from transformers.optimization import Adafactor

        master = join(self.weight, remainder).detach()
        master.grad = self.grad.mul_(step.grad_scale)
        optimizer = Adafactor(
            [master], step.lr, weight_decay=step.weight_decay, scale_parameter=False, relative_step=False
        )
        optimizer.state[master] = {**self.state, "step": step.number - 1}
        optimizer.step()
        split(master, self.weight, remainder)
        self.grad.zero_()


class Optimizer:
    """Owns float32 gradients for `weights`, whatever their dtype, in one buffer."""

    def __init__(self, weights: Mapping[str, Tensor], config: OptimConfig) -> None:
        self.config, self.steps = config, torch.zeros((), dtype=torch.int64)
        sizes = [-(-weight.numel() // 64) * 64 for weight in weights.values()]  # aligned for the matrix kernels
        self.grads = next(iter(weights.values())).new_zeros(sum(sizes), dtype=torch.float32)
        self._blocks: dict[str, _Block] = {}
        for (name, weight), space in zip(weights.items(), self.grads.split(sizes), strict=True):
            weight.grad_dtype = torch.float32  # type: ignore[attr-defined]
            # `.data` gives each gradient its own version counter, which autograd would otherwise share.
            weight.grad = space[: weight.numel()].view_as(weight).data
            rows = max(1, _BLOCK * len(weight) // weight.numel())
            for number, parts in enumerate(zip(weight.detach().split(rows), weight.grad.split(rows), strict=True)):
                self._blocks[f"{name}/{number}"] = _Block(*parts, adam=config.name == "adamw")

    def step(self, lr: float) -> float:
        """Clip, update, and clear the gradients. Gives their norm; if that is not finite, nothing is updated."""
        config = self.config
        # In pieces, since a CPU loses digits over one long sum.
        norms = [torch.linalg.vector_norm(part) for part in self.grads.split(2**30 if self.grads.is_cuda else 2**16)]
        norm = torch.linalg.vector_norm(torch.stack(norms)).item()
        if not math.isfinite(norm):
            self.grads.zero_()
            return norm
        self.steps += 1
        scale = min(1.0, config.max_grad_norm / (norm + 1e-6)) if config.max_grad_norm else 1.0
        step = Step(int(self.steps), lr, config.betas, config.eps, config.weight_decay, scale)
        for block in self._blocks.values():
            block.update(step)
        return norm

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors themselves, so writing to them restores a saved state."""
        yield "steps", self.steps
        for name, block in self._blocks.items():
            yield from ((f"{name}/{key}", tensor) for key, tensor in block.state.items())
