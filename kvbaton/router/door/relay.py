"""The completion routes, as bare ASGI: read a request, dispatch it, and relay the reply.

One task serves a request from end to end, and `ExitStack`s own all that it holds. Nothing on those
stacks awaits, so a cancellation at any point lets go of everything exactly once.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvbaton.protocol.logs import ACCESS_LOGGER, REQUEST_ID
from kvbaton.router.answering import answers
from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.answering.resume import Generation
from kvbaton.router.door import request_ids
from kvbaton.router.door.asgi import header_text, read_body, respond
from kvbaton.router.door.connection import Connection
from kvbaton.router.errors import ApiError
from kvbaton.router.formats import body, events
from kvbaton.router.formats.legs import Request
from kvbaton.router.formats.timeline import Timeline
from kvbaton.router.metrics import Outcome
from kvbaton.router.workers.upstream import Answer

log = logging.getLogger(__name__)
access = logging.getLogger(ACCESS_LOGGER)

BeginTrace = Callable[[Timeline, dict[str, str]], None]

# Not the client's key, nor vLLM's header that picks a data-parallel rank: placement is ours.
_FORWARDED_HEADERS = frozenset(
    {b"content-type", b"traceparent", b"tracestate", b"x-session-id", b"x-vllm-priority"}
)


class Relay:
    """One request."""

    _connection: Connection

    def __init__(self, dispatcher: Dispatcher, timeline: Timeline, send: Send) -> None:
        self._dispatcher = dispatcher
        self._metrics = dispatcher.metrics
        self._timeline = timeline
        self._send = send
        self._streaming: answers.Answering | None = None

    async def run(
        self, scope: Scope, receive: Receive, begin_trace: BeginTrace | None, *, named: bool
    ) -> None:
        """`named` says that its id is the client's own."""
        path, self._connection, timeline = scope["path"], scope["connection"], self._timeline
        try:
            headers = {
                name.decode(): header_text(value)
                for name, value in scope["headers"]
                if name in _FORWARDED_HEADERS
            }
            if begin_trace:
                begin_trace(timeline, headers)
            self._dispatcher.gate.refuse_if_full()
            fields = body.parse(await read_body(scope, receive))
            if named or "request_id" not in fields or self._may_rename(body.field(fields, "request_id")):
                headers[request_ids.HEADER] = timeline.id
            await self._serve(Request(path, fields, headers, timeline=timeline))
        except ClientDisconnect:
            self._end("cancelled")
        except ApiError as error:
            await self._fail(error, path)
        except asyncio.CancelledError:
            # Only the server's own shutdown gets here, and this task ends with the last word.
            await self._fail(ApiError(503, "The router is shutting down."), path)
        except Exception:
            log.exception("A request failed inside the router")
            await self._fail(ApiError(500, "The router failed; its log has the cause."), path)

    def _may_rename(self, name: object) -> bool:
        """vLLM names an answer by its body's `request_id` unless a header has one, so ours gives way."""
        if not (isinstance(name, str) and request_ids.is_sane(name)):
            return not name
        self._timeline.id = name
        self._connection.name_request(name)
        REQUEST_ID.set(name)
        return True

    async def _serve(self, request: Request) -> None:
        connection, timeline, task = self._connection, self._timeline, asyncio.current_task()
        if connection.lost:
            raise ClientDisconnect
        assert task
        connection.on_lost = task.cancel
        try:
            # The seat outlasts retries, at each of which `scope` is closed.
            with ExitStack() as seat, ExitStack() as scope:
                generation = answers.generation(self._dispatcher, request, scope)
                timeline.queued = time.monotonic()
                await self._dispatcher.gate.enter(seat, generation.seats)
                timeline.admitted = time.monotonic()
                answer = await generation.begin()
                timeline.status = answer.status
                if answer.stream:
                    await self._stream(answer, generation)
                    return
            self._end(_outcome(answer.code))
            await respond(self._send, answer.status, answer.headers, answer.body)
        except asyncio.CancelledError:
            if connection.lost:
                raise ClientDisconnect from None
            raise
        finally:
            connection.on_lost = None

    async def _stream(self, answer: Answer, generation: answers.Answering) -> None:
        send, chunk = self._send, answer.body
        await send({"type": "http.response.start", "status": 200, "headers": answer.headers})
        self._streaming = generation
        if answer.code != 200:
            self._end("refused")
        else:
            self._timeline.first_token = time.monotonic()
            self._metrics.began(self._timeline)
            if type(generation) is Generation:  # the others rewrite every event
                generation.outlet = partial(_write, self._connection)
        while chunk:
            if events.ERROR in chunk:
                self._break("an engine sent an error event")
            if chunk.endswith(events.DONE):
                self._end("served")
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            try:
                chunk = await generation.read()
            except ApiError as error:
                self._break(str(error))
                raise
        self._end("served")
        await send({"type": "http.response.body"})

    async def _fail(self, error: ApiError, path: str) -> None:
        if not self._streaming:
            self._timeline.status = error.status
        self._end("shed" if error.status == 429 else _outcome(error.status))
        if self._streaming:
            # No `DONE` follows, so that even a client that skips the event sees no normal ending.
            last = self._streaming.error_event(error.status, str(error))
            await self._send({"type": "http.response.body", "body": last})
        else:
            await respond(self._send, *error.response(path))

    def _break(self, cause: str) -> None:
        if not self._timeline.outcome:
            self._end("failed")
            self._metrics.failure("stream")
            log.warning("A stream failed after its first token: %s", cause)

    def _end(self, outcome: Outcome) -> None:
        """The first outcome stands: a client that leaves after `DONE` was served."""
        timeline = self._timeline
        if timeline.outcome:
            return
        timeline.outcome, timeline.ended = outcome, time.monotonic()
        self._metrics.ended(timeline)
        if timeline.trace:
            timeline.trace.end(timeline, self._dispatcher.fleet.model_name)
        if access.isEnabledFor(logging.INFO):
            access.info("Request ended", extra={"fields": _summary(timeline)})


def _summary(timeline: Timeline) -> dict[str, object]:
    def since_arrival(moment: float) -> float | None:
        return round(moment - timeline.arrived, 4) if moment else None

    last = timeline.attempts[-1] if timeline.attempts else None
    fields = {
        "path": timeline.path,
        "status": timeline.status,
        "outcome": timeline.outcome,
        "attempts": len(timeline.attempts),
        "route": last and last.route,
        "prefill": last and last.prefill,
        "worker": last and last.worker,
        "first_token_seconds": since_arrival(timeline.first_token),
        "seconds": since_arrival(timeline.ended),
        "trace_id": timeline.trace and timeline.trace.id,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _write(connection: Connection, chunk: bytes) -> bool:
    """What `send` does with a piece of a stream, for a caller that cannot await."""
    if connection.lost:
        return False
    connection.transport.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
    return not connection.flow.write_paused


def _outcome(code: int) -> Outcome:
    return "served" if code < 400 else "refused" if code < 500 else "failed"
