"""The process that runs reward functions: `python -m tapetum.rewards.worker FD`."""

import asyncio
import faulthandler
import importlib
import importlib.util
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tapetum.rewards.builtin import BUILT_IN
from tapetum.rewards.conventions import Signature, Verdict, open_images, read_verdict, read_verdicts


def _load(function: Any) -> Callable[..., Any]:
    if callable(function):
        return function
    if function in BUILT_IN:
        if function == "math":
            BUILT_IN[function]("1", "1")  # loads its parser now, and not within the first timeout
        return BUILT_IN[function]
    file, _, name = function.rpartition(":")
    path = Path(file)
    key = f"_tapetum_reward_{abs(hash(path))}"
    if key not in sys.modules:
        sys.path.insert(0, str(path.parent))  # for the files beside it
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec is not None and spec.loader is not None
        sys.modules[key] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[key])
    if not callable(found := getattr(sys.modules[key], name, None)):
        raise LookupError(f"{path} has no function {name}")
    return found


def _describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _run(
    function: Callable[..., Any], signature: Signature, calls: list[dict[str, Any]], count: int, runner: asyncio.Runner
) -> list[Verdict]:
    logged: dict[str, float] = {}
    if signature.is_trl:
        hooks = {
            "log_metric": lambda name, value: logged.update({name: float(value)}),
            "log_extra": lambda *_, **__: None,
        }
        images = {name: open_images(calls[0][name]) for name in calls[0].keys() & {"image", "images"}}
        calls = [calls[0] | images | signature.accepted(hooks)]
    results = [function(**call) for call in calls]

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
        loaded = [(_load(function), kwargs) for function, kwargs in pickle.loads(terms)]
        signatures = [Signature.of(function) for function, _ in loaded]
    except (Exception, SystemExit) as error:
        connection.send(_describe(error))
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
            except Exception as error:
                verdicts = [Verdict(error=_describe(error))] * count
            faulthandler.cancel_dump_traceback_later()
        connection.send(verdicts)


if __name__ == "__main__":
    try:  # noqa: SIM105
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        pass  # the trainer has gone
