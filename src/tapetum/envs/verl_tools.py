"""verl's tool classes, and stand-ins for what their files import where verl is not installed."""

import uuid
from typing import Any

from pydantic import BaseModel, ConfigDict

from tapetum.envs.observations import Part, observation_parts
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


def provide_verl() -> None:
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


class VerlTool:
    """`kwargs` hold the class's `config` and `tool_schema`, as in verl's tool files."""

    def __init__(self, tool: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(tool, type):
            given = kwargs.get("tool_schema")
            config = kwargs.get("config", {key: value for key, value in kwargs.items() if key != "tool_schema"})
            tool = tool(config=config, tool_schema=given and ToolSchema.model_validate(given))
        self.tool = tool
        schema = tool.get_openai_tool_schema()
        schema = schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
        self.schema = {"type": "function", **schema}

    async def __call__(self, arguments: dict[str, Any], row: dict[str, Any]) -> tuple[list[Part], float | None]:
        """As verl does, each call has an instance of its own."""
        by_tool = (row.get("extra_info") or {}).get("tools_kwargs") or row.get("tools_kwargs") or {}
        own = by_tool.get(self.schema["function"]["name"]) or {}
        created = await self.tool.create(create_kwargs=own.get("create_kwargs") or {})
        instance = created[0] if isinstance(created, tuple) else created
        try:
            response, reward, _ = await self.tool.execute(instance, arguments)
        finally:
            await self.tool.release(instance)
        if isinstance(response, str):
            return observation_parts(response), reward
        if getattr(response, "video", None):
            raise ValueError("a tool cannot return a video")
        images = [{"type": "image", "image": image} for image in response.image or []]
        return observation_parts([*images, response.text] if response.text else images), reward
