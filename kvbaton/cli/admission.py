"""What `serve` asks of its own router: who answers, who may take traffic, and whose hand-over works."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import aiohttp
import msgspec

from kvbaton.cli import report
from kvbaton.errors import KvbatonError
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import Codec
from kvbaton.router.workers.fleet import Fleet

POLL_SECONDS = 0.25
RETRY_SECONDS = 1.0
# With each peer. One that is dying may spoil two probes before the router has seen it go.
_PROBES = 3
# The router's deadline for a probe, which queues with clients' requests and so may never run on a busy peer.
QUEUED_SECONDS = 180


class Admission:
    def __init__(self, fleet: Fleet, router: aiohttp.ClientSession, codecs: Sequence[Codec]) -> None:
        """`router` calls the router that `fleet` belongs to, and `codecs` are all that it may use."""
        self._fleet = fleet
        self._router = router
        self._codecs = codecs

    def answers(self, name: str) -> bool:
        member = self._fleet.members[name]
        if member.health == "misconfigured":
            raise KvbatonError(f"the router cannot use {name}: it {member.problem}")
        return member.health == "ready"

    def decode_runs_whole(self) -> bool:
        descriptors = (each.descriptor for each in self._fleet.members.values() if each.role == "decode")
        return any(each and each.runs_whole for each in descriptors)

    def admit(self, name: str, admitted: bool = True) -> None:
        """A worker that is not admitted takes no traffic, but can be probed."""
        listings = {member.id: member.listing for member in self._fleet.members.values()}
        listings[name] = replace(listings[name], hold=None if admitted else "unverified")
        self._fleet.enrol(listings.values())

    async def probe(self, prefill: str, decode: str) -> list[ProbeResult]:
        """With each codec. Raises unless all pass."""
        return [await self._probe(prefill, decode, codec) for codec in self._codecs]

    async def _probe(self, prefill: str, decode: str, codec: Codec) -> ProbeResult:
        asked = {"prefill": prefill, "decode": decode, "codec": codec}
        try:
            async with self._router.post("/probe", json=asked) as response:
                body = await response.read()
        except aiohttp.ClientError as error:
            raise KvbatonError(f"the probe {prefill} -> {decode} could not run: {error}") from None
        if not response.ok:
            raise KvbatonError(f"the probe {prefill} -> {decode} could not run: {body.decode()}")
        probe = msgspec.json.decode(body, type=ProbeResult)
        if probe.verdict != "pass":
            how = f" as {codec}" if len(self._codecs) > 1 else ""
            raise KvbatonError(f"the hand-over {prefill} -> {decode} failed{how}: {probe.reason}")
        return probe

    async def prove(self, name: str) -> list[ProbeResult]:
        """Probe a worker until it passes with any peer. Empty if no peer answers.

        A failure may be the peer's, so this raises only when all that answer have failed it repeatedly.
        """
        failures = Counter[tuple[str, str]]()
        fault = KvbatonError()
        while True:
            while not self.answers(name):  # if it is dying, its own cause is the one to tell
                await asyncio.sleep(POLL_SECONDS)
            if not (peers := self._peers(name)):
                return []
            peer = min(peers, key=failures.__getitem__)
            if failures[peer] == _PROBES:
                raise fault
            pair = (name, peer[0]) if self._fleet.members[name].role == "prefill" else (peer[0], name)
            began = time.monotonic()
            try:
                return await self.probe(*pair)
            except KvbatonError as error:
                if time.monotonic() - began < QUEUED_SECONDS or not self._fleet.members[peer[0]].inflight:
                    failures[peer] += 1
                    fault = error
                else:
                    with contextlib.suppress(OSError):  # a terminal that is gone
                        report.complain("warning", f"{error}. {peer[0]} is busy, so {name} is probed again")
            await asyncio.sleep(RETRY_SECONDS)

    def _peers(self, name: str) -> list[tuple[str, str]]:
        """The id and boot id of each worker of the other role that answers, the least busy first."""
        members = self._fleet.members
        return [
            (each.id, each.descriptor.boot_id)
            for each in sorted(members.values(), key=lambda each: each.inflight)
            if each.role != members[name].role and each.health == "ready" and each.descriptor
        ]
