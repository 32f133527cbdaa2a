"""Read a judge's score out of its reply. Whatever could be read in two ways is no score."""

import json
import re
from contextlib import suppress
from typing import Any

from tapetum.chat.thoughts import unfenced_answer

_NUMBER = r"-?\d+(?:\.\d+)?"
_MENTION = re.compile(rf"score[\s\"':=>\[]*(?:is\s+|of\s+)?({_NUMBER})", re.I)
_CLOSING = re.compile(
    rf"(?:(?P<line>^|\n)[ #]*|[.!] +)(?:(?:my|the|final|overall|total) )*(?:score\s*(?::|=|is)\s*|<score>\s*)"
    rf"\[{{0,2}}(?P<score>{_NUMBER})\]{{0,2}}(?:\s*(?:/|out of)\s*(?P<scale>{_NUMBER}))?(?:\.|\s*</score>)?\Z",
    re.I,
)
VERDICT_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "verdict",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"reason": {"type": "string"}, "score": {"type": "number"}},
            "required": ["reason", "score"],
            "additionalProperties": False,
        },
    },
}


def read_score(reply: str, max_score: float) -> float | None:
    """From the JSON that was asked for. A server that ignores the format may end its text with `Score: N`."""
    text = unfenced_answer(reply)
    score: Any = None
    with suppress(ValueError, RecursionError):
        value = json.loads(text.removesuffix("."))
        score = value.get("score") if isinstance(value, dict) else value
    if score is None:
        score = _closing_score(text.replace("*", ""), max_score)
    return float(score) if type(score) in (int, float) and 0 <= score <= max_score else None


def _closing_score(text: str, max_score: float) -> float | None:
    """On a line of its own, it overrules a score that a sentence quotes. Otherwise all must agree."""
    closing = _CLOSING.search(text)
    if closing is None or float(closing["scale"] or max_score) != max_score:
        return None
    if closing["line"] is None:
        others = _MENTION.findall(text)
    else:
        others = [found["score"] for line in text.splitlines() if (found := _CLOSING.fullmatch(line.strip()))]
    return float(closing["score"]) if {float(other) for other in others} <= {float(closing["score"])} else None
