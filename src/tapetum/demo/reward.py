import re


def first_color(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    """1 if the first colour word is the right one."""
    found = [re.search(r"\b(red|green|blue|yellow)\b", completion.lower()) for completion in completions]
    return [float(match is not None and match[0] == right) for match, right in zip(found, answer, strict=True)]
