"""What a memory plan comes to for rows of known lengths, as `tapetum check` shows it."""

from collections.abc import Sequence

from tapetum.config.schema import Config
from tapetum.memory.plan import MemoryPlan, cache_bytes
from tapetum.model.base import TrainableModel
from tapetum.parallel.layout import Layout
from tapetum.utils.device import GIB

_HEAD_SCRATCH = 3 * GIB  # a block of the softmax's gradient, and a chunk of logits
_PREFILL_SCRATCH = 5 * GIB // 4


def forecast(
    plan: MemoryPlan,
    config: Config,
    model: TrainableModel,
    layout: Layout | None,
    rows: int,
    prompts: Sequence[int],
    sampled: int,
) -> dict[str, int]:
    """Bytes by use, for steps of that many rows. Each has one of the `prompts`' lengths, and `sampled` tokens more."""
    ranks = layout or Layout()
    prompt = max(prompts)
    lengths = min(prompts) + sampled, prompt + sampled
    cache = min(plan.cache, cache_bytes(config, model, -(-config.rollout.prompts // ranks.ranks), prompt))
    standing = min(cache, plan.cache_in_update)
    limits = plan.activations.limits(max(plan.spare - standing, GIB // 4))
    trees = min(limits.target // min(lengths), -(-rows // ranks.data))
    tokens = min(max(lengths), max(limits.limit, prompt))
    if trees > 1:  # packing fills a micro-batch as far as the lengths allow
        tokens = max(tokens, min(limits.target, trees * max(lengths)))
    takes_turns = plan.cache and not plan.cache_in_update

    def needed(recompute: bool) -> int:
        if takes_turns:
            return plan.activations.peak(tokens, recompute)
        return sum(plan.activations.size(tokens, recompute)) // ranks.degree + _HEAD_SCRATCH

    share = limits.recomputed_share(tokens) if layout is None else tokens > limits.kept
    update = int(share * needed(recompute=True) + (1 - share) * needed(recompute=False))
    if takes_turns:
        return {**plan.resident, "sampling cache, then activations": max(cache + _PREFILL_SCRATCH, update)}
    return {**plan.resident, **({"sampling cache": standing} if plan.cache else {}), "activations": update}
