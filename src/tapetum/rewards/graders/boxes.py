"""Bounding boxes in text, and how well two sets of them overlap."""

import json
import re
import sys
from typing import Any

from tapetum.chat.formats import is_y_first
from tapetum.chat.thoughts import answer_of
from tapetum.errors import brief
from tapetum.rewards.graders.answers import marked_answer

Box = list[float]  # x1, y1, x2, y2
_NUMBER = r"-?\d+(?:\.\d+)?"
_BOX = re.compile(rf"(?<![\d.])({_NUMBER})\s*,\s*({_NUMBER})[\s)\]]*,[\s(\[]*({_NUMBER})\s*,\s*({_NUMBER})")
_LIST_OF_BOXES = re.compile(r"\[\s*[\[{]")
_MOST = 1000  # boxes in a response


def _boxes(text: str, start: int = 0, end: int = sys.maxsize) -> list[Box]:
    orders = {False: (1, 2, 3, 4), True: (2, 1, 4, 3)}
    return [
        list(map(float, box.group(*orders[is_y_first(text, box.start())]))) for box in _BOX.finditer(text, start, end)
    ]


def true_boxes(ground_truth: Any) -> list[Box]:
    if isinstance(ground_truth, dict):  # whose other lists may have four numbers too
        ground_truth = {key: value for key, value in ground_truth.items() if "box" in str(key).lower()} or ground_truth
    text = ground_truth if isinstance(ground_truth, str) else json.dumps(ground_truth)
    if not (boxes := _boxes(marked_answer(text) or text)):
        raise ValueError(f"the answer {brief(ground_truth)} is not a box of four numbers")
    if any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in boxes):
        raise ValueError(
            f"the answer {brief(ground_truth)} is not x1, y1, x2, y2. If it has a width and a height, convert it"
        )
    return boxes


def given_boxes(response: str, wanted: int) -> list[Box]:
    """Those in the marked answer, or else in the last list. Where one is wanted, a later box in prose corrects."""
    if marked := _boxes(marked_answer(response) or ""):
        return marked
    text = answer_of(response)
    start = end = 0
    while opening := _LIST_OF_BOXES.search(text, end):
        start = opening.start()
        depth = 0
        for end in range(start + 1, len(text) + 1):
            depth += {"[": 1, "]": -1}.get(text[end - 1], 0)
            if not depth:
                break
    if (listed := _boxes(text, start, end)) and not _boxes(text, end):
        return listed
    return _boxes(text)[-1:] if wanted == 1 else _boxes(text)


def _area(x1: float, y1: float, x2: float, y2: float) -> float:
    return max(0.0, x2 - x1) * max(0.0, y2 - y1)


def iou(a: Box, b: Box) -> float:
    shared = _area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return shared / (_area(*a) + _area(*b) - shared) if shared else 0.0


def matched_iou(given: list[Box], truth: list[Box]) -> float:
    """The mean over the best one-to-one matching. A missing or a spare box counts as 0."""
    if not given:
        return 0.0
    overlaps = [[iou(one, other) for other in truth] for one in given[:_MOST]]
    if len(given) == 1 or len(truth) == 1:
        total = max(map(max, overlaps))
    else:
        from scipy.optimize import linear_sum_assignment

        total = sum(overlaps[row][column] for row, column in zip(*linear_sum_assignment(overlaps, True), strict=True))
    return total / max(len(given), len(truth))
