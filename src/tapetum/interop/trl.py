"""How TRL, R1-V and ms-swift call a reward function: once for a group, with a list for each column."""

import io
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tapetum.interop.signatures import TRUTH, Signature, plural
from tapetum.types import Answer, Task

# What Python says when code that expects messages gets text, and the other way round.
_WANTS_MESSAGES = re.compile(r"string indices must be|'str' object has no attribute 'get'|string index out of range")
_WANTS_TEXT = re.compile(r"\bMessages\b|unhashable type")


class Messages(list[dict[str, Any]]):
    """A completion as TRL's messages. `in` and `==` with a string read its text, where a list would just say no."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer.messages)
        self.text = answer.text

    def __contains__(self, item: object) -> bool:
        return item in self.text if isinstance(item, str) else super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        return self.text == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def reward_call(
    signature: Signature, task: Task, answers: Sequence[Answer], as_messages: bool, state: SimpleNamespace
) -> dict[str, Any]:
    lowered = task.lowered_columns
    columns = {str(name): value for name, value in task.columns.items() if name != "prompt"}
    columns |= {
        name: lowered[name.lower()] for name in signature.names if name not in columns and name.lower() in lowered
    }
    # A verl row may have an `answer` column beside its ground truth, and a function that asks for it gets it.
    if task.answer is not None and (lowered.get("answer") is None or "reward_model" not in lowered):
        columns["answer"] = task.answer
    if task.answer is not None:
        columns |= dict.fromkeys(signature.required & (TRUTH | plural(TRUTH)) - columns.keys(), task.answer)
    facts = {name: value for name, value in task.image_facts.items() if task.images or name in signature.names}
    offered = {
        **{name: [value] * len(answers) for name, value in {**facts, **columns}.items()},
        "prompts": [answer.prompt(task) for answer in answers],
        "completions": [Messages(answer) if as_messages else answer.text for answer in answers],
        "trainer_state": state,
    }
    if answers[0].ids is not None:
        offered["completion_ids"] = [answer.ids for answer in answers]
    if "conversation" in signature.names and "conversation" not in columns:
        offered["conversation"] = [answer.conversation(task) for answer in answers]
    if all(snapshots := [answer.transcript and answer.transcript.snapshot for answer in answers]):
        offered["environments"] = snapshots
    if signature.is_swift:
        offered["messages"] = [answer.conversation(task) for answer in answers]
        offered |= {"response_token_ids": offered["completion_ids"]} if "completion_ids" in offered else {}
    return signature.accepted(offered)


def open_images(value: Any) -> Any:
    """TRL's functions get PIL images where a dataset stores their bytes."""
    if isinstance(value, list):
        return [open_images(item) for item in value]
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        from PIL import Image

        return Image.open(io.BytesIO(value["bytes"]))
    return value


def in_worker(call: dict[str, Any], signature: Signature, logged: dict[str, float]) -> dict[str, Any]:
    """Adds what cannot travel between processes. `logged` takes the function's metrics."""
    hooks = {"log_metric": lambda name, value: logged.update({name: float(value)}), "log_extra": lambda *_, **__: None}
    opened = {name: open_images(call[name]) for name in call.keys() & {"image", "images"}}
    if isinstance(snapshots := call.get("environments"), list) and hasattr(snapshots[0], "restored"):
        opened["environments"] = [snapshot.restored() for snapshot in snapshots]
    return call | opened | signature.accepted(hooks)


def with_advice(error: str, as_messages: bool) -> str:
    form, sign = ("text", _WANTS_TEXT) if as_messages else ("messages", _WANTS_MESSAGES)
    advice = f". If it expects completions as {form}, set scoring.completions={form}"
    return error + advice if sign.search(error) else error
