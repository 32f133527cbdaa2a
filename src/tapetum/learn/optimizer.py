"""AdamW, or Adafactor where memory is short, on float32 master weights."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from tapetum.config.schema import OptimConfig
from tapetum.kernels.adamw import adamw_step, join, split
from tapetum.kernels.types import Step

_BLOCK = 2**27  # values updated at once, which bounds the float32 temporaries


def learning_rate(step: int, steps: int, config: OptimConfig) -> float:
    """For `step`, counted from 1. A decay reaches zero just after the last step."""
    assert config.lr is not None, "the config is not resolved"
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * shares[config.schedule]


def norm_of(grads: Iterable[Tensor]) -> Tensor:
    """In pieces, since a CPU loses digits over one long sum."""
    pieces = (piece for grad in grads for piece in grad.flatten().split(2**30 if grad.is_cuda else 2**16))
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(piece) for piece in pieces]))


def clipping(norm: float, config: OptimConfig) -> float:
    return min(1.0, config.max_grad_norm / (norm + 1e-6)) if config.max_grad_norm else 1.0


class Moments:
    """Makes them, on the device or offloaded.

    torch rounds each pinned allocation up to a power of two, so offloaded ones are cut from slabs of such sizes.
    """

    def __init__(self, device: torch.device, offload: bool) -> None:
        self.device = device
        self.offload = offload
        self.values = 0  # in all slabs
        self._free: list[Tensor] = []  # the rest of each

    def zeros(self, shape: Sequence[int]) -> Tensor:
        if not self.offload:
            return torch.zeros(shape, device=self.device)
        size = math.prod(shape)
        place = next((place for place, rest in enumerate(self._free) if len(rest) >= size), len(self._free))
        if place == len(self._free):
            slab = 1 << (max(size, min(self.values // 8, 4 * _BLOCK), 1) - 1).bit_length()
            self._free.append(torch.zeros(slab, device="cpu", pin_memory=self.device.type == "cuda"))
            self.values += slab
        moment, self._free[place] = self._free[place][:size], self._free[place][size:]
        return moment.view(shape)


class Block:
    """The rows of one weight from `row` on, with their master's remainder and, for AdamW, their moments."""

    def __init__(self, weight: Tensor, grad: Tensor, row: int, moments: Moments | None) -> None:
        self.weight = weight
        self.grad = grad
        self.row = row
        self.state = {} if weight.dtype == torch.float32 else {"remainder": torch.zeros_like(weight, dtype=torch.int16)}
        if moments is not None:
            self.state |= {name: moments.zeros(grad.shape) for name in ("exp_avg", "exp_avg_sq")}


@contextmanager
def _on_device(state: dict[str, Tensor], device: torch.device, offload: bool) -> Iterator[dict[str, Tensor]]:
    """Offloaded moments visit the device for one update."""
    names = [name for name in state if offload and name != "remainder"]
    visiting = {name: state[name].to(device, non_blocking=True, copy=True) for name in names}
    yield state | visiting
    for name, moment in visiting.items():
        state[name].copy_(moment, non_blocking=moment.is_cuda)


def _adafactor_moments(grad: Tensor, moments: Moments) -> dict[str, Tensor]:
    if grad.dim() == 1:
        return {"exp_avg_sq": moments.zeros(grad.shape)}
    shapes = {"exp_avg_sq_row": grad.shape[:-1], "exp_avg_sq_col": grad.shape[:-2] + grad.shape[-1:]}
    return {name: moments.zeros(shape) for name, shape in shapes.items()}


def _adafactor_step(blocks: list[Block], grad: Tensor, moments: dict[str, Tensor], step: Step) -> None:
    """transformers' Adafactor, without relative steps or scaling. It works inside `grad`, to need no copy of it."""
    decay = 1 - step.number**-0.8
    grad.mul_(step.grad_scale)
    if grad.dim() == 1:
        grad.mul_(moments["exp_avg_sq"].mul_(decay).add_(grad.square() + 1e-30, alpha=1 - decay).rsqrt())
    else:
        row_means = torch.cat([block.grad.square().mean(-1) for block in blocks])
        column_sums = [block.grad.square().sum(-2) for block in blocks]
        column_means = (torch.stack(column_sums).sum(0) if grad.dim() == 2 else torch.cat(column_sums)) / grad.shape[-2]
        rows = moments["exp_avg_sq_row"].mul_(decay).add_(row_means + 1e-30, alpha=1 - decay)
        columns = moments["exp_avg_sq_col"].mul_(decay).add_(column_means + 1e-30, alpha=1 - decay)
        grad.mul_((rows / rows.mean(-1, keepdim=True)).rsqrt_().unsqueeze(-1)).mul_(columns.rsqrt().unsqueeze(-2))
    grad.mul_(step.lr / (norm_of([grad]) / math.sqrt(grad.numel())).clamp_(min=1))
    for block in blocks:
        master = join(block.weight, block.state.get("remainder"))
        master.mul_(1 - step.lr * step.weight_decay).sub_(block.grad)
        split(master, block.weight, block.state.get("remainder"))
    grad.zero_()


class Optimizer:
    """Owns float32 gradients for `weights`, whatever their dtype, in one buffer."""

    def __init__(self, weights: Mapping[str, Tensor], config: OptimConfig) -> None:
        self.config = config
        self.steps = torch.zeros((), dtype=torch.int64)
        sizes = [-(-weight.numel() // 64) * 64 for weight in weights.values()]  # aligned for the matrix kernels
        self.grads = next(iter(weights.values()), self.steps).new_zeros(sum(sizes), dtype=torch.float32)
        moments = Moments(self.grads.device, config.offload)
        self.blocks: dict[str, list[Block]] = {}
        self._adafactor: dict[str, tuple[Tensor, dict[str, Tensor]]] = {}  # a whole weight's gradient and moments
        for (name, weight), space in zip(weights.items(), self.grads.split(sizes), strict=True):
            weight.grad_dtype = torch.float32  # type: ignore[attr-defined]
            # `.data` gives each gradient its own version counter, which autograd would otherwise share.
            weight.grad = grad = space[: weight.numel()].view_as(weight).data
            if config.name == "adafactor":
                self._adafactor[name] = grad, _adafactor_moments(grad, moments)
            rows = max(1, _BLOCK * len(weight) // max(1, weight.numel()))
            self.blocks[name] = [
                Block(
                    weight.detach()[row : row + rows],
                    grad[row : row + rows],
                    row,
                    moments if config.name == "adamw" else None,
                )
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
        for name, (grad, moments) in self._adafactor.items():
            with _on_device(moments, grad.device, config.offload) as state:
                _adafactor_step(self.blocks[name], grad, state, step)
        for block in chain(*self.blocks.values()) if config.name == "adamw" else ():
            with _on_device(block.state, block.grad.device, config.offload) as state:
                adamw_step(
                    block.weight, state.get("remainder"), block.grad, state["exp_avg"], state["exp_avg_sq"], step
                )
        if config.offload and self.grads.is_cuda:
            # A checkpoint may read the host's copy next. Waiting for the whole device would spoil a graph's capture.
            torch.cuda.current_stream(self.grads.device).synchronize()
        return norm

    def release_grads(self) -> None:
        """Between updates they are all zero. Their views stay valid, for when they have memory again."""
        self.grads.untyped_storage().resize_(0)

    def restore_grads(self) -> None:
        if not self.grads.untyped_storage().nbytes():
            self.grads.untyped_storage().resize_(self.grads.nbytes)
            self.grads.zero_()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors themselves, so writing to them restores a saved state."""
        yield "steps", self.steps
        for name, blocks in self.blocks.items():
            for number, block in enumerate(blocks):
                yield from ((f"{name}/{number}/{key}", tensor) for key, tensor in block.state.items())
        for name, (_, moments) in self._adafactor.items():
            yield from ((f"{name}/0/{key}", tensor) for key, tensor in moments.items())
