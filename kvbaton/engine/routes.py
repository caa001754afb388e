"""The routes that a worker adds to vLLM's server.

They are a middleware, as vLLM loads an endpoint plugin only under an allow-list that turns off all others.
"""

import contextlib
import hmac

import msgspec
from prometheus_client import REGISTRY
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.engine.metrics import WorkerMetrics
from kvbaton.engine.reports import inspect, inspect_ranks, scheduler_address, worker_figures, worker_receipt
from kvbaton.protocol import routes
from kvbaton.protocol.messages import Release


class WorkerRoutes:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._secret = routes.deployment_secret()
        self._proof = routes.secret_proof(self._secret).encode()
        self._metrics = WorkerMetrics()
        REGISTRY.register(self._metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        answer = self._app
        if path == "/metrics":
            await self._refresh_metrics(_scheduler(scope))
        elif path == routes.DESCRIPTOR_PATH or path.startswith(routes.TRANSFERS_PATH):
            try:
                answer = await self._answer(scope)
            except TimeoutError:
                answer = JSONResponse({"error": "the engine does not answer"}, 503)
        await answer(scope, receive, send)

    async def _answer(self, scope: Scope) -> Response:
        proof = Headers(scope=scope).get(routes.SECRET_HEADER, "")
        if not hmac.compare_digest(proof.encode(), self._proof):
            return JSONResponse({"error": f"{routes.SECRET_VARIABLE} differs from this worker's"}, 403)
        address, method = _scheduler(scope), scope["method"]
        if (method, scope["path"]) == ("GET", routes.DESCRIPTOR_PATH):
            return _json((await inspect(address, self._secret)).descriptor)
        transfer = scope["path"].removeprefix(routes.TRANSFERS_PATH)
        if method == "DELETE":
            await inspect(address, self._secret, first=Release(transfer, "the router released the transfer"))
            return Response(status_code=204)
        if method == "GET":
            scheduler = await inspect(address, self._secret, transfer)
            receipt = worker_receipt(await inspect_ranks(scheduler, self._secret))
            return _json(receipt) if receipt else JSONResponse({"error": "no such transfer has ended"}, 404)
        return Response(status_code=405)

    async def _refresh_metrics(self, address: str) -> None:
        """vLLM's channel for connector statistics runs only during steps, so its gauges would go stale."""
        latest = None
        with contextlib.suppress(TimeoutError):
            scheduler = await inspect(address, self._secret)
            assert scheduler.descriptor
            ranks = await inspect_ranks(scheduler, self._secret)
            latest = (scheduler.descriptor, worker_figures([scheduler, *ranks]))
        self._metrics.latest = latest


def _scheduler(scope: Scope) -> str:
    return scheduler_address(scope["app"].state.vllm_config.kv_transfer_config.engine_id)


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
