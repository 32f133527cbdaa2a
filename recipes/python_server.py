"""An MCP server with one tool, which runs the model's Python on the question's image.

This is no sandbox: the code can do whatever the user who trains can. Run the training, or this command, in a container.
"""

import contextlib
import io
import os
from pathlib import Path

from mcp.server.mcpserver import Image as Shown
from mcp.server.mcpserver import MCPServer
from PIL import Image

MOST_CHARACTERS = 2000
server = MCPServer("python", log_level="WARNING")
pictures = []
files = sorted(Path(os.environ["TAPETUM_IMAGES"]).iterdir(), key=lambda file: int(file.stem))
images = list(map(Image.open, files))
variables = {"images": images, "image": images[0] if images else None, "show": pictures.append}


@server.tool(structured_output=False)
def python(code: str) -> list:
    """Run Python. `image` is the question's PIL image. You see what you print(), and each image that you show()."""
    pictures.clear()
    with contextlib.redirect_stdout(printed := io.StringIO()):
        try:
            exec(code, variables)
        except (Exception, SystemExit) as error:
            print(f"{type(error).__name__}: {error}")
    return [printed.getvalue()[:MOST_CHARACTERS], *map(as_png, pictures)]


def as_png(picture: Image.Image) -> Shown:
    picture.save(file := io.BytesIO(), "PNG")
    return Shown(data=file.getvalue(), format="png")


if __name__ == "__main__":
    server.run()
