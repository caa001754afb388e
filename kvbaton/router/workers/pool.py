"""The router's connections to its workers: made when none is idle, and closed once they have idled.

There is no cap. Requests beyond one would queue here, where no load count or metric shows them.
"""

import asyncio
import base64
import functools
import socket
import ssl
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import aiohappyeyeballs

from kvbaton.router.workers.exchange import Connection

# vLLM closes a connection that has idled for 5 s, and would drop a request sent on it just then.
_IDLE_SECONDS = 2.0
_CONNECT_SECONDS = 15
_NEXT_ADDRESS_SECONDS = 0.25
_LOOKUP_KEPT_SECONDS = 10


class _Origin(NamedTuple):
    host: str
    port: int
    secure: bool
    headers: str  # lines that every request to it has


class Pool:
    """An `origin` is a URL with no path."""

    def __init__(self, new_socket: aiohappyeyeballs.SocketFactoryType) -> None:
        self._new_socket = new_socket
        self._idle: dict[str, list[tuple[float, Connection]]] = {}  # with when each ended, the latest last
        self._lookups: dict[_Origin, asyncio.Task[Any]] = {}
        self._sweep: asyncio.TimerHandle | None = None

    def take(self, origin: str) -> Connection | None:
        idle = self._idle.get(origin)
        while idle:
            since, connection = idle.pop()
            if time.monotonic() - since < _IDLE_SECONDS and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        return None

    async def connect(self, origin: str) -> Connection:
        where = _parsed(origin)
        async with asyncio.timeout(_CONNECT_SECONDS):
            sock = await aiohappyeyeballs.start_connection(
                await self._addresses(where),
                happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS,
                socket_factory=self._new_socket,
            )
            _, connection = await asyncio.get_running_loop().create_connection(
                functools.partial(Connection, functools.partial(self._keep, origin)),
                sock=sock,
                ssl=_trust() if where.secure else None,
                server_hostname=where.host if where.secure else None,
            )
        return connection

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        self._retire(0)

    async def _addresses(self, where: _Origin) -> Any:
        """A burst of new connections shares one look-up."""
        if (lookup := self._lookups.get(where)) is None:
            loop = asyncio.get_running_loop()

            def forget(ended: asyncio.Task[Any]) -> None:
                failed = ended.cancelled() or ended.exception()
                loop.call_later(0 if failed else _LOOKUP_KEPT_SECONDS, self._lookups.pop, where)

            lookup = loop.create_task(loop.getaddrinfo(where.host, where.port, type=socket.SOCK_STREAM))
            lookup.add_done_callback(forget)
            self._lookups[where] = lookup
        try:
            return await asyncio.shield(lookup)
        except UnicodeError as error:
            raise socket.gaierror(f"{where.host!r} is no host's name") from error

    def _keep(self, origin: str, connection: Connection) -> None:
        self._idle.setdefault(origin, []).append((time.monotonic(), connection))
        if self._sweep is None:
            self._sweep_later()

    def _sweep_later(self) -> None:
        self._sweep = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._swept)

    def _swept(self) -> None:
        self._sweep = None
        self._retire(_IDLE_SECONDS)
        if self._idle:
            self._sweep_later()

    def _retire(self, seconds: float) -> None:
        before, self._idle, now = self._idle, {}, time.monotonic()
        for origin, idle in before.items():
            for since, connection in idle:
                if now - since >= seconds:
                    connection.transport.close()
                else:
                    self._idle.setdefault(origin, []).append((since, connection))


def head(method: str, origin: str, path: str, headers: Mapping[str, str], body: bytes) -> bytes:
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if lines.count("\n") != len(headers) or lines.count("\r") != len(headers) or not path.isprintable():
        raise ValueError("a request to a worker has a line break in its path or in a header")
    length = f"content-length: {len(body)}\r\n" if body or method == "POST" else ""
    return f"{method} {path} HTTP/1.1\r\n{_parsed(origin).headers}{length}{lines}\r\n".encode()


@functools.lru_cache(maxsize=4096)
def _parsed(origin: str) -> _Origin:
    url = urlsplit(origin)
    user, _, address = url.netloc.rpartition("@")
    headers, secure = f"host: {address}\r\n", url.scheme == "https"
    if user:
        login = unquote_to_bytes(user if ":" in user else f"{user}:")
        headers += f"authorization: Basic {base64.b64encode(login).decode()}\r\n"
    return _Origin(url.hostname or "", url.port or (443 if secure else 80), secure, headers)


@functools.cache
def _trust() -> ssl.SSLContext:
    return ssl.create_default_context()
