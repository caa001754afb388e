"""The routes that are not on the completion path: those of the public port, and those of the control port."""

import asyncio
from collections.abc import Callable

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvbaton.protocol.cluster import HEALTH_PATH, READY_PATH
from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.door import tokenizing
from kvbaton.router.door.asgi import read_body
from kvbaton.router.door.probing import add_probe_routes
from kvbaton.router.errors import ApiError, error_json
from kvbaton.router.formats import body, legs


def public_routes(dispatcher: Dispatcher, draining: asyncio.Event) -> FastAPI:
    app = _common_routes(dispatcher, draining, dispatcher.can_serve)
    tokenizer = tokenizing.Tokenizing(dispatcher)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json(await dispatcher.choices.directory.listing())

    async def tokenize(request: Request) -> Response:
        fields = body.parse(await read_body(request.scope, request.receive))
        asked = legs.Request(request.scope["path"], fields, {"content-type": "application/json"})
        answer = await tokenizer.answer(asked)
        return _json(answer.body, answer.status)

    for path in tokenizing.PATHS:
        app.post(path)(tokenize)

    @app.api_route(legs.RESPONSES_PATH + "/{_:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response() -> Response:
        raise ApiError(404, "kvbaton stores no responses, and serves only `POST /v1/responses`.")

    return app


def control_routes(dispatcher: Dispatcher, draining: asyncio.Event) -> FastAPI:
    """Here a router with nothing to serve with is ready too, since the first revision is probed through it.

    One that cannot reach the workers that there are is not, so it never displaces a router that can.
    """
    return _common_routes(
        dispatcher, draining, lambda: dispatcher.can_serve() or dispatcher.fleet.reaches_all()
    )


def _common_routes(dispatcher: Dispatcher, draining: asyncio.Event, is_ready: Callable[[], bool]) -> FastAPI:
    fleet = dispatcher.fleet
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        status, headers, content = error.response(request.scope["path"])
        return Response(content, status, {name.decode(): value.decode() for name, value in headers})

    @app.exception_handler(ClientDisconnect)
    async def left(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=400)  # which nobody reads

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        content = error_json(error.status_code, error.detail, request.scope["path"])
        return Response(content, error.status_code, error.headers, "application/json")

    @app.get(HEALTH_PATH)
    async def health() -> Response:
        return Response()

    @app.get(READY_PATH)
    async def ready() -> Response:
        if draining.is_set():
            raise ApiError(503, "The router is draining.")
        if not fleet.enrolled:
            raise ApiError(503, "The router has not listed its workers' pods yet; its log has any cause.")
        if not is_ready():
            raise ApiError(503, "No worker can serve yet; /fleet has the state of each.")
        return Response()

    @app.get("/fleet")
    async def workers(request: Request) -> Response:
        stats = request.query_params.get("stats", "false").lower()
        if stats not in ("true", "false", "1", "0"):
            raise ApiError(400, "`stats` must be true or false, or left out.")
        if stats in ("true", "1"):
            return _json(await fleet.census.answer(dispatcher.metrics.stats))
        return _json(msgspec.json.encode({"workers": [member.row() for member in fleet.members.values()]}))

    add_probe_routes(app, dispatcher)
    return app


def _json(content: bytes, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")
