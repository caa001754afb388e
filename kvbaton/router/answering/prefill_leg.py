"""The prefill leg, in a task of its own: it runs beside decode's, and may end after the client's answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from kvbaton.router.answering import faults
from kvbaton.router.answering.faults import AttemptError, LegRefusedError
from kvbaton.router.errors import WorkerError
from kvbaton.router.formats import rewrite
from kvbaton.router.formats.legs import Request
from kvbaton.router.formats.timeline import Attempt
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.upstream import Answer, Upstream

# For one leg to answer once the other has. Prefill's reply is normally within milliseconds.
GRACE_SECONDS = 2.0

Failure = AttemptError | LegRefusedError


class PrefillLeg:
    """Holds prefill's load and connection from now until it has its reply, fails, or is dropped."""

    def __init__(
        self,
        fleet: Fleet,
        upstream: Upstream,
        worker: Worker,
        request: Request,
        body: bytes,
        attempt: Attempt | None = None,
        *,
        on_failure: Callable[[Failure], Awaitable[None]] | None = None,
    ) -> None:
        self.worker = worker
        self.answer: Answer | None = None
        self.failure: Failure | None = None
        self.seconds = 0.0  # that its answer took
        self._attempt = attempt
        self._held = ExitStack()
        self._claim = fleet.claim(worker, self._held, computes=True)
        request = request.as_leg("prefill", attempt)
        self._task = asyncio.create_task(self._run(upstream, request, body, on_failure))

    def drop(self) -> None:
        self._task.cancel()
        self._held.close()

    def linger(self) -> None:
        """Decode needs no more of it. Its reply is worth a short wait, for its usage and its connection."""
        if not self._task.done():
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self.drop)

    async def reply(self) -> Answer:
        """Raises its failure. Not for a leg that may be dropped meanwhile."""
        await self.ended()
        if self.failure:
            raise self.failure
        assert self.answer
        return self.answer

    async def details(self) -> rewrite.Details:
        """Prefill's cache hits. Without its reply none is known of, so none is claimed."""
        await self.ended()
        with suppress(ValueError):
            if self.answer:
                return rewrite.details_of(self.answer.body)
        return {"cached_tokens": 0}

    async def ended(self) -> None:
        if not self._task.done():
            await asyncio.wait([self._task])  # which passes on no cancellation, either way

    async def _run(
        self,
        upstream: Upstream,
        request: Request,
        body: bytes,
        on_failure: Callable[[Failure], Awaitable[None]] | None,
    ) -> None:
        began = time.monotonic()
        # A task keeps its cancellation, whose traceback would keep the request until a garbage collection.
        with suppress(asyncio.CancelledError), self._held:
            try:
                answer = await upstream.generate(self.worker, request, body, self._held)
            except WorkerError as error:
                self.failure = faults.of_error(self.worker, "prefill", error)
            else:
                self.failure = faults.of_prefill(self.worker, answer)
                if not self.failure:
                    self.answer, self.seconds = answer, time.monotonic() - began
                    self._claim.result()
                    if self._attempt:
                        self._attempt.prefilled = began + self.seconds
        if self.failure and on_failure:
            await on_failure(self.failure)
