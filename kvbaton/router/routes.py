"""The routes that are not on the completion path."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kvbaton.protocol.descriptor import Role
from kvbaton.router import body
from kvbaton.router.dispatch import Dispatcher
from kvbaton.router.errors import ApiError, WorkerError, error_json
from kvbaton.router.fleet import Fleet, Member
from kvbaton.router.probe import probe
from kvbaton.router.relay import read_body


def create_routes(dispatcher: Dispatcher) -> FastAPI:
    fleet, upstream = dispatcher.fleet, dispatcher.upstream

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with upstream, fleet.polling():
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)

    @app.exception_handler(ApiError)
    async def api_error(_: Request, error: ApiError) -> Response:
        return _json(error_json(error.status, str(error)), error.status)

    @app.exception_handler(HTTPException)
    async def http_error(_: Request, error: HTTPException) -> Response:
        content = error_json(error.status_code, error.detail)
        return Response(content, error.status_code, error.headers, "application/json")

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/ready")
    async def ready() -> Response:
        if not dispatcher.can_serve():
            raise ApiError(503, "No worker can serve yet; /fleet has the state of each.")
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics), media_type=CONTENT_TYPE_LATEST)

    @app.get("/fleet")
    async def workers() -> Response:
        return _json(msgspec.json.encode({"workers": [_row(member) for member in fleet.members.values()]}))

    @app.get("/v1/models")
    async def models() -> Response:
        for worker in sorted(fleet.snapshot(), key=lambda w: (w.descriptor.role != "decode", w.inflight)):
            try:
                answer = await upstream.call("GET", worker.url + "/v1/models")
            except WorkerError:
                continue
            if answer.status < 500:
                return _json(answer.body, answer.status)
        raise ApiError(503, "No worker is ready; /fleet has the state of each.")

    @app.post("/probe")
    async def probe_pair(request: Request) -> Response:
        fields = body.parse(await read_body(request.scope, request.receive))
        prefill, decode = _named(fleet, fields, "prefill"), _named(fleet, fields, "decode")
        return _json(msgspec.json.encode(await probe(dispatcher.handovers, prefill, decode)))

    return app


def _json(content: bytes, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")


def _row(member: Member) -> dict[str, object]:
    descriptor = member.descriptor
    return {
        "id": member.id,
        "role": member.role,
        "url": member.url,
        "node": descriptor.node if descriptor else None,
        "tensor_parallel": descriptor.tensor_parallel if descriptor else None,
        "revision": descriptor.revision if descriptor else None,
        "state": member.state,
        "inflight": member.inflight,
    }


def _named(fleet: Fleet, fields: body.Fields, role: Role) -> Member:
    name = body.field(fields, role)
    if not isinstance(name, str):
        raise ApiError(400, f'`{role}` must be a worker\'s id from /fleet, such as "{role}-0".')
    member = fleet.members.get(name)
    if member is None or member.role != role:
        raise ApiError(404, f"There is no {role} worker {name[:80]!r}; /fleet lists the ids.")
    return member
