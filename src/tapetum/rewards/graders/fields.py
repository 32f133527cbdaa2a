"""Answers that are JSON, compared field by field."""

import json
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from tapetum.chat.thoughts import answer_of
from tapetum.errors import as_text
from tapetum.rewards.graders.answers import folded, marked_answer

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30}|[1-9]\d{0,2}(,\d{3}){1,10})(\.\d{1,30})?")  # 007 is a code, and no number
_MOST_TRIES = 1000
_MOST_SPARE = 100  # items past the length of the true list that may still be paired
Overlap = tuple[int, int]  # the fields that are equal, and those that both sides have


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


def _comparable(value: Any) -> Any:
    """The same tree, with each field as folded text or a number. What is empty becomes None, and is no field."""
    if isinstance(value, dict):
        return dict(zip(value, map(_comparable, value.values()), strict=True))
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or (isinstance(value, float) and math.isnan(value)) or not (text := folded(as_text(value))):
        return None
    is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
    return Decimal(text.replace(",", "")) if is_number else text


def _count(tree: Any) -> int:
    if isinstance(tree, dict | list):
        return sum(map(_count, tree.values() if isinstance(tree, dict) else tree))
    return int(tree is not None)


def _added(overlaps: Iterable[Overlap]) -> Overlap:
    equal = paired = 0
    for one in overlaps:
        equal += one[0]
        paired += one[1]
    return equal, paired


def _overlap(given: Any, truth: Any) -> Overlap:
    if isinstance(given, dict) and isinstance(truth, dict):
        return _added(_overlap(given[key], truth[key]) for key in given.keys() & truth.keys())
    if isinstance(given, list) and isinstance(truth, list):
        # In a box, or in a table's row with numbers or empty cells, the place says what an item means.
        by_place = any(isinstance(item, Decimal) or not _count(item) for item in truth)
        return _added(map(_overlap, given, truth)) if by_place else _aligned(given, truth)
    are_fields = isinstance(given, str | Decimal) and isinstance(truth, str | Decimal)
    return (int(given == truth), 1) if are_fields else (0, 0)


def _aligned(given: list[Any], truth: list[Any]) -> Overlap:
    """Of the best pairing that keeps both orders, so that a missing or spare item does not shift the rest."""
    best = [(0, 0)] * (len(truth) + 1)  # of the items so far, with each number of the truth's first ones
    for item in given[: len(truth) + _MOST_SPARE]:
        before = list(best)
        for place, wanted in enumerate(truth):
            best[place + 1] = max(before[place + 1], best[place], _added([before[place], _overlap(item, wanted)]))
    return best[-1]


def matching_share(given: Any, truth: Any) -> float:
    if given is None:
        return 0.0
    if isinstance(truth, dict) and "gt_parse" in truth:  # Donut's sets, such as CORD, keep notes beside the fields
        given, truth = given.get("gt_parse", given) if isinstance(given, dict) else given, truth["gt_parse"]
    given, truth = _comparable(given), _comparable(truth)
    equal, paired = _overlap(given, truth)
    fields = _count(given) + _count(truth) - paired
    return equal / fields if fields else 1.0
