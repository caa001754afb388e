"""One hand-over's times, as decode sees them: the one record behind its histograms and its span. No clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.protocol.transfer import DecodeParams


class Work(NamedTuple):
    """What a rank did for one load. Times are in seconds, and the last three overlap within the first."""

    wire_bytes: int = 0
    raw_bytes: int = 0
    frames: float = 0.0  # from its fetch until its last frame was unpacked
    pack: float = 0.0
    wire: float = 0.0
    unpack: float = 0.0

    def beside(self, other: "Work") -> "Work":
        """Ranks work at once, so their bytes add up and each time is the slowest's."""
        return Work(
            self.wire_bytes + other.wire_bytes,
            self.raw_bytes + other.raw_bytes,
            *map(max, self[2:], other[2:]),
        )


@dataclass(slots=True)
class Timeline:
    """Moments are on the scheduler's monotonic clock, and None until they come."""

    params: DecodeParams
    trace_headers: Mapping[str, str] | None
    claimed: float
    granted: float | None = None
    loaded: float | None = None  # it was given blocks, so every rank will report it
    tokens: int = 0
    work: Work | None = None
    outcome: str = ""

    def add(self, work: Work) -> None:
        self.work = self.work.beside(work) if self.work else work

    def phases(self, ended: float) -> dict[str, float]:
        """Seconds in each that it reached. If it ended well, the first four add up to the whole."""
        if self.granted is None:
            return {"prefill_wait": ended - self.claimed}
        loaded = ended if self.loaded is None else self.loaded
        phases = {"prefill_wait": self.granted - self.claimed, "room_wait": loaded - self.granted}
        if work := self.work:
            if self.outcome == "done":
                phases |= {"frames": work.frames, "commit": max(0.0, ended - loaded - work.frames)}
            phases |= {"pack": work.pack, "wire": work.wire, "unpack": work.unpack}
        return phases
