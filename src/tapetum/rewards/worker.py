"""The process that runs reward functions: `python -m tapetum.rewards.worker FD`."""

import asyncio
import faulthandler
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from tapetum.rewards.conventions import Signature, Verdict, open_images, read_verdict, read_verdicts
from tapetum.rewards.loading import load_reward
from tapetum.utils.user_code import describe_error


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
        if isinstance(snapshots := calls[0].get("environments"), list) and isinstance(snapshots[0], bytes):
            opened["environments"] = list(map(pickle.loads, snapshots))
        calls = [calls[0] | opened | signature.accepted(hooks)]
    if missing := sorted(signature.required - calls[0].keys()):
        return [Verdict(error=_lacking(missing))] * count
    results = [_call(function, call) for call in calls]

    async def gather() -> list[Any]:
        return await asyncio.gather(*results)

    if inspect.isawaitable(results[0]):
        results = runner.run(gather())
    verdicts = [read_verdict(r) for r in results] if signature.one_at_a_time else read_verdicts(results[0], count)
    for verdict in verdicts:
        verdict.extras |= logged
    return verdicts


def serve(connection: Connection) -> None:
    sys.path[:], terms, timeout = connection.recv()
    try:
        loaded = []
        signatures = []
        for function, kwargs, convention in pickle.loads(terms):
            loaded.append(load_reward(function, kwargs))
            signatures.append(Signature.of(*loaded[-1], convention))
    except (Exception, SystemExit) as error:
        connection.send(describe_error(error))
        return
    connection.send(signatures)
    runner = asyncio.Runner()  # one loop for good, so that a judge's client can keep its connections
    while True:
        term, calls, count = connection.recv()
        with open(os.devnull, "w") as nowhere:
            # Ends a hang by itself if the trainer is no longer there to kill it.
            faulthandler.dump_traceback_later(timeout + 10, file=nowhere, exit=True)
            try:
                verdicts = _run(partial(loaded[term][0], **loaded[term][1]), signatures[term], calls, count, runner)
            except (Exception, SystemExit) as error:
                verdicts = [Verdict(error=describe_error(error))] * count
            faulthandler.cancel_dump_traceback_later()
        connection.send(verdicts)


if __name__ == "__main__":
    try:  # noqa: SIM105
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        pass  # the trainer has gone
