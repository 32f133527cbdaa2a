"""Answers for `tapetum serve`, where each request stands alone and says how it is sampled."""

import asyncio
import secrets
from dataclasses import replace

from tapetum.chat.messages import text_part
from tapetum.config.schema import Config
from tapetum.data.preprocessor import Preprocessor
from tapetum.endpoint.context import Renderer
from tapetum.endpoint.drafts import Draft
from tapetum.endpoint.requests import Chat, NoRoom, Parameters
from tapetum.rollout.engine import Request, SamplingParams, SequenceId, Turn
from tapetum.rollout.sampler import Sampler

_COLDEST = 1e-3  # below this temperature, or this top_p, a draw is greedy


class ServedModel:
    """A prompt and its reply may take `room` tokens."""

    def __init__(self, config: Config, sampler: Sampler, preprocess: Preprocessor, room: int) -> None:
        self.config = config
        self.sampler = sampler
        self.preprocess = preprocess
        self.builder = preprocess.builder
        self.room = room
        self.failure: BaseException | None = None  # of the engine, which then samples no more

    async def respond(self, chat: Chat) -> list[Draft]:
        if (system := self.config.data.system_prompt) is not None and chat.messages[0]["role"] != "system":
            chat = replace(chat, messages=[{"role": "system", "content": [text_part(system)]}, *chat.messages])
        renderer = Renderer(self.preprocess)
        text = renderer.whole_text(chat)
        prompt = self.builder.joined([await renderer.with_images(text, chat.messages, self.room)])
        if len(prompt) >= self.room:
            raise NoRoom(f"The messages take {len(prompt)} tokens, and with the reply there is room for {self.room}")
        limit = min(chat.limit(self.config.rollout.max_new_tokens), self.room - len(prompt))
        params = self._sampling(chat.parameters, limit)
        seed = secrets.randbits(64) if chat.parameters.seed is None else chat.parameters.seed % 2**64
        # As an episode's, its sequences are decoded a few steps at a time, so that others can join and streams flow.
        request = Request(prompt, (seed,), params, multi_turn=True)
        opened = self.builder.template.ends_in_a_thought(text)
        drafts = []
        for number, turn in enumerate(self.sampler.generate(request)):
            turn.add_done_callback(self._ended)
            sequence = SequenceId(request.id, number)
            drafts.append(Draft(self.sampler, sequence, turn, self.builder, chat, params.stop, len(prompt), opened))
        return drafts

    def _sampling(self, asked: Parameters, limit: int) -> SamplingParams:
        """Greedy, as an evaluation is, unless the request speaks of sampling."""
        stop = (*self.config.rollout.stop, *asked.stop)
        unasked = asked.temperature is None and asked.top_p is None and asked.top_k is None and asked.n == 1
        temperature = 1.0 if asked.temperature is None else asked.temperature
        top_p = 1.0 if asked.top_p is None else asked.top_p
        if unasked or min(temperature, top_p) < _COLDEST:
            return SamplingParams(asked.n, limit, top_k=1, stop=stop)
        top_k = asked.top_k if 0 < (asked.top_k or 0) < self.builder.spec.vocab else None
        return SamplingParams(asked.n, limit, temperature, top_k, top_p, stop)

    def _ended(self, turn: asyncio.Future[Turn]) -> None:
        if turn.cancelled():
            return
        if turn.exception() is None:
            self.sampler.release(turn.result().sequence)
        self.failure = self.failure or turn.exception()
