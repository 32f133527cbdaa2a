"""Sample a problem's group of episodes, and have it scored."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np

from tapetum.config.schema import Config
from tapetum.data.preprocessor import Preprocessor
from tapetum.data.prompts import Rendered
from tapetum.envs.observations import Part
from tapetum.envs.pool import Environments
from tapetum.interop.cells import without
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.rollout.episode import LiveEpisode
from tapetum.rollout.rendering import Opening, Shown, open_episode, render_images
from tapetum.rollout.sampler import Sampler
from tapetum.types import Answer, Episode, Group, Problem, Window
from tapetum.utils.event_loop import gather
from tapetum.utils.log import WarnOnce
from tapetum.workers.pool import TRIES

# In a request's seed, to keep their random numbers apart.
TRAINING_STREAM = 0
EVALUATION_STREAM = 1
PROBE_STREAM = 2


def sampling_params(config: Config, n: int) -> SamplingParams:
    rollout = config.rollout
    limit = min(rollout.max_new_tokens, config.longest_episode)
    return SamplingParams(n, limit, rollout.temperature, rollout.top_k, rollout.top_p, tuple(rollout.stop))


def greedy(params: SamplingParams) -> SamplingParams:
    """As a model is evaluated and used."""
    return replace(params, n=1, temperature=1.0, top_k=1, top_p=1.0, exact=True)


def environment_seed(seed: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1)


class Player:
    """Plays episodes of one turn."""

    def __init__(self, config: Config, sampler: Sampler, preprocess: Preprocessor, scorer: Scorer | None) -> None:
        self.config = config
        self.sampler = sampler
        self.preprocess = preprocess
        self.builder = preprocess.builder
        self.scorer = scorer

    def request(self, problem: Problem, seed: tuple[int, ...], params: SamplingParams) -> Request:
        """A completion ends where the model's context does."""
        limit = min(params.max_new_tokens, self.builder.spec.context - len(problem.prompt))
        return Request(problem.prompt, seed, replace(params, max_new_tokens=limit))

    async def play(self, problem: Problem, seed: tuple[int, ...], params: SamplingParams) -> Group:
        turns = await asyncio.gather(*self.sampler.generate(self.request(problem, seed, params)))
        texts = self.builder.pretrained.decode([turn.segment.ids.tolist() for turn in turns])
        episodes = []
        for turn, text in zip(turns, texts, strict=True):
            window = Window(problem.prompt, (turn.segment,), turn.routes)
            episodes.append(
                Episode(window.segments, (window,), self.builder.template.response_prefix + text, turn.truncated)
            )
        return Group(problem, episodes)

    async def score(self, group: Group, step: int) -> Group:
        """An episode whose environment failed is not shown to the rewards."""
        assert self.scorer is not None
        failures = [episode.transcript and episode.transcript.failure for episode in group.episodes]
        played = [episode for episode, failure in zip(group.episodes, failures, strict=True) if not failure]
        opened = group.problem.in_thought
        answers = [Answer(one.text, one.sampled.ids.tolist(), one.transcript, opened) for one in played]
        verdicts = iter(await self.scorer.score(group.problem.task, answers, step))
        return replace(group, verdicts=[failure or next(verdicts) for failure in failures])


class EnvironmentPlayer(Player):
    """Plays episodes of several turns. Each goes on as soon as its own observation comes."""

    def __init__(
        self,
        config: Config,
        sampler: Sampler,
        preprocess: Preprocessor,
        scorer: Scorer | None,
        environments: Environments,
    ) -> None:
        super().__init__(config, sampler, preprocess, scorer)
        self.environments = environments
        self._admitting = asyncio.Lock()  # groups that each held a part of their workers could wait for ever
        self._warn = WarnOnce()

    async def play(self, problem: Problem, seed: tuple[int, ...], params: SamplingParams) -> Group:
        """Where an environment is lost with its machine, the group is played again from the same seeds."""
        for _ in range(TRIES):
            group, lives = await self._play_once(problem, seed, params)
            if not any(live.lost for live in lives):
                break
        for live in lives:
            if live.transcript.failure:
                self._warn.about_error(f"An episode failed. {live.transcript.failure.error}")
            if not self.config.teacher.path:
                live.transcript.shown.clear()
        return group

    async def _play_once(
        self, problem: Problem, seed: tuple[int, ...], params: SamplingParams
    ) -> tuple[Group, list[LiveEpisode]]:
        async with AsyncExitStack() as workers:
            with self.sampler.expecting():
                async with self._admitting:
                    held = await gather(
                        workers.enter_async_context(self.environments.pool.worker()) for _ in range(params.n)
                    )
                snapshot = self.scorer is not None and self.scorer.wants_environments
                lives = [LiveEpisode(worker, self.preprocess, self.config.rollout, snapshot) for worker in held]
                openings = await open_group(lives, problem, seed, self.environments)
                requests = self._requests(lives, openings, seed, params)
                first_turns = [turn for request in requests for turn in self.sampler.generate(request)]
            whole = replace(requests[0], seed=seed)

            async def played(number: int) -> Episode:
                return await lives[number].play(self.sampler, whole, number, await first_turns[number])

            episodes = await gather(map(played, range(params.n)))
        return Group(openings[0].problem, episodes), lives

    def _requests(
        self, lives: list[LiveEpisode], openings: list[Opening], seed: tuple[int, ...], params: SamplingParams
    ) -> list[Request]:
        """One for the group, if its episodes all start alike. One that has failed already draws a single token."""
        requests = [self.request(opening.problem, seed, params) for opening in openings]
        limits = [1 if live.transcript.failure else requests[n].max_tokens[n] for n, live in enumerate(lives)]
        if all(opening is openings[0] for opening in openings) and not lives[0].transcript.failure:
            return [replace(requests[0], limits=limits, multi_turn=True)]
        return [
            replace(request, seed=(*seed, 1 + number, 0), limits=[limit], multi_turn=True)
            for number, (request, limit) in enumerate(zip(requests, limits, strict=True))
        ]


async def open_group(
    lives: Sequence[LiveEpisode], problem: Problem, seed: tuple[int, ...], environments: Environments
) -> list[Opening]:
    """Resets the episodes and renders their prompts. Those that start alike share one."""
    tools = environments.tool_schemas
    shown_tools = [without(schema, "mcp") for schema in tools]
    own_seed = environment_seed(seed)
    openings: list[Opening] = []
    first: list[Part] | None = None
    for live, parts in zip(lives, await gather(live.reset(problem, own_seed, tools) for live in lives), strict=True):
        opening = openings[0] if parts == first and live.transcript.failure is None else None
        with live.failing_alone(excused=True):
            if opening is None and live.transcript.failure is None:
                images = await live.preprocess(render_images, parts) if any("image" in part for part in parts) else []
                opening = open_episode(live.builder, problem, parts, images, shown_tools)
                first = first if openings else parts
        openings.append(opening or Opening(problem, Rendered([problem.text], []), Shown([], []), "", ()))
        live.open(openings[-1])
    return openings
