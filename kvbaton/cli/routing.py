"""The router by itself: what its pod runs, and what someone without Kubernetes starts by hand."""

import asyncio
import gc
import ipaddress
import socket
from contextlib import ExitStack

from kvbaton.cli import logs, report
from kvbaton.cli.addresses import LOOPBACK, address_of, reserve, url_of
from kvbaton.cli.lifetime import run_until_stopped
from kvbaton.cli.secret import warn_without_secret
from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving

# New objects between collections. Requests leave almost no cycles, and at Python's 700 the collector spent
# its time on those of requests that were still open.
_YOUNG_OBJECTS = 10_000


def run_router(
    config: RouterConfig, *, host: str, port: int, control_port: int | None, drain_seconds: int | None
) -> None:
    with ExitStack() as held:
        front = [held.enter_context(reserve(host, port))]
        address, port = address_of(front[0])
        own = ipaddress.ip_address(address)
        if config.discovery and not (own.is_loopback or own.is_unspecified):
            front.append(held.enter_context(reserve(LOOPBACK, port)))  # which `kubectl port-forward` dials
        control = None
        if control_port is not None:
            control = held.enter_context(reserve(host, control_port, "--control-port"))
        warn_without_secret(address)
        logs.send_log_to()
        leaving = asyncio.Event()
        main = _route(config, front, control, leaving, drain_seconds or 0)
        run_until_stopped(main, None if drain_seconds is None else leaving.set)


async def _route(
    config: RouterConfig,
    front: list[socket.socket],
    control: socket.socket | None,
    leaving: asyncio.Event,
    drain_seconds: int,
) -> None:
    url = url_of(front[0])
    async with serving(config, *front, control=control) as router:
        gc.freeze()  # or each full collection would stall all streams to walk the imported modules
        gc.set_threshold(_YOUNG_OBJECTS)
        report.say(f"Routing at {url}/v1 until Ctrl-C. The workers' states: {url}/fleet")
        if control:
            report.say(f"Control, with no API key: {url_of(control)}/ready")
        await leaving.wait()
        await router.drain(drain_seconds)
