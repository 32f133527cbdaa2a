"""The user's agent, inside the process that runs it."""

import asyncio
import inspect
import os
import sys
from typing import Any

from tapetum.envs.calling import arguments_for, as_number, find, seed_everything
from tapetum.utils.event_loop import cancel_others
from tapetum.utils.user_code import forget_user_code


class Agent:
    """A worker's service, which plays one episode at a time."""

    def __init__(self, code: Any, base_url: str) -> None:
        os.nice(15)  # hundreds of clients encode images at once. The sampler and the image workers go first
        self.code = code
        self.base_url = base_url
        self.function = find(code)
        self.parameters = inspect.signature(self.function).parameters
        self._runner = asyncio.Runner()  # one loop for all episodes, since frameworks keep their clients' connections

    def names(self) -> set[str] | None:
        """Of the arguments that it takes. None if it takes any."""
        takes_any = any(one.kind == one.VAR_KEYWORD for one in self.parameters.values())
        return None if takes_any else set(self.parameters)

    def play(self, api_key: str, row: dict[str, Any], seed: int) -> float | None:
        seed_everything(seed)
        os.environ["OPENAI_API_KEY"] = api_key
        if "openai" in sys.modules:  # its module-level client would keep the first key that it read
            vars(sys.modules["openai"])["api_key"] = api_key
        if "api_key" not in self.parameters:  # and so may a client that the user's files keep
            forget_user_code()
            self.function = find(self.code)
        offered = {**row, "base_url": self.base_url, "api_key": api_key}
        reward = self.function(**arguments_for(self.function, offered, seed))
        if inspect.iscoroutine(reward):
            try:
                reward = self._runner.run(reward)
            finally:
                self._runner.run(cancel_others())
        return None if reward is None else as_number(reward, "what it returns is its reward, and")
