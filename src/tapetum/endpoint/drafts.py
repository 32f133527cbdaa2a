"""A reply as its client gets it, in part or whole."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tapetum.chat.calls import Call
from tapetum.chat.replies import parse_reply
from tapetum.data.prompts import PromptBuilder
from tapetum.endpoint.requests import Chat
from tapetum.rollout.engine import SequenceId, Turn
from tapetum.rollout.sampler import Sampler

_MAY_OPEN_A_CALL = re.compile(r"[<\[{]")


class Reply(NamedTuple):
    thought: str
    content: str
    calls: list[Call]
    finish_reason: str | None = None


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
        if self.chat.tools:
            unknown_syntax = self.builder.template.format.response_template
            content = "" if unknown_syntax else _MAY_OPEN_A_CALL.split(content, maxsplit=1)[0].strip()
        return Reply(thought[:-unsure], content, [])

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
        reason = "length" if turn.truncated else "stop"
        if not self.chat.tools:
            return Reply(thought, content, [], reason)
        schemas = {tool["function"]["name"]: tool["function"] for tool in self.chat.tools}
        parsed = parse_reply(content, False, self.builder.template.format, schemas)
        if not parsed.calls or any(call.fault for call in parsed.calls):
            return Reply(thought, content.strip(), [], reason)
        calls = parsed.calls if self.chat.parameters.parallel_tool_calls else parsed.calls[:1]
        return Reply(thought, parsed.text, calls, reason if turn.truncated else "tool_calls")

    def _split(self, text: str) -> tuple[str, str]:
        """A thought is set apart where the template has a place for one. Tags that a prompt asks for stay text."""
        template = self.builder.template
        opening, closing = template.format.thought
        if not (self.opened or (template.writes_thoughts and text.lstrip().startswith(opening))):
            return "", text
        thought, _, content = text.lstrip().removeprefix(opening).partition(closing)
        return thought.strip(), content.lstrip()
