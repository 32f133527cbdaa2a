"""Reinforcement learning and distillation: training on groups that the model samples."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable
from dataclasses import replace
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from tapetum.algorithm.advantages import custom_advantage, with_advantages, with_failures_punished
from tapetum.algorithm.objectives import PolicyGradient, ratio_note
from tapetum.algorithm.selection import counted, minibatches
from tapetum.config.load import require
from tapetum.config.schema import Config
from tapetum.data.order import Cursor
from tapetum.errors import UserError
from tapetum.evaluation.outcomes import named, outcomes, require_a_reward, reward_metrics
from tapetum.learn.objective import Objective
from tapetum.methods.base import Batch, BatchSource, Method, Supplies
from tapetum.methods.distillation import teacher_samples, with_teacher_logprobs
from tapetum.rollout.player import PROBE_STREAM, TRAINING_STREAM, sampling_params
from tapetum.types import Group, Problem, Sample, Window
from tapetum.utils.event_loop import gather

Result = TypeVar("Result")
_PROBE_TOKENS = 8


class Grpo(Method):
    learning_rates = 1e-6, 1e-5
    replies = 0

    @property
    def rows_per_step(self) -> int:
        return self.config.rollout.prompts

    def vet(self) -> None:
        config = self.config
        custom_advantage(config.algorithm)
        if not config.sets_problems:
            require(config, "data.train")
            if not config.teacher.path and not all(config.rewards("data.train").values()):
                require(config, "reward")

    def objective(self) -> Objective:
        return PolicyGradient(self.config)

    def source(self, supplies: Supplies) -> BatchSource:
        return RolloutSource(self.config, supplies)

    def note(self) -> str | None:
        return ratio_note(self.config.algorithm, self.config.rollout)


class _Rollouts(NamedTuple):
    drawn: list[Group]
    trained: list[Group]
    cursor: Cursor
    seconds: dict[str, float]
    for_teacher: list[dict[int, Sample]]


class RolloutSource(BatchSource):
    """With `rollout.max_staleness`, later steps' groups are sampled and scored while the learner updates."""

    def __init__(self, config: Config, supplies: Supplies) -> None:
        assert supplies.player is not None
        self.config = config
        self.supplies = supplies
        self.player = supplies.player
        self.prompts = supplies.prompts
        self.advantage = custom_advantage(config.algorithm)
        self.refills = 0 if config.teacher.path else config.algorithm.max_refills  # a tied group still has a teacher
        self._started: deque[asyncio.Future[_Rollouts]] = deque()
        self._drawing = asyncio.Lock()  # steps take their rows in order
        self._looking_ahead: asyncio.Future[None] | None = None
        self._probed: Problem | None = None
        self._sampled_until = 0.0

    def batch(self, step: int) -> Batch:
        engine = self.player.sampler.engine
        engine.tokens_per_pass()  # an evaluation's does not count
        (drawn, trained, cursor, seconds, for_teacher), probe = self.supplies.thread.run(self._next(step))
        lag = step - min(episode.version for group in drawn for episode in group.episodes)
        if lag > self.config.rollout.max_staleness:
            raise UserError(
                f"Step {step + 1} was sampled with the weights of step {step - lag}, beyond "
                f"rollout.max_staleness={self.config.rollout.max_staleness}. A weight sync was missed."
            )
        if for_teacher:
            trained = with_teacher_logprobs(trained, for_teacher, self.supplies.learner)
        metrics = self._figures(drawn)
        for rows in self.prompts.dataset.sets:
            own = [group for group in drawn if group.problem.task.set_name == rows.name]
            metrics |= named(rows.name, self._figures(own))
        metrics["staleness"] = step - min(episode.version for group in trained for episode in group.episodes)
        if (rate := engine.tokens_per_pass()) is not None:
            metrics["tokens_per_pass"] = rate
        return Batch(minibatches(trained, self.config), trained, drawn, cursor, metrics | seconds, probe)

    def _figures(self, groups: list[Group]) -> dict[str, Any]:
        figures = reward_metrics(outcomes(groups)) if groups else {"reward": None, "length": None}
        figures |= {"tied": fmean(group.tied for group in groups) if groups else None, "groups": len(groups)}
        config = self.config
        if config.teacher.path and not config.multi_turn and not any(config.rewards("data.train").values()):
            del figures["reward"], figures["tied"]  # a teacher alone gives no reward
        return figures

    async def _next(self, step: int) -> tuple[_Rollouts, Sample | None]:
        """Lets in the steps that may now start. That bounds the lag, so a slow group never has to be thrown away."""
        ahead = self.config.rollout.max_staleness
        probe = None if self._probed is None else asyncio.ensure_future(self._probe(self._probed, step))
        for later in range(step + len(self._started), max(step + 1, min(step + ahead + 1, self.config.steps))):
            self._started.append(asyncio.ensure_future(self._collect(later)))
        rollouts = await self._started.popleft()
        if ahead:
            problems = [group.problem for group in rollouts.drawn]
            self._probed = min(problems, key=lambda problem: (not problem.prompt.media, len(problem.prompt)))
        return rollouts, None if probe is None else await probe

    async def _probe(self, problem: Problem, step: int) -> Sample:
        """A lagging batch cannot show a fault of the sampler, so this does."""
        params = sampling_params(self.config, 1)
        params = replace(params, max_new_tokens=min(_PROBE_TOKENS, params.max_new_tokens))
        request = self.player.request(problem, (self.config.seed, PROBE_STREAM, step), params)
        turn = await self.player.sampler.generate(request)[0]
        return Sample.of(Window(problem.prompt, (turn.segment,), turn.routes))

    async def _collect(self, step: int) -> _Rollouts:
        """With `algorithm.max_refills`, groups that teach nothing are replaced by new ones, that many times at most."""
        wanted = self.config.rollout.prompts
        seconds: dict[str, float] = defaultdict(float)
        drawn: list[Group] = []
        useful: list[Group] = []
        async with self._drawing:
            rows = await _timed(seconds, "data_seconds", self.prompts.take(wanted))
            # The rewards decide how many rows it takes.
            for left in range(self.refills, -1, -1) if self.refills else ():
                drawn += await self._sample(rows, step, seconds)
                useful = [group for group in drawn if not group.tied and counted(group, self.config)]
                if len(useful) >= wanted or not left:
                    break
                rows = await _timed(seconds, "data_seconds", self.prompts.take(wanted))
            cursor = self.prompts.cursor
        drawn = drawn or await self._sample(rows, step, seconds)
        trained = (useful or drawn)[:wanted]
        for_teacher = []
        if (shown := self.supplies.teacher_rows) is not None:
            rendering = gather(teacher_samples(shown, group, counted(group, self.config)) for group in trained)
            for_teacher = await _timed(seconds, "data_seconds", rendering)
        return _Rollouts(drawn, trained, cursor, dict(seconds), for_teacher)

    async def _sample(self, rows: list[tuple[int, Problem]], step: int, seconds: dict[str, float]) -> list[Group]:
        """Each group is scored while the others are still being sampled."""
        config = self.config
        params = sampling_params(config, config.rollout.group)
        started = ended = perf_counter()

        async def scored(draw: int, problem: Problem) -> Group:
            nonlocal ended
            group = await self.player.play(problem, (config.seed, TRAINING_STREAM, draw), params)
            ended = perf_counter()
            return await self.player.score(group, step)

        self.player.sampler.decoding.clear()
        self._looking_ahead = asyncio.ensure_future(self._look_ahead())
        groups = await gather(scored(*row) for row in rows)
        # Time that several steps share counts for the earliest.
        seconds["sample_seconds"] += max(0.0, ended - max(started, self._sampled_until))
        seconds["reward_seconds"] += perf_counter() - ended
        self._sampled_until = max(self._sampled_until, ended)
        require_a_reward(outcomes(groups))
        punished = map(with_failures_punished, groups)
        return [with_advantages(group, config.algorithm, config.longest_episode, self.advantage) for group in punished]

    async def _look_ahead(self) -> None:
        """The next rows are built while the device decodes, and their images encoded while the rewards come in."""
        sampler = self.player.sampler
        await sampler.decoding.wait()
        self.prompts.prefetch(self.config.rollout.prompts)
        if not self.config.rollout.max_staleness and not self.config.multi_turn:
            sampler.upcoming = self.prompts.prefetched


async def _timed(seconds: dict[str, float], name: str, work: Awaitable[Result]) -> Result:
    start = perf_counter()
    result = await work
    seconds[name] += perf_counter() - start
    return result
