"""Prefill's scheduler end: who may collect each request's KV, until when, and whether it was sound.

Only the scheduler can say the last. A preemption or an abort frees blocks under a rank that is packing them,
and the rank hears of it a step later.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvbaton.kv_transfer.machine import Endings, Machine, Peer, Timing
from kvbaton.protocol.descriptor import Descriptor, difference
from kvbaton.protocol.messages import (
    Claim,
    Commit,
    Committed,
    Grant,
    Message,
    Pending,
    Prompt,
    Refusal,
    Release,
    Report,
)


@dataclass
class _Offer:
    prompt: Prompt
    collector: str
    blocks: int
    scheduled: bool = False
    claimant: tuple[str, Peer] | None = None  # decode's boot id, and the way back to it
    committed: set[int] = field(default_factory=set)
    # Until the request finishes, vLLM owns the blocks and no lease runs.
    finished: float = math.inf
    renewed: float = -math.inf


class Leases(Machine):
    def __init__(self, descriptor: Descriptor, grant: Grant, timing: Timing, feed: str = "") -> None:
        """`grant` is the answer to every good claim, but for its transfer."""
        super().__init__(timing)
        self.descriptor = descriptor
        self._grant, self._feed = grant, feed
        self._offers: dict[str, _Offer] = {}
        self._endings = Endings[Committed | Refusal]()
        self._closed: list[Committed | Refusal] = []
        self._uncollected = Counter[str]()  # blocks by collector
        self._first_in_line: dict[str, str] = {}  # by collector: the transfer that waits for its share
        # Claims that came before their offers, as they do while a step runs, each with the time it came.
        self._early: dict[str, tuple[Peer, Claim, float]] = {}

    def offer(self, transfer: str, prompt: Prompt, collector: str = "", blocks: int = 0) -> bool:
        """False if the id is in use or has ended: the request then runs with nothing held for it."""
        if transfer in self._offers or transfer in self._endings:
            return False
        self._offers[transfer] = _Offer(prompt, collector, blocks)
        if early := self._early.pop(transfer, None):
            self.receive(*early)
        return True

    def may_start(self, transfer: str, capacity: int) -> bool:
        """False while its collector has left too much of our `capacity` blocks waiting.

        A decode worker that is full or frozen thus pins about half of what the others leave, and no more.
        """
        offer = self._offers.get(transfer)
        if offer is None:
            return True
        # Shorter prompts would otherwise take each bit of slack, and starve a long one.
        if self._first_in_line.setdefault(offer.collector, transfer) != transfer:
            return False
        waiting = self._uncollected[offer.collector]
        if waiting and waiting + offer.blocks > capacity - self._uncollected.total():
            return False
        del self._first_in_line[offer.collector]
        return True

    def schedule(self, transfer: str) -> bool:
        """The request is in the coming step. False if the offer has ended."""
        offer = self._offers.get(transfer)
        if offer and not offer.scheduled:
            offer.scheduled = True
            if offer.claimant:
                self.send(offer.claimant[1], replace(self._grant, transfer=transfer))
        return offer is not None

    def hold(self, transfer: str, now: float) -> bool:
        """The request has finished. True if its blocks must be kept until `take_closed` names it."""
        offer = self._offers.get(transfer)
        if offer:
            offer.finished = offer.renewed = now
            self._uncollected[offer.collector] += offer.blocks
        return offer is not None

    def revoke(self, transfer: str, reason: str) -> None:
        """Must be called before anything else can write the request's blocks."""
        self._end(Refusal(transfer, reason))

    def take_closed(self) -> list[Committed | Refusal]:
        """How each offer has ended, exactly once."""
        closed, self._closed = self._closed, []
        return closed

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        match message:
            case Claim():
                self.send(peer, self._claim(peer, message, now))
            case Commit():
                self.send(peer, self._commit(message))
            case Release():
                self.revoke(message.transfer, message.reason)

    def tick(self, now: float) -> None:
        self._early = {name: one for name, one in self._early.items() if now - one[2] <= self.timing.lease}
        for transfer, offer in list(self._offers.items()):
            if now - offer.finished > self.timing.max_age:
                reason = f"the lease reached its maximum age of {self.timing.max_age:g} s"
            elif now - max(offer.finished, offer.renewed) > self.timing.lease:
                reason = f"the lease expired after {self.timing.lease:g} s without word from decode"
            else:
                continue
            self.counts["leases_expired"] += 1
            self.revoke(transfer, reason)

    def report(self, transfer: str) -> Report:
        figures = {**self.counts, "transfers_open": len(self._offers)}
        return Report(
            transfer, dict(figures), descriptor=self.descriptor, ranks=self._grant.ranks, feed=self._feed
        )

    def _claim(self, peer: Peer, claim: Claim, now: float) -> Message:
        transfer = claim.transfer
        if claim.prefill_boot != self.descriptor.boot_id:
            return Refusal(transfer, "boot_id differs: prefill has restarted")
        if reason := difference(self.descriptor.compatibility, claim.compatibility):
            return Refusal(transfer, reason)
        offer = self._offers.get(transfer)
        if offer is None:
            if ending := self._endings.get(transfer):
                return ending
            self._early[transfer] = (peer, claim, now)
            return Pending(transfer, seen=False)
        if reason := difference(offer.prompt, claim.prompt):
            return Refusal(transfer, f"the request's {reason}")
        if offer.claimant and offer.claimant[0] != claim.decode_boot:
            return Refusal(transfer, "another decode worker has claimed the transfer")
        offer.claimant = (claim.decode_boot, peer)
        offer.renewed = now
        return replace(self._grant, transfer=transfer) if offer.scheduled else Pending(transfer, seen=True)

    def _commit(self, commit: Commit) -> Message:
        transfer = commit.transfer
        offer = self._offers.get(transfer)
        if offer is None:
            return self._endings.get(transfer) or Refusal(transfer, "prefill does not know the transfer")
        offer.committed.add(commit.rank)
        if len(offer.committed) == commit.ranks:
            self._end(Committed(transfer))
        return Committed(transfer)

    def _end(self, ending: Committed | Refusal) -> None:
        # Recorded even with no offer, since a release can overtake its own request.
        self._endings.record(ending.transfer, ending)
        if early := self._early.pop(ending.transfer, None):
            self.send(early[0], ending)
        if offer := self._offers.pop(ending.transfer, None):
            self._closed.append(ending)
            self.news = True
            if self._first_in_line.get(offer.collector) == ending.transfer:
                del self._first_in_line[offer.collector]
            if offer.finished != math.inf:
                self._uncollected -= Counter({offer.collector: offer.blocks})
            self.counts["handovers_done" if isinstance(ending, Committed) else "handovers_dropped"] += 1
            if offer.claimant:
                self.send(offer.claimant[1], ending)
