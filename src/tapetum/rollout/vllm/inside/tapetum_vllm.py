"""Runs inside a vLLM server, and so imports only the standard library."""

import hmac
import logging
import os
from typing import Any


class RequireKey:
    """ASGI middleware. vLLM's own key leaves out the routes that pause a server and load its weights."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self.expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"This server belongs to a tapetum run."})


class WorkerExtension:
    """It adds nothing, but has each of vLLM's workers import this file."""


# A sync leaves out what is frozen, and vLLM would warn of each such layer. The probe finds weights that are wrong.
logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(
    lambda record: "Failed to load weights" not in str(record.msg)
)
