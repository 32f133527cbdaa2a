"""The tasks' rewards. Each takes a completion's text and the row's answer."""

import re

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def count(response, answer):
    """1 if the first number, in digits or as a word, is the right one."""
    found = re.search(rf"\b(\d+|{'|'.join(NUMBERS)})\b", response.lower())
    return float(found is not None and found[0] in (answer, NUMBERS[int(answer)]))


def point(response, answer):
    """1 if the first capital letter that stands alone is the right one."""
    found = re.search(r"\b[A-Z]\b", response)
    return float(found is not None and found[0] == answer)


def form(response, answer):
    """The share of the fields that come back as `name: value`. Only a name's first value counts."""
    fields = [line.split(": ") for line in answer.splitlines()]
    found = [re.search(rf"\b{name}: *(\w+)", response) for name, _ in fields]
    return sum(match is not None and match[1] == value for match, (_, value) in zip(found, fields, strict=True)) / len(
        fields
    )
