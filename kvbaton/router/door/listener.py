"""One port of the router: uvicorn on a bound socket, and the two ways in which it stops."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, cast

import uvicorn
from starlette.types import ASGIApp

from kvbaton.router.door.connection import Connection, Port
from kvbaton.router.metrics import Rejection

_GRACE_SECONDS = 2
TICK_SECONDS = 1.0
# Linux would queue megabytes for a client that does not read, and hide for minutes whether it has stopped.
_UNSENT_BYTES = 64 * 2**10


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, port: Port) -> None:
        super().__init__(config)
        self.server_state = port
        self.listening: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to the caller, who may have engines to stop too

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listening.set_result(None)


class Listener:
    def __init__(
        self, app: ASGIApp, *sockets: socket.socket, on_reject: Callable[[Rejection], None] = lambda _: None
    ) -> None:
        # Accepted sockets inherit these. asyncio sets the first only on some; a token must not await an ACK.
        for sock in sockets:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(OSError):  # not every sandbox's kernel has it
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._sockets = list(sockets)
        self._server = _Server(
            uvicorn.Config(
                app,
                http=Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
            ),
            Port(on_reject),
        )

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._server.serve(self._sockets))
        clock = asyncio.create_task(self._keep_time())
        self._task.add_done_callback(lambda _: clock.cancel())
        try:
            await asyncio.wait([self._task, self._server.listening], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        if self._task.done():
            self._task.result()
        return self

    @property
    def connections(self) -> list[Connection]:
        return cast(list[Connection], list(self._server.server_state.connections))

    def tick(self) -> None:
        for connection in self.connections:
            connection.tick()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.tick()

    async def drain(self, settle: int, seconds: int) -> None:
        """Answer with `Connection: close` for `settle` seconds, then stop listening and finish requests."""
        self._stop(settle, seconds)
        await asyncio.shield(self._task)

    async def __aexit__(self, *_: object) -> None:
        server = self._server
        draining = server.should_exit and not self._task.done()
        self._stop(0, _GRACE_SECONDS)
        if draining:
            self._task.cancel()
            server.server_state.lame_duck = False
            await server.shutdown(self._sockets)
        else:
            await self._task
        if cancelled := server.server_state.tasks:
            await asyncio.wait(cancelled, timeout=_GRACE_SECONDS)  # each has an error to send

    def _stop(self, settle: int, seconds: int) -> None:
        self._server.config.timeout_lame_duck = settle
        self._server.config.timeout_graceful_shutdown = seconds
        self._server.should_exit = True
