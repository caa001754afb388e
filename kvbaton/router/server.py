"""Runs the router inside a caller's event loop."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from kvbaton.protocol.cluster import SETTLE_SECONDS
from kvbaton.protocol.transfer import codecs_of
from kvbaton.router.answering.choices import Choices
from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.answering.handover import Handovers
from kvbaton.router.answering.meter import Meter
from kvbaton.router.answering.quarantine import Quarantine
from kvbaton.router.config import RouterConfig
from kvbaton.router.door.app import front_door
from kvbaton.router.door.listener import Listener
from kvbaton.router.door.routes import control_routes
from kvbaton.router.metrics import Metrics
from kvbaton.router.workers import roster
from kvbaton.router.workers.admission import Gate
from kvbaton.router.workers.directory import Directory
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.prompts import Prompts
from kvbaton.router.workers.upstream import Upstream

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
async def _dispatching(config: RouterConfig) -> AsyncIterator[Dispatcher]:
    """All that lies behind the ports. It follows its workers for the length of the block."""
    upstream = Upstream(config.secret)
    fleet = Fleet(upstream, config.secret)
    handovers = Handovers(fleet, upstream, codecs_of(config.codec)[-1])
    gate = Gate(lambda: fleet.members.values(), config.max_queue, fleet.stranded)
    splits = config.split != "never"
    choices = Choices(fleet, Directory(fleet, upstream), splits)
    prompts = Prompts(upstream, config.secret)
    meter = Meter(handovers, split=config.split == "auto", codec=config.codec == "auto")
    quarantine = Quarantine(handovers, splits=splits)
    async with upstream, fleet.polling(), quarantine.watching(), meter.measuring(), AsyncExitStack() as stack:
        if config.discovery:
            from kvbaton.router.workers.discovery import discovering  # Kubernetes' client is slow to import

            await stack.enter_async_context(discovering(config.discovery, fleet))
        else:
            fleet.enrol(roster.of_urls(config.prefill, config.decode))
        yield Dispatcher(fleet, upstream, handovers, Metrics(fleet, gate), gate, choices, meter, prompts)


@asynccontextmanager
async def serving(
    config: RouterConfig, *front: socket.socket, control: socket.socket | None = None
) -> AsyncIterator[Router]:
    """Serve on bound sockets, and close them on exit. Requests that outlast a short grace get an error."""
    draining = asyncio.Event()
    async with _dispatching(config) as dispatcher, AsyncExitStack() as stack:
        if control:
            await stack.enter_async_context(Listener(control_routes(dispatcher, draining), control))
        app = await stack.enter_async_context(front_door(config, dispatcher, draining))
        public = await stack.enter_async_context(
            Listener(app, *front, on_reject=dispatcher.metrics.rejection)
        )
        yield Router(dispatcher.fleet, public, draining)
