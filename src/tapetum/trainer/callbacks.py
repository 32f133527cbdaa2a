"""A user's functions that watch a run, and may stop it."""

import logging
from typing import Any

from tapetum.config.schema import Config
from tapetum.utils.user_code import load_function

log = logging.getLogger("tapetum")


class Callbacks:
    """Each gets an event and its line of metrics. One that gives a true value ends the run there."""

    def __init__(self, config: Config) -> None:
        self._functions = [load_function(function, "callbacks") for function in config.callbacks]
        self.stopping = False

    def __call__(self, event: str, line: dict[str, Any]) -> None:
        for function in self._functions:
            if function(event, dict(line)) and not self.stopping:
                log.info("A callback stops the run at step %d.", line["step"])
                self.stopping = True
