"""A reply as its client gets it, in part or whole."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tapetum.chat.calls import Call
from tapetum.chat.replies import parse_reply
from tapetum.data.prompts import PromptBuilder
from tapetum.endpoint.requests import Chat
from tapetum.rollout.engine import SequenceId, Turn
from tapetum.rollout.sampler import Sampler

_CHUNK_SECONDS = 0.05
_MAY_OPEN_A_CALL = re.compile(r"[<\[{]")


class Reply(NamedTuple):
    thought: str
    content: str
    calls: list[Call]
    finish_reason: str | None = None
    spoils_a_call: bool = False
    misfit: str = ""  # how it fails the request's `response_format`

    @property
    def functions(self) -> list[dict[str, str]]:
        """Its calls, as both of OpenAI's APIs spell them."""
        return [{"name": one.name, "arguments": json.dumps(one.arguments, ensure_ascii=False)} for one in self.calls]


@dataclass(eq=False)
class Draft:
    """A turn from the time that it is asked for. `opened` says that its prompt ends inside a thought."""

    sampler: Sampler
    sequence: SequenceId
    turn: asyncio.Future[Turn]
    builder: PromptBuilder
    chat: Chat
    stop: tuple[str, ...]
    prompt_tokens: int
    opened: bool

    def cut(self) -> None:
        if not self.turn.done():
            self.sampler.cut(self.sequence)

    @cached_property
    def given(self) -> str:
        """The start of the reply, which is in its prompt."""
        return self.builder.template.response_prefix + self.builder.template.call_start(self.chat.required)

    def text(self, ids: Sequence[int]) -> str:
        """As an evaluation shows it."""
        return self.given + self.builder.pretrained.decode([ids])[0]

    def so_far(self) -> Reply:
        """The start of the reply that no later token can change."""
        text = self.text(self.sampler.engine.drawn(self.sequence)).rstrip("\N{REPLACEMENT CHARACTER}")
        unsure = max(map(len, (*self.stop, *self.builder.template.format.thought)))
        thought, content = self._split(text)
        content = content[:-unsure].rstrip()
        thought = thought if content else thought[:-unsure]
        if self.chat.tools:
            unknown_syntax = self.builder.template.format.response_template
            content = "" if unknown_syntax else _MAY_OPEN_A_CALL.split(content, maxsplit=1)[0].strip()
        return Reply(thought, content, [])

    @cached_property
    def reply(self) -> Reply:
        """Once the turn has ended. A call that cannot be read whole leaves all calls as text.

        A request's stop string is left out, as OpenAI does. The run's own stays, as in its evaluations.
        """
        turn = self.turn.result()
        ids = turn.segment.ids.tolist()
        text = self.text(ids)
        start = len(self.given)
        end = min(
            [len(text), *(place for string in self.chat.parameters.stop if (place := text.find(string, start)) >= 0)]
        )
        thought, content = self._split(text[:end])
        reply = Reply(thought, content, [], "length" if turn.truncated else "stop")
        reply = self._with_calls(reply) if self.chat.tools else reply
        form = self.chat.parameters.response_format
        if not form.wants_json or reply.finish_reason != "stop":
            return reply
        try:
            return reply._replace(content=form.read(reply.content))
        except ValueError as error:
            return reply._replace(misfit=str(error))

    def _with_calls(self, reply: Reply) -> Reply:
        schemas = {tool["function"]["name"]: tool["function"] for tool in self.chat.tools}
        parsed = parse_reply(reply.content, False, self.builder.template.format, schemas)
        if not parsed.calls or any(call.fault for call in parsed.calls):
            return reply._replace(content=reply.content.strip(), spoils_a_call=bool(parsed.calls or self.chat.required))
        calls = parsed.calls if self.chat.parameters.parallel_tool_calls else parsed.calls[:1]
        return Reply(reply.thought, parsed.text, calls, "length" if reply.finish_reason == "length" else "tool_calls")

    def _split(self, text: str) -> tuple[str, str]:
        """A thought is set apart where the template has a place for one. Tags that a prompt asks for stay text."""
        template = self.builder.template
        opening, closing = template.format.thought
        if not (self.opened or (template.writes_thoughts and text.lstrip().startswith(opening))):
            return "", text
        thought, _, content = text.lstrip().removeprefix(opening).partition(closing)
        return thought.strip(), content.lstrip()


async def streamed(drafts: list[Draft]) -> AsyncIterator[tuple[Draft, str, str]]:
    """Each new piece of a `thought` or of `content`, and then the draft's `end`."""
    sent = {draft: {"thought": 0, "content": 0} for draft in drafts}  # characters
    while sent:
        await asyncio.wait([draft.turn for draft in sent], timeout=_CHUNK_SECONDS)
        for draft, lengths in list(sent.items()):
            reply = draft.reply if draft.turn.done() else draft.so_far()
            for field, text in (("thought", reply.thought), ("content", reply.content)):
                if new := text[lengths[field] :]:
                    lengths[field] = len(text)
                    yield draft, field, new
            if reply.finish_reason:
                del sent[draft]
                yield draft, "end", ""
