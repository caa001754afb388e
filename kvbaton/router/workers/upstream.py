"""Every HTTP call that the router makes to a worker."""

import asyncio
import errno
import logging
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import aiohappyeyeballs
import msgspec

from kvbaton.protocol import resume
from kvbaton.protocol.routes import EXPORTS_PATH, SECRET_HEADER, TRANSFERS_PATH, secret_proof
from kvbaton.protocol.transfer import Receipt
from kvbaton.router.errors import (
    GoneError,
    LateError,
    NotListeningError,
    UnreachableError,
    WorkerError,
    error_code,
)
from kvbaton.router.formats import events
from kvbaton.router.formats.legs import Request
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.calls import Call, Calls
from kvbaton.router.workers.exchange import Connection, Exchange
from kvbaton.router.workers.pool import Pool, head

log = logging.getLogger(__name__)

# A healthy engine that shares its cores can take seconds over the smallest call.
_SHORT_CALL_SECONDS = 15.0
_RELEASE_GRACE_SECONDS = 1.0
# A node that is lost closes no connection. Its kernel would answer for an engine that is merely busy.
SILENT_HOST_SECONDS = 30

_JSON, _EVENTS = b"application/json", b"text/event-stream"
_RANK_HEADER = "x-data-parallel-rank"
_RELAYED_HEADERS = frozenset({b"content-type", b"retry-after"})

# Writes events to the client at once. Returns whether it can take more.
Outlet = Callable[[bytes], bool]


class Stream:
    """The events of one streamed answer."""

    _outlet: Outlet

    def __init__(self, call: Call, marked: bool, broke: Callable[[], None]) -> None:
        self.marks: bytearray | None = None  # of the events read so far, from a worker that marks them
        self._marked = marked
        self._broke = broke
        self._call = call
        self._splitter = events.Splitter()

    async def read(self, outlet: Outlet | None = None) -> bytes:
        """One or more whole events; empty once the stream has ended or broken.

        Until it returns, plain events go to the `outlet` as they arrive. Nearly all are plain, and to wake a
        task for each would cost more than all else that is done with it.
        """
        call = self._call
        if outlet and not self._splitter.partial:
            self._outlet, call.tap = outlet, self._pass_on
        try:
            while data := await call.read():
                call.tap = None  # this may end inside an event
                if complete := self._splitter.feed(data):
                    # A comment is no sign of life: a server sends keep-alives while its engine is frozen.
                    if events.DATA in complete:
                        call.heard = True
                    return self._unmarked(complete) if self._marked else complete
        except OSError:
            self._broke()  # the caller sees that `DONE` never came
        finally:
            call.tap = None
        return b""

    def _pass_on(self, data: bytes) -> bool:
        if not events.are_plain(data):
            return False
        self._call.heard = True
        if not self._outlet(self._unmarked(data) if self._marked else data):
            self._call.tap = None
        return True

    def _unmarked(self, chunk: bytes) -> bytes:
        chunk, marks = events.unmarked(chunk)
        if marks is not None:
            self.marks = self.marks or bytearray()
            self.marks += marks
        return chunk


@dataclass(slots=True)
class Answer:
    """A worker's response, read far enough to know whether it is an error."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes  # all of it, or a stream's events up to its first result
    code: int  # the status, or for a stream that opens with an error, that error's code
    stream: Stream | None = None


class Upstream:
    def __init__(self, secret: bytes) -> None:
        self.calls = Calls()
        self._pool = Pool(_socket)
        self.on_break: Callable[[Worker], None] = lambda _: None  # told of each leg whose connection fails
        self._proof = {SECRET_HEADER: secret_proof(secret)}
        self._releases: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        if self._releases:
            await asyncio.wait(self._releases, timeout=_RELEASE_GRACE_SECONDS)
        for release in self._releases:
            release.cancel()
        self._pool.close()

    async def generate(self, worker: Worker, request: Request, body: bytes, scope: ExitStack) -> Answer:
        """Post one leg. Closing `scope` drops an unfinished connection, at which vLLM aborts the request."""
        headers = request.headers
        if len(worker.descriptor.endpoints) > 1:
            headers = {**headers, _RANK_HEADER: str(worker.rank)}
        url, boot_id = worker.url, worker.descriptor.boot_id
        call = self.calls.open(url, boot_id)
        scope.callback(self.calls.close, url, boot_id, call)
        try:
            lines = head("POST", url, request.path, headers, body)
            (self._pool.take(url) or await call.dial(self._pool, url)).send(call, lines, body)
            await call.begun()
            form = call.content_type if call.status == 200 else None
            if call.status >= 400 or form == _JSON:
                return await _read_all(call)
        except OSError as error:  # as a TimeoutError is
            self.on_break(worker)
            cause = call.severed or f"did not answer ({type(error).__name__})"
            raise (GoneError if call.sent else UnreachableError)(f"{worker.id} {cause}") from error
        if form != _EVENTS:
            raise WorkerError(f"{worker.id} answered {call.status} with no completion")
        stream = Stream(call, resume.FIELD in request.fields, partial(self.on_break, worker))
        if (answer := await _read_to_first_result(call, stream)) is None:
            raise GoneError(f"{worker.id} {call.severed or 'ended its stream'} before the first token")
        return answer

    async def call(self, method: str, url: str, body: bytes = b"", seconds: float | None = None) -> Answer:
        """A short call that is harmless to repeat. A `body` is JSON."""
        cut = url.index("/", len("https://"))
        origin, headers = url[:cut], self._proof | {"content-type": _JSON.decode()} if body else self._proof
        lines = head(method, origin, url[cut:], headers, body)
        try:
            async with asyncio.timeout(seconds or _SHORT_CALL_SECONDS):
                if connection := self._pool.take(origin):
                    with suppress(ConnectionError):  # the worker may have closed it just now
                        return await _ask(connection, lines, body)
                return await _ask(await self._pool.connect(origin), lines, body)
        except OSError as error:
            refused = error.errno == errno.ECONNREFUSED
            late = isinstance(error, TimeoutError)
            kind = NotListeningError if refused else LateError if late else WorkerError
            raise kind(f"did not answer ({type(error).__name__})") from error

    async def receipt(self, decode: Worker, transfer_id: str) -> Receipt | None:
        try:
            answer = await self.call("GET", decode.url + TRANSFERS_PATH + transfer_id)
            return msgspec.json.decode(answer.body, type=Receipt) if answer.status == 200 else None
        except (WorkerError, ValueError):
            return None

    def release(self, prefill: Worker, transfer_id: str) -> None:
        """Free prefill's blocks from a task of its own, which no client waits for or can cancel."""
        if prefill.descriptor.compatibility.is_upstream:
            return  # only decode or a timeout frees those
        self._delete(prefill, TRANSFERS_PATH + transfer_id, "a release; its lease will free the blocks")

    def discard(self, prefill: Worker, export_id: str) -> None:
        """In the same way, remove a file of hidden states that no client will be told of."""
        self._delete(prefill, EXPORTS_PATH + export_id, f"a discard; it may leave the export {export_id}")

    def _delete(self, prefill: Worker, path: str, what: str) -> None:
        async def delete() -> None:
            try:
                await self.call("DELETE", prefill.url + path)
            except WorkerError as error:
                log.info("%s %s to %s", prefill.id, error, what)

        task = asyncio.create_task(delete())
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)


def _socket(address: aiohappyeyeballs.AddrInfoType) -> socket.socket:
    """One that breaks when its host has acknowledged nothing for `SILENT_HOST_SECONDS`."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            sock.setsockopt(socket.IPPROTO_TCP, option, SILENT_HOST_SECONDS // 3)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENT_HOST_SECONDS * 1000)
    return sock


def _headers(exchange: Exchange) -> list[tuple[bytes, bytes]]:
    return [header for header in exchange.headers.items() if header[0] in _RELAYED_HEADERS]


async def _ask(connection: Connection, lines: bytes, body: bytes) -> Answer:
    exchange = Exchange()
    try:
        connection.send(exchange, lines, body)
        return await _read_all(exchange)
    finally:
        exchange.close()


async def _read_all(exchange: Exchange) -> Answer:
    body = await exchange.read_all()
    return Answer(exchange.status, _headers(exchange), body, exchange.status)


async def _read_to_first_result(call: Call, stream: Stream) -> Answer | None:
    held, first = b"", None
    while first is None and (chunk := await stream.read()):
        held += chunk
        first = events.first_result(chunk)
    if first is None or first == b"[DONE]":
        return None
    code = error_code(first) if first.startswith(b'{"error"') else 200
    if code >= 500:
        # Nothing has reached the client yet, so it can still have a real status.
        return Answer(code, [(b"content-type", b"application/json")], first, code)
    return Answer(200, _headers(call), held, code, stream)
