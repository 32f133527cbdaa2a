"""Play a problem's episodes by running the user's agent against the endpoint."""

import asyncio
import base64
import io
import json
import os
import secrets
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from PIL import Image

from tapetum.chat.messages import Message, has_media, text_of
from tapetum.chat.tools import with_call_ids
from tapetum.config.schema import Config
from tapetum.data.images import load_image
from tapetum.data.preprocessor import Preprocessor
from tapetum.data.prompts import PromptBuilder
from tapetum.data.references import MediaRef, open_cell
from tapetum.data.rows import Row
from tapetum.endpoint.context import Renderer
from tapetum.endpoint.episode import AgentEpisode
from tapetum.endpoint.group import SharedStart
from tapetum.endpoint.requests import url_key
from tapetum.endpoint.server import Endpoint
from tapetum.envs.agent import Agent
from tapetum.envs.pool import episode_pool, require_code
from tapetum.errors import UserError
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import SamplingParams
from tapetum.rollout.episode import with_found_paths
from tapetum.rollout.player import Player, environment_seed
from tapetum.rollout.sampler import Sampler
from tapetum.types import Episode, Group, Problem, Verdict
from tapetum.utils.event_loop import gather
from tapetum.utils.log import WarnOnce
from tapetum.utils.network import LOOPBACK
from tapetum.workers.pool import CallFailed, Worker


class Agents:
    """The endpoint, and the workers that run the agent. Its code is loaded in the background."""

    def __init__(self, config: Config) -> None:
        require_code("agent", config.agent)
        self.endpoint = Endpoint("policy")
        direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
        variables = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.endpoint.url)  # LangChain reads the last
        variables |= {"OPENAI_API_KEY": "no-episode", "NO_PROXY": direct, "no_proxy": direct}
        # OpenAI's Agents SDK would upload each episode to OpenAI.
        variables["OPENAI_AGENTS_DISABLE_TRACING"] = os.environ.get("OPENAI_AGENTS_DISABLE_TRACING", "1")
        self.pool = episode_pool("agent", partial(Agent, config.agent, self.endpoint.url), config, variables)
        self._names: set[str] | None = None

    async def load(self) -> None:
        """Waits until the code is loaded, and raises what went wrong."""
        await self.endpoint.start()
        self._names = await self.pool.call(None, Agent.names)

    def wants(self, argument: str) -> bool:
        return self._names is None or argument in self._names


class AgentPlayer(Player):
    def __init__(
        self, config: Config, sampler: Sampler, preprocess: Preprocessor, scorer: Scorer | None, agents: Agents
    ) -> None:
        super().__init__(config, sampler, preprocess, scorer)
        self.agents = agents
        self._admitting = asyncio.Lock()  # groups that each held a part of their workers could wait for ever
        self._warn = WarnOnce()

    async def play(self, problem: Problem, seed: tuple[int, ...], params: SamplingParams) -> Group:
        row, processed = problem.source
        renderer = Renderer(self.preprocess, row.variables)
        offered = {name: cell for name, cell in with_found_paths(row).items() if self.agents.wants(name)}
        if self.agents.wants("messages"):
            urls = await self.preprocess(_data_urls, row.media) if row.media else []
            renderer.know(dict(zip(map(url_key, urls), processed, strict=True)), several=len(urls) > 1)
            offered["messages"] = _in_openai_form(row, urls)
        async with AsyncExitStack() as workers:
            async with self._admitting:
                held = await gather(workers.enter_async_context(self.agents.pool.worker()) for _ in range(params.n))
            shared = SharedStart(self.sampler, renderer, problem, seed, params)
            lives = [AgentEpisode(shared, number, self.config.rollout) for number in range(params.n)]
            episodes = await gather(
                self._played(live, worker, offered) for live, worker in zip(lives, held, strict=True)
            )
        return Group(next((live.problem for live in lives if live.problem), problem), episodes)

    async def score(self, group: Group, step: int) -> Group:
        """Where the agent's own reward counts, one that was cut off has none. A 0 would beat negative rewards."""
        group = await super().score(group, step)
        transcripts = [episode.transcript for episode in group.episodes if episode.transcript is not None]
        if self._has_a_reward(group.problem) and all(one.reward is None for one in transcripts):
            return group
        pairs = zip(transcripts, group.verdicts, strict=True)
        return replace(
            group,
            verdicts=[Verdict(cut_off=True) if one.cut_off and not given.error else given for one, given in pairs],
        )

    async def _played(self, live: AgentEpisode, worker: Worker[Agent], offered: dict[str, Any]) -> Episode:
        transcript, shared = live.transcript, live.shared
        key = secrets.token_hex(16)
        error = None
        try:
            with self.agents.endpoint.answering(key, live.respond):
                playing = worker.call(None, Agent.play, key, offered, environment_seed(shared.seed))
                transcript.reward = await self._within_timeout(asyncio.ensure_future(playing), live, worker)
        except CallFailed as failure:
            error = str(failure)
        shared.no_longer_awaits(live.number)
        if (episode := await live.finish()) is None:
            transcript.failure = Verdict(error=f"agent: {error or 'it never called the endpoint'}", excused=True)
            episode = await self._stand_in(live)
        elif live.at_a_limit:  # most agents do not catch the refusal that this brings
            transcript.cut_off = transcript.reward is None
        elif error is not None:
            transcript.failure = Verdict(error=f"agent: {error}")
        elif transcript.reward is None and not self._has_a_reward(shared.problem):
            transcript.failure = Verdict(error="agent: it returned None, and no reward is set", excused=True)
        if transcript.failure:
            self._warn.about_error(f"An episode failed. {transcript.failure.error}")
        return episode

    def _has_a_reward(self, problem: Problem) -> bool:
        return self.scorer is None or self.scorer.scores(problem.task)

    async def _within_timeout(
        self, playing: asyncio.Future[float | None], live: AgentEpisode, worker: Worker[Agent]
    ) -> float | None:
        """The clock stands while the agent waits for a turn, and starts again with each that it gets."""
        timeout = self.config.rollout.env_timeout
        try:
            while not playing.done():
                if live.under_way:
                    await asyncio.wait([playing, *live.under_way], return_when=asyncio.FIRST_COMPLETED)
                elif (left := live.idle_since + timeout - perf_counter()) > 0:
                    await asyncio.wait([playing], timeout=left)
                else:
                    playing.cancel()
                    await asyncio.wait([playing])
                    await worker.end()
                    raise CallFailed(f"it neither called nor returned within rollout.env_timeout={timeout:g} s")
            return playing.result()
        finally:
            playing.cancel()

    async def _stand_in(self, live: AgentEpisode) -> Episode:
        """Every episode has a sampled token. This one's is not trained on."""
        shared = live.shared
        seed = (*shared.seed, 1 + live.number, 0)
        group = await super().play(shared.problem, seed, replace(shared.params, n=1, max_new_tokens=1))
        return replace(group.episodes[0], text="", transcript=live.transcript)


def _data_urls(builder: PromptBuilder, media: list[MediaRef]) -> list[str]:
    """A PNG or JPEG file goes as it is, and anything else as a PNG of what the model sees."""
    urls = []
    for item in media:
        if item.kind != "image":
            raise UserError("agent: a row has a video, which `messages` cannot hold. Have the agent send its frames.")
        data, kind = b"", None
        with suppress(ValueError, OSError), open_cell(item.cell, item.folders) as file:
            data = file.read()
            kind = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]).get_format_mimetype()
        if kind not in ("image/png", "image/jpeg"):
            image = load_image(item.cell, item.folders, builder.config.max_image_pixels, item.page)
            image.save(file := io.BytesIO(), "PNG", compress_level=1)
            data, kind = file.getvalue(), "image/png"
        urls.append(f"data:{kind};base64,{base64.b64encode(data).decode()}")
    return urls


def _in_openai_form(row: Row, urls: list[str]) -> list[Message]:
    images = iter([{"type": "image_url", "image_url": {"url": url}} for url in urls])
    messages = []
    for message in with_call_ids(row.messages):
        parts = [part if part["type"] == "text" else next(images) for part in message["content"]]
        sent = {**message, "content": parts if has_media(message) or len(parts) > 1 else text_of(message)}
        if calls := message.get("tool_calls"):
            functions = [{**call["function"], "arguments": json.dumps(call["function"]["arguments"])} for call in calls]
            sent["tool_calls"] = [{**call, "function": one} for call, one in zip(calls, functions, strict=True)]
        if sent["content"] or calls or message["role"] != "user":  # a row may have no prompt
            messages.append(sent)
    return messages
