"""A sampled reply, parsed into its thought, its answer and its calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tapetum.chat.arguments import typed_arguments
from tapetum.chat.calls import Call, read_calls, read_with_template
from tapetum.chat.formats import ChatFormat
from tapetum.chat.thoughts import answer_span, without_marks


class ParsedReply(NamedTuple):
    thought: str
    answer: str
    calls: list[Call]
    text: str  # the thought with its marks, and the answer


def parse_reply(text: str, opened: bool, chat_format: ChatFormat, tools: Mapping[str, Any]) -> ParsedReply:
    """`opened` says that the prompt ends inside a thought. Calls are looked for in the answer, if there are `tools`."""
    start, end = answer_span(text, opened)
    answer, calls = read_calls(text[start:end]) if tools else (text[start:end], [])
    if tools and not calls and chat_format.response_template:
        answer, calls = read_with_template(answer, chat_format.response_template)
    rest = (text[:start] + answer + text[end:]).strip() if calls else text
    thought = without_marks(text[:start] + text[end:])
    return ParsedReply(
        thought, answer.strip() if calls or start else answer, [_typed(one, tools) for one in calls], rest
    )


def _typed(call: Call, tools: Mapping[str, Any]) -> Call:
    try:
        parameters = tools.get(call.name, {}).get("parameters") or {}
        return call._replace(arguments=typed_arguments(call.arguments, parameters))
    except ValueError as error:
        return Call(call.name, {}, str(error))
