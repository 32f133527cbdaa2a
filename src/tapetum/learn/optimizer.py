"""Library optimizers, run on float32 master weights."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tapetum.config import OptimConfig
from tapetum.kernels import master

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
    """Some rows of one weight. In bf16, their float32 value exists only during their update."""

    def __init__(self, weight: Tensor, grad: Tensor, config: OptimConfig) -> None:
        self.weight, self.grad = weight, grad
        self.remainder = None if weight.dtype == torch.float32 else torch.zeros_like(weight, dtype=torch.int16)
        self._nothing = weight.new_empty(0, dtype=torch.float32)
        self.master = self._nothing.clone()
        decay = config.weight_decay
        if config.name == "adamw":
            self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(
                [self.master], config.lr, config.betas, config.eps, decay, fused=True
            )
        else:
            from transformers.optimization import Adafactor

            self.optimizer = Adafactor(
                [self.master], config.lr, weight_decay=decay, scale_parameter=False, relative_step=False
            )

    def step(self, lr: float) -> None:
        self.master.data = self.weight if self.remainder is None else master.join(self.weight, self.remainder)
        self.master.grad = self.grad
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        if self.remainder is not None:
            master.split(self.master, self.weight, self.remainder)
        self.master.grad, self.master.data = None, self._nothing


class Optimizer:
    """Owns float32 gradients for `weights`, whatever their dtype, in one buffer."""

    def __init__(self, weights: Mapping[str, Tensor], config: OptimConfig) -> None:
        self.config = config
        sizes = [-(-weight.numel() // 64) * 64 for weight in weights.values()]  # aligned for the matrix kernels
        self.grads = next(iter(weights.values())).new_zeros(sum(sizes), dtype=torch.float32)
        self._blocks: dict[str, _Block] = {}
        for (name, weight), space in zip(weights.items(), self.grads.split(sizes), strict=True):
            weight.grad_dtype = torch.float32  # type: ignore[attr-defined]
            # `.data` gives each gradient its own version counter, which autograd would otherwise share.
            weight.grad = space[: weight.numel()].view_as(weight).data
            rows = max(1, _BLOCK * len(weight) // weight.numel())
            for number, parts in enumerate(zip(weight.detach().split(rows), weight.grad.split(rows), strict=True)):
                self._blocks[f"{name}/{number}"] = _Block(*parts, config)

    @property
    def unallocated_bytes(self) -> int:
        """The moments, which the libraries allocate in their first step."""
        started = next(iter(self._blocks.values())).optimizer.state
        return 0 if started or self.config.name != "adamw" else 2 * self.grads.nbytes

    def step(self, lr: float) -> float:
        """Clip, update, and clear the gradients. Gives their norm; if that is not finite, nothing is updated."""
        norms = [torch.linalg.vector_norm(part) for part in self.grads.split(2**30 if self.grads.is_cuda else 2**20)]
        norm = torch.linalg.vector_norm(torch.stack(norms)).item()
        if math.isfinite(norm):
            if self.config.max_grad_norm and norm > self.config.max_grad_norm:
                self.grads *= self.config.max_grad_norm / (norm + 1e-6)
            for block in self._blocks.values():
                block.step(lr)
        self.grads.zero_()
        return norm

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, block in self._blocks.items():
            if block.remainder is not None:
                yield f"{name}/remainder", block.remainder
            for key, value in block.optimizer.state.get(block.master, {}).items():
                yield f"{name}/{key}", torch.as_tensor(value)

    def restore(self, name: str, tensor: Tensor) -> None:
        """Take back one of the tensors from `state`."""
        owner, _, key = name.rpartition("/")
        block = self._blocks[owner]
        if key == "remainder" and block.remainder is not None:
            block.remainder.copy_(tensor)
        else:  # Adafactor counts its steps in a Python integer
            value = tensor.to(block.weight.device, copy=True) if tensor.is_floating_point() else tensor.item()
            block.optimizer.state[block.master][key] = value
