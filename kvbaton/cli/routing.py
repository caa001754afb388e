"""The router by itself: what its pod runs, and what someone without Kubernetes starts by hand."""

import asyncio
import logging
import socket

from kvbaton.cli import report
from kvbaton.cli.addresses import address_of, reserve, url_of
from kvbaton.cli.lifetime import run_until_stopped
from kvbaton.cli.secret import warn_without_secret
from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving


def run_router(config: RouterConfig, *, host: str, port: int) -> None:
    with reserve(host, port) as front:
        warn_without_secret(address_of(front)[0])
        report.send_log_to(logging.StreamHandler())
        run_until_stopped(_route(config, front))


async def _route(config: RouterConfig, front: socket.socket) -> None:
    url = url_of(front)
    async with serving(config, front):
        report.say(f"Routing at {url}/v1 until Ctrl-C. The workers' states: {url}/fleet")
        await asyncio.Future()
