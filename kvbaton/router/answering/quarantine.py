"""Takes out a worker that answers polls but not requests, and lets it back when it passes a probe.

Failures only make a worker a suspect, and the probe judges it. Requests that fail wherever they go can
therefore take no worker out.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from kvbaton.router.answering import probe
from kvbaton.router.answering.handover import Handovers
from kvbaton.router.workers.member import Member

log = logging.getLogger(__name__)

STRIKES = 3  # failed attempts in a row
QUIET_BEATS = 60  # with requests open, and no token for any
PATIENCE_SECONDS = 30.0  # for a suspect's probe. It is out from then on, and the probe may still clear it.
_LOOK_SECONDS = 0.25
_PAUSE_SECONDS = (1.0, 10.0)  # between the probes of a worker that is out: the first, and the longest


class Quarantine:
    def __init__(self, handovers: Handovers, *, splits: bool) -> None:
        self._handovers, self._fleet, self._splits = handovers, handovers.fleet, splits
        self._trials: dict[str, asyncio.Task[None]] = {}  # by worker id

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        watch = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            tasks = (watch, *self._trials.values())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for member in self._fleet.members.values():
                if member.failing and not self._has_stand_in(member):
                    self._clear(member, "is the last of its kind")
                due = _is_suspect(member) and member.id not in self._trials and member.state == "ready"
                if due and self._has_stand_in(member):
                    self._trials[member.id] = asyncio.create_task(self._try(member))

    async def _try(self, member: Member) -> None:
        pause, longest = _PAUSE_SECONDS
        process = member.ranks()[:1]

        def take_out(why: str) -> None:
            # A process that has started since is not to blame, and one that is down is out already.
            if any(map(self._fleet.in_rotation, process)) and self._has_stand_in(member):
                member.failing = True
                log.warning("%s %s, and leaves rotation", member, why)

        def overdue() -> None:
            if _is_suspect(member):  # else it has served since, and the probe only waits in some queue
                take_out(f"has not passed a probe in {PATIENCE_SECONDS:g} s")

        patience = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, overdue)
        try:
            while True:
                if test := self._test(member):
                    if (fault := await test) is None:
                        return self._clear(member, "has passed a probe")
                    take_out(f"failed a probe: {fault}")
                await asyncio.sleep(pause)
                pause = min(2 * pause, longest)
                if not member.failing or self._fleet.members.get(member.id) is not member:
                    return None
        finally:
            patience.cancel()
            del self._trials[member.id]

    def _test(self, member: Member) -> Awaitable[str | None] | None:
        """A hand-over has two ends, so it is tried only with a peer that is itself in good standing."""
        peers = [m for m in self._kin(member) if m.role != member.role and self._splits]
        sound = [m for m in peers if not m.strikes and m.quiet < QUIET_BEATS / 2 and not m.doubted]
        if peer := min(sound, key=lambda m: m.inflight, default=None):
            return self._hand_over(*((member, peer) if member.role == "prefill" else (peer, member)))
        runs_whole = member.descriptor and member.descriptor.runs_whole
        return probe.alone(self._handovers, member) if runs_whole else None

    async def _hand_over(self, prefill: Member, decode: Member) -> str | None:
        return (await probe.probe(self._handovers, prefill, decode)).reason

    def _kin(self, member: Member) -> list[Member]:
        """The others in rotation that compute what it does."""
        wanted = member.descriptor and member.descriptor.compatibility
        ready = (m for m in self._fleet.members.values() if m is not member and m.state == "ready")
        return [m for m in ready if m.descriptor and m.descriptor.compatibility == wanted]

    def _has_stand_in(self, member: Member) -> bool:
        return any(other.role == member.role for other in self._kin(member))

    def _clear(self, member: Member, why: str) -> None:
        if member.failing:
            log.info("%s %s, and is back in rotation", member, why)
            member.start_afresh()
        member.served()


def _is_suspect(member: Member) -> bool:
    return member.strikes >= STRIKES or member.quiet >= QUIET_BEATS
