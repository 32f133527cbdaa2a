"""The gated delta rule. A state is float32 [value heads, key size, value size]."""

import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tapetum.kernels import use_triton
from tapetum.kernels.forest import Forest, Spans
from tapetum.kernels.types import DeltaInputs

SETTLE_EVERY = 8
_CHUNK = 64


def _unit_heads(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    q, k = (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    return q * q.shape[-1] ** -0.5, k


def eager_scan(inputs: tuple[Tensor, ...], spans: Spans, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each span from its own state, a chunk at a time. Padding neither decays nor writes."""
    q, k, v, decay, beta = inputs
    dtype = v.dtype
    padded = [
        pad_sequence(list(x.split(spans.lengths)), batch_first=True).transpose(1, 2).split(_CHUNK, 2)
        for x in (*_unit_heads(q, k, v.shape[1]), v.float(), decay[..., None], beta[..., None])
    ]
    if state is None:
        state = decay.new_zeros((len(spans.lengths), v.shape[1], k.shape[2], v.shape[2]))
    outs = []
    for q, k, v, decay, beta in zip(*padded, strict=True):
        faded = decay.cumsum(2)
        between = (faded - faded.mT).tril().exp().tril()
        # What each token writes depends on what the earlier ones wrote: a unit lower triangular system.
        overlap = (beta * (k @ k.mT) * between).tril(-1)
        missing = beta * (v - faded.exp() * (k @ state))
        written = torch.linalg.solve_triangular(overlap, missing, upper=False, unitriangular=True)
        outs.append(faded.exp() * (q @ state) + (q @ k.mT * between) @ written)
        state = state * faded[:, :, -1:].exp() + (k * (faded[:, :, -1:] - faded).exp()).mT @ written
    out = torch.cat(outs, 2).transpose(1, 2)
    return torch.cat([rows[:length] for rows, length in zip(out, spans.lengths, strict=True)]).to(dtype), state


def use_tuned_scan(device: torch.device, key_size: int, value_size: int) -> None:
    """Give fla the tile sizes that its tuner picks on an H100, which spares a first run about six minutes.

    fla reads these settings when it is imported, which transformers does along with Qwen3.5's tower.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9 and key_size == value_size == 128:
        os.environ.setdefault("FLA_CACHE_MODE", "default")
        os.environ.setdefault("FLA_CONFIG_DIR", str(Path(__file__).with_name("fla_hopper")))


def scan(inputs: tuple[Tensor, ...], spans: Spans, state: Tensor | None) -> tuple[Tensor, Tensor]:
    if not (inputs[0].is_cuda and inputs[0].dtype == torch.bfloat16 and use_triton(inputs[0])):
        return eager_scan(inputs, spans, state)
    from tapetum.kernels.fused import delta_scan

    return delta_scan.scan(inputs, spans, state)


def tree_delta_rule(inputs: DeltaInputs, forest: Forest) -> tuple[Tensor, list[Tensor]]:
    """Run the prompts, then each branch from its prompt's last state. Also gives the last states of the segments."""
    sizes = [forest.prompt_tokens, forest.tokens - forest.prompt_tokens]
    prompts, branches = zip(*(x.split(sizes) for x in inputs.gated()), strict=True)
    out, states = scan(prompts, forest.prompts, None)
    if not sizes[1]:
        return out, [states]
    branch_out, branch_states = scan(branches, forest.branches, states.index_select(0, forest.branch_trees))
    return torch.cat([out, branch_out]), [states, branch_states]


def _one_token(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Changes `state`. Gives the output, and the write in its parts: key, value and decay."""
    q, k, v, decay, beta = inputs.gated()
    q, k = _unit_heads(q, k, v.shape[1])
    state *= decay.exp()[..., None, None]
    added = beta[..., None] * (v - (k[:, :, None] @ state)[:, :, 0])
    state += k[..., None] * added[:, :, None]
    return (q[:, :, None] @ state)[:, :, 0].to(v.dtype), [k, added, decay[..., None]]


def eager_delta_step(inputs: DeltaInputs, states: Tensor, slots: Tensor) -> Tensor:
    state = states[slots]
    out, _ = _one_token(inputs, state)
    states[slots] = state
    return out


def pending_shape(heads: int, key_size: int, value_size: int) -> tuple[int, int, int]:
    """Of the writes that wait beside one state. A decay takes four places, so that every write is aligned."""
    return heads, SETTLE_EVERY, key_size + value_size + 4


def delta_step(inputs: DeltaInputs, states: Tensor, pending: Tensor, slots: Tensor, done_steps: Tensor) -> Tensor:
    """One more token a row. Storing a state costs as much as reading it, so the fused version puts that off.

    `settle` must follow every `SETTLE_EVERY` steps, counted by `done_steps`, and the last. Slot 0 is for padding.
    """
    if not use_triton(states):
        return eager_delta_step(inputs, states, slots)
    from tapetum.kernels.fused import delta_step as fused

    return fused.delta_step(inputs, states, pending, slots, done_steps)


def settle(states: Tensor, pending: Tensor, slots: Tensor) -> None:
    """Bring `states[slots]` up to date, and leave their `pending` writes zero."""
    if use_triton(states):
        from tapetum.kernels.fused import delta_step as fused

        fused.settle(states, pending, slots)


def delta_steps(inputs: DeltaInputs, states: Tensor, pending: Tensor, slots: Tensor) -> Tensor:
    """Several tokens of each sequence in turn, of which `slots` is [sequences, tokens]. The states stay as they are.

    Their writes wait in `pending`, for `settle_first`.
    """
    width = slots.shape[1]
    steps = [DeltaInputs(*(x[step::width] for x in inputs[:5]), *inputs[5:]) for step in range(width)]  # type: ignore[call-arg]
    if use_triton(states):
        numbers = torch.arange(width, device=slots.device).split(1)
        each = zip(steps, slots.T.contiguous(), numbers, strict=True)
        outs = [delta_step(step, states, pending, own, number) for step, own, number in each]
        return torch.stack(outs, 1).flatten(0, 1)
    state = states[slots[:, 0]]
    outs = []
    for number, step in enumerate(steps):
        out, write = _one_token(step, state)
        pending[slots[:, 0], :, number, :-3] = torch.cat(write, -1)
        outs.append(out)
    return torch.stack(outs, 1).flatten(0, 1)


def settle_first(states: Tensor, pending: Tensor, slots: Tensor, counts: Tensor) -> None:
    """Applies the first `counts` of each slot's pending writes, and drops the rest."""
    kept = torch.arange(SETTLE_EVERY, device=slots.device) < counts[:, None]
    writes = torch.where(kept[:, None, :, None], pending[slots], 0.0)
    if use_triton(states):
        pending[slots] = writes
        return settle(states, pending, slots)
    state = states[slots]
    for write in writes.unbind(2)[: int(counts.max())]:
        k, added, decay = write[..., :-3].split([*states.shape[2:], 1], -1)
        state.mul_(decay.exp()[..., None]).add_(k[..., None] * added[:, :, None])
    states[slots] = state
    pending[slots] = 0.0
