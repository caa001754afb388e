"""One worker that the router knows: how it is listed, the last that was heard from it, and its load."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

from kvbaton.protocol.descriptor import Descriptor, Role
from kvbaton.router.placement import Load, Worker, place_rank
from kvbaton.router.roster import Hold, Listing

Health = Literal["starting", "ready", "down", "misconfigured"]

_HOLDS: dict[Hold, str] = {
    "draining": "is draining",
    "unverified": "has not passed its probe",
    "unready": "is in a pod that is not Ready",
}


@dataclass(slots=True)
class Member:
    listing: Listing
    health: Health = "starting"
    problem: str = "has not answered yet"  # why its health is not ready
    descriptor: Descriptor | None = None
    # By data-parallel rank. They belong to requests: a poll or a restart never resets or drops one.
    loads: list[Load] = field(default_factory=list)
    poll: asyncio.Task[None] | None = None
    check: asyncio.Task[None] | None = None  # a poll out of turn
    doubted: bool = False  # since it last answered a poll, a leg on it has failed, or it has been silent
    refuses: bool = False  # its host refused the last poll's connection
    silence: int = 0  # the fleet's beats since it last answered a poll or sent an event

    def __str__(self) -> str:
        return f"{self.id} at {self.listing.url}"

    @property
    def id(self) -> str:
        return self.listing.id

    @property
    def role(self) -> Role:
        return self.listing.role

    @property
    def inflight(self) -> int:
        return sum(inflight for inflight, _ in self.loads)

    @property
    def hold(self) -> Hold | None:
        """Why it is kept out of rotation. An engine may drain while its pod stays, or have no pod at all."""
        draining = self.health == "ready" and self.descriptor is not None and self.descriptor.draining
        return "draining" if draining else self.listing.hold

    @property
    def leaving(self) -> bool:
        """Whether it was told to stop, even if it no longer answers."""
        return self.listing.hold == "draining" or (self.descriptor is not None and self.descriptor.draining)

    @property
    def state(self) -> Health | Hold:
        """`ready` exactly when it takes traffic."""
        hold = self.hold
        return hold if hold == "draining" or (hold and self.health == "ready") else self.health

    def why_not_ready(self) -> str:
        hold = self.hold
        return _HOLDS[hold] if hold and hold == self.state else self.problem

    def answered(self, descriptor: Descriptor) -> None:
        self.health, self.descriptor = "ready", descriptor
        self.doubted, self.refuses, self.silence = False, False, 0
        self.loads += [(0, 0)] * (len(descriptor.endpoints) - len(self.loads))

    def is_still(self, worker: Worker) -> bool:
        """Whether this is the process that an earlier snapshot saw, and not its successor."""
        boot_id = self.descriptor.boot_id if self.descriptor else None
        return (self.listing.url, boot_id) == (worker.url, worker.descriptor.boot_id)

    def worker(self, *, last_rank: bool = False) -> Worker | None:
        """Its least loaded rank or its last, if it answers, whether or not it is in rotation."""
        if self.health != "ready" or self.descriptor is None:
            return None
        ranks, listing = len(self.descriptor.endpoints), self.listing
        rank = ranks - 1 if last_rank or ranks == 1 else place_rank(self.loads[:ranks])
        inflight, last_turn = self.loads[rank]
        return Worker(listing.id, listing.url, self.descriptor, inflight, last_turn, rank, self.doubted)
