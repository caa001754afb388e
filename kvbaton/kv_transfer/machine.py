"""What the four ends of the protocol share. Each is a pure state machine: no socket, thread or clock."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvbaton.protocol.messages import Message, Report

# An address that we dial, or the routing id of a peer that dialled us.
Peer = str | bytes
V = TypeVar("V")


@dataclass(frozen=True)
class Timing:
    """Every deadline of a hand-over, in seconds."""

    renew: float = 1.0  # between decode's claims
    lease: float = 20.0  # either scheduler gives up on the other after this much silence
    unread: float = 5.0  # a slot may be revoked after this, if another transfer waits for it
    stall: float = 60.0  # a rank gives up when its peer has moved nothing for this long
    max_age: float = 300.0  # no renewal holds blocks for longer


class Machine(ABC):
    """Methods take the time as `now` and leave what they want sent in `outbox`."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self.outbox: list[tuple[Peer, Message]] = []
        self.counts: Counter[str] = Counter()
        self.news = False  # set when the engine's next step has something to act on

    def send(self, peer: Peer, message: Message) -> None:
        self.outbox.append((peer, message))

    @abstractmethod
    def receive(self, peer: Peer, message: Message, now: float) -> None: ...

    @abstractmethod
    def tick(self, now: float) -> None:
        """Act on the deadlines that have passed."""

    @abstractmethod
    def report(self, transfer: str) -> Report: ...


class Endings(dict[str, V], Generic[V]):
    """How the latest transfers ended, for messages that come late. The oldest are forgotten."""

    LIMIT = 4096

    def record(self, transfer: str, ending: V) -> None:
        self.setdefault(transfer, ending)
        if len(self) > self.LIMIT:
            del self[next(iter(self))]
