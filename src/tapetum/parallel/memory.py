"""Memory per GPU, estimated from shapes alone."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from tapetum.assembly import Assembly
from tapetum.device import GIB
from tapetum.learn.budget import bytes_per_token, choose_budget
from tapetum.parallel.layout import Layout
from tapetum.parallel.plan import Plan
from tapetum.rollout.native.cache import page_bytes, pages_for, slot_bytes

ASSUMED_GPU = 80 * 10**9  # where this machine has none
_RUNTIME = 2 * GIB  # CUDA's context, NCCL's buffers and the decode graphs: not the trainer's to use
_HEAD_SCRATCH = 3 * GIB  # a block of the softmax's gradient, and a chunk of logits


def capacity(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else ASSUMED_GPU


def _gathered_bytes(plan: Plan, names: Sequence[str]) -> int:
    """In the dtype that they are computed in, with float32 gradients."""
    weights = (plan.parameters[name] for name in names if plan.units[name] != "small")
    shapes = (plan.cut_shape(name) for name in names if plan.units[name] != "small")
    return sum(math.prod(s) * (w.element_size() + 4 * w.requires_grad) for w, s in zip(weights, shapes, strict=True))


def keeps_gathered(plan: Plan, memory: int) -> bool:
    """Whether a rank's cut of the model is small enough to stay unsharded for a whole step."""
    largest = max(_gathered_bytes(plan, plan.names(stage)) for stage in range(plan.layout.pipeline))
    return largest < memory // 5


def passing_bytes(plan: Plan, stage: int, keep_gathered: bool) -> int:
    """What FSDP2 holds during an update only: all of the stage, or its two ends, a layer and the next one."""
    names, last = plan.names(stage), plan.layout.layers(stage, plan.model.spec.layers)[-1]
    layer = [name for name in names if name.startswith(f"layers.{last}.")]
    return _gathered_bytes(
        plan, names if keep_gathered else [n for n in names if not n.startswith("layers.")] + 2 * layer
    )


def _model_bytes(parts: Assembly, plan: Plan, stage: int, ranked: bool) -> dict[str, int]:
    config, rank, names = parts.config, stage * plan.layout.stage_ranks, plan.names(stage)
    megatron, sizes = config.parallel.backend == "megatron", dict.fromkeys(("weights", "gradients", "optimizer"), 0)
    replica = config.rollout.engine == "native" and (ranked or config.rollout.max_staleness)
    for name in names:
        weight, count = plan.parameters[name], sum(math.prod(piece.whole.shape) for piece in plan.pieces(name, rank))
        stored = count * weight.element_size()
        if not weight.requires_grad:
            sizes["weights"] += 0 if ranked and replica and name.startswith("tower.") else stored
            continue
        moments = 0 if config.optim.offload or config.optim.name == "adafactor" else 8 * count
        sizes["weights"] += stored * (1 + bool(config.algorithm.kl and not config.model.lora.rank))
        sizes["gradients"] += 4 * count
        if megatron:  # whole float32 masters, shared with the moments among the ranks that hold the same cut
            cut = plan.layout.expert if plan.units[name] == "experts" else plan.layout.tensor
            sizes["optimizer"] += (4 * count + moments) * cut // plan.layout.stage_ranks
        else:
            sizes["optimizer"] += 4 * count - stored + moments
    if ranked and not megatron:
        sizes["gathered weights"] = passing_bytes(plan, stage, keeps_gathered(plan, capacity(parts.device)))
    if replica:
        trained = sum(weight.nbytes for weight in plan.model.trained_weights().values())
        whole = sum(weight.nbytes for weight in plan.parameters.values()) if ranked else trained
        sizes["sampler's weights"] = whole + trained * bool(config.rollout.max_staleness)
    return sizes


def estimate(parts: Assembly, layout: Layout | None, prompts: Sequence[int]) -> dict[str, int]:
    """Bytes by use on the fullest GPU, for prompts of these lengths and completions that run to their limit."""
    config, spec, ranks = parts.config, parts.spec, layout or Layout()
    tied = getattr(spec.config, "tie_word_embeddings", False)  # the text config may claim it by default
    plan = Plan(parts.skeleton(tied), ranks, sharded=config.parallel.backend == "torch")
    stages = (_model_bytes(parts, plan, stage, layout is not None) for stage in range(ranks.pipeline))
    sizes = max(stages, key=lambda sizes: sum(sizes.values()))
    if not prompts:
        return sizes
    rollout = config.rollout

    def spare() -> int:
        return max(capacity(parts.device) * 19 // 20 - _RUNTIME - sum(sizes.values()), GIB // 4)

    if rollout.engine == "native" and not rollout.device:
        groups = -(-rollout.prompts // ranks.ranks)
        slots = min(rollout.max_batch, groups * rollout.group)
        pages = groups * pages_for(max(prompts)) + slots * pages_for(rollout.max_new_tokens)
        needed = pages * page_bytes(spec, parts.dtype) + slots * slot_bytes(spec, parts.dtype)
        sizes["sampling cache"] = min(needed, int(rollout.cache_gib * GIB) if rollout.cache_gib else spare() * 3 // 5)
    budget = choose_budget(spec, config, torch.device("cuda"), spare(), ranks.ways)
    branches, typical = rollout.group * rollout.max_new_tokens, round(fmean(prompts))
    trees = min(max(1, budget.target // (typical + branches)), -(-rollout.prompts // ranks.data))
    tokens = max(
        min(max(prompts) + branches, max(budget.limit, max(prompts))), trees * (typical + branches) * (trees > 1)
    )
    sizes["activations"] = tokens * bytes_per_token(spec, config, tokens > budget.kept) // ranks.ways + _HEAD_SCRATCH
    return sizes


def describe_memory(parts: Assembly, layout: Layout | None, prompts: Sequence[int]) -> str:
    sizes, room = estimate(parts, layout, prompts), capacity(parts.device)
    total, uses = sum(sizes.values()), ", ".join(f"{use} {size / GIB:.1f}" for use, size in sizes.items())
    text = f"{layout or 'one process'}: about {total / GIB:.1f} GiB of a GPU's {room / GIB:.0f} ({uses})"
    if parts.device.type != "cuda":
        text += f"\nThat is for a GPU in {parts.config.model.dtype}; this machine has none."
    if total > room:
        text += "\nThat does not fit. Use more ranks, optim.offload=true, model.lora.rank or rollout.engine=vllm."
    return text
