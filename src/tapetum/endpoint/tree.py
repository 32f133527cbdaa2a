"""An episode's turns as a tree, in which a request finds the sampled ids that its messages stand for."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from tapetum.chat.calls import Call
from tapetum.chat.formats import ChatFormat
from tapetum.chat.messages import Message, has_media, text_of
from tapetum.chat.replies import parse_reply
from tapetum.chat.tools import with_joined_texts
from tapetum.data.history import History
from tapetum.endpoint.drafts import Draft
from tapetum.endpoint.requests import Chat
from tapetum.types import Segment


class Said(NamedTuple):
    """A message, less what clients change when they send it again: spaces, the order of keys, the spelling of JSON."""

    role: str
    content: tuple[str, ...]
    calls: tuple[tuple[str, object], ...] = ()
    thought: str = ""


def _reply(text: str, thought: str, calls: list[Call], chat: Chat, chat_format: ChatFormat) -> Said:
    tools = {tool["function"]["name"]: tool["function"] for tool in chat.tools}
    parsed = parse_reply(text, False, chat_format, tools)
    made = tuple((call.fault or call.name, call.arguments) for call in (*parsed.calls, *calls))
    return Said("assistant", (parsed.answer.strip(),), made, thought.strip() or parsed.thought)


def conversation(chat: Chat, chat_format: ChatFormat) -> list[Said]:
    """It starts with what else the prompt depends on."""
    asked = chat.parameters
    setting = [chat.tools, asked.chat_template_kwargs, asked.reasoning_effort, asked.response_format.instruction]
    found = [Said("", (json.dumps(setting, sort_keys=True),))]
    for message in chat.messages:
        if message["role"] == "assistant" and not has_media(message):
            calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
            found.append(_reply(text_of(message), message.get("reasoning_content", ""), calls, chat, chat_format))
        else:
            found.append(Said(message["role"], _parts(message)))
    return found


def _parts(message: Message) -> tuple[str, ...]:
    parts = with_joined_texts(message["content"])
    return tuple(f"text {part['text']}" if part["type"] == "text" else part["picture"].key for part in parts)


def _same(sent: Said, known: Said) -> bool:
    """A thought may have been dropped."""
    return sent[:3] == known[:3] and sent.thought in ("", known.thought)


@dataclass(eq=False)
class Node:
    """A sampled turn."""

    asked: list[Said]  # all between its parent's reply and its own
    history: History  # of its branch
    observation: Segment | None  # `asked` as tokens, if it has a parent
    children: list["Node"] = field(default_factory=list)
    draft: Draft | None = None
    replies: list[Said] = field(default_factory=list)  # each form in which its own may come back, once it has ended
    place: int = 0  # the length of its branch's context, with it

    def ended(self, chat_format: ChatFormat) -> None:
        """A client gets a reply without its stop string, and some put that back."""
        assert self.draft is not None
        turn = self.draft.turn.result()
        self.history.add_turn(turn.segment, turn.routes)
        self.place = len(self.history.context)
        reply, text = self.draft.reply, self.draft.text(turn.segment.ids.tolist())
        for ending in ("", *(string for string in self.draft.chat.parameters.stop if string in text)):
            self.replies.append(
                _reply(reply.content + ending, reply.thought, reply.calls, self.draft.chat, chat_format)
            )


def deepest(roots: list[Node], said: list[Said]) -> tuple[Node | None, int]:
    """The last turn that the conversation goes on from, and how much of the conversation leads up to its end.

    Of equal turns, it takes one that nothing follows yet, and then the newest.
    """
    found: tuple[Node | None, int] = None, 0
    best = 0, False
    pending = [(node, 0) for node in roots]
    for node, start in pending:
        end = start + len(node.asked) + 1
        if end >= len(said) or not all(map(_same, said[start:], node.asked)):
            continue
        if any(_same(said[end - 1], reply) for reply in node.replies):
            pending += [(child, end) for child in node.children]
            if (end, not node.children) >= best:
                found, best = (node, end), (end, not node.children)
    return found
