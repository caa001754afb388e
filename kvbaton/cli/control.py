"""A worker's control port, which answers while its engine loads, and on nodes that have no server."""

import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web

from kvbaton.cli.report import READY
from kvbaton.protocol.cluster import HEALTH_PATH, READY_PATH


@contextlib.asynccontextmanager
async def controlling(
    bound: socket.socket, state: Callable[[], str], routes: Iterable[web.RouteDef]
) -> AsyncIterator[None]:
    """`state` gives `READY`, or what the worker is doing instead."""

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"state": state()})

    async def ready(_: web.Request) -> web.Response:
        return web.json_response({"state": state()}, status=200 if state() == READY else 503)

    app = web.Application()
    app.add_routes([web.get(HEALTH_PATH, health), web.get(READY_PATH, ready), *routes])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        await web.SockSite(runner, bound).start()
        yield
    finally:
        await runner.cleanup()
