"""An MCP server, over its standard streams or at the port that it is given."""

import io
import os
import sys

from games import picture
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tests", log_level="ERROR")
calls = []


@server.tool(structured_output=False)
def look(seed: int) -> list:
    """Shows a picture."""
    calls.append(seed)
    picture(seed).save(file := io.BytesIO(), "PNG")
    return [f"call {len(calls)}", os.environ.get("WORD", "no word"), Image(data=file.getvalue(), format="png")]


@server.tool()
def header(context: Context) -> str:
    return context.request_context.request.headers["x-word"]


@server.tool()
def refuse() -> str:
    raise ToolError("Not today")


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
