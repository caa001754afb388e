"""The public port as one ASGI app: the key check, then the completion path or the other routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.protocol.logs import REQUEST_ID
from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.config import RouterConfig
from kvbaton.router.door import request_ids
from kvbaton.router.door.asgi import respond
from kvbaton.router.door.keys import Keys
from kvbaton.router.door.relay import BeginTrace, Relay
from kvbaton.router.door.routes import public_routes
from kvbaton.router.errors import ApiError
from kvbaton.router.formats.legs import GENERATION_PATHS
from kvbaton.router.formats.timeline import Timeline

_OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
_NO_KEY = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."


@asynccontextmanager
async def front_door(
    config: RouterConfig, dispatcher: Dispatcher, draining: asyncio.Event
) -> AsyncIterator[ASGIApp]:
    """The app, which follows the file of keys for the length of the block."""
    keys = Keys(config.api_key, config.api_key_file)
    async with keys.following(), AsyncExitStack() as stack:
        begin_trace = None
        if config.tracing:
            from kvbaton.router.door.tracing import exporting  # OpenTelemetry is slow to import

            begin_trace = (await stack.enter_async_context(exporting(config.tracing))).begin
        yield _app(keys, dispatcher, draining, begin_trace)


def _app(
    keys: Keys, dispatcher: Dispatcher, draining: asyncio.Event, begin_trace: BeginTrace | None
) -> ASGIApp:
    routes, metrics = public_routes(dispatcher, draining), dispatcher.metrics

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path, sent = scope["path"], request_ids.sent_in(scope["headers"])
        request_id = sent or request_ids.new()
        scope["connection"].name_request(request_id)
        REQUEST_ID.set(request_id)
        if keys.required and path not in _OPEN_PATHS and not keys.admit(scope["headers"]):
            metrics.rejection("unauthorized")
            await _refuse(send, path, ApiError(401, _NO_KEY), (b"www-authenticate", b"Bearer"))
        elif path not in GENERATION_PATHS:
            with suppress(ClientDisconnect):
                await routes(scope, receive, send)
        elif scope["method"] != "POST":
            await _refuse(send, path, ApiError(405, "Method Not Allowed"), (b"allow", b"POST"))
        else:
            timeline = Timeline(request_id, path, time.monotonic())
            await Relay(dispatcher, timeline, send).run(scope, receive, begin_trace, named=sent is not None)

    return app


async def _refuse(send: Send, path: str, error: ApiError, *more: tuple[bytes, bytes]) -> None:
    status, headers, content = error.response(path)
    await respond(send, status, [*headers, *more], content)
