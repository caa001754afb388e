"""The public port as one ASGI app: the key check, then the completion path or the other routes."""

import asyncio
import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.router.asgi import JSON_HEADERS, respond
from kvbaton.router.config import RouterConfig
from kvbaton.router.dispatch import Dispatcher
from kvbaton.router.errors import error_json
from kvbaton.router.legs import GENERATION_PATHS
from kvbaton.router.relay import Relay
from kvbaton.router.routes import public_routes

_OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})


def create_app(config: RouterConfig, dispatcher: Dispatcher, draining: asyncio.Event) -> ASGIApp:
    routes, metrics = public_routes(dispatcher, draining), dispatcher.metrics
    key = _digest(config.api_key.encode(errors="surrogateescape")) if config.api_key else None

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if key and scope["path"] not in _OPEN_PATHS and not _presents(scope, key):
            error = error_json(401, "Send the API key as `Authorization: Bearer KEY`.")
            await respond(send, 401, [*JSON_HEADERS, (b"www-authenticate", b"Bearer")], error)
        elif scope["path"] not in GENERATION_PATHS:
            await routes(scope, receive, send)
        elif scope["method"] != "POST":
            await respond(
                send, 405, [*JSON_HEADERS, (b"allow", b"POST")], error_json(405, "Method Not Allowed")
            )
        else:
            await Relay(dispatcher, metrics, send).run(scope, receive)

    return app


def _digest(key: bytes) -> bytes:
    """Digests are what is compared, so that timing does not give away even the key's length."""
    return hashlib.sha256(key).digest()


def _presents(scope: Scope, key: bytes) -> bool:
    header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, token = header.partition(b" ")
    return hmac.compare_digest(_digest(token), key) and scheme.lower() == b"bearer"
