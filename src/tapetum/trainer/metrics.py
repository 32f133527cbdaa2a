"""A step's line in `metrics.jsonl`, and the warnings that go with it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean
from time import perf_counter
from typing import Any

import torch

from tapetum.algorithm.advantages import counts_in_loss
from tapetum.config.schema import Config
from tapetum.model.flops import decoder_flops, spared_flops, tower_flops
from tapetum.model.spec import Spec
from tapetum.model.trees import Tree
from tapetum.trainer.collector import episodes_of
from tapetum.trainer.setup import sampling_device
from tapetum.trainer.source import Batch
from tapetum.types import Episode, Group, Segment, Transcript

log = logging.getLogger("tapetum")


def reward_metrics(episodes: Sequence[Episode], lowest: float | None = None) -> dict[str, float]:
    """An evaluation counts every failure as `lowest`. In each term, a failure counts as the term's lowest, or 0."""
    scores = defaultdict(list)
    for episode in episodes:
        for name, value in episode.scores.items():
            scores[f"reward/{name}"].append(value)
    counted = [episode for episode in episodes if episode.reward is not None or lowest is not None]
    failed = sum(episode.error is not None for episode in counted)
    return {
        "reward": fmean(lowest or 0.0 if episode.reward is None else episode.reward for episode in counted),
        **{name: fmean(values + failed * [min(0, *values)]) for name, values in scores.items()},
        "failed": sum(episode.error is not None for episode in episodes),
        "retried": sum(episode.retried for episode in episodes),
        "length": fmean(episode.length for episode in episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
        **_turn_metrics([episode.transcript for episode in episodes if episode.transcript is not None]),
    }


def _turn_metrics(transcripts: list[Transcript]) -> dict[str, float]:
    if not transcripts:
        return {}
    return {
        "turns": fmean(sum(turn["role"] == "assistant" for turn in one.turns) for one in transcripts),
        "tool_calls": fmean(one.calls for one in transcripts),
        "tool_errors": fmean(one.call_errors for one in transcripts),
        "environment_seconds": fmean(one.waited for one in transcripts),
    }


def _distinct_prefixes(group: Group) -> Tree:
    """On a CPU, sequences that agree so far share their products. Counting each prefix once never counts too many."""
    branches = []
    previous: list[int] = []
    for ids in sorted(episode.ids[:-1].tolist() for episode in group.episodes):
        shared = len(list(takewhile(bool, map(int.__eq__, previous, ids))))
        branches.append(Segment.text(ids[shared:]))
        previous = ids
    observed = sum(len(episode) - episode.length for episode in group.episodes)
    return Tree(group.problem.prompt, branches, min(observed, sum(map(len, branches))) + len(branches) - 1)


class StepMetrics:
    """`peak` is the FLOPs a second of all the learners' devices."""

    def __init__(self, spec: Spec, config: Config, device: torch.device, peak: float) -> None:
        self.spec = spec
        self.config = config
        self.device = device
        self._encoded: set[str] = set()
        self.peak = peak
        self._warned: dict[str, int] = {}

    def line(self, step: int, batch: Batch, learned: dict[str, Any], start: float, sampled: float) -> dict[str, Any]:
        end = perf_counter()
        episodes = episodes_of(batch.sampled)
        flops = learned.pop("flops")
        if self.config.method == "sft":
            del learned["logprob_gap"]
            learned.pop("rerouted", None)
            flops += 0 if self.config.model.train_vision else self._tower_flops(batch.sampled)
            line = {"step": step, **learned, "length": fmean(e.length for e in episodes), "groups": len(batch.sampled)}
        else:
            flops += self._sampling_flops(batch.sampled)
            line = {
                "step": step,
                **reward_metrics(episodes),
                **learned,
                "staleness": step - 1 - min(episode.version for episode in episodes_of(batch.trained)),
                "tied": fmean(group.tied for group in batch.sampled),
                "groups": len(batch.sampled),
            }
            if not self.config.scores_training:
                del line["reward"], line["tied"]
        line |= {
            **self._by_set(batch.sampled),
            "bad_rows": len(batch.cursor.bad),
            "overlong_rows": batch.cursor.overlong,
            "step_seconds": end - start,
            **batch.seconds,
            "update_seconds": end - sampled,
            "tokens_per_second": sum(episode.length for episode in episodes) / (end - start),
            "mfu": flops / max(end - start, batch.seconds.get("sample_seconds", 0)) / self.peak,
        }
        self._warn_about(line, episodes)
        return line

    def _by_set(self, groups: list[Group]) -> dict[str, float | None]:
        figures: dict[str, float | None] = {}
        for name in filter(None, (source.name for source in self.config.data.sources("data.train"))):
            own = [group for group in groups if group.problem.task.set_name == name]
            episodes = episodes_of(own)
            figures[f"{name}/groups"] = len(own)
            figures[f"{name}/length"] = fmean(episode.length for episode in episodes) if own else None
            if self.config.method == "grpo" and self.config.scores_training:
                scored = any(episode.reward is not None for episode in episodes)
                rewards: dict[str, Any] = reward_metrics(episodes) if scored else {"reward": None}
                figures |= {f"{name}/{key}": value for key, value in rewards.items()}
                figures[f"{name}/tied"] = fmean(group.tied for group in own) if own else None
        return figures

    def _tower_flops(self, groups: list[Group]) -> int:
        media = [item for group in groups for item in group.problem.prompt.media]
        media += [item for episode in episodes_of(groups) for item in episode.media]
        if (
            self.device.type != "cuda" and not self.config.model.train_vision
        ):  # features may be kept from an earlier step
            media = [item for item in media if item.key not in self._encoded]
            self._encoded.update(item.key for item in media)
        return tower_flops(self.spec, media)

    def _sampling_flops(self, groups: list[Group]) -> int:
        """Only what the learners' devices really compute."""
        rollout = self.config.rollout
        if rollout.engine != "native" or sampling_device(self.config) != self.device:
            return 0
        if self.device.type == "cuda":
            trees = [Tree.of(group.problem.prompt, group.episodes) for group in groups]
        else:
            trees = list(map(_distinct_prefixes, groups))
        return decoder_flops(self.spec, trees, 1, 1) - spared_flops(self.spec, trees) + self._tower_flops(groups)

    def _warn_about(self, line: dict[str, Any], episodes: list[Episode]) -> None:
        warnings = {}
        if line.get("failed"):
            warnings["failed"] = f"{line['failed']} completions could not be scored."
        if self.config.method == "grpo" and not any(
            counts_in_loss(episode, self.config.algorithm) for episode in episodes
        ):
            warnings["masked"] = "every completion was truncated and masked. Raise rollout.max_new_tokens."
        elif line.get("tied") == 1 and not self.config.teacher.path:
            warnings["tied"] = "within every group the rewards are tied, so there is no advantage to learn from."
        if line["skipped_updates"]:
            warnings["skipped"] = "the gradient was not finite, so the update was skipped."
        for kind, text in warnings.items():
            if line["step"] >= self._warned.get(kind, 0):
                log.warning("step %d: %s", line["step"], text)
                self._warned[kind] = line["step"] + 50  # the metrics keep counting meanwhile
