"""The completion routes, as bare ASGI: read a request, dispatch it, and relay the reply.

One task serves a request from end to end, and `ExitStack`s own all that it holds. Nothing on those
stacks awaits, so a cancellation at any point lets go of everything exactly once.
"""

import asyncio
import logging
from contextlib import ExitStack
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvbaton.router.answering import answers
from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.answering.resume import Generation
from kvbaton.router.door.asgi import header_text, read_body, respond
from kvbaton.router.door.connection import Connection
from kvbaton.router.errors import ApiError
from kvbaton.router.formats import body, events
from kvbaton.router.formats.legs import Request
from kvbaton.router.metrics import Metrics, Outcome
from kvbaton.router.workers.upstream import Answer

log = logging.getLogger(__name__)

# Not the client's key, nor vLLM's header that picks a data-parallel rank: placement is ours.
_FORWARDED_HEADERS = frozenset(
    {b"content-type", b"traceparent", b"tracestate", b"x-request-id", b"x-session-id", b"x-vllm-priority"}
)


class Relay:
    """One request."""

    _connection: Connection

    def __init__(self, dispatcher: Dispatcher, metrics: Metrics, send: Send) -> None:
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._send = send
        self._streaming: answers.Answering | None = None
        self._outcome: Outcome | None = None

    async def run(self, scope: Scope, receive: Receive) -> None:
        path, self._connection = scope["path"], scope["connection"]
        try:
            fields = body.parse(await read_body(scope, receive))
            headers = {
                name.decode(): header_text(value)
                for name, value in scope["headers"]
                if name in _FORWARDED_HEADERS
            }
            await self._serve(Request(path, fields, headers))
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

    async def _serve(self, request: Request) -> None:
        connection, task = self._connection, asyncio.current_task()
        if connection.lost:
            raise ClientDisconnect
        assert task
        connection.on_lost = task.cancel
        try:
            # The seat outlasts retries, at each of which `scope` is closed.
            with ExitStack() as seat, ExitStack() as scope:
                generation = answers.generation(self._dispatcher, request, scope)
                await self._dispatcher.gate.enter(seat, generation.seats)
                answer = await generation.begin()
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
        elif type(generation) is Generation:  # the others rewrite every event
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
        self._end("shed" if error.status == 429 else _outcome(error.status))
        if self._streaming:
            # No `DONE` follows, so that even a client that skips the event sees no normal ending.
            last = self._streaming.error_event(error.status, str(error))
            await self._send({"type": "http.response.body", "body": last})
        else:
            await respond(self._send, *error.response(path))

    def _break(self, cause: str) -> None:
        if self._outcome is None:
            self._end("failed")
            self._metrics.failure("stream")
            log.warning("A stream failed after its first token: %s", cause)

    def _end(self, outcome: Outcome) -> None:
        """The first outcome stands: a client that leaves after `DONE` was served."""
        if self._outcome is None:
            self._outcome = outcome
            self._metrics.request(outcome)


def _write(connection: Connection, chunk: bytes) -> bool:
    """What `send` does with a piece of a stream, for a caller that cannot await."""
    if connection.lost:
        return False
    connection.transport.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
    return not connection.flow.write_paused


def _outcome(code: int) -> Outcome:
    return "served" if code < 400 else "refused" if code < 500 else "failed"
