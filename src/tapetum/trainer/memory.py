"""Memory per GPU, estimated from shapes alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tapetum.config.schema import Config, RolloutConfig
from tapetum.learn.budget import activation_bytes, choose_budget, peak_bytes
from tapetum.model import int4
from tapetum.model.load import ModelLoader
from tapetum.model.offload import offloaded_bytes
from tapetum.model.spec import Spec
from tapetum.parallel.layout import Layout
from tapetum.parallel.memory import gathered_bytes, keeps_gathered
from tapetum.parallel.sharding import ShardingPlan, plan_for
from tapetum.rollout.native.cache import kv_dtype, page_bytes, pages_for, slot_bytes
from tapetum.rollout.native.fp8 import fp8_bytes
from tapetum.trainer.teaching import open_teacher
from tapetum.utils.device import GIB, capacity

_RUNTIME = 2 * GIB  # CUDA's context, NCCL's buffers and the decode graphs: not the trainer's to use
_CONTEXT = GIB // 2  # of that, all that one process with a small batch needs
_HEAD_SCRATCH = 3 * GIB  # a block of the softmax's gradient, and a chunk of logits
_PREFILL_SCRATCH = 5 * GIB // 4  # the tower, its features and a short prefill
_ROOMY = 24 * GIB


def is_tight(spare: int) -> bool:
    """Beside a standing cache, micro-batches would be so small that each group repeats its prompt many times."""
    return spare < _ROOMY


def cache_budget(rollout: RolloutConfig, spare: int, tight: bool, default: int | None = None) -> int:
    """Most of the spare memory. Micro-batches fit into the rest, or where it is `tight`, take the cache's place."""
    if rollout.cache_gib:
        return int(rollout.cache_gib * GIB)
    standing = max(spare, GIB // 4) * 3 // 5
    return default or (max(standing, min(spare * 3 // 4, spare - _PREFILL_SCRATCH)) if tight else standing)


def _model_bytes(config: Config, plan: ShardingPlan, stage: int, distributed: bool, room: int) -> dict[str, int]:
    rank = stage * plan.layout.stage_ranks
    names = plan.names(stage)
    megatron = config.parallel.backend == "megatron"
    sizes = dict.fromkeys(("weights", "gradients", "optimizer"), 0)
    replica = config.samples and config.rollout.engine == "native" and (distributed or config.rollout.max_staleness)
    for name in names:
        weight = plan.parameters[name]
        count = sum(math.prod(piece.whole.shape) for piece in plan.pieces(name, rank))
        stored = count * weight.element_size()
        if config.model.quantize and plan.units[name] in ("layer", "experts"):
            stored = int(count * int4.BYTES)
        if not weight.requires_grad:
            sizes["weights"] += 0 if distributed and replica and name.startswith("tower.") else stored
            continue
        moments = 0 if config.optim.offload or config.optim.name == "adafactor" else 8 * count
        has_frozen_copy = config.algorithm.kl and not config.model.lora.enabled
        sizes["weights"] += 2 * stored if has_frozen_copy else stored
        sizes["gradients"] += 4 * count
        if megatron:  # whole float32 masters, shared with the moments among the ranks that hold the same cut
            cut = plan.layout.expert if plan.units[name] == "experts" else plan.layout.tensor
            sizes["optimizer"] += (4 * count + moments) * cut // plan.layout.stage_ranks
        else:
            sizes["optimizer"] += 4 * count - stored + moments
    if distributed and not megatron:
        sizes["gathered weights"] = gathered_bytes(plan, stage, keeps_gathered(plan, room))
    if replica:
        copied = plan.parameters if distributed else plan.model.trained_weights()
        sizes["sampler's weights"] = sum(weight.nbytes for weight in copied.values())
    return sizes


def estimate(
    config: Config, loader: ModelLoader, device: torch.device, layout: Layout | None, prompts: Sequence[int]
) -> dict[str, int]:
    """Bytes by use on the fullest GPU, for prompts of these lengths and completions that run to their limit."""
    spec = loader.pretrained.spec
    ranks = layout or Layout()
    tied = getattr(spec.config, "tie_word_embeddings", False)  # the text config may claim it by default
    plan = plan_for(loader.skeleton(tied), ranks, sharded=config.parallel.backend == "torch")
    stages = (
        _model_bytes(config, plan, stage, layout is not None, capacity(device)) for stage in range(ranks.pipeline)
    )
    sizes = max(stages, key=lambda sizes: sum(sizes.values()))
    if teacher := open_teacher(config, loader.pretrained):
        skeleton = teacher.skeleton(getattr(teacher.pretrained.spec.config, "tie_word_embeddings", False))
        sizes["teacher"] = sum(weight.nbytes for weight in skeleton.parameters()) // ranks.ranks
    rollout = config.rollout
    native = config.samples and rollout.engine == "native" and not rollout.device
    if native and rollout.precision:
        sizes["FP8 weights"] = fp8_bytes(loader.native_skeleton(tied))
    if not prompts:
        return sizes
    takes_turns = native and layout is None and not rollout.max_staleness and not loader.plain
    spare = max(capacity(device) * 19 // 20 - _RUNTIME - sum(sizes.values()), GIB // 4)
    tight = takes_turns and is_tight(spare)
    if tight:
        tower = None if config.model.train_vision else loader.native_skeleton(tied).tower
        offloaded = 0 if tower is None else offloaded_bytes(tower)
        sizes["weights"] -= offloaded
        spare += _RUNTIME - _CONTEXT + offloaded
    cache = min(_cache_bytes(config, loader, ranks, prompts), cache_budget(rollout, spare, tight)) if native else 0
    if tight:
        update = _activation_bytes(config, spec, layout, prompts, spare, tight)
        return sizes | {"sampling cache, then activations": max(cache + _PREFILL_SCRATCH, update)}
    if native:
        sizes["sampling cache"] = cache
    left = max(spare - cache, GIB // 4)
    return sizes | {"activations": _activation_bytes(config, spec, layout, prompts, left, tight)}


def _cache_bytes(config: Config, loader: ModelLoader, ranks: Layout, prompts: Sequence[int]) -> int:
    rollout = config.rollout
    spec = loader.pretrained.spec
    groups = -(-rollout.prompts // ranks.ranks)
    slots = min(rollout.max_batch, groups * rollout.group)
    pages = groups * pages_for(max(prompts)) + slots * pages_for(rollout.max_episode_tokens or config.longest_episode)
    per_page = page_bytes(spec, kv_dtype(spec, loader.dtype, rollout.precision))
    return pages * per_page + slots * slot_bytes(spec, loader.dtype)


def _activation_bytes(
    config: Config, spec: Spec, layout: Layout | None, prompts: Sequence[int], spare: int, tight: bool
) -> int:
    ranks = layout or Layout()
    rollout = config.rollout
    budget = choose_budget(spec, config, torch.device("cuda"), spare, ranks.ways)
    branches = rollout.group * (rollout.max_episode_tokens or config.longest_episode)
    if config.method == "sft":  # a row's length includes its replies
        branches = 0
    trees = min(budget.target // (min(prompts) + branches), -(-config.rows_per_step // ranks.data))
    tokens = min(max(prompts) + branches, max(budget.limit, max(prompts)))
    if trees > 1:  # packing fills a micro-batch as far as the lengths allow
        tokens = max(tokens, min(budget.target, trees * (max(prompts) + branches)))

    def needed(recompute: bool) -> int:
        if tight:
            return peak_bytes(spec, config, tokens, recompute)
        return sum(activation_bytes(spec, config, tokens, recompute)) // ranks.ways + _HEAD_SCRATCH

    kept = budget.kept_share(tokens) if layout is None else tokens <= budget.kept
    return int(kept * needed(recompute=False) + (1 - kept) * needed(recompute=True))


def describe_memory(
    config: Config, loader: ModelLoader, device: torch.device, layout: Layout | None, prompts: Sequence[int]
) -> str:
    sizes = estimate(config, loader, device, layout, prompts)
    room = capacity(device)
    total = sum(sizes.values())
    uses = ", ".join(f"{use} {size / GIB:.1f}" for use, size in sizes.items())
    text = f"{layout or 'one process'}: about {total / GIB:.1f} GiB of a GPU's {room / GIB:.0f} ({uses})"
    if device.type != "cuda":
        text += f"\nThat is for a GPU in {config.model.dtype}; this machine has none."
    if total > room:
        text += "\nThat does not fit. " + _advice(config, loader, device, layout, prompts)
    return text


def _advice(
    config: Config, loader: ModelLoader, device: torch.device, layout: Layout | None, prompts: Sequence[int]
) -> str:
    lora = {} if config.model.lora.enabled else {"model.lora.rank": 16}
    choices: list[dict[str, Any]] = [{"optim.offload": True}, lora] if config.parallel.backend == "torch" else []
    if layout is None and not loader.plain and config.rollout.engine == "native":
        choices.append({**lora, "model.quantize": "int4"})
    fitting = []
    for keys in filter(None, choices):
        changed = config.with_values(keys)
        other = ModelLoader(loader.pretrained, changed.model, config.seed)
        if (total := sum(estimate(changed, other, device, layout, prompts).values())) <= capacity(device):
            words = " ".join(f"{key}={str(value).lower()}" for key, value in keys.items())
            fitting.append(f"{words} ({total / GIB:.1f} GiB)")
    if fitting:
        return f"It would with {', or '.join(fitting)}."
    return "Use more ranks, rollout.engine=vllm on other GPUs, or a smaller model."
