"""The one definition of a log-probability: logits over temperature, banned ids removed, log-softmax."""

import torch
from torch import Tensor

from tapetum.kernels import use_triton
from tapetum.kernels.matmul import is_skinny, matmul_float32
from tapetum.kernels.types import PEAK_BLOCK


def _logprobs(logits: Tensor, banned: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).masked_fill_(banned, -torch.inf).log_softmax(-1)


def eager_score(
    logits: Tensor, banned: Tensor, targets: Tensor, temperature: float, slope: Tensor | None
) -> tuple[Tensor, Tensor]:
    logprobs = _logprobs(logits, banned, temperature)
    chosen = logprobs.gather(1, targets[:, None])
    probs = logprobs.exp()
    entropy = -logprobs.masked_fill_(banned, 0).mul_(probs).sum(-1)
    if slope is not None:
        slope.copy_(probs.neg_().scatter_(1, targets[:, None], -chosen.expm1()))
    return chosen[:, 0], entropy


def score(
    logits: Tensor, banned: Tensor, targets: Tensor, temperature: float, slope: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the entropy. Writes `one_hot(target) - probabilities` to `slope`."""
    if not use_triton(logits):
        return eager_score(logits, banned, targets, temperature, slope)
    from tapetum.kernels.fused import softmax

    return softmax.score(logits, banned, targets, temperature, slope)


def entropy_slope(logits: Tensor, banned: Tensor, temperature: float) -> Tensor:
    """The gradient of each row's entropy by its logits."""
    logprobs = _logprobs(logits, banned, temperature)
    probs = logprobs.exp()
    weighted = logprobs.masked_fill_(banned, 0).mul_(probs)
    return probs.mul_(weighted.sum(-1, keepdim=True)).sub_(weighted).div_(temperature)


def eager_draw(
    logits: Tensor, banned: Tensor, uniforms: Tensor, temperature: float, top_k: int | None = None, top_p: float = 1.0
) -> tuple[Tensor, Tensor]:
    logprobs = _logprobs(logits, banned, temperature)
    if top_k == 1:
        best, tokens = logprobs.max(-1)
        return tokens, best
    weights = logprobs.exp()
    order = None
    if top_k or top_p < 1:
        weights, order = weights.topk(min(top_k or logits.shape[1], logits.shape[1]))
        before = weights.cumsum(-1) - weights
        weights = weights * (before < top_p * weights.sum(-1, keepdim=True))
        # Back in the order of the ids, since rounding may swap two tokens that are about as likely.
        if top_k:
            order, places = order.sort()
            weights = weights.gather(1, places)
        else:
            weights, order = torch.empty_like(weights).scatter_(1, order, weights), None
    # A parallel sum may wobble where nothing is added, so tokens of no weight are ruled out by name.
    running = weights.cumsum(-1).masked_fill_(weights == 0, -1)
    past = running >= uniforms[:, None] * running.amax(-1, keepdim=True)
    picked = past.to(torch.uint8).argmax(-1, keepdim=True)
    picked = picked if order is None else order.gather(1, picked)
    return picked[:, 0], logprobs.gather(1, picked)[:, 0]


def _largest(logits: Tensor, banned: Tensor, peaks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's largest values, in the order of their ids. They lie in at most as many blocks."""
    blocks = peaks.topk(min(count, peaks.shape[1]), sorted=False).indices
    ids = torch.arange(PEAK_BLOCK, device=logits.device).add(blocks[:, :, None], alpha=PEAK_BLOCK).flatten(1)
    inside = ids.clamp(max=logits.shape[1] - 1)
    candidates = logits.gather(1, inside).masked_fill_(banned[inside] | (ids > inside), -torch.inf)
    values, places = candidates.topk(min(count, candidates.shape[1]), sorted=False)
    ids, order = inside.gather(1, places).sort()
    return values.gather(1, order), ids


def draw(
    logits: Tensor, banned: Tensor, uniforms: Tensor, temperature: float, top_k: int | None = None, top_p: float = 1.0
) -> tuple[Tensor, Tensor]:
    """A token for each row and its log-probability, by inverting the distribution at one uniform number a row."""
    if top_k == 1 or not use_triton(logits):
        return eager_draw(logits, banned, uniforms, temperature, top_k, top_p)
    from tapetum.kernels.fused import softmax

    if not top_k and top_p == 1:
        return softmax.draw(logits, banned, uniforms, temperature)
    normalisers, peaks = softmax.normalisers_and_peaks(logits, banned, temperature)
    if top_k:
        values, ids = _largest(logits, banned, peaks, top_k)
        places, _ = eager_draw(values, values == -torch.inf, uniforms, temperature, None, top_p)
        tokens = ids.gather(1, places[:, None])[:, 0]
    else:
        floors = softmax.nucleus_floors(logits, banned, normalisers, temperature, top_p)
        tokens, _ = softmax.draw(logits, banned, uniforms, temperature, floors)
    return tokens, logits.gather(1, tokens[:, None])[:, 0] / temperature - normalisers


def project_and_draw(
    x: Tensor, weight: Tensor, banned: Tensor, uniforms: Tensor, temperature: float, top_k: int | None, top_p: float
) -> tuple[Tensor, Tensor]:
    """`draw` from the logits `x @ weight.T`."""
    if top_k or top_p < 1 or not is_skinny(x):
        return draw(matmul_float32(x, weight.T), banned, uniforms, temperature, top_k, top_p)
    from tapetum.kernels.fused import head_draw

    return head_draw.draw(x, weight, banned, uniforms, temperature)
