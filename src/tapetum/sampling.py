"""Sample and score groups, for a training step or an evaluation."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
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
_EVALUATED_AT_ONCE, _EVALUATED_AT_ONCE_ON_CPU = 256, 16
_Scoring = tuple[Group, Future[list[Verdict]]]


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
        self._cancelled = False

    def _settings(self, group: int) -> Sampling:
        rollout = self.config.rollout
        return Sampling(group, rollout.max_new_tokens, rollout.temperature, rollout.top_k, rollout.top_p)

    def cancel(self) -> None:
        """Sampling in another thread ends with its next complete group."""
        self._cancelled = True
        self.engine.close()

    def _sample(self, requests: Sequence[Request], sampling: Sampling, step: int, feed: Feed) -> list[_Scoring]:
        """A group is sent to be scored as soon as it is complete, while the others are still being sampled."""
        scoring: dict[int, _Scoring] = {}
        for index, group in self.engine.generate(requests, sampling, feed.prepare):
            if self._cancelled:
                raise CancelledError
            ids = [completion.ids.tolist() for completion in group.completions]
            texts = self.tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=True)
            for completion, text in zip(group.completions, texts, strict=True):
                completion.text = text
            scoring[index] = group, self.scorer.submit(group.problem.task, list(map(Answer, texts, ids)), step)
        return [scoring[index] for index in sorted(scoring)]

    def _draw(self, feed: Feed, step: int, seconds: dict[str, float]) -> tuple[list[_Scoring], Cursor]:
        with _timed(seconds, "data_seconds"):
            drawn = feed.take(self.config.rollout.prompts)
            requests = [Request(problem, (self.config.seed, _TRAINING, draw)) for draw, problem in drawn]
        with _timed(seconds, "sample_seconds"):
            return self._sample(requests, self._settings(self.config.rollout.group), step, feed), feed.cursor

    def start(self, feed: Feed, step: int) -> Callable[[], Batch]:
        """Sample a step's groups. The function given back waits for their rewards, and no longer needs the feed."""
        seconds: dict[str, float] = defaultdict(float)
        finish = partial(self._finish, *self._draw(feed, step, seconds), feed, step, seconds)
        if not self.config.algorithm.max_refills:
            return finish
        batch = finish()  # now, since the rewards decide how many rows this step takes from the feed
        return lambda: batch

    def _finish(
        self, scoring: list[_Scoring], cursor: Cursor, feed: Feed, step: int, seconds: dict[str, float]
    ) -> Batch:
        """With `algorithm.max_refills`, groups that teach nothing are replaced by new ones, that many times at most."""
        algorithm, rollout = self.config.algorithm, self.config.rollout
        sampled, useful = list[Group](), list[Group]()
        for refills_left in range(algorithm.max_refills, -1, -1):
            with _timed(seconds, "reward_seconds"):
                groups = _scored(scoring)
            _require_a_reward(_completions(groups))
            for group in groups:
                set_advantages(group, algorithm, rollout.max_new_tokens)
            sampled += groups
            useful += [g for g in groups if not g.tied and any(counts_in_loss(c, algorithm) for c in g.completions)]
            if len(useful) >= rollout.prompts or not refills_left:
                break
            scoring, cursor = self._draw(feed, step, seconds)
        trained = useful[: rollout.prompts] if algorithm.max_refills and useful else sampled[: rollout.prompts]
        return Batch(sampled, trained, cursor, dict(seconds))

    def evaluate(self, problems: Problems, step: int) -> dict[str, Any]:
        """Greedy, and with `eval.samples` also sampled, for pass@k."""
        settings, greedy = self.config.eval, Sampling(1, self.config.rollout.max_new_tokens, top_k=1)
        best, drawn = list[Completion](), list[list[Completion]]()  # not groups, which would keep every image
        with closing(Feed(problems, None, self.threads, Cursor())) as feed:
            rows = min(len(problems), settings.rows or len(problems))
            at_once = _EVALUATED_AT_ONCE if self.threads else _EVALUATED_AT_ONCE_ON_CPU
            while chunk := list(feed.take(at_once, until=rows)):
                requests = [Request(problem, (self.config.seed, _EVALUATION, draw)) for draw, problem in chunk]
                best += _completions(_scored(self._sample(requests, greedy, step, feed)))
                if settings.samples:
                    groups = _scored(self._sample(requests, self._settings(settings.samples), step, feed))
                    drawn += [group.completions for group in groups]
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


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    start = perf_counter()
    yield
    seconds[name] += perf_counter() - start


def _scored(scoring: list[_Scoring]) -> list[Group]:
    for group, verdicts in scoring:
        for completion, verdict in zip(group.completions, verdicts.result(), strict=True):
            completion.reward, completion.scores, completion.error = verdict.score, verdict.extras, verdict.error
    return [group for group, _ in scoring]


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
