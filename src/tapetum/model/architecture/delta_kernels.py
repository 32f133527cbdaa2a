"""The delta-net kernels that transformers' layers get. It looks for them in fla, once, as it imports a model."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tapetum.kernels import HAS_TRITON
from tapetum.kernels.delta_rule import scan, use_tuned_scan
from tapetum.kernels.forest import Spans
from tapetum.utils.imports import hidden_module


def scan_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Our scan over [rows, tokens, ...], with the arguments of fla's `chunk_gated_delta_rule`."""
    assert use_qk_l2norm_in_kernel
    rows, tokens = q.shape[:2]
    inputs = tuple(x.flatten(0, 1) for x in (q, k, v, g.float(), beta.float()))
    state = None if initial_state is None else initial_state.float()
    out, state = scan(inputs, Spans.of([tokens] * rows, q.device), state)
    return out.unflatten(0, (rows, tokens)), state if output_final_state else None


@contextmanager
def offered_to_transformers(text_config: Any) -> Iterator[None]:
    """Left to itself, fla fails on a CPU, tunes for minutes, and on some GPUs refuses the backward pass."""
    key_size = getattr(text_config, "linear_key_head_dim", 0)
    if not torch.cuda.is_available() or not HAS_TRITON:
        with hidden_module("fla"):
            yield
    elif not key_size:
        yield
    else:
        use_tuned_scan(torch.device("cuda"), key_size, text_config.linear_value_head_dim)
        importlib.import_module("tapetum.kernels.fused.delta_scan")  # first, since it calls fla's own
        fla: Any = importlib.import_module("fla.ops.gated_delta_rule")
        own, fla.chunk_gated_delta_rule = fla.chunk_gated_delta_rule, scan_rows
        try:
            yield
        finally:
            fla.chunk_gated_delta_rule = own
