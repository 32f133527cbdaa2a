"""The layouts of the hub's question sets: options beside the question, several answers, and numbered images."""

import re
from string import ascii_uppercase
from typing import Any

from tapetum.errors import RowError, brief
from tapetum.interop.cells import Columns, parse_list
from tapetum.interop.media import looks_like_media

_NUMBERED_IMAGE = re.compile(r"image[ _]?(\d{1,3})")


def numbered_images(row: Columns) -> dict[int, Any]:
    matches = ((_NUMBERED_IMAGE.fullmatch(str(name).strip().lower()), str(name)) for name in row.values)
    names = {int(match[1]): name for match, name in matches if match and looks_like_media(row.get(name))}
    return {number: row.take("images", name) for number, name in sorted(names.items())}


def answer(row: Columns) -> Any:
    """For a row without one under the usual names. VQAv2 lists its annotators' answers as objects."""
    found = row.take("answer", "multiple_choice_answer", "correct_choice_idx", "answers", "label")
    if isinstance(found, list) and all(isinstance(item, dict) and "answer" in item for item in found):
        return list(dict.fromkeys(str(item["answer"]) for item in found))
    return getattr(found, "items", found) if isinstance(found, str) else found


def _options(row: Columns) -> tuple[list[str], list[Any]]:
    """Their columns, and the options."""
    if (name := row.first(["options", "choices"])) is not None:
        cell = row.get(name)
        options = parse_list(cell) if isinstance(cell, str) else cell
        return [name], options if isinstance(options, list) else []
    letters = []
    for letter in ascii_uppercase:
        if letter not in row.values or str(row.get(letter)) in ("None", "nan", ""):
            break
        letters.append(letter)
    return letters, list(map(row.get, letters))


def with_options(question: str, given: Any, row: Columns) -> tuple[str, Any]:
    """An answer that is an option's letter or index means nothing without the options. It becomes the letter."""
    names, options = _options(row)
    if not 1 < len(options) <= len(ascii_uppercase) or not all(isinstance(one, str | int | float) for one in options):
        return question, given
    letters = list(ascii_uppercase[: len(options)])
    texts = list(map(str, options))
    if type(given) is int and isinstance(options[0], str):
        index = given
    elif isinstance(given, str) and given.isdecimal() and given not in texts:
        index = int(given[:9])
    elif isinstance(given, str) and given.strip("(). ") in letters:
        index = letters.index(given.strip("(). "))
    else:
        return question, given
    if index not in range(len(options)):
        raise RowError(f"its answer {brief(given)} is not the index, from 0, of one of its {len(options)} {names[0]}")
    for name in names:
        row.take("options", name)
    labelled = [re.match(rf"\(?{letter}[).:]|{letter}$", text) for letter, text in zip(letters, texts, strict=True)]
    lines = texts if all(labelled) else [f"{letter}. {text}" for letter, text in zip(letters, texts, strict=True)]
    listed = all(re.search(rf"(?<!\w){letter}[).:]", question) for letter in letters)
    if texts != letters and not listed:  # letters alone label options that the image shows
        hint = (
            row.take("prompt", "hint")
            if isinstance(row.get("hint"), str) and row.get("hint") not in ("", "nan")
            else None
        )
        question = "\n".join([*filter(None, [hint]), question, *lines])
    return question, given if isinstance(given, str) and not given.isdecimal() else letters[index]
