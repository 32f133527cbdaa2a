"""Score a model on held-out rows."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import fmean
from typing import Any

from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.loader import Cursor, PromptLoader
from tapetum.errors import UserError
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.trainer.collector import (
    EVALUATION_STREAM,
    Collector,
    episodes_of,
    open_collector,
    require_a_reward,
    sampling_params,
)
from tapetum.trainer.engines import evaluation_engine
from tapetum.trainer.metrics import reward_metrics
from tapetum.trainer.setup import (
    data_threads,
    explained_memory_errors,
    open_dataset,
    open_environments,
    open_model,
    resolve,
)
from tapetum.types import Episode, Group, Problem
from tapetum.utils.device import pick_device

_AT_ONCE = 256
_AT_ONCE_ON_CPU = 16


class Evaluator:
    def __init__(self, collector: Collector, dataset: PromptDataset, config: Config, threads: int) -> None:
        self.collector = collector
        self.dataset = dataset
        self.config = config
        self.threads = threads

    def evaluate(self, step: int) -> dict[str, Any]:
        """Greedy, and with `eval.samples` also sampled, for pass@k."""
        settings = self.config.eval
        rows = min(len(self.dataset), settings.rows or len(self.dataset))
        greedy: list[Episode] = []  # not groups, which would keep every image
        passed: list[int] = []

        def collect(chunk: list[tuple[int, Problem]], params: SamplingParams) -> list[Group]:
            requests = [
                Request(problem, (self.config.seed, EVALUATION_STREAM, draw), params) for draw, problem in chunk
            ]
            return [pending.result() for pending in self.collector.collect(requests, step, prompts.prepare)]

        with closing(PromptLoader(self.dataset, None, self.threads, Cursor())) as prompts:
            while chunk := list(prompts.take(_AT_ONCE if self.threads else _AT_ONCE_ON_CPU, until=rows)):
                greedy += episodes_of(
                    collect(chunk, replace(sampling_params(self.config, 1), temperature=1.0, top_k=1, top_p=1.0))
                )
                if settings.samples:
                    for group in collect(chunk, sampling_params(self.config, settings.samples)):
                        rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
                        passed.append(sum(reward >= settings.pass_reward for reward in rewards))
        if not greedy:
            raise UserError("data.eval has no usable row")
        require_a_reward(greedy)
        return {
            "step": step,
            **reward_metrics(greedy, failed_as_zero=True),
            "rows": len(greedy),
            "skipped_rows": rows - len(greedy),
            **(pass_at_k(passed, settings.samples) if settings.samples else {}),
        }


def pass_at_k(passed: list[int], samples: int) -> dict[str, float]:
    """The unbiased estimate from each row's number of passes, for the powers of two and for all samples."""
    figures = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        figures[f"pass@{k}"] = fmean(1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passed)
    return figures


def evaluate_model(config: Config) -> dict[str, Any]:
    """`tapetum eval`."""
    with closing(Scorer(config)) as scorer, ExitStack() as cleanup, explained_memory_errors():
        config = resolve(config)
        loader = open_model(config)
        environments = open_environments(config, loader.pretrained, cleanup)
        dataset = open_dataset(config, loader.pretrained, "data.eval")
        dataset.vet()
        scorer.wait_until_loaded()
        collector = open_collector(
            evaluation_engine(config, loader, dataset, cleanup), scorer, environments, dataset.builder
        )
        line = Evaluator(collector, dataset, config, data_threads(pick_device(config.device))).evaluate(0)
    del line["step"]
    return line
