"""Calling a reward function as its own trainer would, and reading what it gives back."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from tapetum.errors import brief
from tapetum.interop import trl
from tapetum.interop.signatures import RESPONSE, TRUTH, Signature
from tapetum.types import Answer, Task, Verdict

_IN_ORDER = {
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
    "pair": ("solution_str", "ground_truth"),
}


def build_calls(
    signature: Signature, task: Task, answers: Sequence[Answer], form: str, state: SimpleNamespace
) -> list[dict[str, Any]]:
    """Keyword arguments: a call for each answer, or one call for them all."""
    if signature.convention == "trl":
        return [trl.reward_call(signature, task, answers, _as_messages(signature, task, form), state)]
    if signature.convention.startswith("easyr1"):
        inputs = [{"response": answer.text, "ground_truth": task.answer} for answer in answers]
        for one, answer in zip(inputs, answers, strict=True):
            one |= {} if answer.ids is None else {"response_length": len(answer.ids)}
        inputs = [one | task.image_facts for one in inputs] if task.images else inputs
        return [{"reward_input": one} for one in inputs] if signature.one_at_a_time else [{"reward_inputs": inputs}]
    calls = [_verl_call(signature, task, answer) for answer in answers]
    if signature.one_at_a_time:
        return calls
    return [{name: [call[name] for call in calls] for name in calls[0]}]


def _verl_call(signature: Signature, task: Task, answer: Answer) -> dict[str, Any]:
    """A parameter is filled by its name, or else, if it is required, from a column or by its place."""
    kind, _, batch = signature.convention.partition("_")
    columns = task.lowered_columns
    values = {
        "data_source": columns.get("data_source"),
        "solution_str": answer.text,
        "ground_truth": task.answer,
        "extra_info": columns.get("extra_info") or {},
    }
    facts = task.image_facts
    call = {}
    used = set()
    unknown = []
    for place, name in enumerate(signature.names):
        meaning = name.removesuffix("s") if batch else name
        if name in signature.required and meaning in RESPONSE | TRUTH:
            meaning = "solution_str" if meaning in RESPONSE else "ground_truth"
        if meaning in values:
            call[name] = values[meaning]
            used.add(meaning)
        elif meaning == "conversation" and meaning not in columns:
            call[name] = answer.conversation(task)
        elif name in facts and name not in columns:
            call[name] = facts[name]
        elif name in signature.required:
            unknown.append((place, name))
    for place, name in unknown:
        if name.lower() in columns and "solution_str" in used:
            call[name] = columns[name.lower()]
        elif place < len(_IN_ORDER[kind]) and _IN_ORDER[kind][place] not in used:
            call[name] = values[_IN_ORDER[kind][place]]
    if signature.takes_any and kind == "verl":
        call |= {f"{name}s" if batch else name: value for name, value in values.items() if name not in used}
    return call


def explained(error: str, signature: Signature, task: Task, form: str) -> str:
    return trl.with_advice(error, _as_messages(signature, task, form)) if signature.convention == "trl" else error


def _as_messages(signature: Signature, task: Task, form: str) -> bool:
    return isinstance(task.prompt, list) and not signature.is_swift if form == "auto" else form == "messages"


def _lacking(names: list[str]) -> str:
    if "completion_ids" in names:
        return "it asks for completion_ids, which the row lacks. Give model.path, for its tokenizer"
    return (
        f"it asks for {', '.join(names)}, which no column of the row gives. If its parameters go by position, say how "
        "with scoring.convention=pair (response, answer), pair_batch (lists of those), verl or verl_batch."
    )


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    by_place = [p.name for p in parameters if p.kind == p.POSITIONAL_ONLY and p.name in arguments]
    by_name = {name: value for name, value in arguments.items() if name not in by_place}
    return function(*(arguments[name] for name in by_place), **by_name)


def make_calls(
    function: Callable[..., Any], signature: Signature, calls: list[dict[str, Any]], count: int, runner: asyncio.Runner
) -> list[Verdict]:
    logged: dict[str, float] = {}
    if signature.convention == "trl":
        calls = [trl.in_worker(calls[0], signature, logged)]
    if missing := sorted(signature.required - calls[0].keys()):
        return [Verdict(error=_lacking(missing))] * count
    results = [_call(function, call) for call in calls]

    async def gather() -> list[Any]:
        return await asyncio.gather(*results)

    if inspect.isawaitable(results[0]):
        results = runner.run(gather())
    verdicts = [_read_verdict(r) for r in results] if signature.one_at_a_time else _read_verdicts(results[0], count)
    return [replace(verdict, extras={**verdict.extras, **logged}) for verdict in verdicts]


def _finite(value: Any) -> float | None:
    try:
        return number if not isinstance(value, str | bytes) and math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _read_verdict(value: Any) -> Verdict:
    extras = {}
    if isinstance(value, tuple) and value:  # as verl reads a score that comes with details
        value = value[0]
    if isinstance(value, Mapping):
        key = next((key for key in ("score", "overall") if key in value), None)
        if key is None:
            return Verdict(error=f"it returned the keys {brief(list(value))}, without score or overall")
        extras = {str(name): number for name in value if name != key and (number := _finite(value[name])) is not None}
        value = value[key]
    if value is not None and _finite(value) is None:
        return Verdict(error=f"it returned {value!r:.80}, which is not a finite number")
    return Verdict(_finite(value), extras)


def _read_verdicts(values: Any, count: int) -> list[Verdict]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        return [
            Verdict(error=f"it must return a list with a value for each of {count} completions, not {values!r:.80}")
        ] * count
    return [_read_verdict(value) for value in values]
