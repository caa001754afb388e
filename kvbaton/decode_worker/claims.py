"""Decode's scheduler end: ask prefill for each request's KV, and keep its lease alive until it is here."""

from dataclasses import dataclass
from typing import Literal

from kvbaton.kv_transfer.machine import Endings, Machine, Peer, Timing
from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.messages import (
    Claim,
    Committed,
    Grant,
    Message,
    Pending,
    Prompt,
    Refusal,
    Release,
    Report,
)
from kvbaton.protocol.transfer import UNANSWERED, DecodeParams

# Dropped: the client left, or decode had the whole prompt in its own cache.
Outcome = Literal["done", "failed", "dropped"]

_MISSED_RENEWALS = 3  # after which a prefill worker may be frozen


@dataclass
class _Claim:
    endpoint: str
    message: Claim
    opened: float
    asked: float
    heard: float
    answer: Grant | Refusal | None = None
    granted: float | None = None
    silent: bool = False
    loading: bool = False
    over: bool = False  # refused or committed, so there is no lease to renew


class Claims(Machine):
    def __init__(
        self, descriptor: Descriptor, ranks: tuple[str, ...], timing: Timing, feed: str = ""
    ) -> None:
        super().__init__(timing)
        self.descriptor = descriptor
        self._ranks, self._feed = ranks, feed
        self._claims: dict[str, _Claim] = {}
        self._used = Endings[float | None]()  # with the seconds for which each held up other answers
        self._cancelled: list[Refusal] = []

    def open(self, params: DecodeParams, prompt: Prompt, now: float) -> bool:
        """False if another request has had the same id."""
        transfer, ours = params.transfer_id, self.descriptor
        if transfer in self._claims or transfer in self._used:
            return False
        message = Claim(transfer, params.boot_id, ours.boot_id, ours.compatibility, prompt)
        self._claims[transfer] = _Claim(params.endpoint, message, now, now, now)
        self.send(params.endpoint, message)
        return True

    def answer(self, transfer: str) -> Grant | Refusal | None:
        """None until prefill has scheduled the request, so that no blocks wait on its queue.

        Also while prefill is silent: its backlog would take the room that other workers' requests need.
        """
        claim = self._claims[transfer]
        return None if claim.silent and not claim.over else claim.answer

    def granted(self, transfer: str) -> float | None:
        """When prefill said that it had scheduled the request."""
        return self._claims[transfer].granted

    def load(self, transfer: str) -> Grant | Refusal:
        """The ranks take over. A later refusal reaches them through `take_cancelled`."""
        claim = self._claims[transfer]
        assert claim.answer, "blocks were allocated for a transfer that prefill has not answered"
        claim.loading = True
        return claim.answer

    def close(self, transfer: str, outcome: Outcome, stall: float | None = None) -> None:
        """The request needs nothing more from prefill."""
        claim = self._claims.pop(transfer)
        self._used.record(transfer, stall)
        self.count(outcome)
        if outcome != "done":
            reason = "decode no longer needs the transfer"
            self.send(claim.endpoint, Release(transfer, reason))
            if claim.loading:
                self._cancelled.append(Refusal(transfer, reason))

    def count(self, outcome: Outcome) -> None:
        self.counts[f"handovers_{outcome}"] += 1

    def take_cancelled(self) -> list[Refusal]:
        cancelled, self._cancelled = self._cancelled, []
        return cancelled

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        claim = self._claims.get(message.transfer)
        if claim is None or claim.over or peer != claim.endpoint:
            return
        self.news |= claim.silent
        claim.heard, claim.silent = now, False
        match message:
            case Grant() if claim.answer is None:
                claim.answer, claim.granted, self.news = message, now, True
            case Refusal():
                self._refuse(claim, message.reason)
            case Committed() if claim.loading:
                claim.over = self.news = True
            case Committed():
                self._refuse(claim, "the transfer has already been collected")
            # Prefill sees a new request only between steps, and on a CPU one can take minutes.
            case Pending(seen=False) if claim.answer is None and now - claim.opened > self.timing.max_age:
                self._refuse(claim, f"the request did not reach prefill within {self.timing.max_age:g} s")

    def tick(self, now: float) -> None:
        for claim in self._claims.values():
            if claim.over:
                continue
            claim.silent = now - claim.heard > _MISSED_RENEWALS * self.timing.renew
            if now - claim.heard > self.timing.lease:
                self._refuse(claim, f"prefill at {claim.endpoint} {UNANSWERED} {self.timing.lease:g} s")
            elif now - claim.asked >= self.timing.renew:
                claim.asked = now
                self.send(claim.endpoint, claim.message)

    def report(self, transfer: str) -> Report:
        figures = {**self.counts, "transfers_open": len(self._claims)}
        stall = self._used.get(transfer)
        return Report(transfer, figures, None, self.descriptor, self._ranks, self._feed, stall_seconds=stall)

    def _refuse(self, claim: _Claim, reason: str) -> None:
        claim.answer = Refusal(claim.message.transfer, reason)
        claim.over = self.news = True
        if claim.loading:
            self._cancelled.append(claim.answer)
