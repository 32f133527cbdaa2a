"""The HTTP server. It runs on the sampler's thread, and a request's key says who answers it."""

import asyncio
import hashlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from tapetum.endpoint import completions, responses
from tapetum.endpoint.drafts import Draft
from tapetum.endpoint.requests import MAX_BYTES, Chat, Refusal, read_body, read_chat
from tapetum.errors import RowError, brief
from tapetum.utils.network import LOOPBACK, is_loopback

Respond = Callable[[Chat], Coroutine[Any, Any, list[Draft]]]  # starts a request's choices
_BACKLOG = 1024
_BUFFER = 2**22  # so that a body of a few images is read without pauses


class _Api(NamedTuple):
    read: Callable[[dict[str, Any]], Chat]
    whole: Callable[[list[Draft]], dict[str, Any]]
    stream: Callable[[list[Draft]], AsyncIterator[str]]


_APIS = {
    "/v1/chat/completions": _Api(read_chat, completions.whole, completions.stream),
    "/v1/responses": _Api(responses.read, responses.whole, responses.stream),
}


def _digest(key: str) -> bytes:
    """Looking that up takes a time which tells nothing about the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _cut(starting: asyncio.Future[list[Draft]]) -> None:
    if not starting.cancelled() and not starting.exception():
        for draft in starting.result():
            draft.cut()


async def _finished(drafts: list[Draft]) -> None:
    await asyncio.wait([draft.turn for draft in drafts])  # which, unlike awaiting them, does not cancel them with it
    for reply in (draft.reply for draft in drafts):
        if reply.misfit:
            message = f"response_format was not met. The model's reply {reply.misfit}: {brief(reply.content, 500)}"
            raise Refusal(message, "response_format", code="json_validate_failed")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except RowError as error:
        refusal = Refusal(str(error), "messages")
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"A request may have {MAX_BYTES // 2**20} MiB, and this has more", status=413)
    except web.HTTPException as error:
        routes = f"The routes are POST {', POST '.join(_APIS)} and GET /v1/models"
        refusal = Refusal(f"{error.reason}. {routes}", status=error.status)
    except ConnectionError:  # the client has gone
        return web.Response(status=499)
    except Exception as error:
        logging.getLogger("tapetum").warning("A request failed: %r", error)
        refusal = Refusal(f"The server failed: {type(error).__name__}", status=500)
    return web.json_response(refusal.body, status=refusal.status)


class Endpoint:
    """Its address is taken at once, and requests are answered from `start` on."""

    def __init__(self, name: str, host: str = LOOPBACK, port: int = 0) -> None:
        self.name = name
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        shown = f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{self._listener.getsockname()[1]}/v1"
        self._responders: dict[bytes | None, Respond] = {}
        self._runner: web.AppRunner | None = None

    async def start(self) -> None:
        application = web.Application(client_max_size=MAX_BYTES, middlewares=[_errors_as_json])
        application.add_routes([web.post(path, partial(self._chat, api)) for path, api in _APIS.items()])
        application.add_routes([web.get("/v1/models", self._models)])
        self._runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1, read_bufsize=_BUFFER
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=_BACKLOG).start()

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()
        self._listener.close()

    @contextmanager
    def answering(self, key: str | None, respond: Respond) -> Iterator[None]:
        """Without a key, it answers whoever calls this machine by a loopback name."""
        self._responders[digest := key if key is None else _digest(key)] = respond
        try:
            yield
        finally:
            del self._responders[digest]

    def _responder(self, request: web.Request) -> Respond:
        if None in self._responders:
            if not is_loopback(request.url.host or ""):  # a web page's own name, which it has pointed at this machine
                raise Refusal("Without TAPETUM_API_KEY, only requests to a loopback address are answered", status=403)
            return self._responders[None]
        key = request.headers.get("Authorization", "").partition(" ")[2]
        if (respond := self._responders.get(_digest(key))) is None:
            raise Refusal("The key is wrong, or its episode has ended", status=401, code="invalid_api_key")
        return respond

    async def _models(self, request: web.Request) -> web.Response:
        self._responder(request)
        model = {"id": self.name, "object": "model", "created": 0, "owned_by": "tapetum"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, api: _Api, request: web.Request) -> web.StreamResponse:
        self._responder(request)
        if (size := request.content_length or 0) > MAX_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BYTES, size)
        if request.transport is not None:  # asyncio takes 256 kB a turn of the loop, and a turn may hold a launch
            request.transport.max_size = _BUFFER  # type: ignore[attr-defined]
        chat = api.read(read_body(await request.read()))
        # A client that hangs up cancels this handler. Its turn still starts in good order, and is then cut short.
        starting = asyncio.ensure_future(self._responder(request)(chat))
        try:
            drafts = await asyncio.shield(starting)
            if not chat.parameters.stream or chat.parameters.response_format.wants_json:
                await _finished(drafts)
            if not chat.parameters.stream:
                return web.json_response(api.whole(drafts))
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
            await response.prepare(request)
            async for event in api.stream(drafts):
                await response.write(event.encode())
            return response
        finally:
            starting.add_done_callback(_cut)
