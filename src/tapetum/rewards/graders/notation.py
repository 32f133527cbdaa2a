"""Maths as people type it, into LaTeX."""

import re
import unicodedata

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿˣ]+")
_SUBSCRIPTS = re.compile("[₀₁₂₃₄₅₆₇₈₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SYMBOLS = {
    "−": "-", "–": "-", "—": "-", "‐": "-", "⁄": "/", "∕": "/", "∶": ":", "〜": "~", "。": ".", "、": ",", "٫": ".",
    "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "∙": r"\cdot ", "∗": "*", "÷": "/", "±": r"\pm ",
    "≤": r"\le ", "⩽": r"\le ", "≦": r"\le ", "≥": r"\ge ", "⩾": r"\ge ", "≧": r"\ge ", "≠": r"\ne ", "≈": r"\approx ",
    "∞": r"\infty ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∅": r"\emptyset ", "∠": r"\angle ",
    "△": r"\triangle ", "→": r"\to ", "π": r"\pi ",
}  # fmt: skip
_GREEK = re.compile(r"(?<![α-ω])[αβγδθλφω](?![α-ω])")
_ROOT = re.compile(r"(?:[√∛∜]|(?<![\\a-z])sqrt|根号|\\sqrt(?=\s*\())\s*")
_OPERAND = re.compile(r"\d+(?:\.\d+)?|\\[a-z]+|[a-zA-Z]")
_POWER = re.compile(r"\^\s*(?=[(\d-])")
_NUMBER_WORDS = {
    **{word: value for value, word in enumerate(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
    )},
    **{word: value for value, word in enumerate("零一二三四五六七八九十")},
}  # fmt: skip


def _narrow(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def ordinary_characters(text: str) -> str:
    """Full-width forms and other scripts' digits as ASCII. Powers and fractions keep their meaning."""
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{_narrow(match[0])}}}", text)
    text = _SUBSCRIPTS.sub(lambda match: f"_{{{_narrow(match[0])}}}", text)
    text = _VULGAR_FRACTION.sub(lambda match: r"\frac{{{}}}{{{}}}".format(*_narrow(match[0]).split("⁄")), text)
    text = _narrow(text.replace("º", "°").replace("˚", "°").replace("㎡", "m^{2}").replace("㎠", "cm^{2}"))
    text = re.sub(r"[^\x00-\x7f]", lambda match: str(unicodedata.decimal(match[0], match[0])), text)
    text = _GREEK.sub(lambda match: f"\\{unicodedata.name(match[0]).split()[-1].lower()} ", text)
    return text.translate(str.maketrans(_SYMBOLS)).replace("\\lamda", "\\lambda")


def _operand(text: str, start: int) -> tuple[str, int]:
    """The bracketed group, number or symbol at `start`, and where it ends."""
    if text[start : start + 1] in ("(", "{"):
        depth = 0
        for end in range(start, len(text)):
            depth += (text[end] in "({") - (text[end] in ")}")
            if not depth:
                return text[start + 1 : end], end + 1
    sign = "-" if text[start : start + 1] == "-" else ""
    match = _OPERAND.match(text, start + len(sign))
    return (sign + match[0], match.end()) if match else ("", start)


def to_latex(text: str) -> str:
    """For text that has been through `ordinary_characters`."""
    if text.casefold() in _NUMBER_WORDS:
        return str(_NUMBER_WORDS[text.casefold()])
    text = text.replace("**", "^").replace("<=", r"\le ").replace(">=", r"\ge ")
    for match in reversed(list(_ROOT.finditer(text))):  # from the last, so that inner ones are done first
        inner, end = _operand(text, match.end())
        degree = {"∛": "[3]", "∜": "[4]"}.get(match[0][0], "")
        text = f"{text[: match.start()]}\\sqrt{degree}{{{inner}}}{text[end:]}"
    for match in reversed(list(_POWER.finditer(text))):
        inner, end = _operand(text, match.end())
        text = f"{text[: match.start()]}^{{{inner}}}{text[end:]}"
    text = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)(?![a-zA-Z])", r"\\\1 ", text)
    text = re.sub(r"(\d+)分之(\d+)", r"\\frac{\2}{\1}", text)
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)", r"(\1\\times 10^{\2})", text)
    mixed = r"(?<![\w.^/}])(\d+)(?:(?: +|又)(\d+)/(\d+)|又? *\\[dt]?frac *\{ *(\d+) *\} *\{ *(\d+) *\})(?![\d.])"
    text = re.sub(mixed, lambda m: f"({m[1]}+\\frac{{{m[2] or m[4]}}}{{{m[3] or m[5]}}})", text)
    return re.sub(r"(?<![\d.])\d{1,3}(?: \d{3})+(?!\d)", lambda match: match[0].replace(" ", ""), text)
