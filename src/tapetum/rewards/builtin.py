"""Built-in rewards. Each follows verl's convention, so a copy of one is a valid reward file."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_NUMBER = r"-?\d+(?:\.\d+)?"
_BOX = re.compile(rf"({_NUMBER})\s*,\s*({_NUMBER})[\s)\]]*,[\s(\[]*({_NUMBER})\s*,\s*({_NUMBER})")


def last_boxed(text: str) -> str | None:
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    start = start + len("\\boxed{")
    depth = 1
    for end in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return text[start:end]
    return None


def final_answer(response: str) -> str:
    """After any thinking: the last box, else the last answer tag, else all the text."""
    text = response.rpartition("</think>")[2]
    if (boxed := last_boxed(text)) is not None:
        text = boxed
    elif "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text).strip()


def _accepted(ground_truth: Any) -> list[str]:
    if ground_truth is None:
        raise ValueError("the row has no answer. Name its column with data.columns.answer")
    answers = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    # A column of floats holds 17 as 17.0, and LaTeX would read the e in 1e-07 as Euler's number.
    return [f"{Decimal(str(answer)).normalize():f}" if isinstance(answer, float) else str(answer) for answer in answers]


def math(solution_str: str, ground_truth: Any) -> float:
    """1 if math-verify finds the response's answer equal to the row's."""
    from math_verify import parse, verify

    response = solution_str.rpartition("</think>")[2]
    if (boxed := last_boxed(response)) is not None:
        response = f"\\boxed{{{boxed.strip().removesuffix('.')}}}"
    given = parse(response)
    answers = (
        text if "$" in text.replace("\\$", "") or "\\boxed" in text else f"${text}$" for text in _accepted(ground_truth)
    )
    return float(any(verify(parse(answer), given) for answer in answers))


def exact_match(solution_str: str, ground_truth: Any) -> float:
    """1 if the final answer is the row's, apart from letter case, spacing and a closing full stop."""

    def plain(text: str) -> str:
        return " ".join(final_answer(text).casefold().removesuffix(".").split())

    return float(plain(solution_str) in map(plain, _accepted(ground_truth)))


def _letter(response: str) -> str | None:
    text = final_answer(response)
    if alone := re.fullmatch(r"[\s(*]*([A-Za-z])[\s).:*]*", text):
        return alone[1].upper()
    stated = re.findall(r"(?i:answer|option|choice)(?i: is)?[\s:*(]+([A-Z])\b(?!\s*(?:or|and|,|/)\s*\(?[A-Z]\b)", text)
    labelled = set(re.findall(r"(?:^|\s)\(?([A-Z])[).:](?=\s|$)", text))
    return stated[-1] if stated else labelled.pop() if len(labelled) == 1 else None


def multiple_choice(solution_str: str, ground_truth: Any) -> float:
    """1 if the response picks the row's letter, and that letter alone."""
    letters = [_letter(answer) for answer in _accepted(ground_truth)]
    if None in letters:
        raise ValueError(f"the answer {ground_truth!r} is not an option's letter")
    return float(_letter(solution_str) in letters)


def think_format(solution_str: str) -> float:
    """1 for thinking closed once by </think>, then a box. A chat template may have opened the tag already."""
    thinking, closed, rest = solution_str.strip().removeprefix("<think>").partition("</think>")
    return float(bool(closed) and "<think>" not in thinking and "think>" not in rest and last_boxed(rest) is not None)


def box_iou(solution_str: str, ground_truth: Any) -> float:
    """Intersection over union of the last x1, y1, x2, y2 in the response with the row's box."""
    truth = _BOX.findall(ground_truth if isinstance(ground_truth, str) else json.dumps(ground_truth))
    if not truth:
        raise ValueError(f"the answer {ground_truth!r} is not a box of four numbers")
    given = _BOX.findall(solution_str.rpartition("</think>")[2])
    if not given:
        return 0.0
    a, b = ([float(number) for number in boxes[-1]] for boxes in (given, truth))

    def area(x1: float, y1: float, x2: float, y2: float) -> float:
        return max(0.0, x2 - x1) * max(0.0, y2 - y1)

    shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return shared / (area(*a) + area(*b) - shared) if shared else 0.0


BUILT_IN: dict[str, Callable[..., float]] = {
    "math": math,
    "exact_match": exact_match,
    "multiple_choice": multiple_choice,
    "format": think_format,
    "box_iou": box_iou,
}
