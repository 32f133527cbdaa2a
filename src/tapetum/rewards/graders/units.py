"""Part a quantity from its unit, in any script."""

import re
from typing import NamedTuple

_NAMES = {
    "mm": "millimeter millimetre 毫米 мм", "cm": "centimeter centimetre 厘米 公分 センチ см", "dm": "decimeter 分米 дм",
    "m": "meter metre 米 公尺 メートル м", "km": "kilometer kilometre 千米 公里 км",
    "in": "inch inches 英寸", "ft": "foot feet 英尺", "yd": "yard", "mi": "mile 英里", "unit": "单位",
    "mg": "milligram 毫克 мг", "g": "gram 克 г", "kg": "kilogram kilo 千克 公斤 кг", "ton": "tonne 吨",
    "lb": "pound 磅", "oz": "ounce", "ml": "milliliter millilitre 毫升 мл", "l": "liter litre 升 л",
    "ms": "millisecond 毫秒", "s": "sec second 秒 с сек", "min": "minute 分钟 мин", "h": "hr hour 小时 ч",
    "day": "天", "week": "周", "month": "个月", "year": "yr 年",
    "°": "deg degree 度 градусов", "°c": "celsius 摄氏度", "°f": "fahrenheit 华氏度", "rad": "radian 弧度",
    "$": "dollar usd 美元", "cent": "¢", "€": "euro eur 欧元", "£": "gbp 英镑", "¥": "yuan rmb 元 円", "₹": "rupee",
    "mph": "mi/h", "km/h": "kph kmh", "hz": "hertz", "kw": "kilowatt", "kj": "kilojoule",
    "pa": "pascal", "mol": "mole",
    "n": "newton 牛", "j": "joule 焦", "w": "watt 瓦", "v": "volt 伏", "ω": "ohm 欧",
    "px": "pixel",
}  # fmt: skip
_UNITS = {name: unit for unit, names in _NAMES.items() for name in (unit, *names.split())}
_MAGNITUDES = {
    "hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12,
    "万亿": 12, "千万": 7, "百万": 6,
    "百": 2, "千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8, "тыс": 3, "млн": 6, "млрд": 9,
}  # fmt: skip
# Words after a number that make it another answer.
_QUALIFIER = re.compile(
    r"\b(or|and|not|more|less|fewer|than|least|most|above|below|plus|minus|over|root|factorial|dozens?|pi|"
    r"half|halves|(third|quarter|fourth|fifth|sixth|eighth|tenth|hundredth)s?|[ap]\.?m)\b|^(squared|cubed)$|"
    r"以上|以下|以内|或|不|多|半|余|分之|^的"
)
_TRAILING = re.compile(r"(?:°|[^\W\d_]|[$€£¥₹¢])(?:[^\W\d_]|[ °./'-]|\^ ?\{? ?[23] ?\}?)*$")
_CURRENCY = re.compile(r"^(-?) *([$€£¥₹]) *")
_POWERS = {2: r"\^ ?\{? ?2 ?\}?$|^square |^sq\.? |^平方| squared$", 3: r"\^ ?\{? ?3 ?\}?$|^cubic |^立方| cubed$"}


class Unit(NamedTuple):
    name: str
    known: bool

    def conflicts_with(self, other: "Unit") -> bool:
        """Unknown words may be translations of each other, unless both are in one script."""
        comparable = self.known == other.known and (self.known or self.name.isascii() == other.name.isascii())
        return comparable and not {*self.name.split()} & {*other.name.split()}


def read_unit(text: str) -> Unit:
    text = text.strip(" .").casefold()
    for power, pattern in _POWERS.items():
        if "/" not in text and (bare := re.sub(pattern, "", text)) != text and (unit := read_unit(bare)).known:
            return Unit(f"{unit.name}^{power}", True)
    if len(parts := re.split(r" ?/ ?| per |每", text, maxsplit=1)) == 2:
        units = [read_unit(part) for part in parts]
        text = "/".join(unit.name for unit in units)
        if all(unit.known for unit in units):
            return Unit(_UNITS.get(text, text), True)
    text = re.sub(r"^(°|degrees?) ?(?:(c|f)|(c)elsius|(f)ahrenheit)$", lambda m: f"°{m[2] or m[3] or m[4]}", text)
    singular = text.removesuffix("s") if len(text) > 2 else text
    name = _UNITS.get(text) or _UNITS.get(singular)
    return Unit(name, True) if name else Unit(singular, False)


def is_unit_or_magnitude(word: str) -> bool:
    return read_unit(word).known or word.casefold().startswith(tuple(_MAGNITUDES))


def _may_be_a_product(words: str, spaced: bool, lone_letter_is_unit: bool) -> bool:
    if not words.isascii() or words[0] == "$":
        return False
    letters = re.match(r"[a-zA-Z]*", words)[0]  # type: ignore[index]
    if read_unit(words).known:
        return len(letters) == 1 and not (spaced or lone_letter_is_unit or "/" in words)
    return len(letters) < 3 or not spaced or not re.search("[aeiouy]", letters)


def split_unit(text: str, lone_letter_is_unit: bool) -> tuple[str, Unit | None]:
    """`5m` may be metres or a product, so the caller decides. Words such as `million` go into the quantity."""
    unit = None
    if currency := _CURRENCY.match(text):
        text = currency[1] + text[currency.end() :]
        unit = read_unit(currency[2])
    quantity = re.match(r".*(?:(?<!\^)(?<!\^\{)(?<!\^ )\d+(?:\^\{?\d\}?)?[})\]]*|\\pi|%|\))", text)
    rest = text[quantity.end() :] if quantity else ""
    words = rest.strip().strip("{}") if rest.strip().startswith("{") else rest.strip()
    if not quantity or not _TRAILING.match(words) or _QUALIFIER.search(words.casefold()):
        return text, unit
    if words.casefold() in ("percent", "per cent"):
        return f"{quantity[0]}%", unit
    if not read_unit(words).known:
        for name, zeros in _MAGNITUDES.items():
            if words.casefold().startswith(name):
                left = words[len(name) :].removeprefix("s ").strip(" .")
                return f"({quantity[0]})\\times 10^{{{zeros}}}", read_unit(left) if left else unit
    if _may_be_a_product(words, rest[0] in " {", lone_letter_is_unit):
        return text, unit
    return quantity[0], read_unit(words)
