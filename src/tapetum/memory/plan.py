"""The memory plan: what may hold a device's memory, and when. It is computed once, from shapes alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tapetum.config.schema import Config
from tapetum.memory.activations import Activations
from tapetum.memory.cache import kv_dtype, page_bytes, pages_for, slot_bytes
from tapetum.model import int4
from tapetum.model.architecture.spec import Spec
from tapetum.model.base import TrainableModel
from tapetum.model.native.fp8 import fp8_bytes
from tapetum.model.offload import offloaded_bytes
from tapetum.parallel.layout import Layout
from tapetum.parallel.sharding import ShardingPlan, plan_for
from tapetum.utils.device import GIB, Room

_SMALL_SPARE = 24 * GIB  # beside a standing cache, micro-batches would then repeat each group's prompt many times
_SHORT_ROW = 4096  # tokens
_SHORT_PREFILL = 5 * GIB // 4  # of that many, with the tower and its features
_LONG_PREFILL = 5 * GIB  # with the images' features, and a large batch's logits
_SERVER_PREFILL = 4 * GIB  # with its context and CUDA graphs
_USUAL_PROMPT = 2048  # tokens. With longer ones, a server makes some groups wait


@dataclass(frozen=True)
class MemoryPlan:
    """All sizes are bytes on the fullest device. An update has whatever the cache does not hold during it."""

    resident: Mapping[str, int]  # for the whole run, by use
    spare: int  # what those leave
    activations: Activations
    features: int  # the most for the tower's outputs
    prefill_tokens: int
    cache: int = 0  # the most for the sampler's cache
    cache_in_update: int = 0  # a larger cache is given up for each update
    frees_gradients: bool = False  # between updates, so that the cache can have their memory
    offloads_frozen: bool = False  # the tower and the embedding, to the host
    keeps_gathered: bool = False  # FSDP2's weights, for a whole step

    def for_teacher(self, spec: Spec) -> "MemoryPlan":
        activations = replace(self.activations, spec=spec, trains_tower=False, degree=1)
        return MemoryPlan({}, self.spare, activations, self.features, self.prefill_tokens)


def plan_memory(
    config: Config,
    model: TrainableModel,
    teacher: TrainableModel | None,
    room: Room,
    layout: Layout | None,
    samples: bool,
    on_policy: bool,
) -> MemoryPlan:
    """The models are skeletons. With `samples` there is an engine, and `on_policy` it samples at every step."""
    rollout = config.rollout
    ranks = layout or Layout()
    native = samples and rollout.engine == "native"
    sharding = plan_for(model, ranks, sharded=config.parallel.backend == "torch")
    keeps_gathered = room.on_gpu and sharding.fits_gathered(room.capacity // 5)
    stages = [_model_bytes(config, sharding, stage, layout, keeps_gathered) for stage in range(ranks.pipeline)]
    resident = max(stages, key=lambda sizes: sum(sizes.values()))
    if native and (layout or rollout.max_staleness) and not rollout.device:
        copied = dict(model.named_parameters()) if layout else model.trained_weights()
        shared = [name for name in copied if name.startswith("tower.") and not model.trains_tower]  # with the learner
        resident["sampler's weights"] = sum(weight.nbytes for name, weight in copied.items() if name not in shared)
    if teacher is not None:
        resident["teacher"] = sum(weight.nbytes for weight in teacher.parameters()) // ranks.ranks
    if native and rollout.precision:
        resident["FP8 weights"] = fp8_bytes(model)

    spare = max(room.free - sum(resident.values()), GIB // 4) if room.on_gpu else room.free
    plan = _without_cache(config, model, room, resident, spare, ranks.degree, busy_host=not on_policy)
    plan = replace(plan, keeps_gathered=keeps_gathered)
    takes_turns = room.on_gpu and layout is None and not rollout.max_staleness and not rollout.device
    return _with_cache(plan, config, model, takes_turns) if native else plan


def plan_sampling(config: Config, model: TrainableModel, room: Room) -> MemoryPlan:
    """For a device that only samples, and already holds the model."""
    spare = max(room.free - (fp8_bytes(model) if config.rollout.precision else 0), GIB // 4)
    cache = int((config.rollout.cache_gib or 0) * GIB) or spare * 3 // 4
    return replace(_without_cache(config, model, room, {}, spare), cache=cache, cache_in_update=cache)


def _without_cache(
    config: Config,
    model: TrainableModel,
    room: Room,
    resident: dict[str, int],
    spare: int,
    degree: int = 1,
    busy_host: bool = False,
) -> MemoryPlan:
    itemsizes = model.dtype.itemsize, model.recompute_dtype.itemsize
    activations = Activations(model.spec, config.optim, *itemsizes, model.trains_tower, room.on_gpu, degree, busy_host)
    return MemoryPlan(resident, spare, activations, *((2 * GIB, 16384) if room.on_gpu else (GIB // 16, 2048)))


def _with_cache(plan: MemoryPlan, config: Config, model: TrainableModel, takes_turns: bool) -> MemoryPlan:
    """Where sampler and learner take turns on a GPU, each may have the other's memory meanwhile."""
    rollout = config.rollout
    chosen = int((rollout.cache_gib or 0) * GIB)
    if takes_turns and plan.spare < _SMALL_SPARE:
        offloaded = offloaded_bytes(model)
        spare = plan.spare + offloaded
        cache = chosen or max(spare * 3 // 5, min(spare * 3 // 4, spare - _SHORT_PREFILL))
        resident = {**plan.resident, "weights": plan.resident["weights"] - offloaded}
        tokens = min(plan.prefill_tokens, _SHORT_ROW * max(spare - cache, _SHORT_PREFILL) // _SHORT_PREFILL)
        return replace(
            plan, resident=resident, spare=spare, cache=cache, prefill_tokens=tokens, offloads_frozen=offloaded > 0
        )
    standing = chosen or plan.spare * 3 // 5
    if chosen or not takes_turns:
        return replace(plan, cache=standing, cache_in_update=standing)
    frees_gradients = cache_bytes(config, model, rollout.prompts, prompt_tokens=0) > standing
    cache = plan.spare + frees_gradients * plan.resident["gradients"] - _LONG_PREFILL
    return replace(plan, cache=max(standing, cache), cache_in_update=standing, frees_gradients=frees_gradients)


def cache_bytes(config: Config, model: TrainableModel, groups: int, prompt_tokens: int) -> int:
    """What that many groups need if every completion runs to its limit."""
    rollout = config.rollout
    slots = min(rollout.max_batch, groups * rollout.group)
    pages = groups * pages_for(prompt_tokens) + slots * pages_for(rollout.max_episode_tokens or config.longest_episode)
    per_page = page_bytes(model.spec, kv_dtype(model.spec, model.dtype, rollout.precision))
    return pages * per_page + slots * slot_bytes(model.spec, model.dtype)


def longest_served(config: Config, spec: Spec) -> int:
    """The tokens of the longest sequence that a vLLM server must take. It does not start without cache for one."""
    reply = (config.rollout.max_episode_tokens or spec.context) if config.multi_turn else config.longest_episode
    return min(config.data.max_prompt_tokens + reply, spec.context)


def side_by_side_bytes(plan: MemoryPlan, config: Config, model: TrainableModel) -> int:
    """The larger of what a vLLM server needs for a whole step, and what an update needs for the longest sequence."""
    longest = longest_served(config, model.spec)
    one_sequence = pages_for(longest) * page_bytes(model.spec, model.dtype)
    cache = max(one_sequence, cache_bytes(config, model, config.rollout.prompts, _USUAL_PROMPT))
    weights = sum(weight.numel() for weight in model.parameters()) * model.dtype.itemsize
    return max(weights + cache + _SERVER_PREFILL, plan.activations.peak(longest, recompute=True))


def _model_bytes(
    config: Config, sharding: ShardingPlan, stage: int, layout: Layout | None, keeps_gathered: bool
) -> dict[str, int]:
    rank = stage * sharding.layout.stage_ranks
    megatron = config.parallel.backend == "megatron"
    sizes = dict.fromkeys(("weights", "gradients", "optimizer"), 0)
    for name in sharding.names(stage):
        weight = sharding.parameters[name]
        count = sum(math.prod(piece.whole.shape) for piece in sharding.pieces(name, rank))
        stored = count * weight.element_size()
        if config.model.quantize and sharding.units[name] in ("layer", "experts"):
            stored = int(count * int4.BYTES)
        sizes["weights"] += stored
        if not weight.requires_grad:
            continue
        moments = 0 if config.optim.offload or config.optim.name == "adafactor" else 8 * count
        sizes["weights"] += stored if config.needs_reference and ".lora." not in name else 0  # the reference's copy
        sizes["gradients"] += 4 * count
        if megatron:  # whole float32 masters, shared with the moments among the ranks that hold the same cut
            cut = sharding.layout.expert if sharding.units[name] == "experts" else sharding.layout.tensor
            sizes["optimizer"] += (4 * count + moments) * cut // sharding.layout.stage_ranks
        else:
            sizes["optimizer"] += 4 * count - stored + moments
    if layout is not None and not megatron:
        sizes["gathered weights"] = sharding.gathered_bytes(stage, keeps_gathered)
    return sizes
