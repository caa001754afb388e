"""Gets a request its answer: by a hand-over, by a second one, or whole on one engine.

Engines never recover by themselves, so every retry is here, before the answer's first token. One that is cut
short later comes back through `resume.py`.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from kvbaton.protocol import resume
from kvbaton.router import legs, rewrite
from kvbaton.router.body import field as field_of
from kvbaton.router.errors import ApiError, UnreachableError, WorkerError
from kvbaton.router.fleet import Fleet
from kvbaton.router.handover import HandoverError, Handovers, LegRefusedError, described
from kvbaton.router.metrics import Metrics, Reason, Stage
from kvbaton.router.placement import Pair, Worker, place_decode, place_pair, place_whole
from kvbaton.router.upstream import Answer, Upstream

log = logging.getLogger(__name__)

HANDOVER_ATTEMPTS = 2
WHOLE_ATTEMPTS = 2


@dataclass(frozen=True, slots=True)
class Reply:
    answer: Answer
    worker: Worker  # whose answer it is
    prefill: Answer | None = None  # if there was a hand-over


@dataclass(slots=True)
class _Attempts:
    """One request, what it holds now, and what has failed it so far."""

    request: legs.Request
    scope: ExitStack
    began: Worker | None  # made the tokens that the request goes on from
    suspects: list[str] = field(default_factory=list)
    cause: str | None = None
    substitute: Worker | None = None  # took the place of the last pair's decode worker
    model: str = ""  # the served name of the workers that were tried last
    not_found: tuple[str, ...] = ()  # served names whose workers answered 404


@dataclass(frozen=True, slots=True)
class Dispatcher:
    fleet: Fleet
    upstream: Upstream
    handovers: Handovers
    metrics: Metrics
    splits: bool

    def can_serve(self, began: Worker | None = None) -> bool:
        return self._suffice(self._peers(began))

    async def dispatch(
        self, request: legs.Request, scope: ExitStack, avoid: Sequence[str] = (), began: Worker | None = None
    ) -> Reply:
        """`scope` holds the serving worker's load and connection until the caller has relayed the reply.

        The workers to `avoid` come last. An answer that `began` on a worker stays with that worker's weights.
        """
        attempts = _Attempts(request, scope, began, list(avoid))
        while (reply := await self._serve(attempts)).answer.status == 404:
            # An alias or an adapter is in no descriptor. While a model changes, the other one may have it.
            attempts.not_found += (attempts.model,)
            if not self._suffice(self._candidates(attempts)):
                break
            scope.close()
        return reply

    async def _serve(self, attempts: _Attempts) -> Reply:
        request = attempts.request
        if not self.splits:
            return await self._whole(attempts, "the router does not split")
        if name := legs.unsplittable(request):
            return await self._fall_back(attempts, "unsplittable", f"one hand-over cannot serve its `{name}`")
        left, substitute = HANDOVER_ATTEMPTS, partial(self._substitute, attempts)
        while left and (pair := place_pair(self._candidates(attempts), attempts.suspects)):
            attempts.model, attempts.substitute = pair.decode.model, None
            try:
                handover = await self.handovers.attempt(pair, request, attempts.scope, substitute=substitute)
            except HandoverError as error:
                left -= self._failed(attempts, error.stage, str(error), error.suspects, error.unreachable)
            except LegRefusedError as refusal:
                return await self._refused(attempts, refusal)
            else:
                return Reply(handover.decode, attempts.substitute or pair.decode, handover.prefill)
        if attempts.cause:
            return await self._fall_back(attempts, "failed", attempts.cause)
        return await self._fall_back(attempts, "no_pair", self.fleet.why_no_pair())

    def _substitute(self, attempts: _Attempts, pair: Pair) -> Worker:
        """For a decode worker that left rotation during prefill, and so may exit at any moment."""
        workers = self._candidates(attempts)
        if other := place_decode(workers, pair.prefill, attempts.suspects):
            attempts.substitute = other
            return other
        # It serves for a while yet. Under upstream, nothing else can free the blocks that prefill holds.
        if place_pair(workers) is None or pair.decode.descriptor.compatibility.is_upstream:
            return pair.decode
        cause = f"{pair.decode.id} left rotation, and no other can collect from {pair.prefill.id}"
        raise HandoverError(cause, "decode", pair.decode, unreachable=True)

    async def _refused(self, attempts: _Attempts, refusal: LegRefusedError) -> Reply:
        """A 400 describes the body that was sent, and a leg is not the client's body. So ask about that."""
        answer = refusal.answer
        if answer.stream:
            return Reply(answer, refusal.worker)
        worker = self._place_whole(self._candidates(attempts))
        if answer.status != 400 or worker is None:
            return Reply(replace(answer, body=rewrite.refusal(answer.status, answer.body)), refusal.worker)
        attempts.scope.close()
        why = f"{refusal.worker.id} refused its leg"
        reply = await self._whole(attempts, why, worker)
        if reply.answer.code == 200:
            self._count_fallback("leg_refused", why)
        return reply

    async def _fall_back(self, attempts: _Attempts, reason: Reason, why: str) -> Reply:
        if worker := self._place_whole(self._candidates(attempts), attempts.suspects):
            self._count_fallback(reason, why)
        return await self._whole(attempts, why, worker)

    async def _whole(self, attempts: _Attempts, why: str, worker: Worker | None = None) -> Reply:
        request, scope = attempts.request, attempts.scope
        if attempts.began is None:
            # Such a worker computes a preempted request again by itself, and its errors quote the body.
            fields = {name: value for name, value in request.fields.items() if name != resume.FIELD}
            request = replace(request, fields=fields)
        body, error_reply, left = legs.whole(request), None, WHOLE_ATTEMPTS
        while left:
            if (worker := worker or self._place_whole(self._candidates(attempts), attempts.suspects)) is None:
                message = f"No ready worker can run this request whole, and {why}.{self._unable(attempts)}"
                raise ApiError(502 if attempts.cause else 503, message)
            attempts.model, unreachable = worker.model, False
            scope.enter_context(self.fleet.loading(worker))
            try:
                answer = await self.upstream.generate(worker, request, body, scope)
            except WorkerError as error:
                cause, unreachable = str(error), isinstance(error, UnreachableError)
            else:
                if answer.code < 500:
                    return Reply(answer, worker)
                cause, error_reply = described(worker, answer), Reply(answer, worker)
            left -= self._failed(attempts, "whole", cause, [worker], unreachable)
            worker = None
        if error_reply:
            return error_reply  # what one vLLM says to this very request
        raise ApiError(502, f"The request ran whole because {why}, and then {attempts.cause}.")

    def _unable(self, attempts: _Attempts) -> str:
        """A sentence on the ready workers that cannot run a request whole, if there are any."""
        lacks = {"decode": "cannot prefill", "prefill": "cannot decode"}
        unable = {w.descriptor.role: w for w in self._candidates(attempts) if not w.descriptor.runs_whole}
        said = " and ".join(f"{worker.id} {lacks[role]}" for role, worker in unable.items())
        return said and f" With their engines' settings, {said}."

    def _peers(self, began: Worker | None) -> list[Worker]:
        workers = self.fleet.snapshot()
        if began is None:
            return workers
        weights = began.descriptor.compatibility.weights
        return [w for w in workers if (w.model, w.descriptor.compatibility.weights) == (began.model, weights)]

    def _candidates(self, attempts: _Attempts) -> list[Worker]:
        """The workers in rotation. Where they serve several models, those of the one that is asked for."""
        workers = self._peers(attempts.began)
        if attempts.not_found:
            workers = [worker for worker in workers if worker.model not in attempts.not_found]
        name = field_of(attempts.request.fields, "model")
        named = [worker for worker in workers if worker.model == name]
        return named if 0 < len(named) < len(workers) and self._suffice(named) else workers

    def _suffice(self, workers: list[Worker]) -> bool:
        return (self.splits and place_pair(workers) is not None) or self._place_whole(workers) is not None

    def _place_whole(self, workers: list[Worker], suspects: Sequence[str] = ()) -> Worker | None:
        if not self.splits:
            workers = [worker for worker in workers if worker.descriptor.role == "decode"]
        return place_whole(workers, suspects)

    def _failed(
        self, attempts: _Attempts, stage: Stage, cause: str, suspects: Sequence[Worker], unreachable: bool
    ) -> int:
        """Note a failure, and return how many of the request's attempts it uses up.

        To find a worker gone is free, once for each: a rollout may end many at the same moment.
        """
        free = unreachable and suspects[0].id not in attempts.suspects
        if unreachable:
            self.fleet.unreachable(suspects[0])
        attempts.scope.close()
        attempts.suspects += [worker.id for worker in suspects]
        attempts.cause = cause
        self.metrics.failure(stage)
        log.warning("An attempt failed: %s", cause)
        return 0 if free else 1

    def _count_fallback(self, reason: Reason, why: str) -> None:
        self.metrics.fallback(reason)
        level = logging.INFO if reason == "unsplittable" else logging.WARNING
        log.log(level, "A request runs whole on one engine, because %s", why)
