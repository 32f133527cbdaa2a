"""Sample and score groups, for a training step or an evaluation."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter
from typing import Any

from tapetum.config import Config
from tapetum.data.feed import Cursor, Feed, Problems
from tapetum.errors import UserError
from tapetum.learn.advantages import counts_in_loss, set_advantages
from tapetum.rewards.conventions import Answer, Verdict
from tapetum.rewards.scorer import Scorer
from tapetum.rollout import Engine, Request, Sampling
from tapetum.types import Completion, Group

_TRAINING, _EVALUATION = 0, 1  # keep their random numbers apart
_EVALUATED_AT_ONCE = 256


@dataclass
class Batch:
    sampled: list[Group]
    trained: list[Group]  # fewer, where tied groups were replaced
    cursor: Cursor
    seconds: dict[str, float]

    @property
    def completions(self) -> list[Completion]:
        return _completions(self.sampled)


class Sampler:
    def __init__(self, engine: Engine, scorer: Scorer, tokenizer: Any, config: Config, threads: int) -> None:
        self.engine, self.scorer, self.tokenizer, self.config, self.threads = engine, scorer, tokenizer, config, threads
        self._seconds: dict[str, float] = defaultdict(float)

    def _settings(self, group: int) -> Sampling:
        rollout = self.config.rollout
        return Sampling(group, rollout.max_new_tokens, rollout.temperature, rollout.top_k, rollout.top_p)

    def groups(self, requests: Sequence[Request], sampling: Sampling, step: int) -> list[Group]:
        """A group is scored as soon as it is complete, while the others are still being sampled."""
        start, pending = perf_counter(), dict[int, tuple[Group, Future[list[Verdict]]]]()
        for index, group in self.engine.generate(requests, sampling):
            ids = [completion.ids.tolist() for completion in group.completions]
            texts = self.tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=True)
            for completion, text in zip(group.completions, texts, strict=True):
                completion.text = text
            pending[index] = group, self.scorer.submit(group.problem.task, list(map(Answer, texts, ids)), step)
        sampled = perf_counter()
        for group, verdicts in pending.values():
            for completion, verdict in zip(group.completions, verdicts.result(), strict=True):
                completion.reward, completion.scores, completion.error = verdict.score, verdict.extras, verdict.error
        self._seconds["sample_seconds"] += sampled - start
        self._seconds["reward_seconds"] += perf_counter() - sampled
        return [pending[index][0] for index in sorted(pending)]

    def batch(self, feed: Feed, step: int) -> Batch:
        """With `algorithm.max_refills`, groups that teach nothing are replaced by new ones, that many times at most."""
        algorithm, rollout = self.config.algorithm, self.config.rollout
        sampled, useful = list[Group](), list[Group]()
        self._seconds.clear()
        for _ in range(algorithm.max_refills + 1):
            start, drawn = perf_counter(), feed.take(rollout.prompts)
            requests = [Request(problem, (self.config.seed, _TRAINING, draw)) for draw, problem in drawn]
            self._seconds["data_seconds"] += perf_counter() - start
            groups = self.groups(requests, self._settings(rollout.group), step)
            _require_a_reward(_completions(groups))
            for group in groups:
                set_advantages(group, algorithm, rollout.max_new_tokens)
            sampled += groups
            useful += [g for g in groups if not g.tied and any(counts_in_loss(c, algorithm) for c in g.completions)]
            if len(useful) >= rollout.prompts:
                break
        trained = useful[: rollout.prompts] if algorithm.max_refills and useful else sampled[: rollout.prompts]
        return Batch(sampled, trained, feed.cursor, dict(self._seconds))

    def evaluate(self, problems: Problems, step: int) -> dict[str, Any]:
        """Greedy, and with `eval.samples` also sampled, for pass@k."""
        settings, greedy = self.config.eval, Sampling(1, self.config.rollout.max_new_tokens, top_k=1)
        best, drawn = list[Completion](), list[list[Completion]]()  # not groups, which would keep every image
        with closing(Feed(problems, None, self.threads, Cursor())) as feed:
            rows, at_once = (
                min(len(problems), settings.rows or len(problems)),
                _EVALUATED_AT_ONCE if self.threads else 16,
            )
            while chunk := list(feed.take(at_once, until=rows)):
                requests = [Request(problem, (self.config.seed, _EVALUATION, draw)) for draw, problem in chunk]
                best += _completions(self.groups(requests, greedy, step))
                if settings.samples:
                    drawn += [g.completions for g in self.groups(requests, self._settings(settings.samples), step)]
        if not best:
            raise UserError("data.eval has no usable row")
        _require_a_reward(best)
        line = {
            "step": step,
            **reward_metrics(best, failed_as_zero=True),
            "rows": len(best),
            "skipped_rows": rows - len(best),
        }
        if count := settings.samples:
            right = [sum(c.reward is not None and c.reward >= settings.pass_reward for c in group) for group in drawn]
            for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
                line[f"pass@{k}"] = fmean(1 - math.comb(count - passed, k) / math.comb(count, k) for passed in right)
        return line


def _completions(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


def _require_a_reward(completions: Sequence[Completion]) -> None:
    errors = Counter(completion.error for completion in completions)
    if None not in errors:
        raise UserError(f"reward: every completion failed. {errors.most_common(1)[0][0]}")


def reward_metrics(completions: Sequence[Completion], failed_as_zero: bool = False) -> dict[str, float]:
    """An evaluation counts a failure as 0, so that failures cannot raise its score."""
    scores = defaultdict(list)
    for completion in completions:
        for name, value in completion.scores.items():
            scores[f"reward/{name}"].append(value)
    return {
        "reward": fmean(c.reward or 0.0 for c in completions if c.reward is not None or failed_as_zero),
        **{name: fmean(values) for name, values in scores.items()},
        "failed": sum(completion.reward is None for completion in completions),
        "length": fmean(len(completion.ids) for completion in completions),
        "truncated": fmean(completion.truncated for completion in completions),
    }
