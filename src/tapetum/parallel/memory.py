"""The memory that FSDP2 takes for gathered weights."""

import math
from collections.abc import Sequence

from tapetum.parallel.sharding import ShardingPlan


def _unsharded_bytes(plan: ShardingPlan, names: Sequence[str]) -> int:
    """In the dtype that they are computed in, with float32 gradients."""
    total = 0
    for name in names:
        weight = plan.parameters[name]
        if plan.units[name] != "small":
            gradient = 4 if weight.requires_grad else 0
            total += math.prod(plan.cut_shape(name)) * (weight.element_size() + gradient)
    return total


def keeps_gathered(plan: ShardingPlan, memory: int) -> bool:
    """Whether a rank's cut of the model is small enough to stay unsharded for a whole step."""
    largest = max(_unsharded_bytes(plan, plan.names(stage)) for stage in range(plan.layout.pipeline))
    return largest < memory // 5


def gathered_bytes(plan: ShardingPlan, stage: int, keep_gathered: bool) -> int:
    """What FSDP2 holds during an update only: all of the stage, or its two ends, a layer and the next one."""
    names = plan.names(stage)
    last = plan.layout.layers(stage, plan.model.spec.layers)[-1]
    layer = [name for name in names if name.startswith(f"{plan.layer_prefix}{last}.")]
    return _unsharded_bytes(
        plan, names if keep_gathered else [n for n in names if not n.startswith(plan.layer_prefix)] + 2 * layer
    )
