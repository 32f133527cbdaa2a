import torch.nn.functional as F
from torch import Tensor

from tapetum.kernels import use_triton


def eager_swiglu(gate: Tensor, up: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    out = F.silu(gate) * up
    return out if factors is None else out * factors[:, None]


def swiglu(gate: Tensor, up: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, and each row times its factor.

    Without `up`, `gate` holds both side by side, and its gradient needs no joining.
    """
    if not use_triton(gate):
        return eager_swiglu(gate, up, factors)
    from tapetum.kernels.fused.swiglu import SwiGlu

    return SwiGlu.apply(gate, up, factors)
