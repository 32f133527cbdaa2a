"""What a reward worker runs."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tapetum.rewards.conventions import Signature, open_images, read_verdict, read_verdicts
from tapetum.rewards.loading import load_reward
from tapetum.rewards.snapshots import Snapshot
from tapetum.types import Verdict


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


def _run(
    function: Callable[..., Any], signature: Signature, calls: list[dict[str, Any]], count: int, runner: asyncio.Runner
) -> list[Verdict]:
    logged: dict[str, float] = {}
    if signature.convention == "trl":
        hooks = {
            "log_metric": lambda name, value: logged.update({name: float(value)}),
            "log_extra": lambda *_, **__: None,
        }
        opened = {name: open_images(calls[0][name]) for name in calls[0].keys() & {"image", "images"}}
        if isinstance(snapshots := calls[0].get("environments"), list) and isinstance(snapshots[0], Snapshot):
            opened["environments"] = [snapshot.restored() for snapshot in snapshots]
        calls = [calls[0] | opened | signature.accepted(hooks)]
    if missing := sorted(signature.required - calls[0].keys()):
        return [Verdict(error=_lacking(missing))] * count
    results = [_call(function, call) for call in calls]

    async def gather() -> list[Any]:
        return await asyncio.gather(*results)

    if inspect.isawaitable(results[0]):
        results = runner.run(gather())
    verdicts = [read_verdict(r) for r in results] if signature.one_at_a_time else read_verdicts(results[0], count)
    return [replace(verdict, extras={**verdict.extras, **logged}) for verdict in verdicts]


class RewardFunctions:
    """A worker's service. Each worker loads the functions for itself, since they may start threads or use a GPU."""

    def __init__(self, terms: list[tuple[Any, dict[str, Any], str]]) -> None:
        self._functions = []
        self._signatures = []
        self._runner = asyncio.Runner()  # one loop for good, so that a client can keep its connections
        for code, kwargs, convention in terms:
            function, left = load_reward(code, kwargs)
            self._functions.append(partial(function, **left))
            self._signatures.append(Signature.of(function, left, convention))

    def signatures(self) -> list[Signature]:
        return self._signatures

    def score(self, number: int, calls: list[dict[str, Any]], count: int) -> list[Verdict]:
        return _run(self._functions[number], self._signatures[number], calls, count, self._runner)
