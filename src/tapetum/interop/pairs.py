"""Preference pairs, as TRL, LLaMA-Factory, ms-swift, RLAIF-V, RLHF-V and hh-rlhf store them."""

import json
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from tapetum.chat.messages import Message
from tapetum.errors import RowError
from tapetum.interop.cells import Columns
from tapetum.interop.messages import read_turns

Paired = dict[str, tuple[str, list[Message]]]  # for `chosen` and `rejected`: the column, and its turns
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def unpacked(values: dict[str, Any]) -> dict[str, Any]:
    """RLHF-V keeps the question and both replies as JSON in one column."""
    if isinstance(text := values.get("text"), str) and text.startswith("{") and '"chosen"' in text:
        with suppress(ValueError):
            return {**json.loads(text), **values}
    return values


def transcript(cell: Any) -> list[Message]:
    """The turns of hh-rlhf's text, and none for anything else."""
    if not isinstance(cell, str) or not cell.startswith("\n\nHuman:"):
        return []
    _, *pieces = _SPEAKER.split(cell)
    roles = ["user" if speaker == "Human" else "assistant" for speaker in pieces[::2]]
    return [{"role": role, "content": text} for role, text in zip(roles, pieces[1::2], strict=True)]


def _is_whole(turns: list[Message]) -> bool:
    """As against a reply, which goes on from a prompt."""
    return bool(turns) and turns[0]["role"] in ("system", "user")


def own_prompt(cell: Any, paired: Paired, row: Columns) -> list[Message] | None:
    """The turns that two whole conversations share. As in TRL, they go before a prompt column that holds text."""
    whole = [(name, turns) for name, turns in paired.values() if _is_whole(turns)]
    if not whole or (cell is not None and "chosen" not in paired):
        return None
    (name, chosen), (_, rejected) = whole[0], whole[-1]
    row.take("prompt", name)
    shared = [one for one, _ in takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False))]
    if len(whole) == 1 or not any(turn["role"] == "user" for turn in shared):
        shared = list(takewhile(lambda turn: turn["role"] != "assistant", chosen))
    return [*_lead_in(cell, chosen), *shared]


def _lead_in(cell: Any, chosen: list[Message]) -> list[Message]:
    """TRL puts a prompt of messages before replies that start with a user's turn. Some sets only repeat it there."""
    turns = [] if cell is None else read_turns(cell)
    return [] if isinstance(turns, str) or turns[0:1] == chosen[:1] else turns


def conversations(prompt: list[Message], last: list[Message], paired: Paired, row: Columns) -> list[list[Message]]:
    """The chosen and the rejected one. `last` is the reply that the row holds outside its `paired` columns."""
    for role, (name, _) in paired.items():
        row.take(role, name)
    if "rejected" not in paired or not ("chosen" in paired or last):
        return [prompt, prompt]  # a bad row, which is skipped and counted when it is built
    name, rejected = paired["rejected"]
    if "chosen" not in paired:
        if name == "rejected_response" and not _is_whole(rejected):  # ms-swift's replaces all after the last question
            asked = max((place for place, turn in enumerate(prompt) if turn["role"] == "user"), default=len(prompt))
            rejected = [*prompt[: asked + 1], *rejected]
        return [[*prompt, *last], rejected if _is_whole(rejected) else [*prompt, *rejected]]
    _, chosen = paired["chosen"]
    if _is_whole(chosen) != _is_whole(rejected):
        raise RowError("one of chosen and rejected is a whole conversation, and the other only a reply")
    if _is_whole(chosen):
        lead_in = list(takewhile(lambda turn: turn is not chosen[0], prompt))
        return [[*lead_in, *chosen], [*lead_in, *rejected]]
    if last and [turn["content"] for turn in last] != [turn["content"] for turn in chosen]:
        raise RowError("its prompt ends with a reply that is not the chosen one")
    return [[*prompt, *chosen], [*prompt, *rejected]]
