"""The workers that play episodes."""

from functools import partial
from pathlib import Path
from typing import Any

from tapetum.chat.formats import ChatFormat
from tapetum.config.schema import Config
from tapetum.envs.session import Session, Setup
from tapetum.errors import UserError
from tapetum.workers.pool import CallFailed, ProcessPool

# A fork cannot follow a library's threads, and there are enough processes to fill the cores.
_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def _require_code(key: str, code: Any, built_in: bool) -> None:
    if isinstance(code, str) and not built_in:
        file = code.rpartition(":")[0]
        if not file.endswith(".py"):
            known = "gymnasium:ID" if key == "environment" else "zoom"
            raise UserError(f"{key}: {code} is neither file.py:name nor built in ({known})")
        if not Path(file).is_file():
            raise UserError(f"{key}: there is no file {file}")


class Environments:
    """The user's code is loaded once, in the background, and a worker is forked for each episode under way."""

    def __init__(self, config: Config, chat_format: ChatFormat) -> None:
        _require_code("environment", config.environment, str(config.environment).startswith("gymnasium:"))
        for tool in config.tools:
            _require_code("tools", tool.function, tool.function == "zoom")
        tools = [(tool.function, tool.kwargs) for tool in config.tools]
        setup = Setup(config.environment, config.environment_kwargs, tools, chat_format, config.data.max_image_pixels)
        size = max(config.rollout.env_workers, config.rollout.group, config.eval.samples)
        self.key = "tools" if config.environment is None else "environment"
        self.pool = ProcessPool(self.key, partial(Session, setup), size, preload=True, variables=_VARIABLES)
        self.tool_schemas: list[dict[str, Any]] = []

    async def load(self) -> None:
        """Waits until the code is loaded, and raises what went wrong."""
        try:
            self.tool_schemas = await self.pool.call(600, Session.tool_schemas)
        except CallFailed as error:
            raise UserError(f"{self.key}: {error}") from None
