"""Go through the held-out sets, for the rewards of the model's own answers or for the loss of the rows' replies."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from tapetum.config.base import describe
from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.errors import Diverged, UserError
from tapetum.evaluation.outcomes import Outcome, named, outcomes, require_a_reward, reward_metrics
from tapetum.rollout.engine import SamplingParams
from tapetum.rollout.player import EVALUATION_STREAM, Player, greedy, sampling_params
from tapetum.types import Group, Problem
from tapetum.utils.event_loop import EventLoopThread, gather
from tapetum.utils.intervals import mean_interval
from tapetum.utils.secrets import masked

Chunk = list[tuple[int, Problem]]  # each with its number in the dataset
Sums = dict[str, tuple[float, float]]  # for each metric, a sum and what it is divided by
Advance = Callable[[int], None]  # is told how many more rows are done


def _unshown(rows: int) -> None:
    return


class HeldOut:
    """The rows that are evaluated on. They are built some at a time, so that memory does not grow with them."""

    def __init__(self, dataset: PromptDataset, config: Config, thread: EventLoopThread) -> None:
        self.dataset = dataset
        self.config = config
        self.thread = thread
        self.sizes = [min(size, config.eval.rows or size) for size in dataset.sizes]

    @property
    def digest(self) -> str:
        """Evaluations can be compared where this is the same: on the same rows, and by the same rewards."""
        terms = [term.model_dump(fallback=describe) for term in chain(*self.config.rewards("data.eval").values())]
        rewards = [{**term, "function": Path(term["function"]).name} for term in terms]  # its file may move
        return hashlib.sha256(repr((self.dataset.digest(sizes=self.sizes), masked(rewards))).encode()).hexdigest()[:12]

    def _chunks(self, number: int, advance: Advance) -> Iterator[Chunk]:
        start = self.dataset.starts[number]
        loader = PromptLoader(self.dataset, None, Cursor(drawn=start))
        usable = False
        counted = start
        at_once = 256 if self.dataset.preprocess.workers else 16
        while chunk := self.thread.run(loader.take(at_once, until=start + self.sizes[number])):
            usable = True
            yield chunk
            advance(loader.cursor.drawn - counted)
            counted = loader.cursor.drawn
        if not usable:
            raise UserError(f"{self.dataset.sets[number].label} has no usable row")

    def _by_set(self, figures: Callable[[slice], dict[str, Any]]) -> dict[str, Any]:
        """`figures` takes a range of the sets."""

        def with_skipped(sets: slice) -> dict[str, Any]:
            line = figures(sets)
            return {**line, "skipped_rows": sum(self.sizes[sets]) - line["rows"]}

        line = with_skipped(slice(None))
        for number, rows in enumerate(self.dataset.sets):
            line |= named(rows.name, with_skipped(slice(number, number + 1)))
        return line

    def losses(
        self, step: int, measure: Callable[[list[Problem]], Sums], advance: Advance = _unshown
    ) -> dict[str, Any]:
        """The metrics that a method measures on the rows' own replies."""
        by_set = []
        for number in range(len(self.sizes)):
            measured = [
                (len(chunk), measure([problem for _, problem in chunk])) for chunk in self._chunks(number, advance)
            ]
            by_set.append(measured)

        def figures(sets: slice) -> dict[str, Any]:
            rows, sums = zip(*chain(*by_set[sets]), strict=True)
            means = {name: sum(one[name][0] for one in sums) / sum(one[name][1] for one in sums) for name in sums[0]}
            return {**means, "rows": sum(rows)}

        if not math.isfinite((line := self._by_set(figures))["loss"]):
            raise Diverged(step)
        return line

    def rewards(
        self, step: int, player: Player, keep: Callable[[Group], None], lowest: float = 0.0, advance: Advance = _unshown
    ) -> dict[str, Any]:
        """Greedy, and with `eval.samples` also sampled. `keep` takes each row's completions, the greedy one first.

        A failure counts as the lowest reward that has been seen, which is `lowest` so far.
        """
        settings = self.config.eval
        firsts: list[list[Outcome]] = [[] for _ in self.sizes]
        passed: list[list[int]] = [[] for _ in self.sizes]
        for number in range(len(self.sizes)):
            for chunk in self._chunks(number, advance):
                for group in self.thread.run(self._play(player, chunk, step)):
                    keep(group)
                    firsts[number].append(outcomes([group])[0])
                    scores = [verdict.score for verdict in group.verdicts[1:] if verdict.score is not None]
                    passed[number].append(sum(score >= settings.pass_reward for score in scores))
            require_a_reward(firsts[number])
        lowest = min([lowest, *(one.verdict.score for one in chain(*firsts) if one.verdict.score is not None)])

        def figures(sets: slice) -> dict[str, Any]:
            results = list(chain(*firsts[sets]))
            passes = pass_at_k(list(chain(*passed[sets])), settings.samples) if settings.samples else {}
            scores = [lowest if one.verdict.score is None else one.verdict.score for one in results]
            interval = dict(zip(("reward_low", "reward_high"), mean_interval(scores) or (None, None), strict=True))
            return {**reward_metrics(results, lowest), **interval, "rows": len(results), **passes}

        return {**self._by_set(figures), "lowest_reward": lowest}

    async def _play(self, player: Player, chunk: Chunk, step: int) -> list[Group]:
        async def scored(draw: int, problem: Problem, params: SamplingParams) -> Group:
            group = await player.play(problem, (self.config.seed, EVALUATION_STREAM, draw), params)
            return _without_pixels(await player.score(group, step))

        params = replace(sampling_params(self.config, self.config.eval.samples), exact=True)
        groups = await gather(scored(*row, greedy(params)) for row in chunk)
        if not params.n:
            return groups
        sampled = await gather(scored(*row, params) for row in chunk)
        return [
            Group(first.problem, [*first.episodes, *more.episodes], [*first.verdicts, *more.verdicts])
            for first, more in zip(groups, sampled, strict=True)
        ]


def _without_pixels(group: Group) -> Group:
    """An episode that has ended keeps its thumbnails, while the others of its chunk are played."""
    episodes = []
    for episode in group.episodes:
        segments = tuple(replace(segment, media=(), unprocessed=None) for segment in episode.segments)
        transcript = episode.transcript and replace(episode.transcript, snapshot=None, shown=[], opening_images=())
        episodes.append(replace(episode, segments=segments, windows=(), transcript=transcript))
    return replace(group, episodes=episodes)


def pass_at_k(passed: Sequence[int], samples: int) -> dict[str, float]:
    """The unbiased estimate from each row's number of passes, for the powers of two and for all samples."""
    figures = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        figures[f"pass@{k}"] = fmean(1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passed)
    return figures
