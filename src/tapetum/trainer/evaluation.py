"""Score a model on held-out rows."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from tapetum.config.base import describe
from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.errors import Diverged, UserError
from tapetum.learn.learner import Learner
from tapetum.rollout.engine import OnIdle, SamplingParams
from tapetum.trainer.collector import (
    EVALUATION_STREAM,
    Collector,
    episodes_of,
    require_a_reward,
    sampling_params,
)
from tapetum.trainer.metrics import reward_metrics
from tapetum.trainer.source import with_reply
from tapetum.types import Episode, Group, Problem
from tapetum.utils.secrets import masked

_AT_ONCE = 256
_AT_ONCE_ON_CPU = 16
Chunk = list[tuple[int, Problem]]

Keep = Callable[[Group], None]  # takes a row's completions, the greedy one first


class Evaluation(Protocol):
    def evaluate(self, step: int, keep: Keep, lowest: float = 0.0) -> dict[str, Any]:
        """Metrics over all held-out rows, and as `NAME/metric` over each named set.

        A failure counts as the lowest reward that has been seen, which is `lowest` so far.
        """


def held_out_digest(config: Config, datasets: list[PromptDataset]) -> str:
    """Evaluations can be compared where this is the same: on the same rows, and by the same rewards."""
    rewards = [
        [term.model_dump(mode="json", fallback=describe) for term in terms]
        for terms in config.rewards("data.eval").values()
    ]
    for term in chain(*rewards):
        term["function"] = Path(term["function"]).name  # its file may move
    rows = [data.digest(sizes=[_rows(data, number, config) for number in range(len(data.sets))]) for data in datasets]
    return hashlib.sha256(repr((rows, masked(rewards))).encode()).hexdigest()[:12]


def _chunks(dataset: PromptDataset, number: int, config: Config, threads: int) -> Iterator[tuple[Chunk, OnIdle]]:
    """The usable rows of one set, each with its number in the dataset."""
    start = dataset.starts[number]
    until = start + _rows(dataset, number, config)
    with closing(PromptLoader(dataset, None, threads, Cursor(drawn=start))) as prompts:
        usable = False
        while chunk := list(prompts.take(_AT_ONCE if threads else _AT_ONCE_ON_CPU, until)):
            usable = True
            yield chunk, prompts.prepare
    if not usable:
        raise UserError(f"{dataset.sets[number].label} has no usable row")


def _rows(dataset: PromptDataset, number: int, config: Config) -> int:
    return min(len(dataset.sets[number]), config.eval.rows or len(dataset))


def _named(name: str | None, figures: dict[str, Any]) -> dict[str, Any]:
    return {} if name is None else {f"{name}/{key}": value for key, value in figures.items()}


class Evaluator(Evaluation):
    """Greedy, and with `eval.samples` also sampled, for pass@k."""

    def __init__(self, collector: Collector, dataset: PromptDataset, config: Config, threads: int) -> None:
        self.collector = collector
        self.dataset = dataset
        self.config = config
        self.threads = threads

    def evaluate(self, step: int, keep: Keep, lowest: float = 0.0) -> dict[str, Any]:
        sets = self.dataset.sets
        greedy, passed = zip(*(self._sample(number, step, keep) for number in range(len(sets))), strict=True)
        rows = [_rows(self.dataset, number, self.config) for number in range(len(sets))]
        lowest = min([lowest, *(episode.reward for episode in chain(*greedy) if episode.reward is not None)])
        line = self._figures(list(chain(*greedy)), list(chain(*passed)), sum(rows), lowest)
        for number, own in enumerate(sets):
            line |= _named(own.name, self._figures(greedy[number], passed[number], rows[number], lowest))
        return {**line, "lowest_reward": lowest}

    def _sample(self, number: int, step: int, keep: Keep) -> tuple[list[Episode], list[int]]:
        """Each row's greedy episode, and how many of its sampled ones pass. Groups would keep every image."""
        settings = self.config.eval
        greedy = []
        passed = []
        greedily = replace(sampling_params(self.config, 1), temperature=1.0, top_k=1, top_p=1.0)
        for chunk, on_idle in _chunks(self.dataset, number, self.config, self.threads):
            groups = self._collect(chunk, greedily, step, on_idle)
            greedy += episodes_of(groups)
            if settings.samples:
                sampled = self._collect(chunk, sampling_params(self.config, settings.samples), step, on_idle)
                for group, more in zip(groups, sampled, strict=True):
                    rewards = [episode.reward for episode in more.episodes if episode.reward is not None]
                    passed.append(sum(reward >= settings.pass_reward for reward in rewards))
                    group.episodes += more.episodes
            for group in groups:
                keep(group)
        require_a_reward(greedy)
        return greedy, passed

    def _collect(self, chunk: Chunk, params: SamplingParams, step: int, on_idle: OnIdle) -> list[Group]:
        seeds = self.config.seed, EVALUATION_STREAM
        requests = [self.collector.request(problem, (*seeds, draw), params) for draw, problem in chunk]
        return [pending.result() for pending in self.collector.collect(requests, step, on_idle)]

    def _figures(self, greedy: list[Episode], passed: list[int], rows: int, lowest: float) -> dict[str, Any]:
        samples = self.config.eval.samples
        return {
            **reward_metrics(greedy, lowest),
            "rows": len(greedy),
            "skipped_rows": rows - len(greedy),
            **(pass_at_k(passed, samples) if samples else {}),
        }


class LossEvaluator(Evaluation):
    """The supervised loss, over all the tokens of the held-out replies."""

    def __init__(self, learner: Learner, dataset: PromptDataset, config: Config, threads: int) -> None:
        self.learner = learner
        self.dataset = dataset
        self.config = config
        self.threads = threads

    def evaluate(self, step: int, keep: Keep, lowest: float = 0.0) -> dict[str, Any]:
        total = Counter[str]()
        by_set: dict[str, Any] = {}
        for number, rows in enumerate(self.dataset.sets):
            sums: Any = Counter(asked=_rows(self.dataset, number, self.config))
            for chunk, prepare in _chunks(self.dataset, number, self.config, self.threads):
                prepare()
                groups = [with_reply(problem) for _, problem in chunk]
                tokens = sum(episode.length for episode in episodes_of(groups))
                # A written token has a log-probability of 0, so the gap to it is the loss.
                sums.update(loss=self.learner.gap(groups) * tokens, tokens=tokens, rows=len(groups))
            by_set |= _named(rows.name, self._figures(sums))
            total.update(sums)
        if not math.isfinite(total["loss"]):
            raise Diverged(step)
        return {**self._figures(total), **by_set}

    def _figures(self, sums: Counter[str]) -> dict[str, Any]:
        return {
            "loss": sums["loss"] / sums["tokens"],
            "rows": sums["rows"],
            "skipped_rows": sums["asked"] - sums["rows"],
        }


def pass_at_k(passed: list[int], samples: int) -> dict[str, float]:
    """The unbiased estimate from each row's number of passes, for the powers of two and for all samples."""
    figures = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        figures[f"pass@{k}"] = fmean(1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passed)
    return figures
