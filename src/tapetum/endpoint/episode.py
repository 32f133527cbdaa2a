"""One episode of an agent that owns its loop: its requests, as turns to train on."""

import asyncio
import math
from dataclasses import replace
from time import perf_counter
from typing import Any

from tapetum.chat.messages import Message, has_media, text_of
from tapetum.chat.thoughts import answer_of
from tapetum.config.schema import RolloutConfig
from tapetum.data.history import History
from tapetum.data.prompts import Rendered
from tapetum.endpoint.drafts import Draft
from tapetum.endpoint.group import SharedStart, Started
from tapetum.endpoint.requests import Chat, NoRoom, Refusal
from tapetum.endpoint.tree import Node, Said, conversation, deepest
from tapetum.rollout.engine import Request, SequenceId
from tapetum.types import Episode, Problem, Segment, Transcript


class AgentEpisode:
    """`number` is its place in its group."""

    def __init__(self, shared: SharedStart, number: int, limits: RolloutConfig) -> None:
        self.shared = shared
        self.sampler = shared.sampler
        self.builder = shared.renderer.builder
        self.number = number
        self.limits = limits
        self.transcript = Transcript()
        self.problem: Problem | None = None  # with the prompt of its first request
        self.at_a_limit = False
        self.under_way: set[asyncio.Future[Any]] = set()  # while the agent waits for us
        self.idle_since = perf_counter()
        self._roots: list[Node] = []
        self._nodes: list[Node] = []  # in the order of their requests
        self._shown: list[list[tuple[Message, list[bytes]]]] = []  # before each of those, with thumbnails
        self._seen: list[Said] = []
        self._recordings: list[asyncio.Future[None]] = []
        self._held: set[SequenceId] = set()
        self._tokens = 0
        self._starting = asyncio.Lock()

    async def respond(self, chat: Chat) -> list[Draft]:
        if chat.parameters.n > 1:
            raise Refusal("n cannot be honoured in training, where rollout.group sets the number of episodes", "n")
        self._count_as_under_way(asyncio.current_task())
        try:
            async with self._starting:
                return [await self._start(chat)]
        except NoRoom:
            self.at_a_limit = True
            raise

    def _count_as_under_way(self, work: asyncio.Future[Any] | None) -> None:
        assert work is not None
        self.under_way.add(work)
        work.add_done_callback(self.under_way.discard)

    async def _start(self, chat: Chat) -> Draft:
        if len(self._nodes) >= self.limits.max_turns:
            raise NoRoom(f"The episode has had its rollout.max_turns={self.limits.max_turns} turns")
        arrived = perf_counter()
        said = conversation(chat, self.builder.template.format)
        parent, known = deepest(self._roots, said)
        messages = chat.messages[max(0, known - 1) :]
        stop = tuple(dict.fromkeys((*self.limits.stop, *chat.parameters.stop)))
        if parent is None:
            node, rendered, (sequence, turn) = await self._from_the_start(chat, said, stop)
        else:
            node, rendered, (sequence, turn) = await self._after(parent, chat, said[known:], messages, stop)
        opened = self.builder.template.ends_in_a_thought(rendered.texts[-1])
        node.draft = Draft(self.sampler, sequence, turn, self.builder, chat, stop, len(node.history), opened)
        (self._roots if parent is None else parent.children).append(node)
        self._note_shown(messages, said[-len(messages) :], rendered, only_new=parent is None)
        self._nodes.append(node)
        self._held.add(sequence)
        if len(self.under_way) == 1:
            self.transcript.waited += max(0.0, arrived - self.idle_since)
        self._recordings.append(asyncio.ensure_future(self._record(node, node.draft)))
        self._count_as_under_way(self._recordings[-1])
        return node.draft

    async def _from_the_start(
        self, chat: Chat, said: list[Said], stop: tuple[str, ...]
    ) -> tuple[Node, Rendered, Started]:
        """Any replies among its messages are context."""
        text, rendered, prompt = await self.shared.prompt(chat)
        limit = self._limit(chat, len(prompt), 0)
        node = Node(said, History(self.builder, [rendered], prompt), None)
        if self._nodes:
            return node, rendered, self._generate(prompt, stop, limit)
        thumbnails = tuple(item.thumbnail for item in rendered.processed)
        opened = self.builder.template.ends_in_a_thought(text)
        self.problem = replace(self.shared.problem, prompt=prompt, text=text, thumbnails=thumbnails, in_thought=opened)
        return node, rendered, await self.shared.first_turn(self.number, prompt, stop, limit)

    async def _after(
        self, parent: Node, chat: Chat, asked: list[Said], messages: list[Message], stop: tuple[str, ...]
    ) -> tuple[Node, Rendered, Started]:
        """The first request to follow a turn goes on in its branch. For any other, all before is context."""
        assert parent.draft is not None
        renderer, history, sequence = self.shared.renderer, parent.history, parent.draft.sequence
        text = renderer.following_text(chat, messages, int(parent.draft.turn.result().segment.ids[-1]))
        rendered = await renderer.with_images(text, messages, self.builder.spec.context)
        observation = self.builder.tokenize(rendered)
        context = [*history.context[: parent.place], rendered]
        is_cached = not parent.children and stop == parent.draft.stop
        prompt = history.rewritten(rendered) if is_cached else self.builder.joined(context)
        limit = self._limit(chat, len(history) + len(observation) if prompt is None else len(prompt), len(observation))
        self._tokens += len(observation)
        if parent.children:
            assert prompt is not None
            history = History(self.builder, context, prompt)
        else:
            history.add_observation(rendered, observation, prompt)
        node = Node(asked, history, observation)
        if prompt is None:
            return node, rendered, (sequence, self.sampler.extend(sequence, observation, limit))
        if not parent.children:
            self._release(sequence)
        return node, rendered, self._generate(prompt, stop, limit)

    def _limit(self, chat: Chat, context: int, added: int) -> int:
        """Of a turn after `context` tokens, of which `added` are an observation."""
        most = self.limits.max_new_tokens
        in_episode = (self.limits.max_episode_tokens or math.inf) - self._tokens - added
        if in_episode < 1:
            raise NoRoom(f"The episode has had its rollout.max_episode_tokens={self.limits.max_episode_tokens} tokens")
        if context >= self.builder.spec.context:
            raise NoRoom(f"The messages take {context} tokens, and the model's context is {self.builder.spec.context}")
        return int(min(chat.limit(most), most, in_episode, self.builder.spec.context - context))

    def _generate(self, prompt: Segment, stop: tuple[str, ...], limit: int) -> Started:
        seed = (*self.shared.seed, 1 + self.number, 2 * len(self._nodes))
        request = Request(prompt, seed, replace(self.shared.params, stop=stop), [limit], multi_turn=True)
        return SequenceId(request.id, 0), self.sampler.generate(request)[0]

    def _release(self, sequence: SequenceId) -> None:
        self._held.remove(sequence)
        self.sampler.release(sequence)

    async def _record(self, node: Node, draft: Draft) -> None:
        turn = await draft.turn
        self._tokens += len(turn.segment)
        self.idle_since = perf_counter()
        node.ended(self.builder.template.format)

    def _note_shown(self, messages: list[Message], said: list[Said], rendered: Rendered, only_new: bool) -> None:
        """An edited history repeats much of what the transcript has already."""
        thumbnails = (item.thumbnail for item in rendered.processed)
        shown = []
        for message, one in zip(messages, said, strict=True):
            images = [next(thumbnails) for part in message["content"] if part["type"] == "image"]
            if self._nodes and message["role"] != "assistant" and not (only_new and one in self._seen):
                parts = [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]
                shown.append(({**message, "content": parts}, images))
        self._seen += said
        self._shown.append(shown)

    async def finish(self) -> Episode | None:
        """Once its key no longer works. None if no turn was sampled."""
        while self.under_way:
            for node in self._nodes:
                assert node.draft is not None
                node.draft.cut()
            await asyncio.wait(self.under_way, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*self._recordings)
        for sequence in sorted(self._held):
            self._release(sequence)
        if not self._nodes:
            return None
        branches = list(dict.fromkeys(node.history for node in self._nodes))
        segments: list[Segment] = []
        for node, shown in zip(self._nodes, self._shown, strict=True):
            assert node.draft is not None
            turn = node.draft.turn.result()
            segments += [turn.segment] if node.observation is None else [node.observation, turn.segment]
            self._transcribe(shown, node.draft, {"branch": branches.index(node.history)} if len(branches) > 1 else {})
        text = "\n".join(one["text"] for one in self.transcript.turns if one["role"] == "assistant")
        windows = tuple(window for history in branches for window in history.windows)
        return Episode(tuple(segments), windows, text, self.at_a_limit or turn.truncated, self.transcript)

    def _transcribe(self, shown: list[tuple[Message, list[bytes]]], draft: Draft, marks: dict[str, int]) -> None:
        transcript = self.transcript
        for message, images in shown:
            text = text_of(message)
            transcript.turns.append({"role": message["role"], "text": text, "images": images, "reward": None})
            transcript.messages.append(message if has_media(message) else {**message, "content": text})
        reply = draft.reply
        text = draft.text(draft.turn.result().segment.ids.tolist())
        transcript.turns.append({"role": "assistant", "text": text, "images": [], "reward": None, **marks})
        said: dict[str, Any] = {"role": "assistant", "content": reply.content if reply.calls else text}
        if functions := [{"name": call.name, "arguments": call.arguments} for call in reply.calls]:
            said["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        transcript.messages.append(said)
        transcript.answers.append(answer_of(reply.content if reply.calls else text, draft.opened and not reply.calls))
        transcript.calls += len(reply.calls)
        transcript.call_errors += reply.spoils_a_call or bool(reply.misfit)
