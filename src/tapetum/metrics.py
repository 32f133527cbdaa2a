"""A step's line in `metrics.jsonl`, and the warnings that go with it."""

import logging
from statistics import fmean
from time import perf_counter
from typing import Any

from tapetum.assembly import Assembly
from tapetum.learn.advantages import counts_in_loss
from tapetum.model.flops import decoder_flops, peak_flops, tower_flops
from tapetum.model.spec import Spec
from tapetum.model.trees import Tree
from tapetum.sampling import Batch, reward_metrics
from tapetum.types import Group

log = logging.getLogger("tapetum")
_SUSPECT_GAP = 0.1


def sampling_flops(spec: Spec, groups: list[Group]) -> int:
    trees = [Tree(group.problem.prompt, [c.ids[:-1] for c in group.completions]) for group in groups]
    return decoder_flops(spec, trees, 1, 1) + tower_flops(spec, (item for tree in trees for item in tree.prompt.media))


class StepMetrics:
    def __init__(self, parts: Assembly, ranks: int) -> None:
        self.spec, self.config, self.peak = parts.spec, parts.config, ranks * peak_flops(parts.device, parts.dtype)
        self._warned: dict[str, int] = {}

    def line(self, step: int, batch: Batch, learned: dict[str, Any], start: float, sampled: float) -> dict[str, Any]:
        end, completions = perf_counter(), batch.completions
        flops = learned.pop("flops") + sampling_flops(self.spec, batch.sampled)
        line = {
            "step": step,
            **reward_metrics(completions),
            **learned,
            "staleness": step - 1 - min(c.version for group in batch.trained for c in group.completions),
            "tied": fmean(group.tied for group in batch.sampled),
            "groups": len(batch.sampled),
            "bad_rows": len(batch.cursor.bad),
            "overlong_rows": batch.cursor.overlong,
            "step_seconds": end - start,
            **batch.seconds,
            "update_seconds": end - sampled,
            "tokens_per_second": sum(len(completion.ids) for completion in completions) / (end - start),
            "mfu": flops / (end - start) / self.peak,
        }
        self._warn_about(line, batch)
        return line

    def _warn_about(self, line: dict[str, Any], batch: Batch) -> None:
        warnings = {}
        if line["failed"]:
            first = next(completion.error for completion in batch.completions if completion.error)
            warnings["failed"] = (
                f"{line['failed']} completions could not be scored and are left out. The first: {first}"
            )
        if not any(counts_in_loss(completion, self.config.algorithm) for completion in batch.completions):
            warnings["masked"] = "every completion was truncated and masked. Raise rollout.max_new_tokens."
        elif line["tied"] == 1:
            warnings["tied"] = "within every group the rewards are tied, so there is no advantage to learn from."
        if (line["logprob_gap"] or 0) > _SUSPECT_GAP:
            warnings["gap"] = (
                f"sampler and trainer differ by {line['logprob_gap']:.2f} in log-probability: too much for rounding."
            )
        if line["skipped_updates"]:
            warnings["skipped"] = "the gradient was not finite, so the update was skipped."
        for kind, text in warnings.items():
            if line["step"] >= self._warned.get(kind, 0):
                log.warning("step %d: %s", line["step"], text)
                self._warned[kind] = line["step"] + 50  # the metrics keep counting meanwhile
