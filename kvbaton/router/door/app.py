"""The public port as one ASGI app: the key check, then the completion path or the other routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.config import RouterConfig
from kvbaton.router.door.asgi import respond
from kvbaton.router.door.keys import Keys
from kvbaton.router.door.relay import Relay
from kvbaton.router.door.routes import public_routes
from kvbaton.router.errors import ApiError
from kvbaton.router.formats.legs import GENERATION_PATHS

_OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
_NO_KEY = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."


@asynccontextmanager
async def front_door(
    config: RouterConfig, dispatcher: Dispatcher, draining: asyncio.Event
) -> AsyncIterator[ASGIApp]:
    """The app, which follows the file of keys for the length of the block."""
    keys = Keys(config.api_key, config.api_key_file)
    async with keys.following():
        yield _app(keys, dispatcher, draining)


def _app(keys: Keys, dispatcher: Dispatcher, draining: asyncio.Event) -> ASGIApp:
    routes, metrics = public_routes(dispatcher, draining), dispatcher.metrics

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if keys.required and path not in _OPEN_PATHS and not keys.admit(scope["headers"]):
            await _refuse(send, path, ApiError(401, _NO_KEY), (b"www-authenticate", b"Bearer"))
        elif path not in GENERATION_PATHS:
            with suppress(ClientDisconnect):
                await routes(scope, receive, send)
        elif scope["method"] != "POST":
            await _refuse(send, path, ApiError(405, "Method Not Allowed"), (b"allow", b"POST"))
        else:
            try:
                dispatcher.gate.refuse_if_full()
            except ApiError as error:
                metrics.request("shed")
                await _refuse(send, path, error)
            else:
                await Relay(dispatcher, metrics, send).run(scope, receive)

    return app


async def _refuse(send: Send, path: str, error: ApiError, *more: tuple[bytes, bytes]) -> None:
    status, headers, content = error.response(path)
    await respond(send, status, [*headers, *more], content)
