"""What one router has placed on one data-parallel rank. It has no clock, so the simulator keeps the same."""

from dataclasses import dataclass

from kvbaton.protocol.descriptor import HEADROOM_TOKENS

# The requests that a new rank is given at once. Each result adds one, so that doubles with every round trip.
FIRST_WINDOW = 2


@dataclass(slots=True)
class Load:
    inflight: int = 0
    last_turn: int = 0  # the fleet's count of placements when it was last chosen
    backlog: int = 0  # prompt tokens that it has yet to compute
    window: int = FIRST_WINDOW
    # Tokens of room in its cache: what it last reported, less what was placed since. None if it never has.
    free: int | None = None
    reports: int = 0

    @property
    def cold(self) -> bool:
        """Whether it has as many requests as it has shown that it can answer."""
        return self.inflight >= self.window

    def reported(self, free: int | None) -> None:
        self.free = free
        self.reports += 1

    def restarted(self) -> None:
        """The counts stay, since they belong to requests."""
        self.window = FIRST_WINDOW
        self.reported(None)


class Claim:
    """One request's part of a load, from its placement to `close`.

    The rank lacks `uncached` of the prompt's tokens. It `computes` them, or else receives them.
    """

    __slots__ = ("_backlog", "_load", "_report", "_room", "has_result")

    def __init__(self, load: Load, turn: int, uncached: int, *, computes: bool) -> None:
        self.has_result = False
        self._load, self._report = load, load.reports
        self._backlog = uncached if computes else 0
        self._room = uncached + HEADROOM_TOKENS
        load.inflight += 1
        load.last_turn = turn
        load.backlog += self._backlog
        if load.free is not None:
            load.free -= self._room

    def result(self) -> None:
        """The rank has made the request's first token."""
        self.has_result = True
        self._load.window += 1
        self._load.backlog -= self._backlog
        self._backlog = 0

    def close(self) -> None:
        """Call it once. A report that came meanwhile has counted the request, and the next one will not."""
        load = self._load
        load.inflight -= 1
        load.backlog -= self._backlog
        self._backlog = 0
        if load.free is not None and load.reports == self._report:
            load.free += self._room
