"""Telling a reply's thought from its answer."""

import re

from tapetum.chat.formats import THOUGHT_CLOSES, THOUGHT_OPENS

_OPENS = re.compile(THOUGHT_OPENS)
_CLOSES = re.compile(THOUGHT_CLOSES)
_LEADING = re.compile(rf"\s*(?:{THOUGHT_OPENS})?(.*?)(?:{THOUGHT_CLOSES})\s*", re.S)
# What a template may end a prompt with: a thought that is open, or one that is empty and closed.
PROMPTED_THOUGHT = re.compile(rf"(?P<open>(?:{THOUGHT_OPENS})\s*)$|(?:(?:{THOUGHT_OPENS})\s*)?(?:{THOUGHT_CLOSES})\s*$")


def opens_a_thought(prompt: str) -> bool:
    found = PROMPTED_THOUGHT.search(prompt[-64:])
    return bool(found and found["open"])


def answer_span(text: str, opened: bool = False) -> tuple[int, int]:
    """All after the last closed thought, and before any that is left open. The prompt may have `opened` one."""
    closings = [match.end() for match in _CLOSES.finditer(text)]
    if opened and not closings:
        return len(text), len(text)
    start = closings[-1] if closings else 0
    reopened = _OPENS.search(text, start)
    return start, reopened.start() if reopened else len(text)


def answer_of(text: str, opened: bool = False) -> str:
    return text[slice(*answer_span(text, opened))]


def unfenced_answer(text: str) -> str:
    """JSON often comes in a code fence."""
    answer = answer_of(text).strip()
    is_fenced = answer.startswith("```") and answer[3:].endswith("```")
    return answer[3:-3].removeprefix("json").strip() if is_fenced else answer


def without_marks(thought: str) -> str:
    return _CLOSES.sub("", _OPENS.sub("", thought)).strip()


def leading_thought(text: str) -> tuple[str, str] | None:
    """The thought that a written reply starts with, and the rest. Its opening mark may be left to the prompt."""
    found = _LEADING.match(text)
    return (found[1].strip(), text[found.end() :]) if found and not _OPENS.search(found[1]) else None


def with_think_tags(text: str) -> str:
    return _CLOSES.sub("</think>", _OPENS.sub("<think>", text))
