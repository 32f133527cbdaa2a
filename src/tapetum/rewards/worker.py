"""What a reward worker runs."""

import asyncio
from functools import partial
from typing import Any

from tapetum.interop.rewards import make_calls
from tapetum.interop.signatures import Signature
from tapetum.rewards.images import remove_image_files
from tapetum.rewards.loading import load_reward
from tapetum.types import Verdict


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
        try:
            return make_calls(self._functions[number], self._signatures[number], calls, count, self._runner)
        finally:
            remove_image_files()
