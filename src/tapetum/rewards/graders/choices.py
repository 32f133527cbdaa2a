"""Which option of a multiple-choice question a response picks."""

import re
import unicodedata

from tapetum.rewards.graders.answers import final_answer

_LETTER = (
    r"(?:option |choice |选项)?[\s(\[【'\"“]*(?<![A-Za-z])(?P<letter>[A-Z]|[a-z](?=[).]|$))(?![A-Za-z0-9']|\.[a-z])"
)
_STATEMENTS = [
    re.compile(pattern, re.M)
    for pattern in (
        rf"(?i:answer|(?:correct|right|best|final|my) (?:option|choice))"
        r"(?i: is| would be| should be| must be|\"?\s*[:=])"
        rf"(?i: therefore| thus| clearly)?[\s:]*(?i:option |choice )?{_LETTER}",
        rf"(?i:\b(?:choose|pick|select|go with)) (?i:option |choice )?{_LETTER}",
        rf"{_LETTER}\)? is (?:the )?(?:correct|right|best|answer)",
        rf"(?:答案|正确的?选项|正确的)(?:应该|应当|应)?(?:是|为|选|:)?:?\s*{_LETTER}",
        rf"(?<![不能误错])(?:选择|选)(?!项):?\s*{_LETTER}",
        rf"{_LETTER}\)?\s*(?:选项|项)?(?:是正确|正确|符合题意)",
    )
]
_DISOWNED = re.compile(
    r"(?:\b(?:if|whether|not|n't|wrong|incorrect|tempting|might|may)\b|n't|如果|假设|若|错误|不)[^.,;:\n]{0,25}$", re.I
)
_HEDGE = re.compile(
    r"\)?\s*(?:or|and|/|或者?|和|、)\s*\(?[A-Z](?![A-Za-z])(?!\)? (?:is|are|was) )"
    r"|\)?\s*,\s*\(?[A-Z]\)?\s*(?:[.,]|or|and|$)"
)
_ARTICLE = re.compile(r" (?!because|since|as|is|and|or|which|but|not|given|based|with|for)[a-z]")
_MENTION = re.compile(rf"(?i:answer|option|choice|选项)(?i: is)?[\s:]*{_LETTER}")
_LABEL = re.compile(r"(?:^|\s)\(?([A-Z])[).:、](?=\s|$|[^\x00-\x7f])")


def chosen_letter(response: str) -> str | None:
    text = unicodedata.normalize("NFKC", final_answer(response)).replace("。", ". ")
    text = re.sub(r"[*$`]|\\[()]", "", text).strip()
    if alone := re.fullmatch(r"[\s(\[【]*([A-Za-z])[\s)\]】.:]*", text):
        return alone[1].upper()
    stated = [match for pattern in _STATEMENTS for match in pattern.finditer(text) if _is_meant(match, text)]
    if stated:
        last = max(stated, key=lambda match: match.start("letter"))
        return None if _HEDGE.match(text, last.end()) else last["letter"].upper()
    labels = [label for label in _LABEL.finditer(text) if not text[: label.start()].endswith("not")]
    # An opening label picks its option, unless the response goes on to list the others.
    listed = any(
        label[0].strip()[0] == "(" or text[label.end() :].strip() for label in labels[1:] if label[1] != labels[0][1]
    )
    if labels and labels[0].start() == 0 and not listed:
        return None if _HEDGE.match(text, labels[0].end()) else labels[0][1]
    mentions = [match for match in _MENTION.finditer(text) if _is_meant(match, text)]
    if any(_HEDGE.match(text, match.end()) for match in mentions):
        return None
    named = {match["letter"].upper() for match in mentions} or {label[1] for label in labels}
    return named.pop() if len(named) == 1 else None


def _is_meant(match: re.Match[str], text: str) -> bool:
    is_word = match["letter"] in "AI" and _ARTICLE.match(text, match.end("letter"))
    rejected = re.match(r"\)? ?(?:is (?:wrong|incorrect|not)|错|不[对正符是])", text[match.end("letter") :])
    return not (is_word or rejected or _DISOWNED.search(text[max(0, match.start() - 40) : match.start()]))
