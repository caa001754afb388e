"""Asks every worker for its figures, and only when somebody wants them. Callers share a round of asking."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import msgspec

from kvbaton.protocol.routes import STATS_PATH
from kvbaton.protocol.stats import (
    PATIENCE_SECONDS,
    SHARED_SECONDS,
    EngineStats,
    FleetStats,
    RouterStats,
    WorkerRow,
)
from kvbaton.router.errors import WorkerError
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.upstream import Upstream

_MAX_BYTES = 1 << 16  # a real answer has about 800


class Census:
    def __init__(self, members: Callable[[], Iterable[Member]], upstream: Upstream) -> None:
        self._members = members
        self._upstream = upstream
        self._round: asyncio.Task[bytes] | None = None
        self._began = 0.0

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        if self._round:
            self._round.cancel()
            await asyncio.gather(self._round, return_exceptions=True)

    async def answer(self, router: Callable[[], RouterStats]) -> bytes:
        """A `FleetStats`, as JSON."""
        now = time.monotonic()
        if self._round is None or (self._round.done() and now - self._began >= SHARED_SECONDS):
            self._round, self._began = asyncio.create_task(self._take(router)), now
        return await asyncio.shield(self._round)  # one caller's leaving must not end it for the others

    async def _take(self, router: Callable[[], RouterStats]) -> bytes:
        asked = {}
        async with asyncio.TaskGroup() as group:
            for member in list(self._members()):
                if member.health == "ready":
                    asked[member.listing.url] = group.create_task(self._ask(member))
                    await asyncio.sleep(0)  # so that hundreds of calls hold up no stream
        rows = [
            WorkerRow(
                **member.row(),
                backlog=sum(load.backlog for load in member.loads),
                stats=task.result() if (task := asked.get(member.listing.url)) else None,
            )
            for member in self._members()
        ]
        return msgspec.json.encode(FleetStats(rows, router()))

    async def _ask(self, member: Member) -> EngineStats | None:
        """A worker that is late or of another version has no figures. Only its polls judge its health."""
        with contextlib.suppress(WorkerError, ValueError, RecursionError):
            answer = await self._upstream.call(
                "GET", member.listing.url + STATS_PATH, seconds=PATIENCE_SECONDS
            )
            if answer.status == 200 and len(answer.body) <= _MAX_BYTES:
                return msgspec.json.decode(answer.body, type=EngineStats)
        return None
