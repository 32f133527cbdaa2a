"""One episode while it is played: its environment, its tokens so far, and what the engine has to do next."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from tapetum.data.chat import text_part
from tapetum.data.messages import text_of
from tapetum.data.processing import Processed
from tapetum.data.prompts import CHARACTERS_PER_TOKEN, PromptBuilder, Rendered
from tapetum.data.references import MediaRef, stored_form
from tapetum.envs.observations import Part
from tapetum.envs.pool import EnvironmentPool, EnvironmentProcess, EpisodeFailed
from tapetum.envs.session import Reply
from tapetum.envs.tools import PromptImage
from tapetum.errors import RowError
from tapetum.rollout.engine import Turn
from tapetum.types import Episode, Problem, Segment, Transcript, Window


class Extend(NamedTuple):
    observation: Segment
    limit: int


class Restart(NamedTuple):
    """The context has been rewritten, so the episode goes on as a new request."""

    problem: Problem
    limit: int


class Opening(NamedTuple):
    """A prompt before any model's template and processor."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    media: list[MediaRef]


class Observation(NamedTuple):
    messages: list[dict[str, Any]]
    media: list[MediaRef]


class LiveEpisode:
    """Its methods wait for the environment, so they run in threads, one at a time. History is never templated again."""

    def __init__(
        self,
        problem: Problem,
        seed: int,
        pool: EnvironmentPool,
        builder: PromptBuilder,
        snapshot: bool,
        run_preparation: Callable[..., Any] = operator.call,
    ) -> None:
        self.problem = problem
        self.seed = seed
        self.pool = pool
        self.builder = builder
        self.snapshot = snapshot
        self.run_preparation = run_preparation
        self.limits = builder.config.rollout
        self.transcript = Transcript()
        self.episode = Episode([], transcript=self.transcript)
        self.window = Window(None, Episode([]))
        self._process: EnvironmentProcess | None = None
        self._context: list[Rendered | Segment] = []  # the prompt, and then turns and observations
        self._dropped = 0  # images
        self._thinking = False
        self._reset_parts: list[Part] = []

    def reset(self) -> None:
        row, processed = self.problem.source
        pairs = zip(row.media, processed, strict=True)
        images = [PromptImage(reference, item.seen_size) for reference, item in pairs if reference.kind == "image"]
        with self._failing_alone():
            self._process = self.pool.acquire()
            self._reset_parts = self._call("reset", _with_found_paths(row), self.seed, images, self.pool.tool_schemas())

    def starts_like(self, other: "LiveEpisode") -> bool:
        return self._reset_parts == other._reset_parts and self.episode.error is None and other.episode.error is None

    def open(self, like: "LiveEpisode | None" = None) -> None:
        """Render the prompt, with the tools and with what `reset` gave, unless `like` has done the same."""
        if like is not None and like.episode.error is None:
            self.problem = like.problem
            self._context = like._context[:1]
            self._dropped = like._dropped
            self._thinking = like._thinking
            self.transcript.shown = like.transcript.shown[:1]
            self.transcript.opening = like.transcript.opening
            self.transcript.opening_images = like.transcript.opening_images
        elif self.episode.error is None:
            with self._failing_alone():
                self.run_preparation(self._render_prompt)

    def _render_prompt(self) -> None:
        row, processed = self.problem.source
        (added,), media = self._as_template_takes([{"role": "user", "content": self._reset_parts}])
        *earlier, last = row.messages
        if last["role"] == "user":
            messages = [*earlier, {**last, "content": last["content"] + added["content"]}]
        else:
            messages = [*row.messages, added] if added["content"] else row.messages
        text = self.builder.template.render(messages, self.pool.tool_schemas() or row.tools)
        self._keep_for_teacher(Opening(messages, self.pool.tool_schemas() or row.tools, [*row.media, *media]))
        self._context = [rendered := self.builder.with_media(text, [*processed, *media], math.inf)]
        self._dropped = self._images_to_drop()
        prompt = self.builder.tokenize(rendered, self._dropped)
        if len(prompt) > self.builder.limit:
            raise RowError(f"with its tools and its first observation, the prompt is over {self.builder.limit_name}")
        self.transcript.opening = text_of(added)
        self.transcript.opening_images = self.builder.row_images(media, rendered.processed[len(processed) :])
        self._thinking = _opens_a_thought(text)
        thumbnails = tuple(item.thumbnail for item in rendered.processed)
        table = "" if media or self._dropped else self.problem.table
        self.problem = replace(self.problem, prompt=prompt, text=text, thumbnails=thumbnails, table=table)

    def advance(self, turn: Turn) -> Extend | Restart | None:
        """Take a turn to the environment. None says that the episode is over."""
        self._record(turn)
        if self.episode.error is not None:
            return None
        with self._failing_alone():
            ids = turn.segment.ids.tolist()
            prefix = self.builder.template.response_prefix
            spoken = ids[:-1] if ids[-1] in self.builder.pretrained.stops else ids
            reply: Reply = self._call("step", prefix + self.builder.pretrained.spell(spoken), self._thinking)
            self._note(reply)
            following = None if reply.done else self.run_preparation(self._observe, reply, turn.segment)
            if following is not None:
                return following
            self.episode.truncated = turn.truncated or reply.truncated or not reply.done
            self.finish()
        return None

    def finish(self) -> None:
        with self._failing_alone():
            reward, self.transcript.snapshot = self._call("finish", self.snapshot)
            self._add_reward(reward)
            self._leave()

    def _record(self, turn: Turn) -> None:
        (text,) = self.builder.pretrained.decode([turn.segment.ids.tolist()])
        text = self.builder.template.response_prefix + text
        self.episode.text = f"{self.episode.text}\n{text}" if self.episode.segments else text
        self.transcript.turns.append({"role": "assistant", "text": text, "images": [], "reward": None})
        self.episode.segments.append(turn.segment)
        self._context.append(turn.segment)
        if not self.window.episode.segments:
            self.episode.windows.append(self.window)
        self.window.episode.segments.append(turn.segment)
        self.window.episode.routes = turn.routes
        self.window.routes = turn.prompt_routes

    def _note(self, reply: Reply) -> None:
        self.transcript.messages.append(reply.said)
        self.transcript.turns[-1]["reward"] = reply.reward
        self.transcript.calls += reply.calls
        self.transcript.call_errors += reply.call_errors
        self._add_reward(reply.reward)

    def _add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.transcript.reward = (self.transcript.reward or 0.0) + reward

    def _observe(self, reply: Reply, sampled: Segment) -> Extend | Restart | None:
        """None where a limit ends the episode. An observation is shown whole or not at all."""
        if sum(segment.logprobs is not None for segment in self.episode.segments) >= self.limits.max_turns:
            return None
        context = self.builder.spec.context
        room = (self.limits.max_episode_tokens or math.inf) - len(self.episode)
        messages, media = self._as_template_takes(reply.messages)
        text = self.builder.continuation(messages, sampled)
        if len(text) > CHARACTERS_PER_TOKEN * min(room, context):
            return None
        rendered = self.builder.with_media(text, media, min(room, context))
        if len(rendered.processed) < len(media):
            return None
        observation = self.builder.tokenize(rendered)
        self._context.append(rendered)
        dropped = self._images_to_drop()
        rewritten = None if dropped == self._dropped else self._rewritten(dropped)
        window_prompt = (self.window.problem or self.problem).prompt
        seen = len(window_prompt) + len(self.window.episode) + len(observation) if rewritten is None else len(rewritten)
        limit = int(min(self.limits.max_new_tokens, room - len(observation), context - seen))
        if limit < 1:
            return None
        self._thinking = _opens_a_thought(text)
        self.episode.segments.append(observation)
        self._keep_for_teacher(Observation(messages, media))
        self._show(reply.messages, messages, rendered.processed)
        if rewritten is None:
            self.window.episode.segments.append(observation)
            return Extend(observation, limit)
        self._dropped = dropped
        problem = replace(self.problem, prompt=rewritten, table="")
        self.window = Window(problem, Episode([]))
        return Restart(problem, limit)

    def _keep_for_teacher(self, shown: Opening | Observation) -> None:
        if self.builder.config.teacher.path:
            self.transcript.shown.append(shown)

    def _images_to_drop(self) -> int:
        images = sum(len(part.processed) for part in self._context if isinstance(part, Rendered))
        return max(0, images - (self.limits.keep_images or images))

    def _rewritten(self, dropped: int) -> Segment:
        """The context without its oldest images. Sampled ids stay as they are."""
        segments = []
        for part in self._context:
            if isinstance(part, Rendered):
                segments.append(self.builder.tokenize(part, min(dropped, len(part.processed))))
                dropped = max(0, dropped - len(part.processed))
            else:
                segments.append(part)
        return Segment.join(segments)

    def _show(self, given: list[dict[str, Any]], taken: list[dict[str, Any]], processed: list[Processed]) -> None:
        thumbnails = (item.thumbnail for item in processed)
        for original, message in zip(given, taken, strict=True):
            images = [next(thumbnails) for part in message["content"] if part["type"] == "image"]
            self.transcript.turns.append(
                {"role": message["role"], "text": text_of(message), "images": images, "reward": None}
            )
            self.transcript.messages.append({**original, "content": message["content"] if images else text_of(message)})

    def _as_template_takes(self, messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[MediaRef]]:
        """An observation's text stays text, whatever control tokens it spells."""
        taken = []
        media = []
        for message in messages:
            content: list[Part] = []
            for part in message["content"]:
                if part["type"] == "image":
                    media.append(MediaRef("image", part["image"], options=part["options"]))
                    content.append({"type": "image"})
                else:
                    before = content.pop()["text"] if content and content[-1]["type"] == "text" else ""
                    text = (before + part["text"]).encode(errors="replace").decode()
                    content.append(text_part(self.builder.control_token.sub(_disarmed, text)))
            taken.append({**message, "content": content or ([text_part("")] if message["role"] == "tool" else [])})
        self.builder.vet_media(media)
        return taken, media

    def _call(self, method: str, *arguments: Any) -> Any:
        assert self._process is not None
        start = perf_counter()
        try:
            return self._process.call(method, *arguments)
        finally:
            self.transcript.waited += perf_counter() - start

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        try:
            yield
        except (EpisodeFailed, RowError) as error:
            self.episode.error = f"environment: {error}"
            self.episode.excused = not self.episode.segments
            self.abandon()

    def abandon(self) -> None:
        if self._process is not None and self._process.alive:
            with suppress(EpisodeFailed):
                self._process.call("close")
        self._leave()

    def _leave(self) -> None:
        if self._process is not None:
            self.pool.release(self._process)
            self._process = None


def _disarmed(token: re.Match[str]) -> str:
    return f"{token[0][0]}\N{ZERO WIDTH SPACE}{token[0][1:]}"


def _opens_a_thought(text: str) -> bool:
    return text.rstrip().endswith("<think>")


def _with_found_paths(row: Any) -> dict[str, Any]:
    """So that an environment can open the row's images from any folder."""
    paths = {item.cell: path for item in row.media if isinstance(item.cell, str) and (path := stored_form(item))}
    columns = dict(row.task.columns)
    for name, cell in columns.items():
        if str(name).lower() in ("image", "images"):
            found = [
                paths.get(one, one) if isinstance(one, str) else one
                for one in (cell if isinstance(cell, list) else [cell])
            ]
            columns[name] = found if isinstance(cell, list) else found[0]
    return columns
