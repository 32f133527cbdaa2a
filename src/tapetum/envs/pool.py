"""The workers that play episodes."""

import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tapetum.chat.formats import ChatFormat
from tapetum.config.schema import Config, McpTools, Tool
from tapetum.envs.mcp import McpServer
from tapetum.envs.session import Session, Setup
from tapetum.errors import UserError
from tapetum.workers.pool import HERE, CallFailed, Machines, WorkerPool

Service = TypeVar("Service")
# A fork cannot follow a library's threads, and there are enough processes to fill the cores.
_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def require_code(key: str, code: Any, built_in: str = "") -> None:
    """`built_in` says what else the key could have been."""
    if isinstance(code, str):
        file = code.rpartition(":")[0]
        if not file.endswith(".py"):
            raise UserError(
                f"{key}: {code} is neither file.py:name nor built in ({built_in})"
                if built_in
                else f"{key}: {code} is not file.py:function"
            )
        if not Path(file).is_file():
            raise UserError(f"{key}: there is no file {file}")


def episode_pool(
    key: str,
    make_service: Callable[[], Service],
    config: Config,
    variables: Mapping[str, str] = {},
    machines: Machines = HERE,
) -> WorkerPool[Service]:
    """The user's code is loaded once, and a worker is forked for each episode under way."""
    size = max(config.rollout.env_workers, config.rollout.group, config.eval.samples)
    return machines.pool(key, make_service, size, preload=True, variables={**_VARIABLES, **variables})


class Environments:
    """Their code is loaded in the background."""

    def __init__(self, config: Config, chat_format: ChatFormat, machines: Machines) -> None:
        if not str(config.environment).startswith("gymnasium:"):
            require_code("environment", config.environment, "gymnasium:ID")
        tools = [(tool.function, tool.kwargs) for tool in config.tools if isinstance(tool, Tool)]
        for function, _ in tools:
            if function != "zoom":
                require_code("tools", function, "zoom")
        servers = [McpServer(one.address, one.env, one.headers) for one in config.tools if isinstance(one, McpTools)]
        if servers and not importlib.util.find_spec("mcp"):
            raise UserError("tools: an MCP server needs the package mcp: install the extra named mcp")
        setup = Setup(
            config.environment, config.environment_kwargs, tools, servers, chat_format, config.data.max_image_pixels
        )
        self.key = "tools" if config.environment is None else "environment"
        self.pool = episode_pool(self.key, partial(Session, setup), config, machines=machines)
        self.tool_schemas: list[dict[str, Any]] = []

    async def load(self) -> None:
        """Waits until the code is loaded, and raises what went wrong."""
        try:
            self.tool_schemas = await self.pool.call(600, Session.tool_schemas)
        except CallFailed as error:
            raise UserError(f"{self.key}: {error}") from None
