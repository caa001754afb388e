"""Gets a request its answer: by a hand-over, by a second one, or whole on one engine.

Engines never recover by themselves, so every retry is here. All happen before the client has seen a byte.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from kvbaton.router import legs, rewrite
from kvbaton.router.errors import ApiError, WorkerError
from kvbaton.router.fleet import Fleet
from kvbaton.router.handover import HandoverError, Handovers, LegRefusedError, described
from kvbaton.router.metrics import Metrics, Reason, Stage
from kvbaton.router.placement import Worker, place_pair, place_whole
from kvbaton.router.upstream import Answer, Upstream

log = logging.getLogger(__name__)

HANDOVER_ATTEMPTS = 2
WHOLE_ATTEMPTS = 2


@dataclass(frozen=True, slots=True)
class Reply:
    """What the client gets: an answer, and for a stream, what each further chunk passes through."""

    answer: Answer
    edit: Callable[[bytes], bytes] = bytes


@dataclass(slots=True)
class _Attempts:
    """One request, what it holds now, and what has failed it so far."""

    request: legs.Request
    scope: ExitStack
    suspects: list[str] = field(default_factory=list)
    cause: str | None = None


@dataclass(frozen=True, slots=True)
class Dispatcher:
    fleet: Fleet
    upstream: Upstream
    handovers: Handovers
    metrics: Metrics
    splits: bool

    def can_serve(self) -> bool:
        paired = self.splits and place_pair(self.fleet.snapshot()) is not None
        return paired or self._place_whole([]) is not None

    async def dispatch(self, request: legs.Request, scope: ExitStack) -> Reply:
        """`scope` holds the serving worker's load and connection until the caller has relayed the reply."""
        attempts = _Attempts(request, scope)
        if not self.splits:
            return await self._whole(attempts, "the router does not split")
        if name := legs.unsplittable(request):
            return await self._fall_back(attempts, "unsplittable", f"one hand-over cannot serve its `{name}`")
        for _ in range(HANDOVER_ATTEMPTS):
            if (pair := place_pair(self.fleet.snapshot(), attempts.suspects)) is None:
                break
            try:
                handover = await self.handovers.attempt(pair, request, scope)
            except HandoverError as error:
                self._failed(attempts, error.stage, str(error), error.suspects)
            except LegRefusedError as refusal:
                return await self._refused(attempts, refusal)
            else:
                return _as_from_one_engine(handover.prefill, handover.decode)
        if attempts.cause:
            return await self._fall_back(attempts, "failed", attempts.cause)
        return await self._fall_back(attempts, "no_pair", self.fleet.why_no_pair())

    async def _refused(self, attempts: _Attempts, refusal: LegRefusedError) -> Reply:
        """A 400 describes the body that was sent, and a leg is not the client's body. So ask about that."""
        answer = refusal.answer
        if answer.stream:
            return Reply(answer)
        worker = self._place_whole([])
        if answer.status != 400 or worker is None:
            return Reply(replace(answer, body=rewrite.refusal(answer.status, answer.body)))
        attempts.scope.close()
        why = f"{refusal.worker.id} refused its leg"
        reply = await self._whole(attempts, why, worker)
        if reply.answer.code == 200:
            self._count_fallback("leg_refused", why)
        return reply

    async def _fall_back(self, attempts: _Attempts, reason: Reason, why: str) -> Reply:
        if worker := self._place_whole(attempts.suspects):
            self._count_fallback(reason, why)
        return await self._whole(attempts, why, worker)

    async def _whole(self, attempts: _Attempts, why: str, worker: Worker | None = None) -> Reply:
        request, scope = attempts.request, attempts.scope
        body, error_answer = legs.whole(request), None
        for _ in range(WHOLE_ATTEMPTS):
            if (worker := worker or self._place_whole(attempts.suspects)) is None:
                message = f"No ready worker can run this request whole, and {why}."
                raise ApiError(502 if attempts.cause else 503, message)
            scope.enter_context(self.fleet.loading(worker))
            try:
                answer = await self.upstream.generate(worker, request, body, scope)
            except WorkerError as error:
                cause = str(error)
            else:
                if answer.code < 500:
                    return Reply(answer)
                cause, error_answer = described(worker, answer), answer
            self._failed(attempts, "whole", cause, [worker.id])
            worker = None
        if error_answer:
            return Reply(error_answer)  # what one vLLM says to this very request
        raise ApiError(502, f"The request ran whole because {why}, and then {attempts.cause}.")

    def _place_whole(self, suspects: list[str]) -> Worker | None:
        workers = self.fleet.snapshot()
        if not self.splits:
            workers = [worker for worker in workers if worker.descriptor.role == "decode"]
        return place_whole(workers, suspects)

    def _failed(self, attempts: _Attempts, stage: Stage, cause: str, suspects: list[str]) -> None:
        attempts.scope.close()
        attempts.suspects += suspects
        attempts.cause = cause
        self.metrics.failure(stage)
        log.warning("An attempt failed: %s", cause)

    def _count_fallback(self, reason: Reason, why: str) -> None:
        self.metrics.fallback(reason)
        level = logging.INFO if reason == "unsplittable" else logging.WARNING
        log.log(level, "A request runs whole on one engine, because %s", why)


def _as_from_one_engine(prefill: Answer, decode: Answer) -> Reply:
    details = rewrite.details_of(prefill.body)
    if decode.stream is None:
        return Reply(replace(decode, body=rewrite.completion(decode.body, details)))
    return Reply(decode, lambda chunk: rewrite.stream(chunk, details))
