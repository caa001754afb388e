"""The bounded queue in front of the fleet. A request is admitted once, and keeps its seat through retries.

Engines queue without limit, and there a request would hold prefill's blocks while it waited for decode's.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from kvbaton.router.errors import ApiError
from kvbaton.router.workers.member import Member

# Room that no request's end has made is given out at one request for each rank in so long. The last ones have
# then been placed and counted, so a little room does not let the whole queue in.
_TICK_SECONDS = 0.05
_MAX_RETRY_SECONDS = 60
# A long queue absorbs a burst. Under lasting overload it stays full, serves no more than a short one, and
# only delays everyone. So once as many have been refused as it holds, it is cut, until refusals have paused.
OVERLOAD_CUT, CALM_SECONDS = 16, 5.0


def vacancies(members: Iterable[Member], taken: int, wanted: int) -> int:
    """How many of `wanted` requests may start now, when `taken` seats are. One for each rank at most."""
    seats = roomy = 0
    for member in members:
        if member.role == "decode" and member.state == "ready" and (about := member.descriptor):
            for load in member.loads[: len(about.endpoints)]:
                seats += about.seats
                roomy += load.free is None or load.free > 0 or not load.inflight
            if min(seats - taken, roomy) >= wanted:
                return wanted
    if seats:
        return max(0, min(seats - taken, roomy))
    # Prefill then serves alone. With no worker at all, dispatch says so, and nobody should wait for that.
    alone = [m.descriptor for m in members if m.state == "ready" and m.descriptor and m.descriptor.runs_whole]
    return max(0, min(sum(a.seats * len(a.endpoints) for a in alone) - taken, wanted)) if alone else wanted


class Gate:
    """At most `limit` requests wait, in order of arrival.

    `members` gives the fleet as it is now. Requests that are `stranded` out of rotation take no seat in it.
    """

    def __init__(
        self, members: Callable[[], Iterable[Member]], limit: int, stranded: Callable[[], int] = lambda: 0
    ) -> None:
        self.taken = 0
        self.abandoned = 0  # requests that have ended while they waited
        self._members = members
        self._stranded = stranded
        self._limit = limit
        self._queue: dict[asyncio.Future[None], tuple[int, float]] = {}  # its seats, and when it came
        self._tick: asyncio.TimerHandle | None = None
        self._refusals, self._calm_at = 0, -math.inf

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def refuse_if_full(self) -> None:
        if self._refusals and time.monotonic() >= self._calm_at:
            self._refusals = 0
        limit = self._limit if self._refusals < self._limit else math.ceil(self._limit / OVERLOAD_CUT)
        if len(self._queue) >= limit and not self._is_open():
            now = time.monotonic()
            self._refusals, self._calm_at = self._refusals + 1, now + CALM_SECONDS
            # A place comes free much sooner, but clients that all came back then would only be refused again.
            _, since = next(iter(self._queue.values()), (0, now))
            raise ApiError(
                429,
                f"The workers are full, and so is the router's queue of {limit} requests.",
                retry_after=min(max(1, math.ceil(now - since)), _MAX_RETRY_SECONDS),
            )

    async def enter(self, scope: ExitStack, seats: int = 1) -> None:
        """Hold seats until `scope` closes. A request needs only its first seat to be free."""
        if self._is_open():
            self.taken += seats
        else:
            self.refuse_if_full()
            await self._wait(seats)
        scope.callback(self._leave, seats)

    def _is_open(self) -> bool:
        return not self._queue and self._vacancies(1) > 0

    def _vacancies(self, wanted: int) -> int:
        if vacancies(self._members(), self.taken, wanted) == wanted:
            return wanted  # as is usual, and then the whole fleet need not be counted
        return vacancies(self._members(), self.taken - self._stranded(), wanted)

    async def _wait(self, seats: int) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue[turn] = (seats, time.monotonic())
        self._keep_ticking()
        try:
            await turn
        except asyncio.CancelledError:
            self.abandoned += 1
            if self._queue.pop(turn, None) is None:  # its turn came in the same instant
                self._leave(seats)
            raise

    def _leave(self, seats: int) -> None:
        self.taken -= seats
        if self._queue:
            self._admit(seats)

    def _admit(self, most: int) -> None:
        for _ in range(self._vacancies(min(most, len(self._queue)))):
            turn = next(iter(self._queue))
            self.taken += self._queue.pop(turn)[0]
            if not turn.cancelled():
                turn.set_result(None)

    def _keep_ticking(self) -> None:
        if self._queue and self._tick is None:
            self._tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._ticked)

    def _ticked(self) -> None:
        self._tick = None
        self._admit(len(self._queue))
        self._keep_ticking()
