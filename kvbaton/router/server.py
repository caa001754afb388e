"""Runs the router inside a caller's event loop."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from kvbaton.protocol.cluster import SETTLE_SECONDS
from kvbaton.router.app import create_app, dispatching
from kvbaton.router.config import RouterConfig
from kvbaton.router.listener import Listener
from kvbaton.router.routes import control_routes

log = logging.getLogger(__name__)

# Turns unready, lets clients move on, and returns when the last request has ended or the seconds are over.
Drain = Callable[[int], Awaitable[None]]


@asynccontextmanager
async def serving(
    config: RouterConfig, sock: socket.socket, control: socket.socket | None = None
) -> AsyncIterator[Drain]:
    """Serve on bound sockets, and close them on exit. Requests that outlast a short grace get an error."""
    draining = asyncio.Event()
    async with dispatching(config) as dispatcher, AsyncExitStack() as stack:
        # The control port stays open through a drain, or the pod would fail its liveness probe.
        if control:
            await stack.enter_async_context(Listener(control_routes(dispatcher, draining), control))
        public = await stack.enter_async_context(Listener(create_app(config, dispatcher, draining), sock))

        async def drain(seconds: int) -> None:
            log.info(
                "Draining: new requests for %s s more, then up to %s s to finish", SETTLE_SECONDS, seconds
            )
            draining.set()
            await public.drain(SETTLE_SECONDS, seconds)

        yield drain
