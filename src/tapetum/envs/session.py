"""One episode's environment and tools, inside the process that plays it."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tapetum.chat.calls import Call
from tapetum.chat.formats import ChatFormat
from tapetum.chat.replies import parse_reply
from tapetum.envs.calling import OneTask, arguments_for, as_number, find, seed_everything
from tapetum.envs.gym import Gymnasium
from tapetum.envs.mcp import Connections, McpServer
from tapetum.envs.observations import Nonsense, Part, observation_parts, result_parts
from tapetum.envs.tools import PromptImage, as_declared, function_schema, is_a_function, zoom, zoom_schema
from tapetum.errors import brief
from tapetum.interop.verl import VerlTool, provide_verl, verl_tool
from tapetum.rewards.snapshots import Snapshot
from tapetum.utils.secrets import expanded, redacted
from tapetum.workers.server import USER_ERRORS

_NOT_TOOLS = ("reset", "get_reward", "close")


class Setup(NamedTuple):
    """The config's part of it."""

    environment: Any
    kwargs: dict[str, Any]
    tools: list[tuple[Any, dict[str, Any]]]
    servers: list[McpServer]
    format: ChatFormat
    max_image_pixels: int


@dataclass
class Reply:
    """To one turn."""

    said: dict[str, Any]  # the turn as a message, with its calls apart from its text
    answer: str  # without its thought and its calls
    messages: list[dict[str, Any]] = field(default_factory=list)
    reward: float | None = None
    done: bool = False
    truncated: bool = False
    calls: int = 0
    call_errors: int = 0


class Toolkit:
    """The user's code, loaded once."""

    def __init__(self, setup: Setup) -> None:
        provide_verl()
        self.setup = setup = setup._replace(kwargs=expanded(setup.kwargs))
        if setup.servers:
            __import__("mcp")  # now, and not in every process
        self.make_environment: Callable[[], Any] | None = None
        if isinstance(setup.environment, str) and setup.environment.startswith("gymnasium:"):
            self.make_environment = partial(Gymnasium, setup.environment.removeprefix("gymnasium:"), **setup.kwargs)
            with suppress(ImportError):  # now, and not in every process; making one names what is missing
                __import__("gymnasium")
        elif setup.environment is not None:
            self.make_environment = partial(find(setup.environment), **setup.kwargs)
        self.tools: dict[str, Any] = {}
        self.schemas: dict[str, dict[str, Any]] = {}
        for code, given in setup.tools:
            kwargs = expanded(given)
            tool = zoom if code == "zoom" else find(code)
            if tool is zoom:
                schema = zoom_schema(setup.format.boxes_in_pixels)
            elif adapted := verl_tool(tool, kwargs):
                tool, schema = adapted, adapted.schema
            elif not is_a_function(tool):
                raise Nonsense(
                    f"a tool must be a function, and this is a {type(tool).__name__}. A framework's own tools work "
                    "inside an `agent`."
                )
            else:
                tool = partial(tool, **kwargs)
                schema = function_schema(tool)
            self.add(schema, tool)

    def add(self, schema: dict[str, Any], tool: Any) -> None:
        if (name := schema["function"]["name"]) in self.schemas:
            raise ValueError(f"two tools are named {name}")
        self.schemas[name] = schema
        self.tools[name] = tool

    def describe_methods(self) -> list[dict[str, Any]]:
        """Without `step`, the environment is TRL's kind, whose public methods are tools. It takes one to know."""
        if self.make_environment is None:
            return []
        environment = self.make_environment()
        try:
            if not hasattr(environment, "reset"):
                raise Nonsense(f"{type(environment).__name__} has no reset method")
            members = [] if hasattr(environment, "step") else inspect.getmembers(type(environment), inspect.isfunction)
            names = [name for name, _ in members if not name.startswith("_") and name not in _NOT_TOOLS]
            return [function_schema(getattr(environment, name)) for name in names]
        finally:
            if inspect.isawaitable(closing := getattr(environment, "close", lambda: None)()):
                asyncio.run(closing)  # type: ignore[arg-type]


class Session:
    """A worker's service, which plays one episode at a time."""

    def __init__(self, setup: Setup) -> None:
        self.toolkit = Toolkit(setup)
        self.environment: Any = None
        self.connections: Connections | None = None

    @cached_property
    def _await(self) -> OneTask:
        """Not made before the fork, which would share its event loop among the workers."""
        return OneTask()

    def tool_schemas(self) -> list[dict[str, Any]]:
        """Each of a server's has that server's number under `mcp`."""
        servers = self.toolkit.setup.servers
        served = self._await(Connections(servers, [], 0).tool_schemas()) if servers else []
        schemas = [*self.toolkit.schemas.values(), *self.toolkit.describe_methods(), *served]
        for name, count in Counter(schema["function"]["name"] for schema in schemas).items():
            if count > 1:
                raise Nonsense(f"two tools are named {name}")
        return schemas

    def reset(
        self, row: dict[str, Any], seed: int, images: list[PromptImage], schemas: list[dict[str, Any]]
    ) -> list[Part]:
        """`schemas` are those of all tools, the environment's methods among them."""
        seed_everything(seed)
        self.row = row
        self.images = images
        self.schemas = {schema["function"]["name"]: schema["function"] for schema in schemas}
        self.served = {schema["function"]["name"]: schema["mcp"] for schema in schemas if "mcp" in schema}
        setup = self.toolkit.setup
        self.connections = Connections(setup.servers, images, setup.max_image_pixels) if self.served else None
        if self.toolkit.make_environment is None:
            return []
        self.environment = self.toolkit.make_environment()
        observation = self._await(self.environment.reset(**arguments_for(self.environment.reset, row, seed)))
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            observation = observation[0] if "type" not in observation[1] else observation  # Gymnasium's, with its info
        return [] if observation is None else observation_parts(observation)

    def step(self, text: str, thinking: bool) -> Reply:
        _, answer, calls, content = parse_reply(text, thinking, self.toolkit.setup.format, self.schemas)
        reply = Reply({"role": "assistant", "content": content}, answer, calls=len(calls))
        if readable := [{"name": call.name, "arguments": call.arguments} for call in calls if not call.fault]:
            reply.said["tool_calls"] = [{"type": "function", "function": function} for function in readable]
        for call in calls:
            try:
                parts, reward = self._call(call)
            except USER_ERRORS as error:
                said = str(error) if isinstance(error, Exception) else repr(error)
                parts = observation_parts(f"Error: {brief(redacted(said) or type(error).__name__, 1000)}")
                reward = None
                reply.call_errors += 1
            if reward is not None:
                reply.reward = (reply.reward or 0.0) + as_number(reward, "a tool's reward")
            reply.messages.append({"role": "tool", "name": call.name, "content": parts})
        if not calls and hasattr(self.environment, "step"):
            self._step_environment(answer if isinstance(self.environment, Gymnasium) else text, reply)
        elif not calls:
            reply.done = True
        return reply

    def _call(self, call: Call) -> tuple[list[Part], float | None]:
        if call.fault or call.name not in self.schemas:
            raise ValueError(
                call.fault or f"there is no tool {brief(call.name)}. The tools are {', '.join(self.schemas)}"
            )
        if self.connections is not None and call.name in self.served:
            return observation_parts(self._await(self.connections.call(self.served[call.name], call))), None
        tool = self.toolkit.tools.get(call.name) or getattr(self.environment, call.name)
        if isinstance(tool, VerlTool):
            observation, reward = self._await(tool(call.arguments, self.row))
            return observation_parts(observation), reward
        if tool is zoom:
            tool = partial(
                zoom, self.images, self.toolkit.setup.format.boxes_in_pixels, self.toolkit.setup.max_image_pixels
            )
        elif fixed := call.arguments.keys() & getattr(tool, "keywords", {}).keys():
            raise ValueError(f"{call.name} takes no argument {fixed.pop()}")
        return result_parts(self._await(tool(**as_declared(tool, call.arguments)))), None

    def _step_environment(self, text: str, reply: Reply) -> None:
        result = self._await(self.environment.step(text))
        if not isinstance(result, tuple | list) or len(result) not in (3, 4, 5):
            raise Nonsense(f"step must return (observation, reward, done), not {brief(result)}")
        observation, reward, done = result[:3]
        flags = result[2:4] if len(result) == 5 else [done]
        if not all(isinstance(flag, bool | int | np.bool_) for flag in flags):
            raise Nonsense(f"done must be true or false, not {brief(repr(done))}")
        reply.reward = as_number(reward, "a step's reward")
        reply.done = any(flags)
        reply.truncated = reply.done and not done
        if not reply.done:
            reply.messages.append({"role": "user", "content": observation_parts(observation)})

    def finish(self, snapshot: bool) -> tuple[float | None, Snapshot | None]:
        """Its closing reward and, if asked, a copy of the environment. Then it is closed."""
        reward = self._await(getattr(self.environment, "get_reward", lambda: None)())
        code = self.toolkit.setup.environment
        copied = Snapshot.of(self.environment, code) if snapshot and self.environment is not None else None
        self.close()
        return None if reward is None else as_number(reward, "get_reward's result"), copied

    def close(self) -> None:
        environment, connections = self.environment, self.connections
        self.environment = self.connections = None
        try:
            self._await(connections and connections.close())  # first, since they were opened last
        finally:
            self._await(getattr(environment, "close", lambda: None)())
