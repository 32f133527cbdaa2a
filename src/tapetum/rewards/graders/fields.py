"""Answers that are JSON, compared field by field."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tapetum.chat.thoughts import answer_of
from tapetum.errors import as_text
from tapetum.rewards.graders.answers import folded, marked_answer

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30}|[1-9]\d{0,2}(,\d{3}){1,10})(\.\d{1,30})?")  # 007 is a code, and no number
_MOST_TRIES = 1000


def read_json(response: str) -> dict[str, Any] | list[Any] | None:
    """The last object or list in the answer, whatever stands around it. One that is cut off is none."""
    marked = marked_answer(response)
    text = marked if marked and re.match(r"[^\"]*[{\[]", marked) else answer_of(response)
    found = None
    place = 0
    for _ in range(_MOST_TRIES):
        if (opening := re.compile(r"[{\[]").search(text, place)) is None:
            break
        try:
            value, place = json.JSONDecoder(strict=False).raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            place = max(error.pos, opening.end())
            continue
        except (RecursionError, ValueError):
            return None
        # A footnote such as [1] does not take an object's place.
        found = found if isinstance(found, dict) and isinstance(value, list) else value
    return found


def _fields(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf with its path. A null, or an empty list or object, is as good as no field."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(item, (*path, key))
    elif isinstance(value, bool):
        yield path, str(value).lower()
    elif value is not None:
        text = folded(as_text(value))
        is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
        yield path, Decimal(text.replace(",", "")) if is_number else text


def matching_share(given: Any, truth: Any) -> float:
    if given is None:
        return 0.0
    ours, theirs = dict(_fields(given)), dict(_fields(truth))
    paths = ours.keys() | theirs.keys()
    return sum(ours.get(path) == theirs.get(path) for path in paths) / len(paths) if paths else 1.0
