"""Calling the user's environment or agent."""

import asyncio
import inspect
import math
import random
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from tapetum.envs.observations import Nonsense
from tapetum.errors import brief
from tapetum.interop.trl import open_images
from tapetum.utils.user_code import load_file


def find(code: Any) -> Any:
    if not isinstance(code, str):
        return code
    file, _, name = code.rpartition(":")
    return attrgetter(name)(load_file(Path(file)))


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def arguments_for(function: Callable[..., Any], row: dict[str, Any], seed: int) -> dict[str, Any]:
    """The columns that it asks for. A row's own seed wins."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    offered = {**row, "seed": seed if row.get("seed") is None else row["seed"]}
    given = {str(name): value for name, value in offered.items() if takes_any or name in parameters}
    return given | {name: open_images(given[name]) for name in given.keys() & {"image", "images"}}


def as_number(value: Any, what: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(float(value)):
            return float(value)
    raise Nonsense(f"{what} must be a finite number, not {brief(repr(value))}")


class OneTask:
    """Awaits things for plain code, all in one task, since anyio's clients close only in the task that opened them."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._jobs: asyncio.Queue[tuple[Awaitable[Any], asyncio.Future[Any]]] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._outcome: asyncio.Future[Any] | None = None

    def __call__(self, value: Any) -> Any:
        """Gives any other value as it is."""
        if not inspect.isawaitable(value):
            return value
        self._task = self._task or self._loop.create_task(self._work())
        if self._outcome is not None and not self._outcome.done():  # a signal has broken into the last one
            self._task.cancel()
        self._outcome = self._loop.create_future()
        self._jobs.put_nowait((value, self._outcome))
        result, error = self._loop.run_until_complete(self._outcome)
        if error is not None:
            raise error
        return result

    async def _work(self) -> None:
        while True:
            with suppress(asyncio.CancelledError):  # from a client whose server has gone; it is closed in this task too
                awaitable, outcome = await self._jobs.get()
                try:
                    outcome.set_result((await awaitable, None))
                except BaseException as error:
                    outcome.set_result((None, error))
