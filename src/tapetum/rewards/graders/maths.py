"""Whether two mathematical answers are equal. math-verify does the algebra, once the notation is unambiguous."""

import re
import zlib
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

from tapetum.chat.thoughts import answer_of
from tapetum.rewards.graders.answers import marked_answer, unstyled
from tapetum.rewards.graders.notation import ordinary_characters, to_latex
from tapetum.rewards.graders.units import is_unit_or_magnitude, split_unit

_LONGEST = 2000  # characters in an answer, or at the end of a response that marks none
_NUMBER = r"\d+(?:\.\d+)?"
_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d))? *(?:([ap])\.?m\.?)?", re.I)
_RATIO = re.compile(rf"{_NUMBER}(?: *: *{_NUMBER})+")
_RANGE_OR_DATE = re.compile(rf"-?{_NUMBER}%?(?: *(?:--?|~|\\sim|to|到|至) *{_NUMBER}%?)+|\d+(?:/\d+){{2}}")
_LABELS = re.compile(r"\(?[A-Z]\)?(?:(?:[ ,;&-]|and|->|\\to|\\rightarrow)*\(?[A-Z]\)?)+")
_WORD = re.compile(r"(\\(?:begin|end) *\{\w+\}|\\[a-zA-Z]+)|([^\W\d_]+)")
_STATEMENT = re.compile(r"(?:answer(?: is|:| =)|答案[是为:]|答:)[ :*]*(.+?)(?:\.(?!\d)|\n|$)", re.I)
_DELIMITED = r"\$\$(.+?)\$\$|\$(?=\S)([^$\n]+?)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]"
_ATOM = r"(?:\d+(?:[.,]\d+)*(?:e-?\d+)?|\\[a-z]+ ?|sqrt|pi\b|[√∛∜^{}()%°!]|(?<=[\d}])[a-z]\b)"
_EXPRESSION = re.compile(
    rf"{_DELIMITED}|(-?{_ATOM}(?:(?: ?[-+*/:~] ?| or | )?{_ATOM})*)( ?[^\W\d_]+(?:\^\{{\d\}})?)?", re.S
)


def is_equal(response: str, truth: str) -> bool:
    marked = marked_answer(truth)
    expected = _tidy(ordinary_characters(truth if marked is None else marked))
    if marked is not None and _is_prose(expected):
        expected = _stated(ordinary_characters(marked)) or expected
    marked = marked_answer(response)
    text = ordinary_characters((answer_of(response) if marked is None else marked)[-_LONGEST:])
    if _same(_tidy(text), expected):
        return True
    # Only a sentence is searched for its answer. In anything else, that would pass a part for the whole.
    is_sentence = _is_prose(text) or (marked is None and _STATEMENT.search(text))
    stated = _stated(text) if is_sentence else None
    return stated is not None and _same(stated, expected)


def _is_prose(text: str) -> bool:
    outside = re.sub(r"\\[a-zA-Z]+", "", unstyled(text))
    opens_with_words = re.match(r"[\W_]*[^\W\d_]", outside)
    has_words = re.search(r"[^\W\d_]{2}.*?[ :\n=]|[^\W\d_a-zA-Z]{2}", outside)
    is_long = "\n" in text.strip() or len(re.findall(r"[^\W\d_]{3,} ", outside)) > 2
    return bool(opens_with_words and has_words) or is_long


def _stated(text: str) -> str | None:
    """What follows the last "the answer is", or else the last expression."""
    clauses = _STATEMENT.findall(text)
    scope = clauses[-1] if clauses else text
    found = [match for match in _EXPRESSION.finditer(scope) if not match[5] or re.search(r"\d|pi", match[5])]
    if not found:
        return _tidy(scope) if clauses else None
    match = found[0] if clauses and "=" not in scope else found[-1]
    before = scope[: match.start()].casefold()
    if re.search(r"(\b(not|than|least|most|or|between \S+ and|\d+ to)|不是|不等于|大于|小于|至少|至多|或) *$", before):
        return None
    if match[5] is None:
        return _tidy(next(group for group in match.groups() if group))
    expression = match[5].strip()
    while expression.count(")") != expression.count("(") and (expression[0] == "(" or expression[-1] in "()"):
        expression = (
            expression[1:]
            if expression.count("(") > expression.count(")") and expression[0] == "("
            else expression[:-1]
        )
    word = match[6] or ""
    return _tidy(expression + word if is_unit_or_magnitude(word.strip()) and word.strip() != "in" else expression)


def _tidy(text: str) -> str:
    """Without delimiters, styling and a closing full stop."""
    text = re.sub(r"\\(?:text|textrm|mathrm|mbox) *\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"\^ *(?:\{ *\\circ *\}|\\circ)|\\degree|\\circ(?![a-z])", "°", unstyled(text))
    text = re.sub(r"\\(?:left|right)(?![a-z])|\\displaystyle|(?<!\\)\\[!()\[\]]", "", text)
    text = re.sub(r"(?<!\\)\\[,;: ]|\\quad|(?<=\d)~(?=[a-zA-Z\\ ])", " ", text).replace("{,}", ",").replace("\\%", "%")
    text = text.replace("\\$", "\0")
    if text.count("$") > 1:
        text = text.replace("$", "")
    text = " ".join(text.replace("\0", "$").split()).removesuffix(".")
    return text.strip("* ").removesuffix(".").strip()


def _same(given: str, expected: str) -> bool:
    if not given or not expected:
        return False
    if given.casefold() == expected.casefold():
        return True
    has_letters = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", expected)
    expected, expected_unit = split_unit(expected, lone_letter_is_unit=False)
    given, given_unit = split_unit(given, lone_letter_is_unit=bool(expected_unit) or not has_letters)
    if expected_unit is None and given_unit is not None and has_letters:  # then the unit was a part of the answer
        expected, expected_unit = split_unit(expected, lone_letter_is_unit=True)
    if given_unit and expected_unit and given_unit.conflicts_with(expected_unit):
        return False
    for compare in (_same_labels, _same_time, _same_range, _same_ratio):
        if (verdict := compare(given, expected)) is not None:
            return verdict
    return _same_value(to_latex(given), to_latex(expected))


def _same_labels(given: str, expected: str) -> bool | None:
    if not (_LABELS.fullmatch(given) and _LABELS.fullmatch(expected)):
        return None
    return re.findall("[A-Z]", given) == re.findall("[A-Z]", expected)


def _same_time(given: str, expected: str) -> bool | None:
    clocks = [_CLOCK.fullmatch(text) for text in (given, expected)]
    if clocks[0] and clocks[1]:
        hours = [int(clock[1]) for clock in clocks if clock]
        halves = [(clock[4] or "").lower() for clock in clocks if clock]
        if all(halves) or max(hours) > 12:
            hours = [hour % 12 + 12 * (half == "p") if half else hour for hour, half in zip(hours, halves, strict=True)]
        return hours[0] == hours[1] and clocks[0].groups("00")[1:3] == clocks[1].groups("00")[1:3]
    if not any(clocks):
        return None
    # 1:10 may be a ratio, which its own fraction equals, and a time is never reduced.
    other = expected if clocks[0] else given
    is_fraction = re.fullmatch(r"\d+ *[/:] *\d+|\\[dt]?frac *\{\d+\} *\{\d+\}", other)
    return bool(is_fraction) and _numbers(given) == _numbers(expected)


def _numbers(text: str) -> list[Fraction]:
    return [Fraction(number) for number in re.findall(rf"(?:^-)?{_NUMBER}", text)]


def _same_range(given: str, expected: str) -> bool | None:
    ranges = [_RANGE_OR_DATE.fullmatch(text) for text in (given, expected)]
    return all(ranges) and _numbers(given) == _numbers(expected) if any(ranges) else None


def _same_ratio(given: str, expected: str) -> bool | None:
    ratios = [_RATIO.fullmatch(text) for text in (given, expected)]
    if not all(ratios):
        return False if any(ratio and ratio[0].count(":") > 1 for ratio in ratios) else None
    ours = _numbers(given)
    theirs = _numbers(expected)
    if bool(sum(ours)) != bool(sum(theirs)):  # 0:0 is proportional to everything
        return False
    return len(ours) == len(theirs) and all(a * sum(theirs) == b * sum(ours) for a, b in zip(ours, theirs, strict=True))


def _is_product(letters: str) -> bool:
    """Such as xy, abc or lwh, and not a word or a label."""
    if not letters.isascii() or re.search("[A-Z]{2}", letters) or letters.lower() in ("no", "on", "up", "of", "to"):
        return len(letters) == 1 and letters.isascii()
    in_a_row = "".join(sorted(letters)) in "abcdefghijklmnopqrstuvwxyz"
    return len(letters) < 3 or in_a_row or not re.search("[aeiouy]", letters.lower())


def _with_whole_words(latex: str) -> str:
    """Each word or label becomes one symbol. The parser would take it for a product, whose letters commute."""

    def symbol(match: re.Match[str]) -> str:
        if match[1] or _is_product(match[2]):
            return match[0]
        return "," if match[2] in ("or", "and", "或", "和") else f" Z_{{{zlib.crc32(match[2].casefold().encode())}}} "

    return _WORD.sub(symbol, latex)


@cache
def _extraction() -> Any:
    from math_verify import LatexExtractionConfig

    usual = LatexExtractionConfig().normalization_config
    return LatexExtractionConfig(boxed_match_priority=0, normalization_config=replace(usual, units=False))


def _same_value(given: str, expected: str) -> bool:
    from math_verify import parse, verify

    def parsed(latex: str) -> list[Any]:
        latex = _with_whole_words(latex.replace("°", "^{\\circ}").replace("%", "\\%"))
        return parse(f"\\boxed{{{latex}}}", [_extraction()], extraction_mode="first_match")

    ours = parsed(given)
    theirs = parsed(expected)
    if not verify(theirs, ours):
        return False
    # math-verify rounds to six places, at which all small numbers are equal.
    if "%" in given + expected or not all(getattr(values[0], "is_number", False) for values in (ours, theirs)):
        return True
    if not all(values[0].is_finite for values in (ours, theirs)):
        return True
    return bool(abs((ours[0] - theirs[0]).evalf(chop=1e-40)) <= 1e-4 * abs(theirs[0].evalf()))
