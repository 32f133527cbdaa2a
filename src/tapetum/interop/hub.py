"""The layouts of the hub's question sets: options beside the question, several answers, and numbered images."""

import re
from string import ascii_uppercase
from typing import Any, Literal, TypeAlias

from tapetum.errors import RowError, brief
from tapetum.interop.cells import Columns, parse_structure, present
from tapetum.interop.media import is_pdf_cell, is_still, looks_like_media
from tapetum.types import Label

_LETTERED_OPTION = re.compile(r"(?i:(?:option|choice)[ _]?([a-z]))|([A-Z])")
_NUMBERED_IMAGE = re.compile(r"image[ _]?(\d{1,3})")

AnswerForm: TypeAlias = Literal["text", "index", "letter"]  # how an answer names its option


def numbered_images(row: Columns) -> dict[int, Any]:
    matches = ((_NUMBERED_IMAGE.fullmatch(str(name).strip().lower()), str(name)) for name in row.values)
    names = {int(match[1]): name for match, name in matches if match and looks_like_media(row.get(name))}
    return {number: row.take("images", name) for number, name in sorted(names.items())}


def image_by_path(row: Columns) -> Any:
    """As in the metadata of an image folder."""
    names = ("file_name", "image_path")
    return row.take("images", *(name for name in names if is_still(row.get(name)) and not is_pdf_cell(row.get(name))))


def answer(row: Columns) -> Any:
    """For a row without one under the usual names. VQAv2 and SQuAD keep their annotators' answers in objects."""
    found = row.take("answer", "multiple_choice_answer", "correct_choice_idx", "answerKey", "answers", "label")
    if isinstance(found, dict) and {"text", "answer_start"} <= found.keys():
        return found["text"]
    if isinstance(found, list) and all(isinstance(item, dict) and "answer" in item for item in found):
        return list(dict.fromkeys(str(item["answer"]) for item in found))
    return getattr(found, "items", found) if isinstance(found, str) else found


def _options(row: Columns) -> tuple[list[str], list[Any], list[str]]:
    """Their columns, the options, and any labels that the row gives them."""
    if (name := row.first(["options", "choices", "candidates"])) is not None:
        cell = row.get(name)
        cell = parse_structure(cell) if isinstance(cell, str) else cell
        if not isinstance(cell, dict):
            return [name], cell if isinstance(cell, list) else [], []
        if isinstance(cell.get("text"), list) and isinstance(cell.get("label"), list):  # as in ARC
            cell = dict(zip(cell["label"], cell["text"], strict=False))
        by_label = {str(label): option for label, option in present(cell).items()}
        labels = sorted(by_label, key=lambda label: (len(label), label))
        return [name], [by_label[label] for label in labels], labels
    matches = ((_LETTERED_OPTION.fullmatch(str(name).strip()), str(name)) for name in row.values)
    by_letter = {(match[1] or match[2]).upper(): name for match, name in matches if match}
    names = []
    for letter in ascii_uppercase:
        if letter not in by_letter or str(row.get(by_letter[letter])) in ("None", "nan", ""):
            break
        names.append(by_letter[letter])
    return names, list(map(row.get, names)), []


def _places(given: Any, options: list[Any]) -> dict[AnswerForm, int]:
    """The option that the answer names in each form that it may have, the likeliest form first."""
    texts = list(map(str, options))
    letters = list(ascii_uppercase[: len(options)])
    places: dict[AnswerForm, int] = {}
    if type(given) in (int, Label) and options and isinstance(options[0], str):
        places["index"] = given
    if isinstance(given, str) and given.strip("(). ") in letters:
        places["letter"] = letters.index(given.strip("(). "))
    if str(given) in texts:
        places["text"] = texts.index(str(given))
    if isinstance(given, str) and given.isdecimal():
        places["index"] = int(given[:9])
    return places


def only_form(given: Any, row: Columns) -> AnswerForm | None:
    """None where the row leaves it open, as the answer 1 does among the options 1, 2 and 3."""
    _, options, labels = _options(row)
    forms = [form for form, place in _places(given, options).items() if place in range(len(options))]
    return forms[0] if len(forms) == 1 and not labels else None


def with_options(question: str, given: Any, row: Columns, usual: AnswerForm | None) -> tuple[str, Any]:
    """An answer that is an option's letter or index means nothing without the options. It becomes the letter."""
    names, options, labels = _options(row)
    if not 1 < len(options) <= len(ascii_uppercase) or not all(isinstance(one, str | int | float) for one in options):
        return question, given
    letters = list(ascii_uppercase[: len(options)])
    texts = list(map(str, options))
    if labels:
        if (label := str(given).strip("(). ")) not in labels:
            return question, given
        index = labels.index(label)
        given = letters[index]
    elif isinstance(given, Label) and given.name in texts:  # the options are some of the classes
        index = texts.index(given.name)
    else:
        places = _places(given, options)
        form = usual if usual in places else next(iter(places), None)
        if form is None or form == "text":
            return question, given
        index = places[form]
    if index not in range(len(options)):
        raise RowError(f"its answer {brief(given)} is not the index, from 0, of one of its {len(options)} {names[0]}")
    for name in names:
        row.take("options", name)
    labelled = [re.match(rf" ?\(?{letter}[).:]|{letter}$", text) for letter, text in zip(letters, texts, strict=True)]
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
