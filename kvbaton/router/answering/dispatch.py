"""Gets a request its answer: by a hand-over, by another, or whole on one engine.

Engines never recover by themselves, so every retry is here, before the answer's first token. One that is cut
short later comes back through `resume.py`.
"""

import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from kvbaton.protocol import resume
from kvbaton.protocol.prefixes import Prompt
from kvbaton.router.answering import faults, headers
from kvbaton.router.answering.choices import Choices
from kvbaton.router.answering.faults import AttemptError, LegRefusedError
from kvbaton.router.answering.handover import Handovers
from kvbaton.router.answering.meter import Meter
from kvbaton.router.answering.prefill_leg import PrefillLeg
from kvbaton.router.answering.toll import Toll
from kvbaton.router.errors import ApiError, WorkerError
from kvbaton.router.formats import legs, rewrite
from kvbaton.router.formats.timeline import Attempt, Route
from kvbaton.router.metrics import Metrics, Reason
from kvbaton.router.policy.placement import Pair, Worker
from kvbaton.router.policy.speeds import Plan
from kvbaton.router.workers.admission import Gate
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.prompts import Prompts
from kvbaton.router.workers.upstream import Answer, Upstream

log = logging.getLogger(__name__)

# The failures that a request may meet as a hand-over, and then again whole. A worker that is gone counts only
# against attempts on itself, since a rollout or a lost node ends many at once.
ATTEMPTS = 2
_TOO_RISKY = "it has lost too many workers to risk a pair"
# A refused leg is a fallback too, but only if the client's own body then turns out to be good.
_FALLBACKS: dict[str, Reason] = {"unsplittable": "unsplittable", "no_pair": "no_pair", "failed": "failed"}


@dataclass(frozen=True, slots=True)
class Reply:
    answer: Answer
    worker: Worker  # whose answer it is
    prefill: PrefillLeg | None = None  # if there was a hand-over
    attempt: Attempt | None = None  # unless it is an error


@dataclass(slots=True)
class _Attempts:
    """One request, what it holds now, and what has failed it so far."""

    request: legs.Request
    prompt: Prompt
    scope: ExitStack
    began: Worker | None  # made the tokens that the request goes on from
    toll: Toll
    suspects: list[str] = field(default_factory=list)
    warm: Worker | None = None  # a prefill worker whose prefix cache has the prompt
    cause: str | None = None
    busy: bool = False  # whether that cause is a full queue

    def begin(self, route: Route, reason: str, worker: Worker, prefill: str | None = None) -> Attempt:
        attempt = Attempt(route, reason, time.monotonic(), worker.id, prefill)
        self.request.timeline.attempts.append(attempt)
        return attempt


@dataclass(slots=True)
class _Tally:
    """The failures of one way to run a request: by hand-over, or whole."""

    failures: int = 0
    gone: tuple[str, ...] = ()

    def add(self, error: AttemptError) -> None:
        if error.fate == "alive":
            self.failures += 1
        else:
            self.gone += (error.suspects[0].id,)

    def allows(self, *workers: Worker) -> bool:
        return self.failures + sum(self.gone.count(worker.id) for worker in workers) < ATTEMPTS


@dataclass(frozen=True, slots=True)
class Dispatcher:
    fleet: Fleet
    upstream: Upstream
    handovers: Handovers
    metrics: Metrics
    gate: Gate
    choices: Choices
    meter: Meter
    prompts: Prompts

    def can_serve(self, began: Worker | None = None) -> bool:
        return self.choices.can_serve(began)

    @property
    def splits(self) -> bool:
        return self.choices.splits

    def runs_whole(self, request: legs.Request) -> bool:
        """Whether some ready worker may run this request by itself."""
        return self.choices.whole(self.choices.candidates(request.fields)) is not None

    def prompt_of(self, request: legs.Request) -> Awaitable[Prompt]:
        everyone = self.fleet.members.values()
        members = self.choices.directory.holders(request.fields, everyone) or everyone
        return self.prompts.of(request, members, wanted=self.meter.chooses_route)

    async def dispatch(
        self,
        request: legs.Request,
        scope: ExitStack,
        avoid: Sequence[str] = (),
        began: Worker | None = None,
        warm: Worker | None = None,
        lost: Sequence[str] = (),
    ) -> Reply:
        """`scope` holds the serving worker's load and connection until the caller has relayed the reply.

        The workers to `avoid` have had the request, and come last. An answer that `began` on a worker stays
        with that worker's weights. A `warm` prefill worker has computed the prompt before, and comes first.
        Those that were `lost` count toward what the request may kill.
        """
        prompt = request.prompt or await self.prompt_of(request)
        toll = Toll(self.fleet, lost, lambda names: self.choices.can_serve(began, without=names))
        attempts = _Attempts(request, prompt, scope, began, toll, list(avoid), warm)
        reply = await self._serve(attempts)
        if reply.answer.status == 404:
            # An alias or an adapter is in no descriptor, and other workers may have it.
            scope.close()
            if await self.choices.directory.find(request.fields):
                reply = await self._serve(attempts)
        return reply

    async def _serve(self, attempts: _Attempts) -> Reply:
        request = attempts.request
        if not self.splits:
            return await self._whole(attempts, "the router does not split", "never")
        if name := legs.unsplittable(request):
            if self.fleet.is_deterministic():
                raise ApiError(
                    400,
                    f"One hand-over cannot serve this request's `{name}`, and a deterministic deployment "
                    "runs none whole. Leave it out.",
                )
            return await self._whole(attempts, f"one hand-over cannot serve its `{name}`", "unsplittable")
        tally = _Tally()
        while (pair := self._place_pair(attempts)) and tally.allows(pair.prefill, pair.decode):
            try:
                if not await self._admits(attempts, tally, pair.prefill, pair.decode):
                    continue
            except ApiError:
                if self._place_whole(attempts) is None:
                    raise
                return await self._whole(attempts, _TOO_RISKY, "failed")
            staked = attempts.toll.stakes_the_fleet(pair.prefill, pair.decode)
            if staked and self._place_whole(attempts):
                return await self._whole(attempts, _TOO_RISKY, "failed")
            plan, began = self._plan(attempts, pair), self.meter.clock()
            if not plan.splits:
                return await self._whole_as_planned(attempts, pair, plan, began)
            record = attempts.begin("split", plan.reason, pair.decode, pair.prefill.id)
            try:
                with closing(plan):
                    handover = await self.handovers.attempt(pair, request, attempts.scope, plan.codec, record)
            except AttemptError as error:
                if error.stage == "decode" and error.fate != "unreachable":
                    attempts.warm = pair.prefill
                record.fail(error.stage, time.monotonic())
                self._failed(attempts, tally, error, pair.prefill, pair.decode)
            except LegRefusedError as refusal:
                record.fail("refused", time.monotonic())
                return await self._refused(attempts, refusal)
            else:
                self._answered(record)
                self.fleet.served(pair.prefill, handover.worker)
                self.meter.handed_over(pair, plan, handover, began)
                said = headers.of_split(pair.prefill, handover.worker, plan.codec, plan.reason)
                handover.decode.headers += said
                return Reply(handover.decode, handover.worker, handover.prefill, record)
        if attempts.cause:
            return await self._whole(attempts, attempts.cause, "failed")
        return await self._whole(attempts, self.choices.why_no_pair(self._candidates(attempts)), "no_pair")

    def _plan(self, attempts: _Attempts, pair: Pair) -> Plan:
        meter, request = self.meter, attempts.request
        if not meter.chooses_route:
            return meter.plan_split(pair, "always")
        if attempts.cause:
            return meter.plan_split(pair, "retry")
        if request.name_export and pair.prefill.descriptor.exporter:  # prefill computes it either way
            return meter.plan_split(pair, "export")
        alone = self._place_whole(attempts)
        if alone is None or alone.descriptor.role != "decode":
            return meter.plan_split(pair, "cannot_prefill")
        return meter.plan(pair, alone, request)

    async def _whole_as_planned(self, attempts: _Attempts, pair: Pair, plan: Plan, began: float) -> Reply:
        with closing(plan):
            reply = await self._whole(attempts, "that was expected to be quicker", plan.reason)
        if reply.answer.code == 200 and not attempts.cause:
            self.meter.ran_whole(pair, reply.worker, plan, reply.answer, began)
        return reply

    async def _admits(self, attempts: _Attempts, tally: _Tally, *chosen: Worker) -> bool:
        if await attempts.toll.admits(*chosen):
            return True
        tally.gone += tuple(worker.id for worker in chosen if not self.fleet.in_rotation(worker))
        return False

    async def _refused(self, attempts: _Attempts, refusal: LegRefusedError) -> Reply:
        """A 400 describes the body that was sent, and a leg is not the client's body. So ask about that."""
        answer = refusal.answer
        if answer.stream:
            return Reply(answer, refusal.worker)
        if answer.status != 400 or self._place_whole(attempts) is None:
            return Reply(replace(answer, body=rewrite.refusal(answer.status, answer.body)), refusal.worker)
        attempts.scope.close()
        why = f"{refusal.worker.id} refused its leg"
        reply = await self._whole(attempts, why, "leg_refused")
        if reply.answer.code == 200:
            self._count_fallback("leg_refused", why)
        return reply

    async def _whole(self, attempts: _Attempts, why: str, reason: str) -> Reply:
        tally, tried, error_reply = _Tally(), False, None
        while worker := self._place_whole(attempts):
            if not tally.allows(worker):
                break
            if not await self._admits(attempts, tally, worker):
                continue
            if not tried and reason in _FALLBACKS:
                self._count_fallback(_FALLBACKS[reason], why)
            tried = True
            claim = self.fleet.claim(worker, attempts.scope, computes=True)
            record = attempts.begin("whole", reason, worker)
            try:
                answer = await self._ask_whole(worker, attempts.request.as_leg("whole", record), attempts)
            except WorkerError as error:
                fault = faults.of_error(worker, "whole", error)
            else:
                answer.headers += headers.of_whole(worker, reason)
                if answer.code == 200:
                    claim.result()
                    self.fleet.served(worker)
                    self._answered(record)
                    return Reply(answer, worker, None, record)
                if answer.code < 500:
                    record.fail("refused", time.monotonic())
                    return Reply(answer, worker)
                fault = faults.of_answer(worker, "whole", answer)
                error_reply = Reply(answer, worker) if fault.fate == "alive" else error_reply
            record.fail(fault.stage, time.monotonic())
            self._failed(attempts, tally, fault, worker)
        if error_reply:
            return error_reply  # what one vLLM says to this very request
        if tried:
            raise ApiError(502, f"The request ran whole because {why}, and then {attempts.cause}.")
        unable = self.choices.why_not_whole(self._candidates(attempts))
        message = f"No ready worker can run this request whole, and {why}.{unable}"
        raise ApiError(502 if attempts.cause and not attempts.busy else 503, message)

    async def _ask_whole(self, worker: Worker, request: legs.Request, attempts: _Attempts) -> Answer:
        """vLLM's errors may quote the body, and the client must see only what it sent."""
        answer = await self.upstream.generate(worker, request, legs.whole(request), attempts.scope)
        if (
            answer.status == 200
            or resume.FIELD not in request.fields
            or resume.FIELD.encode() not in answer.body
        ):
            return answer
        if attempts.began or answer.status >= 500:
            return replace(answer, body=rewrite.refusal(answer.status, answer.body))
        fields = {name: value for name, value in request.fields.items() if name != resume.FIELD}
        return await self._ask_whole(worker, replace(request, fields=fields), attempts)

    def _candidates(self, attempts: _Attempts) -> list[Worker]:
        return self.choices.candidates(attempts.request.fields, attempts.prompt, attempts.began)

    def _place_pair(self, attempts: _Attempts) -> Pair | None:
        workers = self._candidates(attempts)
        return self.choices.pair(workers, attempts.suspects, self.meter.speeds.link, attempts.warm)

    def _place_whole(self, attempts: _Attempts) -> Worker | None:
        return self.choices.whole(self._candidates(attempts), attempts.suspects)

    def _answered(self, record: Attempt) -> None:
        record.answered = time.monotonic()
        self.metrics.routed(record)

    def _failed(self, attempts: _Attempts, tally: _Tally, error: AttemptError, *had: Worker) -> None:
        if error.fate == "unreachable":
            self.fleet.unreachable(error.suspects[0])
        elif error.fate == "died":
            self.fleet.doubt(error.suspects[0])
            if not self.fleet.is_leaving(error.suspects[0]):
                attempts.toll.add(*had)
        elif not (error.busy or (len(had) == 2 and self.fleet.links.is_cut(Pair(*had)))):
            self.fleet.strike(*error.suspects)
        attempts.scope.close()
        attempts.suspects += [worker.id for worker in error.suspects]
        attempts.cause, attempts.busy = str(error), error.busy
        tally.add(error)
        self.metrics.failure(error.stage)
        log.warning("An attempt failed: %s", error)

    def _count_fallback(self, reason: Reason, why: str) -> None:
        self.metrics.fallback(reason)
        level = logging.INFO if reason == "unsplittable" else logging.WARNING
        log.log(level, "A request runs whole on one engine, because %s", why)
