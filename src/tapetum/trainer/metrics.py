"""A step's line in `metrics.jsonl`, and the warnings and errors that it can lead to."""

import logging
from collections.abc import Sequence
from itertools import takewhile
from time import perf_counter
from typing import Any

from tapetum.errors import UserError
from tapetum.methods.base import Batch
from tapetum.model.flops import decoder_flops, peak_flops, spared_flops, tower_flops
from tapetum.model.native.trees import Tree
from tapetum.trainer.parts import Parts
from tapetum.types import Group, Segment

log = logging.getLogger("tapetum")
_MOST_GAP = {"float32": 0.01, "bfloat16": 0.2, "fp8": 0.25}  # each well above what rounding gives pretrained models
_ENOUGH_TOKENS = 32  # the mean gap over fewer varies, and is allowed more
_MOST_SKIPPED_STEPS = 10


def _sampled_tree(group: Group, distinct: bool) -> Tree:
    """On a CPU, sequences that agree so far share their products. Counting each prefix once never counts too many."""
    branches = []
    previous: list[int] = []
    for ids in sorted(episode.ids[:-1].tolist() for episode in group.episodes) if distinct else ():
        shared = len(list(takewhile(bool, map(int.__eq__, previous, ids))))
        branches.append(Segment.text(ids[shared:]))
        previous = ids
    branches = branches or [Segment.text(episode.ids[:-1]) for episode in group.episodes]
    observed = sum(len(episode) - episode.length for episode in group.episodes)
    return Tree(group.problem.prompt, branches, min(observed, sum(map(len, branches))) + distinct * (len(branches) - 1))


class StepMetrics:
    def __init__(self, parts: Parts) -> None:
        self.config = config = parts.config
        self.spec = parts.loader.spec
        self.on_gpu = parts.device.type == "cuda"
        self.on_policy = parts.method.on_policy
        self.samples_here = (
            self.on_policy and config.rollout.engine == "native" and parts.sampling_device == parts.device
        )
        self.peak = (parts.layout.ranks if parts.layout else 1) * peak_flops(parts.device, parts.loader.dtype)
        self._encoded: set[str] = set()
        self._warned: dict[str, int] = {}
        self._skipped = 0  # steps in a row

    def line(
        self, step: int, batch: Batch, learned: dict[str, Any], probed: float | None, start: float, sampled: float
    ) -> dict[str, Any]:
        """`probed` is the gap of the batch's probe."""
        line = {"step": step, **batch.metrics, **learned}
        if probed is not None and line["logprob_gap"] is None:
            line["logprob_gap"] = probed
        flops = line.pop("flops") + self._flops_outside_the_update(batch.drawn)
        end = perf_counter()
        return line | {
            "bad_rows": len(batch.cursor.bad),
            "overlong_rows": batch.cursor.overlong,
            "step_seconds": end - start,
            "update_seconds": end - sampled,
            "tokens_per_second": sum(one.length for group in batch.drawn for one in group.episodes) / (end - start),
            "mfu": flops / max(end - start, line.get("sample_seconds", 0)) / self.peak,
        }

    def _flops_outside_the_update(self, groups: Sequence[Group]) -> int:
        """Only what the learners' devices really compute."""
        trains_tower = self.config.model.train_vision
        if not self.samples_here and (self.on_policy or trains_tower):
            return 0
        media = [item for group in groups for item in group.problem.prompt.media]
        media += [item for group in groups for episode in group.episodes for item in episode.media]
        if not self.on_gpu and not trains_tower:  # features may be kept from an earlier step
            media = [item for item in media if item.key not in self._encoded]
            self._encoded.update(item.key for item in media)
        trees = [_sampled_tree(group, distinct=not self.on_gpu) for group in groups] if self.samples_here else []
        return tower_flops(self.spec, media) + decoder_flops(self.spec, trees, 1, 1) - spared_flops(self.spec, trees)

    def check(self, line: dict[str, Any], batch: Batch, probed: float | None) -> None:
        """Warns of a step that taught nothing, and stops a run that is not learning what it should."""
        samples = [sample for minibatch in batch.minibatches for sample in minibatch.samples]
        warnings = {}
        if line.get("failed"):
            warnings["failed"] = f"{line['failed']} completions could not be scored."
        if self.config.algorithm.mask_truncated and line.get("truncated") == 1:
            warnings["masked"] = "every completion was truncated and masked. Raise rollout.max_new_tokens."
        elif line.get("tied") == 1 and not self.config.teacher.path:
            warnings["tied"] = "within every group the rewards are tied, so there is no advantage to learn from."
        if line["skipped_updates"]:
            warnings["skipped"] = "the gradient was not finite, so the update was skipped."
        for kind, text in warnings.items():
            if line["step"] >= self._warned.get(kind, 0):
                log.warning("step %d: %s", line["step"], text)
                self._warned[kind] = line["step"] + 50  # the metrics keep counting meanwhile
        self._skipped = self._skipped + 1 if line["grad_norm"] is None else 0
        if self._skipped == _MOST_SKIPPED_STEPS:
            raise UserError(
                f"The gradient has not been finite for {self._skipped} steps, so nothing is being learnt. "
                "Check algorithm.loss and the rewards' scale, or lower optim.lr."
            )
        if gap := line.get("logprob_gap"):
            compared = [batch.probe] if batch.probe is not None and gap == probed else samples
            self._require_small_gap(gap, sum(len(sample.logprobs) for sample in compared))

    def _require_small_gap(self, gap: float, tokens: int) -> None:
        rollout = self.config.rollout
        precision = rollout.precision or str(self.config.model.dtype)
        most = _MOST_GAP[precision] if rollout.engine == "native" else rollout.vllm.max_gap or _MOST_GAP["fp8"]
        most *= max(1, 1 / rollout.temperature) * max(1, _ENOUGH_TOKENS / tokens) ** 0.5
        if gap > most:
            advice = "Go on with rollout.precision=null." if rollout.precision else "They are not the same model."
            raise UserError(
                f"logprob_gap: the sampler differs from the trainer by {gap:.2f} in log-probability, and rounding in "
                f"{precision} explains {most:.2f} at most. {advice}"
            )
