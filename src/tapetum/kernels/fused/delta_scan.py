"""The chunked delta rule, from fla."""

from fla import utils
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.kda import chunk_kda
from torch import Tensor

from tapetum.kernels.forest import Spans

# Here fla refuses the gated delta rule's backward pass, which Triton miscompiles. KDA has a gate for each key
# channel; with the same gate in all of them it is the same function.
_NEEDS_KDA = utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1


def scan(inputs: tuple[Tensor, ...], spans: Spans, state: Tensor | None) -> tuple[Tensor, Tensor]:
    q, k, v, decay, beta = (x[None] for x in inputs)
    if _NEEDS_KDA:
        decay = decay[..., None].expand(-1, -1, -1, k.shape[-1])
    out, state = (chunk_kda if _NEEDS_KDA else chunk_gated_delta_rule)(
        q, k, v, decay, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True,
        cu_seqlens=spans.bounds, cu_seqlens_cpu=spans.host_bounds,
    )  # fmt: skip
    assert state is not None
    return out.squeeze(0), state
