"""verl's tools, and stand-ins for what their files import where verl is not installed."""

import inspect
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, ConfigDict

from tapetum.errors import as_text
from tapetum.utils.user_code import provide_module


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class FunctionSchema(_Open):
    name: str


class ToolSchema(_Open):
    type: str = "function"
    function: FunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: ToolSchema | None = None) -> None:
        self.config = config
        self.tool_schema = tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        assert self.tool_schema is not None, "the tool has no schema. Give it as tool_schema in the tool's kwargs"
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> ToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def release(self, instance_id: str, **_: Any) -> None:
        return


_FUNCTION_TOOLS: dict[str, SimpleNamespace] = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    from transformers.utils import get_json_schema

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        own = name if isinstance(name, str) else function.__name__
        described = schema or {"type": "function", "function": {**get_json_schema(function)["function"], "name": own}}
        _FUNCTION_TOOLS[own] = SimpleNamespace(fn=function, tool_schema=described)
        return function

    return register(name) if callable(name) else register


def provide_verl() -> None:
    provide_module("verl.tools.function_tool", function_tool=function_tool, FUNCTION_TOOL_REGISTRY=_FUNCTION_TOOLS)
    schemas = {
        "OpenAIFunctionToolSchema": ToolSchema,
        "OpenAIFunctionSchema": FunctionSchema,
        "OpenAIFunctionParametersSchema": _Open,
        "OpenAIFunctionPropertySchema": _Open,
        "ToolResponse": ToolResponse,
    }
    provide_module("verl.tools.schemas", **schemas)
    provide_module("verl.tools.base_tool", BaseTool=BaseTool, **schemas)
    provide_module("verl.utils.rollout_trace", rollout_trace_op=lambda function: function)


class VerlTool(ABC):
    def __init__(self, schema: Any) -> None:
        schema = schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
        self.schema = {"type": "function", **schema}

    @abstractmethod
    async def _execute(self, arguments: dict[str, Any], row: dict[str, Any]) -> tuple[Any, float | None]: ...

    async def __call__(self, arguments: dict[str, Any], row: dict[str, Any]) -> tuple[Any, float | None]:
        """Gives an observation and a reward."""
        response, reward = await self._execute(arguments, row)
        if type(response).__name__ != "ToolResponse" and not hasattr(response, "image"):
            return as_text(response), reward
        if getattr(response, "video", None):
            raise ValueError("a tool cannot return a video")
        images = [{"type": "image", "image": image} for image in response.image or []]
        return [*images, response.text] if response.text else images, reward


class _ClassTool(VerlTool):
    """`kwargs` hold the class's `config` and `tool_schema`, as in verl's tool files."""

    def __init__(self, tool: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(tool, type):
            given = kwargs.get("tool_schema")
            config = kwargs.get("config", {key: value for key, value in kwargs.items() if key != "tool_schema"})
            tool = tool(config=config, tool_schema=given and ToolSchema.model_validate(given))
        super().__init__(tool.get_openai_tool_schema())
        self.tool = tool

    async def _execute(self, arguments: dict[str, Any], row: dict[str, Any]) -> tuple[Any, float | None]:
        """As in verl, each call has an instance of its own."""
        by_tool = (row.get("extra_info") or {}).get("tools_kwargs") or row.get("tools_kwargs") or {}
        own = by_tool.get(self.schema["function"]["name"]) or {}
        created = await self.tool.create(create_kwargs=own.get("create_kwargs") or {})
        instance = created[0] if isinstance(created, tuple) else created
        try:
            response, reward, _ = await self.tool.execute(instance, arguments)
        finally:
            await self.tool.release(instance)
        return response, reward


class _FunctionTool(VerlTool):
    def __init__(self, function: Callable[..., Any], schema: Any) -> None:
        super().__init__(schema)
        self.function = function

    async def _execute(self, arguments: dict[str, Any], row: dict[str, Any]) -> tuple[Any, float | None]:
        """A tuple holds the response, and then any reward and metrics."""
        result = self.function(**arguments)
        result = await result if inspect.isawaitable(result) else result
        response, reward, *_ = (*result, None) if isinstance(result, tuple) else (result, None)
        return response, reward


def verl_tool(tool: Any, kwargs: dict[str, Any]) -> VerlTool | None:
    """None for a tool that is not verl's."""
    if hasattr(tool, "execute"):
        return _ClassTool(tool, kwargs)
    registry = getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", {})
    entry = next((entry for entry in registry.values() if entry.fn is tool), None)
    return entry and _FunctionTool(partial(tool, **kwargs), entry.tool_schema)
