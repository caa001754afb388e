"""One port of the router: uvicorn on a bound socket, and the two ways in which it stops."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_GRACE_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 75
_LINGER_SECONDS = 1


class _Connection(HttpToolsProtocol):
    def shutdown(self) -> None:
        """In a drain, a connection stays open a moment beyond its last answer.

        A stream that began before the drain has promised keep-alive, and a busy client sends its next request
        the instant that it ends. That one is answered, with `Connection: close`, where uvicorn would drop it.
        """
        if not self.server_state.lame_duck:
            super().shutdown()
        elif self.cycle is None or self.cycle.response_complete:
            self.loop.call_later(_LINGER_SECONDS, super().shutdown)
        else:
            self.timeout_keep_alive = _LINGER_SECONDS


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


class Listener:
    def __init__(self, app: ASGIApp, *sockets: socket.socket) -> None:
        # Accepted sockets inherit this. asyncio sets it only on some, and a token must not wait for an ACK.
        for sock in sockets:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets = list(sockets)
        self._server = _Server(
            uvicorn.Config(
                app,
                http=_Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._server.serve(self._sockets))
        try:
            await asyncio.wait([self._task, self._server.listening], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        if self._task.done():
            self._task.result()
        return self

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
