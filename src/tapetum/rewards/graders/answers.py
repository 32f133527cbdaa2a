"""Where a response states its answer, and which answers a row accepts."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from tapetum.chat.formats import FORMATS
from tapetum.chat.thoughts import answer_of
from tapetum.errors import as_text
from tapetum.types import Answer, Label

_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*\{")
_WORKED_SOLUTION = re.compile(r"\n#### (-?[\d,.]+)\s*\Z")  # as GSM8K's end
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


def graded(answer: Answer, last_turn: bool = False) -> str:
    """What a grader reads of a completion: no thought, and no tool call."""
    if answer.transcript is None:
        return answer_of(answer.text, answer.opened)
    return "\n".join(answer.transcript.answers[-1:] if last_turn else answer.transcript.answers)


def marked_answer(response: str) -> str | None:
    """Outside any thought: what the last answer marks hold, or the last box, whichever starts later."""
    text = answer_of(response)
    start, marks = max((text.rfind(one.final_answer[0]), one.final_answer) for one in FORMATS)
    boxed = last_boxed(text[max(0, start) :])
    return text[start + len(marks[0]) :].partition(marks[1])[0] if boxed is None and start >= 0 else boxed


def unstyled(text: str) -> str:
    return _STYLED.sub(r"\1", text)


def final_answer(response: str) -> str:
    """The marked answer, or else all the text after any thinking."""
    marked = marked_answer(response)
    return unstyled(answer_of(response) if marked is None else marked).strip()


def folded(text: str) -> str:
    """Without what differs in texts that read the same: case, spacing and how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def accepted_answers(ground_truth: Any) -> list[str]:
    if ground_truth is None or (isinstance(ground_truth, float) and math.isnan(ground_truth)):
        raise ValueError("the row has no answer. Name its column with data.columns.answer")
    if isinstance(ground_truth, Label):
        name = ground_truth.name
        return [name, name.replace("_", " "), *[str(ground_truth)] * ground_truth.goes_by_number]
    if isinstance(ground_truth, bool):
        return [str(ground_truth), "yes" if ground_truth else "no"]
    if isinstance(ground_truth, str) and (worked := _WORKED_SOLUTION.search(ground_truth)):
        return [worked[1]]
    answers = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    # A column of floats holds 17 as 17.0, and LaTeX would read the e in 1e-07 as Euler's number.
    return [
        f"{Decimal(str(answer)).normalize():f}" if isinstance(answer, float) else as_text(answer) for answer in answers
    ]
