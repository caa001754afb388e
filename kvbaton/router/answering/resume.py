"""One request's answer, over as many engines as it takes.

An engine's part is cut short when the engine fails, stops or is lost, or when a decode worker that cannot
prefill preempts the request. The request is then dispatched again, with the tokens that the worker's marks
named (`protocol/resume.py`), or from its beginning.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import msgspec

from kvbaton.protocol.resume import FIELD, RECOMPUTED
from kvbaton.router.answering.dispatch import Dispatcher, Reply
from kvbaton.router.answering.exports import Exports
from kvbaton.router.answering.faults import described
from kvbaton.router.errors import ApiError, error_json
from kvbaton.router.formats import events, legs, part, rewrite
from kvbaton.router.formats.body import Fields, field, raw
from kvbaton.router.formats.part import Cut
from kvbaton.router.metrics import Recovery
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.upstream import Answer, Outlet

log = logging.getLogger(__name__)

# After each preemption in a row that left the answer no longer. One more ends the request.
PAUSE_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
# That one answer survives. It may be the request itself that kills its engines.
MAX_INTERRUPTIONS = 3
# For a worker to go on with, when none is ready or all are busy: the next poll may bring one back.
WAIT_SECONDS = 10.0
_LOOK_SECONDS, _BUSY_SECONDS = 0.05, 0.5


class Generation:
    """`scope` holds the engine that is answering now. Raises ApiError when the answer cannot go on."""

    seats = 1  # that it needs at the gate
    outlet: Outlet | None = None  # where events that need no attention may go, without `read` returning
    _reply: Reply
    _first: Reply  # of the engines that had the client's prompt alone
    _part: part.Part
    _wants_states = True

    def __init__(self, dispatcher: Dispatcher, request: legs.Request, scope: ExitStack) -> None:
        self._dispatcher, self._request, self._scope = dispatcher, request, scope
        self._stop_reason = _stop_reason(request)
        self._steps = b""  # those of the engines before this one
        self._opening = b""  # the first events that the client gets
        self._identity: Fields = {}
        self._relayed = False
        self._lost: list[str] = []  # a worker's id for each interruption that was no drain
        self._stuck: list[str] = []  # the latest of them, with no token between
        self._stalls = 0
        self._exports = Exports(dispatcher, request)

    async def begin(self) -> Answer:
        """The whole answer, or a stream's first events. Until this returns, the request can start again."""
        with closing(self._exports):
            answer = await self._begin()
            if answer.code == 200 and (params := await self._exports.params(self._first)):
                return replace(answer, body=rewrite.with_params(answer.body, params))
            return answer

    async def begin_part(self) -> Reply:
        """As `begin`, for a part of a larger request, which has its hidden states exported for it."""
        self._wants_states = False
        answer = await self._begin()
        return replace(self._reply, answer=answer)

    def error_event(self, status: int, message: str) -> bytes:
        """For a stream that cannot go on."""
        return events.event(error_json(status, message))

    async def _begin(self) -> Answer:
        await self._dispatch()
        while True:
            answer = self._reply.answer
            if answer.code != 200:
                return answer
            if answer.stream:
                self._opening += await self._events(answer.body)
                while self._part.held and not (self._part.cut or events.first_result(self._opening)):
                    self._opening += await self._events(await answer.stream.read())
            elif body := self._part.whole(answer.body):
                self._opening = await self._edited(body) if self._edits else body
            if not self._part.cut:
                self._relayed = True
                return replace(answer, body=self._opening)
            await self._recover(self._part.cut)

    async def read(self) -> bytes:
        """A stream's next events; empty once it has ended."""
        while True:
            if self._part.cut:
                await self._recover(self._part.cut)
                chunk = self._reply.answer.body
            else:
                assert self._reply.answer.stream
                as_sent = not (self._identity or self._part.held)
                chunk = await self._reply.answer.stream.read(self.outlet if as_sent else None)
            if not self._relayed:
                return chunk  # the rest of a refusal
            ready = await self._events(chunk)
            if ready or not (chunk or self._part.cut):
                return ready

    async def _events(self, chunk: bytes) -> bytes:
        """What the client gets for one read, as from one engine."""
        assert self._reply.answer.stream
        chunk = self._part.events(chunk, self._reply.answer.stream.marks)
        if self._identity:
            chunk = rewrite.continuation(chunk, self._identity)
        if rewrite.has_details(chunk) and self._edits:
            chunk = rewrite.stream(chunk, await self._hits())
        return chunk

    @property
    def _edits(self) -> bool:
        """Whether this engine takes more than the client's prompt for cached."""
        return bool(self._reply.prefill or self._steps)

    async def _edited(self, body: bytes) -> bytes:
        return rewrite.completion(body, await self._hits() if rewrite.has_details(body) else None)

    async def _hits(self) -> rewrite.Details:
        if self._first.prefill:
            return await self._first.prefill.details()
        return {"cached_tokens": 0}  # an engine that ran it whole would have told its hits only at the end

    async def _recover(self, cut: Cut) -> None:
        cause = self._cause(cut)
        if self._reply.attempt:
            self._reply.attempt.fail(cut, time.monotonic())
        self._scope.close()
        try:
            await self._go_on(cut)
        except ApiError as error:
            self._dispatcher.metrics.recovery(cut, "failed")
            raise ApiError(error.status, f"{cause}. {error}") from None
        outcome: Recovery = "resumed" if self._steps else "restarted"
        self._dispatcher.metrics.recovery(cut, outcome)
        level = logging.INFO if cut == "preemption" else logging.WARNING
        log.log(level, "%s, and the answer was %s on %s", cause, outcome, self._reply.worker.id)

    def _cause(self, cut: Cut) -> str:
        worker = self._reply.worker
        if cut == "preemption":
            return f"{worker.id} preempted the request for want of room"
        if self._part.error is None:
            return f"The engine of {worker.id} stopped answering"
        code, payload = self._part.error
        return f"The engine of {described(worker, Answer(200, [], payload, code))}"

    async def _go_on(self, cut: Cut) -> None:
        worker = self._reply.worker
        progressed = self._keep_steps()
        if progressed:
            self._stuck = []
        if cut == "interruption":
            self._dispatcher.fleet.doubt(worker)
            if not self._dispatcher.fleet.is_leaving(worker):
                self._lost.append(worker.id)
                self._stuck.append(worker.id)
            if len(self._lost) > MAX_INTERRUPTIONS:
                cure = "If it alone ends so, it may be what stops them: see the workers' logs"
                raise ApiError(502, f"This request has now lost its engine {len(self._lost)} times. {cure}.")
        else:
            self._stalls = 0 if progressed else self._stalls + 1
            if self._stalls > len(PAUSE_SECONDS):
                cure = "Give decode a larger cache or more replicas"
                raise ApiError(503, f"That is {self._stalls} times in a row with no progress. {cure}.")
            if self._stalls:
                await asyncio.sleep(PAUSE_SECONDS[self._stalls - 1])

        await self._dispatch_when_ready()
        if self._steps and not self._relayed and self._reply.answer.code == 400:
            # This worker's limits may differ. The client has seen nothing, so the answer can start again.
            self._scope.close()
            self._steps = b""
            await self._dispatch()
        if self._identity or self._relayed:
            self._check_goes_on()

    def _keep_steps(self) -> bool:
        """Add the last engine's tokens, or drop all to start again. Returns whether there are more now."""
        stream = self._reply.answer.stream
        marks = stream.marks if stream else None
        if self._relayed and not (marks or self._steps):
            marks = None  # with no token to replay, the next engine would repeat the events that have gone
        obstacle = part.obstacle(marks)
        if obstacle and self._relayed:
            raise ApiError(502, f"The stream cannot be resumed exactly, since {obstacle}.")
        if obstacle or not (self._relayed or self._dispatcher.can_serve(self._reply.worker)):
            self._steps = b""
            return False
        self._steps += marks or b""
        return bool(marks)

    async def _dispatch_when_ready(self) -> None:
        last, prefill = self._reply.worker, self._reply.prefill
        avoid, warm = list({*self._lost, last.id}), prefill.worker if prefill else None
        began, deadline = last if self._steps else None, time.monotonic() + WAIT_SECONDS
        while True:
            if self._dispatcher.can_serve(began):
                try:
                    await self._dispatch(avoid, began, warm)
                    if self._reply.answer.code != 503 or time.monotonic() >= deadline:
                        return
                except ApiError as error:
                    # It may be only the attempt that showed the last workers to be gone.
                    if error.status != 503 and self._dispatcher.can_serve(began):
                        raise
                self._scope.close()
                await asyncio.sleep(_BUSY_SECONDS)
            if time.monotonic() >= deadline:
                which = "with the same weights " if self._dispatcher.can_serve() else ""
                raise ApiError(503, f"No workers {which}were ready to go on within {WAIT_SECONDS:g} s.")
            await asyncio.sleep(_LOOK_SECONDS)

    async def _dispatch(
        self, avoid: Sequence[str] = (), began: Worker | None = None, warm: Worker | None = None
    ) -> None:
        self._reply = await self._dispatcher.dispatch(
            self._asking(), self._scope, avoid, began, warm, self._stuck
        )
        self._part = self._new_part()
        if not self._steps:
            self._first, self._opening = self._reply, b""
            self._exports.follow(self._reply.prefill if self._wants_states else None)
        self._identity = rewrite.identity(self._opening)

    def _new_part(self) -> part.Part:
        return part.Part(self._stop_reason)

    def _check_goes_on(self) -> None:
        worker, answer = self._reply.worker, self._reply.answer
        if answer.code != 200:
            raise ApiError(502, f"Then {described(worker, answer)}.")
        if answer.stream is None or answer.stream.marks is None:
            raise ApiError(502, f"{worker.id} cannot resume it: run the same kvbaton on both.")

    def _asking(self) -> legs.Request:
        """An unstreamed request needs marks only to outlast preemptions, which could recur for ever."""
        request, members = self._request, self._dispatcher.fleet.members.values()
        if self._wants_states and not self._steps:  # with steps, prefill's prompt is no longer the client's
            request = replace(request, name_export=self._exports.name)
        runs_whole = all(member.descriptor.runs_whole for member in members if member.descriptor)
        streams = field(request.fields, "stream") not in (None, False)
        framed = streams or self._steps or request.path in legs.NAMED_PATHS
        if not framed and (runs_whole or legs.unsplittable(request)):
            return request
        steps = msgspec.Raw(b"[%s]" % self._steps[:-1])
        resume = {"steps": steps, "stop_reason": self._stop_reason, "runs_whole": runs_whole}
        return replace(request, fields=request.fields | {FIELD: raw(resume)})


def _stop_reason(request: legs.Request) -> str:
    """vLLM reports a stop string in the same field, so a preemption must not go by one of the client's."""
    stop = field(request.fields, "stop_sequences" if request.path == legs.MESSAGES_PATH else "stop")
    taken = RECOMPUTED in stop if isinstance(stop, list) else stop == RECOMPUTED
    return secrets.token_hex(16) if taken else RECOMPUTED
