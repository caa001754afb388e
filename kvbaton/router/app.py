"""The public port as one ASGI app: the key check, then the completion path or the other routes."""

import asyncio
import hashlib
import hmac
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.router import roster
from kvbaton.router.config import RouterConfig
from kvbaton.router.dispatch import Dispatcher
from kvbaton.router.errors import error_json
from kvbaton.router.fleet import Fleet
from kvbaton.router.handover import Handovers
from kvbaton.router.legs import CHAT_PATH, COMPLETIONS_PATH
from kvbaton.router.metrics import Metrics
from kvbaton.router.relay import JSON_HEADERS, Relay, respond
from kvbaton.router.routes import public_routes
from kvbaton.router.upstream import Upstream

_OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})


@asynccontextmanager
async def dispatching(config: RouterConfig) -> AsyncIterator[Dispatcher]:
    """All that lies behind the ports. It follows its workers for the length of the block."""
    upstream = Upstream(config.secret)
    fleet = Fleet(upstream)
    handovers = Handovers(fleet, upstream, config.codec)
    async with upstream, fleet.polling(), AsyncExitStack() as stack:
        if config.discovery:
            from kvbaton.router.discovery import discovering  # Kubernetes' client is slow to import

            await stack.enter_async_context(discovering(config.discovery, fleet))
        else:
            fleet.enrol(roster.of_urls(config.prefill, config.decode))
        yield Dispatcher(fleet, upstream, handovers, Metrics(fleet), splits=config.split == "always")


def create_app(config: RouterConfig, dispatcher: Dispatcher, draining: asyncio.Event) -> ASGIApp:
    routes, metrics = public_routes(dispatcher, draining), dispatcher.metrics
    key = _digest(config.api_key.encode(errors="surrogateescape")) if config.api_key else None

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if key and scope["path"] not in _OPEN_PATHS and not _presents(scope, key):
            error = error_json(401, "Send the API key as `Authorization: Bearer KEY`.")
            await respond(send, 401, [*JSON_HEADERS, (b"www-authenticate", b"Bearer")], error)
        elif scope["path"] not in (COMPLETIONS_PATH, CHAT_PATH):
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
