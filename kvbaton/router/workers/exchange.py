"""The client's half of HTTP/1.1 on one connection, with httptools as its parser.

A general client does much for each request that a worker never needs: URLs, cookies, redirects, a task to
write the body. With aiohttp's, that was over a third of the router's time.
"""

import asyncio
from collections.abc import Callable
from copy import copy
from typing import cast

import httptools

# With more than this unread, the connection is read no further, so a slow reader holds the worker back.
_UNREAD_BYTES = 2**16
_HEAD_BYTES = 2**16


class NotHttpError(OSError):
    """What came was no HTTP response."""


class Exchange:
    """One request and its response, for one task to read. Whatever goes wrong is an OSError."""

    status = 0  # until the response's head has come
    complete = False
    sent = False  # whether it ever had a connection
    connection: "Connection | None" = None  # until it is complete or has failed
    # Only copies are raised, or its traceback would keep the request until a garbage collection.
    error: OSError | None = None
    # While a read waits, this is offered what comes. True means taken, and the read waits on.
    tap: Callable[[bytes], bool] | None = None
    _waiter: asyncio.Future[None] | None = None
    _unread = b""
    _paused = False

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}  # by names in lower case
        self._loop = asyncio.get_running_loop()

    @property
    def content_type(self) -> bytes:
        return self.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()

    async def begun(self) -> None:
        """Wait for the body's first bytes, or its end: to wake at the head would mostly be to wait again."""
        if not (self._unread or self.complete or self.error):
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.error and not self.status:
            raise copy(self.error)

    async def read(self) -> bytes:
        """All of the body that has come since the last read; empty at its end."""
        while not (data := self._unread):
            if self.complete:
                return b""
            if self.error:
                raise copy(self.error)
            self._waiter = self._loop.create_future()
            await self._waiter
        self._unread = b""
        if self._paused and self.connection:
            self._paused = False
            self.connection.transport.resume_reading()
        return data

    async def read_all(self) -> bytes:
        parts = [await self.read()]
        while self._unread or not self.complete:
            parts.append(await self.read())
        return b"".join(parts)

    def close(self) -> None:
        """Drop the connection, unless the response is complete. What has come can still be read."""
        if not self.complete:
            self.end(ConnectionAbortedError())

    def feed(self, data: bytes) -> None:
        if self._waiter and self.tap and self.tap(data):
            return
        self._unread += data
        if len(self._unread) > _UNREAD_BYTES and self.connection:
            self._paused = True
            self.connection.transport.pause_reading()
        self._wake()

    def end(self, error: OSError | None) -> None:
        connection, self.connection = self.connection, None
        self.complete, self.error = error is None, self.error or error
        if connection:
            connection.exchange = None
            if error:
                connection.transport.abort()  # `close` would wait for a frozen worker to take the body
        self._wake()

    def _wake(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            if not waiter.cancelled():
                waiter.set_result(None)


class Connection(asyncio.Protocol):
    """Calls `on_idle` each time that it is ready for another exchange."""

    transport: asyncio.Transport
    exchange: Exchange | None = None
    _head_bytes = 0

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self._on_idle = on_idle
        self._pieces: list[bytes] = []  # of the body, in the read that is being parsed
        self.on_body = self._pieces.append  # for the parser
        self._parser = httptools.HttpResponseParser(self)

    def send(self, exchange: Exchange, head: bytes, body: bytes) -> None:
        if exchange.error:  # it was closed while this connection was being made
            self._on_idle(self)
        elif self.transport.is_closing():
            exchange.end(ConnectionResetError())
        else:
            exchange.sent = True
            self.exchange, exchange.connection, self._head_bytes = exchange, self, 0
            self.transport.writelines((head, body))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._drop()
        if self._pieces:
            self._feed()
        elif self.exchange and not self.exchange.status:
            self._head_bytes += len(data)
            if self._head_bytes > _HEAD_BYTES:
                self._drop()

    def connection_lost(self, error: Exception | None) -> None:
        del self._parser  # which refers back to this, and would leave both to the garbage collector
        if exchange := self.exchange:
            framed = b"content-length" in exchange.headers or b"transfer-encoding" in exchange.headers
            if error is None and exchange.status and not framed:
                exchange.end(None)
            else:
                exchange.end(error if isinstance(error, OSError) else ConnectionResetError())

    def _feed(self) -> None:
        assert self.exchange
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.exchange.feed(data)

    def _drop(self) -> None:
        if self._pieces:
            self._feed()
        if self.exchange:
            self.exchange.end(NotHttpError())
        self.transport.abort()

    # The parser's callbacks. It stops at a failed assertion, so a response to no request is a parse error.

    def on_message_begin(self) -> None:
        assert self.exchange

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self.exchange
        self.exchange.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self.exchange
        if (status := self._parser.get_status_code()) >= 200:
            self.exchange.status = status
        else:
            self.exchange.headers.clear()  # the real response follows

    def on_message_complete(self) -> None:
        assert self.exchange
        if self._pieces:
            self._feed()
        if self.exchange.status:
            self.exchange.end(None)
            # A refusal may come before all of the body has gone.
            if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
                self.transport.resume_reading()
                self._on_idle(self)
            else:
                self.transport.abort()
