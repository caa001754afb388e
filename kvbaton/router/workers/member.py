"""One worker that the router knows: how it is listed, the last that was heard from it, and its load."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvbaton.protocol.descriptor import Descriptor, Role
from kvbaton.protocol.prefixes import UNKNOWN, Prompt
from kvbaton.router.policy.load import FIRST_WINDOW, Load
from kvbaton.router.policy.placement import Rank, Worker, seen
from kvbaton.router.workers.roster import Hold, Listing

Health = Literal["starting", "ready", "down", "misconfigured"]

_HOLDS: dict[Hold, str] = {
    "draining": "is draining",
    "unverified": "has not passed its probe",
    "unready": "is in a pod that is not Ready",
    "failing": "fails its requests, and has not passed a probe since",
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
    strikes: int = 0  # the attempts that it has failed since it last served one
    quiet: int = 0  # the beats for which it has had requests, and made no token
    failing: bool = False  # it is in quarantine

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
        return sum(load.inflight for load in self.loads)

    @property
    def hold(self) -> Hold | None:
        """Why it is kept out of rotation. An engine may drain while its pod stays, or have no pod at all."""
        draining = self.health == "ready" and self.descriptor is not None and self.descriptor.draining
        return "draining" if draining else self.listing.hold or ("failing" if self.failing else None)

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

    def row(self) -> dict[str, Any]:
        """As `/fleet` shows it."""
        descriptor = self.descriptor
        return {
            "id": self.id,
            "role": self.role,
            "url": self.listing.url,
            "node": descriptor.node if descriptor else None,
            "tensor_parallel": descriptor.tensor_parallel if descriptor else None,
            "revision": self.listing.revision or (descriptor.revision if descriptor else None),
            "state": self.state,
            "inflight": self.inflight,
        }

    def answered(self, descriptor: Descriptor) -> None:
        if self.descriptor and self.descriptor.boot_id != descriptor.boot_id:
            self.start_afresh()
            for load in self.loads:
                load.restarted()
        elif self.health == "down":
            self._warm_again()
        self.health, self.descriptor = "ready", descriptor
        self.doubted, self.refuses, self.silence = False, False, 0
        self.loads += [Load() for _ in descriptor.endpoints[len(self.loads) :]]

    def served(self) -> None:
        self.strikes = self.quiet = 0

    def start_afresh(self) -> None:
        self.failing = False
        self.served()
        self._warm_again()

    def _warm_again(self) -> None:
        """Having no load, it would otherwise draw every request before it had answered one."""
        for load in self.loads:
            load.window = FIRST_WINDOW

    def is_still(self, worker: Worker) -> bool:
        """Whether this is the process that an earlier snapshot saw, and not its successor."""
        boot_id = self.descriptor.boot_id if self.descriptor else None
        return (self.listing.url, boot_id) == (worker.url, worker.descriptor.boot_id)

    def ranks(self, prompt: Prompt = UNKNOWN, held: Mapping[Rank, int] = {}) -> list[Worker]:
        """Its data-parallel ranks, if it answers, whether or not it is in rotation."""
        if self.health != "ready" or (about := self.descriptor) is None:
            return []
        name, url, loads, ranks = self.listing.id, self.listing.url, self.loads, []
        for rank in range(len(about.endpoints)):  # a comprehension costs a call, for what is mostly one rank
            ranks.append(
                seen(name, url, about, rank, loads[rank], prompt, held.get((name, rank), 0), self.doubted)
            )
        return ranks
