"""One request's answer, over as many engines as it takes.

A decode worker that cannot prefill gives a preempted request back as if it had ended. The request is then
dispatched again, with the tokens that the worker's marks named (`protocol/resume.py`), or from its beginning.
"""

import asyncio
import logging
import re
import secrets
from contextlib import ExitStack
from dataclasses import replace

import msgspec

from kvbaton.protocol.resume import FIELD, OBSTACLE, RECOMPUTED
from kvbaton.router import events, legs, rewrite
from kvbaton.router.body import Fields, field, raw
from kvbaton.router.dispatch import Dispatcher, Reply
from kvbaton.router.errors import ApiError
from kvbaton.router.handover import described
from kvbaton.router.upstream import Answer

log = logging.getLogger(__name__)

# After each preemption in a row that left the answer no longer. One more ends the request.
PAUSE_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)


class Generation:
    """`scope` holds the engine that is answering now. Raises ApiError when the answer cannot go on."""

    _reply: Reply
    _details: rewrite.Details  # of the prefill that computed the client's prompt alone

    def __init__(self, dispatcher: Dispatcher, request: legs.Request, scope: ExitStack) -> None:
        self._dispatcher, self._request, self._scope = dispatcher, request, scope
        descriptors = (member.descriptor for member in dispatcher.fleet.members.values())
        self._marked = any(d and not d.runs_whole for d in descriptors) and not legs.unsplittable(request)
        self._stop_reason = _stop_reason(request)
        self._word = b'"%s"' % self._stop_reason.encode()
        self._steps = b""  # those of the engines before this one
        self._opening = b""  # the first events that the client gets
        self._identity: Fields = {}
        self._relayed = False
        self._preempted = False
        self._stalls = 0

    async def begin(self) -> Answer:
        """The whole answer, or a stream's first events. Until this returns, the request can start again."""
        self._reply = await self._dispatcher.dispatch(self._asking(), self._scope)
        while True:
            answer = self._reply.answer
            if not self._steps:
                prefill = self._reply.prefill
                self._opening, self._details = b"", rewrite.details_of(prefill.body) if prefill else None
            if answer.code != 200:
                return answer
            body = self._edited(answer.body) if answer.stream else self._edited_whole(answer.body)
            if not self._preempted:
                self._opening, self._relayed = self._opening + body, True
                return replace(answer, body=self._opening)
            self._opening += body
            await self._recover()

    async def read(self) -> bytes:
        """A stream's next events; empty once it has ended or broken."""
        while True:
            if self._preempted:
                await self._recover()
                chunk = self._reply.answer.body
            else:
                assert self._reply.answer.stream
                chunk = await self._reply.answer.stream.read()
            chunk = self._edited(chunk)
            if chunk or not self._preempted:
                return chunk

    def _edited(self, chunk: bytes) -> bytes:
        """The events that come before any preemption, as from one engine."""
        if self._word in chunk and (at := self._preemption(chunk)) is not None:
            before, end, _ = chunk[:at].rpartition(events.END)
            chunk, self._preempted = before + end, True
        if self._identity:
            chunk = rewrite.continuation(chunk, self._identity)
        return rewrite.stream(chunk, self._details) if self._reply.prefill or self._steps else chunk

    def _edited_whole(self, body: bytes) -> bytes:
        if self._word in body and self._preemption(body) is not None:
            self._preempted = True
            return b""
        return rewrite.completion(body, self._details) if self._reply.prefill or self._steps else body

    def _preemption(self, document: bytes) -> int | None:
        """Where it is reported. A quote inside a JSON string is escaped, so generated text cannot match."""
        found = re.search(rb'"stop_reason": ?' + self._word, document)
        return found.start() if found else None

    async def _recover(self) -> None:
        worker, stream = self._reply.worker, self._reply.answer.stream
        self._scope.close()
        self._preempted = False
        marks = stream.marks if stream else None
        cause = f"{worker.id} preempted the request for want of room"
        if marks is None:
            obstacle = "that worker did not name its tokens"
        elif marks.startswith(OBSTACLE):
            obstacle = f"it has {marks.removeprefix(OBSTACLE).decode()}"
        elif not self._dispatcher.can_serve(worker):
            obstacle = "no ready workers have the same weights"
        else:
            obstacle = None
        if obstacle and self._relayed:
            raise self._failure(f"{cause}, and the stream cannot be resumed exactly, since {obstacle}.")
        progress = b"" if obstacle or marks is None else bytes(marks)
        self._steps = b"" if obstacle else self._steps + progress
        self._stalls = 0 if progress else self._stalls + 1
        if self._stalls > len(PAUSE_SECONDS):
            cure = "Give decode a larger cache or more replicas"
            raise self._failure(f"{cause}, {self._stalls} times in a row with no progress. {cure}.")
        self._dispatcher.metrics.preemption("resumed" if self._steps else "restarted")
        log.info("%s, so it goes back through prefill", cause)
        if self._stalls:
            await asyncio.sleep(PAUSE_SECONDS[self._stalls - 1])

        self._identity = rewrite.identity(self._opening) if self._steps else {}
        began = worker if self._steps else None
        self._reply = await self._dispatcher.dispatch(self._asking(), self._scope, [worker.id], began)
        if self._steps and not self._relayed and self._reply.answer.code == 400:
            # This worker's limits may differ. The client has seen nothing, so the answer can start again.
            self._scope.close()
            self._steps, self._identity = b"", {}
            self._reply = await self._dispatcher.dispatch(self._asking(), self._scope)
        if self._identity:
            self._check_goes_on(cause)

    def _check_goes_on(self, cause: str) -> None:
        worker, answer = self._reply.worker, self._reply.answer
        if answer.code != 200:
            raise ApiError(502, f"{cause}, and then {described(worker, answer)}.")
        if answer.stream is None or answer.stream.marks is None:
            raise ApiError(502, f"{cause}, and {worker.id} cannot resume it: run the same kvbaton on both.")

    def _failure(self, message: str) -> ApiError:
        self._dispatcher.metrics.preemption("failed")
        return ApiError(503, message)

    def _asking(self) -> legs.Request:
        if not self._marked:
            return self._request
        resume = {"steps": msgspec.Raw(b"[%s]" % self._steps[:-1]), "stop_reason": self._stop_reason}
        return replace(self._request, fields=self._request.fields | {FIELD: raw(resume)})


def _stop_reason(request: legs.Request) -> str:
    """vLLM reports a stop string in the same field, so a preemption must not go by one of the client's."""
    stop = field(request.fields, "stop")
    taken = RECOMPUTED in stop if isinstance(stop, list) else stop == RECOMPUTED
    return secrets.token_hex(16) if taken else RECOMPUTED
