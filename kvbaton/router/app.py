"""The router as one ASGI app: the key check, then the completion path or the other routes."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.router.config import RouterConfig
from kvbaton.router.dispatch import Dispatcher
from kvbaton.router.errors import error_json
from kvbaton.router.fleet import Fleet
from kvbaton.router.handover import Handovers
from kvbaton.router.legs import CHAT_PATH, COMPLETIONS_PATH
from kvbaton.router.metrics import Metrics
from kvbaton.router.relay import JSON_HEADERS, Relay, respond
from kvbaton.router.routes import create_routes
from kvbaton.router.upstream import Upstream

_OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})


def create_app(config: RouterConfig) -> ASGIApp:
    """The app polls its workers during its lifespan, so the server must run that."""
    upstream = Upstream(config.secret)
    fleet = Fleet(config, upstream)
    metrics = Metrics(fleet)
    handovers = Handovers(fleet, upstream, config.codec)
    dispatcher = Dispatcher(fleet, upstream, handovers, metrics, splits=config.split == "always")
    routes = create_routes(dispatcher)
    key = _digest(config.api_key.encode(errors="surrogateescape")) if config.api_key else None

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await routes(scope, receive, send)
        elif key and scope["path"] not in _OPEN_PATHS and not _presents(scope, key):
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
