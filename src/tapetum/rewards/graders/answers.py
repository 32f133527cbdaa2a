"""Where a response states its answer, and which answers a row accepts."""

import re
from decimal import Decimal
from typing import Any

_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*\{")
_STYLED = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")


def last_boxed(text: str) -> str | None:
    starts = [match.end() for match in _BOX_START.finditer(text)]
    if not starts:
        return None
    depth = 1
    for end in range(starts[-1], len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return text[starts[-1] : end]
    return None


def last_tagged(text: str) -> str | None:
    return text.rpartition("<answer>")[2].partition("</answer>")[0] if "<answer>" in text else None


def after_thinking(response: str) -> str:
    return response.rpartition("</think>")[2]


def marked_answer(response: str) -> str | None:
    """After any thinking: the last box or the last answer tag, whichever starts later."""
    text = after_thinking(response)
    if "<answer>" in text:
        text = text[text.rindex("<answer>") :]
    boxed = last_boxed(text)
    return last_tagged(text) if boxed is None else boxed


def unstyled(text: str) -> str:
    return _STYLED.sub(r"\1", text)


def final_answer(response: str) -> str:
    """The marked answer, or else all the text after any thinking."""
    marked = marked_answer(response)
    return unstyled(after_thinking(response) if marked is None else marked).strip()


def accepted_answers(ground_truth: Any) -> list[str]:
    if ground_truth is None:
        raise ValueError("the row has no answer. Name its column with data.columns.answer")
    answers = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    # A column of floats holds 17 as 17.0, and LaTeX would read the e in 1e-07 as Euler's number.
    return [f"{Decimal(str(answer)).normalize():f}" if isinstance(answer, float) else str(answer) for answer in answers]
