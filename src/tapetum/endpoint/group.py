"""What the episodes of a group share, although each of their agents calls for itself."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from tapetum.data.prompts import Rendered
from tapetum.endpoint.context import Renderer, pictures_of
from tapetum.endpoint.requests import Chat
from tapetum.rollout.engine import Request, SamplingParams, SequenceId, Turn
from tapetum.rollout.sampler import Sampler
from tapetum.types import Problem, Segment

Started = tuple[SequenceId, asyncio.Future[Turn]]
_PATIENCE_SECONDS = (
    1.0  # with the others' first requests. One that comes later is prefilled again, but trained with them
)


class _First(NamedTuple):
    number: int
    limit: int
    started: asyncio.Future[Started]


class SharedStart:
    """Equal prompts are one object, and the first turns after one are one request."""

    def __init__(
        self, sampler: Sampler, renderer: Renderer, problem: Problem, seed: tuple[int, ...], params: SamplingParams
    ) -> None:
        self.sampler = sampler
        self.renderer = renderer
        self.problem = problem
        self.seed = seed
        self.params = params
        self._prompts: dict[tuple[str, ...], Segment] = {}
        self._absent = set(range(params.n))
        self._waiting: dict[tuple[Segment, tuple[str, ...]], list[_First]] = {}
        self._expected = ExitStack()
        self._expected.enter_context(sampler.expecting())

    async def prompt(self, chat: Chat) -> tuple[str, Rendered, Segment]:
        builder = self.renderer.builder
        text = self.renderer.whole_text(chat)
        rendered = await self.renderer.with_images(text, chat.messages, builder.spec.context)
        key = text, *(picture.key for picture in pictures_of(chat.messages))
        if key not in self._prompts:
            prompt = builder.joined([rendered])
            self._prompts[key] = self.problem.prompt if prompt.content == self.problem.prompt.content else prompt
        return text, rendered, self._prompts[key]

    def first_turn(self, number: int, prompt: Segment, stop: tuple[str, ...], limit: int) -> asyncio.Future[Started]:
        loop = asyncio.get_running_loop()
        started: asyncio.Future[Started] = loop.create_future()
        if not self._waiting:
            loop.call_later(_PATIENCE_SECONDS, self._submit)
        self._waiting.setdefault((prompt, stop), []).append(_First(number, limit, started))
        self.no_longer_awaits(number)
        return started

    def no_longer_awaits(self, number: int) -> None:
        self._absent.discard(number)
        if not self._absent:
            self._submit()

    def _submit(self) -> None:
        while self._waiting:
            (prompt, stop), firsts = self._waiting.popitem()
            firsts.sort(key=lambda first: first.number)
            limits = [first.limit for first in firsts]
            seeds = [(*self.seed, first.number) for first in firsts]
            request = Request(prompt, seeds[0], replace(self.params, stop=stop), limits, True, seeds)
            for place, (first, turn) in enumerate(zip(firsts, self.sampler.generate(request), strict=True)):
                if not first.started.cancelled():
                    first.started.set_result((SequenceId(request.id, place), turn))
        self._expected.close()
