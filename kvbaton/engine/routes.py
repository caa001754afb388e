"""The routes that a worker adds to vLLM's server.

They are a middleware, as vLLM loads an endpoint plugin only under an allow-list that turns off all others.
"""

import asyncio
import contextlib
import hmac
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import msgspec
from prometheus_client import REGISTRY
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.engine import patches, prompts, stats
from kvbaton.engine.metrics import WorkerMetrics
from kvbaton.engine.reports import (
    inspect,
    inspect_ranks,
    inspect_schedulers,
    scheduler_address,
    worker_figures,
    worker_receipt,
)
from kvbaton.engine.requests import CountedRequests
from kvbaton.engine.updates import Updates
from kvbaton.protocol import routes
from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.messages import Release, Report
from kvbaton.protocol.stats import EngineStats

_EXACT = (routes.DESCRIPTOR_PATH, routes.DRAIN_PATH, routes.FEED_PATH, routes.PROMPT_PATH, routes.STATS_PATH)
_BY_ID = (routes.TRANSFERS_PATH, routes.EXPORTS_PATH)


class Routes(ABC):
    """What every worker serves. Methods raise TimeoutError when the engine does not answer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = CountedRequests(app)
        self._secret = routes.deployment_secret()
        self._proof = routes.secret_proof(self._secret).encode()
        self._draining = self._patched = False
        self._started = time.monotonic()

    @abstractmethod
    async def descriptor(self, state: Any) -> Descriptor:
        """`state` is that of vLLM's application."""

    @abstractmethod
    async def refresh_metrics(self, state: Any) -> None:
        """Called just before each scrape. It raises nothing."""

    @abstractmethod
    async def stats(self, state: Any) -> EngineStats | None: ...

    async def transfer(self, state: Any, method: str, transfer: str) -> Response:
        return JSONResponse({"error": "this worker's connector keeps no record of transfers"}, 404)

    async def discard(self, state: Any, export: str) -> Response:
        return JSONResponse({"error": "this worker's connector exports no hidden states"}, 404)

    async def feed(self, state: Any) -> Response:
        return JSONResponse({"error": "this worker's connector does not follow its cache"}, 404)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        if path and not self._patched:  # vLLM fills its application's state after it has made this
            self._patched = True
            patches.prepare_server(scope["app"].state)
            patches.intercept_prompts(scope["app"].state.engine_client, prompts.generate)
        answer: ASGIApp = self._app
        if path == "/metrics":
            await self.refresh_metrics(scope["app"].state)
        elif path in _EXACT or path.startswith(_BY_ID):
            try:
                answer = await self._answer(scope, receive)
            except TimeoutError:
                answer = JSONResponse({"error": "the engine does not answer"}, 503)
        await answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive) -> Response:
        proof = Headers(scope=scope).get(routes.SECRET_HEADER, "")
        if not hmac.compare_digest(proof.encode(), self._proof):
            return JSONResponse({"error": f"{routes.SECRET_VARIABLE} differs from this worker's"}, 403)
        state, method = scope["app"].state, scope["method"]
        if (method, scope["path"]) == ("GET", routes.DESCRIPTOR_PATH):
            return _json(msgspec.structs.replace(await self.descriptor(state), draining=self._draining))
        if (method, scope["path"]) == ("POST", routes.DRAIN_PATH):
            self._draining = True
            return Response(status_code=204)
        if (method, scope["path"]) == ("GET", routes.FEED_PATH):
            return await self.feed(state)
        if (method, scope["path"]) == ("GET", routes.STATS_PATH):
            if (figures := await self.stats(state)) is None:
                return JSONResponse({"error": "--disable-log-stats leaves this worker no figures"}, 404)
            return _json(stats.completed(figures, state.vllm_config, time.monotonic() - self._started))
        if (method, scope["path"]) == ("POST", routes.PROMPT_PATH):
            return await self._prompt(state, Request(scope, receive))
        if method == "DELETE" and scope["path"].startswith(routes.EXPORTS_PATH):
            return await self.discard(state, scope["path"].removeprefix(routes.EXPORTS_PATH))
        return await self.transfer(state, method, scope["path"].removeprefix(routes.TRANSFERS_PATH))

    async def _prompt(self, state: Any, request: Request) -> Response:
        with contextlib.suppress(ClientDisconnect):
            if prompt := await prompts.render(state, self._secret, request.url.query, await request.body()):
                return _json(prompt)
        return JSONResponse({"error": "the request has media, or the engine refuses it"}, 422)


class WorkerRoutes(Routes):
    """Of a worker that runs our connector, whose scheduler and ranks answer for themselves."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app)
        self._metrics = WorkerMetrics()
        REGISTRY.register(self._metrics)

    async def descriptor(self, state: Any) -> Descriptor:
        descriptor = (await inspect_schedulers(_scheduler(state), self._secret))[0].descriptor
        assert descriptor
        return descriptor

    async def stats(self, state: Any) -> EngineStats:
        copies = await self._inspect_all(_scheduler(state))
        feeds = await asyncio.gather(*(inspect(scheduler.feed, self._secret) for scheduler, _ in copies))
        descriptor = copies[0][0].descriptor
        assert descriptor
        figures = sum((worker_figures([scheduler, *ranks]) for scheduler, ranks in copies), Counter[str]())
        for feed in feeds:
            figures.update(feed.figures)
        return stats.of_reports(descriptor, figures)

    async def transfer(self, state: Any, method: str, transfer: str) -> Response:
        address = _scheduler(state)
        if method == "DELETE":
            release = Release(transfer, "the router released the transfer")
            await inspect_schedulers(address, self._secret, first=release)
            return Response(status_code=204)
        if method == "GET":
            copies = await self._inspect_all(address, transfer)
            receipt = next(filter(None, (worker_receipt(*copy) for copy in copies)), None)
            return _json(receipt) if receipt else JSONResponse({"error": "no such transfer has ended"}, 404)
        return Response(status_code=405)

    async def discard(self, state: Any, export: str) -> Response:
        schedulers = await inspect_schedulers(_scheduler(state), self._secret)
        exporters = filter(None, (each.descriptor.exporter for each in schedulers if each.descriptor))
        release = Release(export, "the router no longer wants them")
        await asyncio.gather(*(inspect(exporter, self._secret, first=release) for exporter in exporters))
        return Response(status_code=204)

    async def feed(self, state: Any) -> Response:
        feeds = [each.feed for each in await inspect_schedulers(_scheduler(state), self._secret)]
        return Updates(feeds, self._secret, lambda: state.engine_client.errored or state.server.should_exit)

    async def refresh_metrics(self, state: Any) -> None:
        """vLLM's channel for connector statistics runs only during steps, so its gauges would go stale."""
        latest = None
        with contextlib.suppress(TimeoutError):
            copies = await self._inspect_all(_scheduler(state))
            descriptor = copies[0][0].descriptor
            assert descriptor
            figures = (worker_figures([scheduler, *ranks]) for scheduler, ranks in copies)
            latest = (descriptor, sum(figures, Counter[str]()))
        self._metrics.latest = latest

    async def _inspect_all(self, address: str, transfer: str = "") -> list[tuple[Report, list[Report]]]:
        """Per data-parallel rank, the reports of its scheduler and of its tensor-parallel ranks."""
        schedulers = await inspect_schedulers(address, self._secret, transfer)
        ranks = await asyncio.gather(*(inspect_ranks(scheduler, self._secret) for scheduler in schedulers))
        return list(zip(schedulers, ranks, strict=True))


def _scheduler(state: Any) -> str:
    return scheduler_address(state.vllm_config.kv_transfer_config.engine_id)


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
