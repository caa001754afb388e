"""Runs the router inside a caller's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from kvbaton.router.app import create_app
from kvbaton.router.config import RouterConfig

_GRACE_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.listening: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to the caller, who may have engines to stop too

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listening.set_result(None)


@asynccontextmanager
async def serving(config: RouterConfig, sock: socket.socket) -> AsyncIterator[None]:
    """Serve on a bound socket, and close it on exit. Requests that outlast a short grace get an error."""
    # Accepted sockets inherit this. asyncio sets it only on some, and a token must not wait for an ACK.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _Server(
        uvicorn.Config(
            create_app(config),
            http="httptools",
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )
    task = asyncio.create_task(server.serve([sock]))
    try:
        await asyncio.wait([task, server.listening], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        yield
    finally:
        server.should_exit = True
        await task
