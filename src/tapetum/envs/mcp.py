"""MCP servers as tools, through the official SDK."""

import base64
import json
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from tapetum.chat.calls import Call
from tapetum.data.images import load_image
from tapetum.envs.observations import Nonsense
from tapetum.envs.tools import PromptImage
from tapetum.errors import brief
from tapetum.utils.secrets import expanded, redacted


class McpServer(NamedTuple):
    address: str | list[str]  # a URL, or a command's words
    env: dict[str, str]
    headers: dict[str, str]


class Connections:
    """An episode's own, each opened at its first call. So no episode meets what another has left in a server."""

    def __init__(self, servers: list[McpServer], images: list[PromptImage], max_image_pixels: int) -> None:
        self.servers = servers
        self.images = images
        self.max_image_pixels = max_image_pixels
        self._clients: dict[int, Any] = {}
        self._open = AsyncExitStack()

    async def tool_schemas(self) -> list[dict[str, Any]]:
        schemas = []
        for number, server in enumerate(self.servers):
            try:
                async with self._open:
                    schemas += [_schema(tool, number) for tool in await _list_tools(await self._client(number))]
            except Exception as error:
                raise Nonsense(f"the MCP server {_named(server)} does not list its tools: {_cause(error)}") from None
        return schemas

    async def call(self, number: int, call: Call) -> list[Any]:
        """Gives an observation, and raises a tool's error."""
        result = await (await self._client(number)).call_tool(call.name, call.arguments)
        shown = list(map(_shown, result.content))
        if result.is_error:
            raise ValueError(" ".join(part for part in shown if isinstance(part, str)))
        if not shown and result.structured_content is not None:
            return [json.dumps(result.structured_content, ensure_ascii=False)]
        return [
            f"\n{part}" if isinstance(part, str) and isinstance(before, str) else part
            for before, part in zip([None, *shown], shown, strict=False)
        ]

    async def close(self) -> None:
        await self._open.aclose()

    async def _client(self, number: int) -> Any:
        from mcp import Client

        if number not in self._clients:
            transport = await self._transport(self.servers[number])
            self._clients[number] = await self._open.enter_async_context(Client(transport))
        return self._clients[number]

    async def _transport(self, server: McpServer) -> Any:
        from mcp import StdioServerParameters
        from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client  # type: ignore[attr-defined]

        if isinstance(server.address, str):
            http = await self._open.enter_async_context(create_mcp_http_client(expanded(server.headers)))
            return streamable_http_client(expanded(server.address), http_client=http)
        folder = self._open.enter_context(tempfile.TemporaryDirectory(prefix="tapetum-mcp-"))
        for place, (image, _) in enumerate(self.images):
            picture = load_image(image.cell, image.folders, self.max_image_pixels, image.page)
            picture.save(Path(folder) / f"{place}.png", compress_level=1)
        program, *arguments = expanded(server.address)
        program = sys.executable if program == "python" else program
        return StdioServerParameters(
            command=program, args=arguments, env={**expanded(server.env), "TAPETUM_IMAGES": folder}
        )


async def _list_tools(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _schema(tool: Any, server: int) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function, "mcp": server}


def _shown(block: Any) -> str | dict[str, Any]:
    block = getattr(block, "resource", block)
    data = getattr(block, "data", None) or getattr(block, "blob", None)
    if data and (block.mime_type or "").startswith("image/"):
        return {"type": "image", "image": base64.b64decode(data)}
    if data:
        return f"[{block.mime_type} content, which cannot be shown]"
    return block.text if hasattr(block, "text") else str(block.uri)


def _named(server: McpServer) -> str:
    return brief(redacted(server.address if isinstance(server.address, str) else " ".join(server.address)), 200)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return brief(redacted(f"{type(error).__name__}: {error}"), 300)
