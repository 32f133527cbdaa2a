"""One episode of several turns, from its environment's `reset` to its end."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any

from tapetum.chat.messages import text_of
from tapetum.config.schema import RolloutConfig
from tapetum.data.history import History
from tapetum.data.preprocessor import Preprocessor
from tapetum.data.references import stored_form
from tapetum.data.rows import Row
from tapetum.envs.observations import Part
from tapetum.envs.session import Reply, Session
from tapetum.envs.tools import PromptImage
from tapetum.errors import RowError
from tapetum.rollout.engine import Request, Turn
from tapetum.rollout.rendering import Opening, as_template_takes, render_observation
from tapetum.rollout.sampler import Sampler
from tapetum.types import Episode, Problem, Segment, Transcript, Verdict
from tapetum.workers.pool import CallFailed, CallTimedOut, Worker, WorkerLost


class LiveEpisode:
    """An episode while it is played. With `snapshot`, it keeps a copy of its environment for the rewards."""

    def __init__(
        self, worker: Worker[Session], preprocess: Preprocessor, limits: RolloutConfig, snapshot: bool
    ) -> None:
        self.worker = worker
        self.preprocess = preprocess
        self.builder = preprocess.builder
        self.limits = limits
        self.snapshot = snapshot
        self.transcript = Transcript()
        self.truncated = False
        self.lost = False  # with the machine that its environment was on

    async def reset(self, problem: Problem, seed: int, tools: list[dict[str, Any]]) -> list[Part]:
        row, processed = problem.source
        pairs = zip(row.media, processed, strict=True)
        images = [PromptImage(reference, item.seen_size) for reference, item in pairs if reference.kind == "image"]
        with self.failing_alone(excused=True):
            return await self._call(Session.reset, with_found_paths(row), seed, images, tools)
        return []

    def open(self, opening: Opening) -> None:
        self.history = History(self.builder, [opening.rendered], opening.problem.prompt)
        self.transcript.opening = opening.added_text
        self.transcript.opening_images = opening.added_images
        self.transcript.shown = [opening.added]
        self._thinking = self.builder.template.ends_in_a_thought(opening.problem.text)

    async def play(self, sampler: Sampler, request: Request, number: int, turn: Turn) -> Episode:
        """Goes on from the first turn of a request. `number` is the episode's within its group."""
        while following := await self.respond(turn):
            observation, limit = following
            if observation is self.history.segments[-1]:
                turn = await sampler.extend(turn.sequence, observation, limit)
            else:  # the context has been rewritten, so it is a new request
                sampler.release(turn.sequence)
                seed = (*request.seed, 1 + number, len(self.history.segments))
                turn = await sampler.generate(Request(observation, seed, request.params, [limit], multi_turn=True))[0]
        sampler.release(turn.sequence)
        return self.episode

    @property
    def episode(self) -> Episode:
        text = "\n".join(turn["text"] for turn in self.transcript.turns if turn["role"] == "assistant")
        return Episode(tuple(self.history.segments), tuple(self.history.windows), text, self.truncated, self.transcript)

    async def respond(self, turn: Turn) -> tuple[Segment, int] | None:
        """Takes a turn to the environment. Gives what the model reads next and its next limit, unless that is all."""
        pretrained = self.builder.pretrained
        prefix = self.builder.template.response_prefix
        ids = turn.segment.ids.tolist()
        self.history.add_turn(turn.segment, turn.routes)
        said: dict[str, Any] = {
            "role": "assistant",
            "text": prefix + pretrained.decode([ids])[0],
            "images": [],
            "reward": None,
        }
        self.transcript.turns.append(said)
        with self.failing_alone(excused=False):
            if self.transcript.failure is None:
                spoken = pretrained.detokenize(ids[:-1] if ids[-1] in pretrained.stops else ids)
                reply: Reply = await self._call(Session.step, prefix + spoken, self._thinking)
                self._note(reply)
                if not reply.done and (following := await self._observe(reply, ids[-1])):
                    return following
                self.truncated = turn.truncated or reply.truncated or not reply.done
                await self.finish()
                return None
        if self.worker.alive:
            with suppress(CallFailed):
                await self._call(Session.close)
        return None

    async def finish(self) -> None:
        reward, self.transcript.snapshot = await self._call(Session.finish, self.snapshot)
        self._add_reward(reward)

    def _note(self, reply: Reply) -> None:
        self.transcript.messages.append(reply.said)
        self.transcript.answers.append(reply.answer)
        self.transcript.turns[-1]["reward"] = reply.reward
        self.transcript.calls += reply.calls
        self.transcript.call_errors += reply.call_errors
        self._add_reward(reply.reward)

    def _add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.transcript.reward = (self.transcript.reward or 0.0) + reward

    async def _observe(self, reply: Reply, last_token: int) -> tuple[Segment, int] | None:
        """None where a limit ends the episode. An observation is shown whole or not at all."""
        history = self.history
        if sum(segment.is_sampled for segment in history.segments) >= self.limits.max_turns:
            return None
        context = self.builder.spec.context
        room = (self.limits.max_episode_tokens or math.inf) - sum(map(len, history.segments))
        shown = as_template_takes(self.builder, reply.messages)._replace(variables=self.transcript.shown[0].variables)
        if shown.media:
            found = await self.preprocess(render_observation, shown, last_token, min(room, context))
        else:  # text alone is quicker to tokenize than to send
            found = render_observation(self.builder, shown, last_token, min(room, context))
        if found is None:
            return None
        rendered, observation = found
        rewritten = history.rewritten(rendered)
        seen = len(history) + len(observation) if rewritten is None else len(rewritten)
        if (limit := int(min(self.limits.max_new_tokens, room - len(observation), context - seen))) < 1:
            return None
        history.add_observation(rendered, observation, rewritten)
        self._thinking = self.builder.template.ends_in_a_thought(rendered.texts[-1])
        self.transcript.shown.append(shown)
        thumbnails = (item.thumbnail for item in rendered.processed)
        for original, message in zip(reply.messages, shown.messages, strict=True):
            images = [next(thumbnails) for part in message["content"] if part["type"] == "image"]
            text = text_of(message)
            self.transcript.turns.append({"role": message["role"], "text": text, "images": images, "reward": None})
            self.transcript.messages.append({**original, "content": message["content"] if images else text})
        return observation if rewritten is None else rewritten, limit

    async def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        start = perf_counter()
        timeout = self.limits.env_timeout
        try:
            return await self.worker.call(timeout, method, *arguments)
        except CallTimedOut:
            raise CallFailed(f"{method.__name__} gave no result within rollout.env_timeout={timeout:g} s") from None
        finally:
            self.transcript.waited += perf_counter() - start

    @contextmanager
    def failing_alone(self, excused: bool) -> Iterator[None]:
        try:
            yield
        except (CallFailed, RowError) as error:
            self.lost |= isinstance(error, WorkerLost)
            failure = Verdict(error=f"environment: {error}", excused=excused or self.lost)
            self.transcript.failure = self.transcript.failure or failure


def with_found_paths(row: Row) -> dict[str, Any]:
    """So that an environment can open the row's images from any folder."""
    paths = {item.cell: path for item in row.media if isinstance(item.cell, str) and (path := stored_form(item))}

    def found(cell: Any) -> Any:
        return (
            list(map(found, cell))
            if isinstance(cell, list)
            else paths.get(cell, cell)
            if isinstance(cell, str)
            else cell
        )

    return {
        name: found(cell) if str(name).lower() in ("image", "images") else cell
        for name, cell in row.task.columns.items()
    }
