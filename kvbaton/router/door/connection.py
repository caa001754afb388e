"""One client's connection: uvicorn's, with a bound on all that the client can make the router hold or await.

No request has a timer. The listener calls `tick` once a second, so a router that was stalled blames nobody.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from kvbaton.router.door import request_ids
from kvbaton.router.door.room import SMALL_BODY_BYTES, Room
from kvbaton.router.errors import ApiError
from kvbaton.router.metrics import Rejection

MAX_URL_BYTES = 8 * 2**10
MAX_HEAD_BYTES = 32 * 2**10
MAX_HEADERS = 100
HEAD_SECONDS = 10
BODY_SECONDS, BODY_STEP_BYTES = 20, 64 * 2**10  # each step of a body may take this long
UNREAD_SECONDS = 60
# Longer than most clients and load balancers keep an idle connection, so that it is they who close it.
IDLE_SECONDS = 75
CLOSING_SECONDS = 30
_DRAIN_SECONDS = 1
_REJECTIONS: dict[int, Rejection] = {408: "slow", 414: "oversize", 429: "busy", 431: "oversize"}

# What is awaited: a request's first byte, the rest of its head, its body, our answer, the client's close.
_Phase = Literal["idle", "head", "body", "answer", "closing"]


class Port(ServerState):
    """What the connections of one listener share."""

    def __init__(self, on_reject: Callable[[Rejection], None]) -> None:
        super().__init__()
        self.on_reject = on_reject  # told of what the app never sees
        self.room = Room()
        self.waiting: dict[Connection, None] = {}  # those with no request, the longest so first


class _Outlet:
    """The transport as a response sees it, whose close is the connection's to carry out."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.write, self.is_closing, self.close = transport.write, transport.is_closing, close


class _StopError(Exception):
    """Ends the parse of one read."""


class Connection(HttpToolsProtocol):
    """The app finds it in `scope["connection"]`."""

    server_state: Port
    # The app may set this. It is called if the client goes before the response is complete.
    on_lost: Callable[[], object] | None = None
    lost = False
    refusal: ApiError | None = None  # of the body that is arriving, for whoever reads it to raise

    _phase: _Phase = "head"
    _seconds = 0  # in this phase, or in this step of the body
    _deaf = False  # what arrives is dropped unparsed, and the connection ends with its answer
    _head_bytes = 0  # read since the parser last got anywhere: a head, or a chunk's extension, or trailers
    _body_bytes = _counted_bytes = 0
    _promised = False  # keep-alive, once the body is here
    _draining = False
    _unread = _unread_seconds = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.url, self.headers = b"", []
        self._outlet = cast(asyncio.Transport, _Outlet(transport, self._close))
        port = self.server_state
        port.waiting[self] = None
        if len(self.connections) > port.room.connections:
            port.on_reject("evicted")
            next(iter(port.waiting))._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.server_state.waiting.pop(self, None)
        self._free_body()
        self.lost, on_lost, self.on_lost = True, self.on_lost, None
        del self._outlet  # which refers back here
        if on_lost:
            on_lost()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        if self._phase == "idle":
            self._phase, self._seconds = "head", 0
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not self._deaf:
                self._refuse(ApiError(400, "The request is not valid HTTP/1.1. This port has no TLS."))
        if not self._deaf and (self._head_bytes or len(self.headers) > MAX_HEADERS):
            long = _long_head() if self._head_bytes > MAX_HEAD_BYTES else None
            if refusal := self._oversize() or long:
                self._refuse(refusal)
        if self._phase == "body" and self.cycle.keep_alive:
            # An answer that comes before the body's end closes the connection, so the rest is never parsed.
            self._promised, self.cycle.keep_alive = True, False

    def on_message_begin(self) -> None:
        """A request that comes before the last answer has gone ends the connection, with that answer.

        uvicorn would queue such requests without bound. HTTP has the client send them again.
        """
        if self._phase == "answer":
            self._end_with_answer()
        elif self.transport.get_write_buffer_size():
            self._close()
        if self._deaf:
            raise _StopError
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        port, read, self._head_bytes = self.server_state, self._head_bytes, 0
        refusal = self._oversize() if read > MAX_URL_BYTES or len(self.headers) > MAX_HEADERS else None
        if len(self.connections) - len(port.waiting) >= port.room.requests:
            refusal = ApiError(429, f"The router has {port.room.requests} requests open, its limit.", 1)
        if refusal:
            self._refuse(refusal)
            raise _StopError
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        cast(dict[str, Any], self.scope)["connection"] = self
        self.cycle.transport = self._outlet
        self._phase, self._seconds, self._body_bytes = "body", 0, 0
        port.waiting.pop(self, None)

    def on_body(self, body: bytes) -> None:
        before, self._head_bytes = self._body_bytes, 0
        self._body_bytes = total = before + len(body)
        if total // BODY_STEP_BYTES > before // BODY_STEP_BYTES:
            self._seconds = 0
        if total > SMALL_BODY_BYTES:
            room = self.server_state.room
            room.body_bytes -= total - self._counted_bytes
            self._counted_bytes = total
            if room.body_bytes < 0:
                self._free_body()  # at once, or all that arrive together would be refused
                self._refuse(ApiError(429, "The router holds as many large request bodies as it may.", 1))
                raise _StopError
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._phase != "body":
            return  # an upgrade's head
        self._phase, self._head_bytes, cycle = "answer", 0, self.cycle
        if self._promised:
            self._promised, cycle.keep_alive = False, not cycle.response_started
        cycle.more_body = False
        cycle.message_event.set()
        self.flow.resume_reading()  # a large body pauses it, and only a read shows that the client has gone

    def on_response_complete(self) -> None:
        self.on_lost = None
        self.cycle.body.clear()  # of a request that was refused unread
        if self._counted_bytes:
            self._free_body()
        if self in self.connections:
            self.server_state.waiting[self] = None
        if self.cycle.keep_alive:
            self._phase, self._seconds = "idle", 0
            self.flow.resume_reading()
        if self._draining:
            self.shutdown()

    def resume_writing(self) -> None:
        self._unread_seconds = 0
        super().resume_writing()

    def retire(self, within: float) -> None:
        self._promised = False
        super().retire(within)

    def shutdown(self) -> None:
        """In a drain, a connection stays open a moment beyond its last answer.

        A stream that began before the drain has promised keep-alive, and a busy client sends its next request
        the instant that it ends. That one is answered, with `Connection: close`, where uvicorn would drop it.
        """
        self._promised, self._draining = False, self.server_state.lame_duck
        if not self._draining:
            super().shutdown()
        elif self in self.server_state.waiting:
            self.loop.call_later(_DRAIN_SECONDS, super().shutdown)

    def name_request(self, request_id: str) -> None:
        """Whatever answers it, uvicorn's own 500 included, says so in a header."""
        self.cycle.default_headers = [
            *self.server_state.default_headers,
            (request_ids.NAME, request_id.encode()),
        ]

    def take_refusal(self) -> ApiError:
        """Kept here, its traceback would hold the body so far until the connection ends."""
        refusal, self.refusal = self.refusal, None
        assert refusal
        return refusal

    def tick(self) -> None:
        """A second has passed."""
        unread = self.transport.get_write_buffer_size()
        self._unread_seconds = self._unread_seconds + 1 if 0 < unread == self._unread else 0
        self._unread, phase = unread, self._phase
        if self._unread_seconds >= UNREAD_SECONDS:
            self._drop()
        if phase == "answer" or self.flow.read_paused or self.transport.is_closing():
            return
        self._seconds += 1
        if phase == "head" and self._seconds > HEAD_SECONDS:
            self._refuse(ApiError(408, f"The request's headers did not arrive within {HEAD_SECONDS} s."))
        elif phase == "body" and self._seconds > BODY_SECONDS:
            slow = f"The request body stalled: send {BODY_STEP_BYTES // 2**10} KiB of it in {BODY_SECONDS} s."
            self._refuse(ApiError(408, slow))
        elif self._seconds > (CLOSING_SECONDS if phase == "closing" else IDLE_SECONDS):
            self.transport.close()

    def _oversize(self) -> ApiError | None:
        url, headers = self.url, self.headers
        if len(url) > MAX_URL_BYTES:
            return ApiError(414, f"The URL is longer than {MAX_URL_BYTES // 2**10} KiB.")
        if len(headers) > MAX_HEADERS:
            return ApiError(431, f"The request has more than {MAX_HEADERS} headers.")
        size = len(url) + sum(len(name) + len(value) + len(b": \r\n") for name, value in headers)
        return _long_head() if size > MAX_HEAD_BYTES else None

    def _ignore_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 in this way, and the parser would skip its body."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(ApiError(400, "The router is not a proxy."))
            return
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: ApiError) -> None:
        if self._phase == "body":
            self.refusal = error
            self.cycle.message_event.set()
        if self._phase in ("body", "answer"):
            self._end_with_answer()
            return
        self.server_state.on_reject(_REJECTIONS.get(error.status, "malformed"))
        status, headers, content = error.response(self.url.decode("latin-1"))
        headers += [(b"content-length", b"%d" % len(content)), (b"connection", b"close")]
        headers.append((request_ids.NAME, (request_ids.sent_in(self.headers) or request_ids.new()).encode()))
        lines = (b"%s: %s\r\n" % header for header in headers)
        self.transport.write(b"".join([STATUS_LINE[status], *lines, b"\r\n", content]))
        self._close()

    def _end_with_answer(self) -> None:
        self._phase, self._deaf, self.cycle.keep_alive = "answer", True, False

    def _close(self) -> None:
        """To close on a client that is still sending would reset it, and it might never see its answer."""
        if self.transport.is_closing() or (self._phase == "answer" and not self._deaf):
            self.transport.close()
            return
        self._phase, self._seconds, self._deaf = "closing", 0, True
        self.url, self.parser = b"", None  # type: ignore[assignment]
        self.headers.clear()
        self.flow.resume_reading()
        with suppress(OSError):  # the client has gone
            self.transport.write_eof()

    def _drop(self) -> None:
        self.connections.discard(self)  # now, since more may be accepted before the loop reports the loss
        self.server_state.waiting.pop(self, None)
        self.transport.abort()

    def _free_body(self) -> None:
        self.server_state.room.body_bytes += self._counted_bytes
        self._counted_bytes = 0


def _long_head() -> ApiError:
    return ApiError(431, f"The request's URL and headers are longer than {MAX_HEAD_BYTES // 2**10} KiB.")
