"""Runs the router inside a caller's event loop."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from kvbaton.protocol.cluster import SETTLE_SECONDS
from kvbaton.router.app import create_app, dispatching
from kvbaton.router.config import RouterConfig
from kvbaton.router.fleet import Fleet
from kvbaton.router.listener import Listener
from kvbaton.router.routes import control_routes

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Router:
    fleet: Fleet
    public: Listener
    draining: asyncio.Event

    async def drain(self, seconds: int) -> None:
        """Turn unready, let clients move on, and return at the last request's end or after `seconds`.

        The control port stays open, or the pod would fail its liveness probe.
        """
        log.info("Draining: new requests for %s s more, then up to %s s to finish", SETTLE_SECONDS, seconds)
        self.draining.set()
        await self.public.drain(SETTLE_SECONDS, seconds)


@asynccontextmanager
async def serving(
    config: RouterConfig, *front: socket.socket, control: socket.socket | None = None
) -> AsyncIterator[Router]:
    """Serve on bound sockets, and close them on exit. Requests that outlast a short grace get an error."""
    draining = asyncio.Event()
    async with dispatching(config) as dispatcher, AsyncExitStack() as stack:
        if control:
            await stack.enter_async_context(Listener(control_routes(dispatcher, draining), control))
        public = await stack.enter_async_context(Listener(create_app(config, dispatcher, draining), *front))
        yield Router(dispatcher.fleet, public, draining)
