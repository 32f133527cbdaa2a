import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import use_triton


def eager_swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    return F.silu(gate) * up


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, `gate` holds both side by side, and its gradient needs no joining."""
    if not use_triton(gate):
        return eager_swiglu(gate, up)
    from tapetum.kernels.fused.swiglu import SwiGlu

    return SwiGlu.apply(gate, up)
