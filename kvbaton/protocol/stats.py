"""What a fleet is doing: the answer of `GET /fleet?stats=true`, which `top` and the autoscaler read.

Counts run from a process's start, so a reader takes the difference of two answers with the same `boot_id`.
"""

from collections import Counter
from itertools import accumulate

import msgspec

from kvbaton.protocol.descriptor import Role

# The longest that a router waits for its workers' figures, and for how long it then gives the same answer.
PATIENCE_SECONDS, SHARED_SECONDS = 2.0, 1.0


class Histogram(msgspec.Struct, frozen=True):
    bounds: tuple[float, ...] = ()  # each bucket's upper bound in seconds, but the last's, which has none
    counts: tuple[int, ...] = (0,)  # of each bucket alone
    total: float = 0.0  # the sum of all values

    def __post_init__(self) -> None:
        if len(self.counts) != len(self.bounds) + 1:
            raise ValueError("a histogram has one count more than it has bounds")

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    @property
    def buckets(self) -> list[tuple[str, int]]:
        """As Prometheus takes them: each bound, with the count of all values up to it."""
        return list(zip([*map(str, self.bounds), "+Inf"], accumulate(self.counts), strict=True))

    def __add__(self, other: "Histogram") -> "Histogram":
        """Where bounds differ, a bucket's values are taken to lie at its top."""
        total = self.total + other.total
        if self.bounds == other.bounds:
            return Histogram(self.bounds, tuple(map(int.__add__, self.counts, other.counts)), total)
        counts = Counter[float]()
        for each in (self, other):
            counts.update(dict(zip(each.bounds, each.counts, strict=False)))
        bounds = tuple(sorted(counts))
        return Histogram(
            bounds, (*(counts[top] for top in bounds), self.counts[-1] + other.counts[-1]), total
        )

    def since(self, earlier: "Histogram") -> "Histogram":
        """The values that came after `earlier`. All of them, if this one cannot have grown from that."""
        counts = tuple(map(int.__sub__, self.counts, earlier.counts))
        if self.bounds != earlier.bounds or min(counts) < 0:
            return self
        return Histogram(self.bounds, counts, max(0.0, self.total - earlier.total))

    def quantile(self, share: float) -> float | None:
        """As Prometheus does it: evenly within a bucket, and at most the last bound. None with no values."""
        rank, low = share * self.count, 0.0
        if not self.count or not self.bounds:
            return self.mean
        for high, count in zip(self.bounds, self.counts, strict=False):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank, low = rank - count, high
        return low


class EngineStats(msgspec.Struct, frozen=True):
    """One worker's own figures. Each is a total over its data-parallel ranks, but `cache_used` is a mean."""

    boot_id: str
    ranks: int  # data-parallel
    seats: int  # the requests that it runs at once
    cache_tokens: int  # 0 if that is not known
    running: int
    waiting: int  # on decode, also those whose KV has yet to come
    cache_used: float  # from 0 to 1
    computed_tokens: int  # of prompts, as are the next two
    cached_tokens: int
    received_tokens: int
    generated_tokens: int
    # In steps that computed something. A step's time and its tokens are counted together, when it ends. The
    # engine's own connector shows us no steps, so there it is the time with a request open: a little more.
    busy_seconds: float
    steps: int  # of those
    handovers: int  # that ended well
    failed_handovers: int
    wire_bytes: int
    token_gaps: Histogram  # between the steps that gave one answer its tokens
    requests: int = 0  # that it has begun to compute
    uptime: float = 0.0  # seconds, by which two answers are apart
    step_seconds: float = 0.0  # so far, in the steps that are under way
    upstream: bool = False  # it runs the engine's own connector, which counts no hand-overs or bytes
    pipeline_parallel: int = 1
    step_tokens: int = 0  # the most that one rank computes in a step
    accelerator: str = ""  # in the spec's words


class RouterStats(msgspec.Struct, frozen=True):
    """One router's own. Routers share no counts, so a fleet's are the sum over its routers."""

    boot_id: str
    uptime: float  # seconds, by which two answers are apart
    model: str
    queued: int
    requests: dict[str, int]  # that have ended, by the outcomes of its metrics
    first_tokens: Histogram  # from a request's arrival, of streamed answers
    abandoned: int = 0  # of `requests`, those that ended in the queue


class WorkerRow(msgspec.Struct, frozen=True):
    id: str
    role: Role
    url: str
    node: str | None
    tensor_parallel: int | None
    revision: str | None
    state: str
    inflight: int  # this router's requests on it
    backlog: int = 0  # their prompt tokens that it has yet to compute
    stats: EngineStats | None = None  # None if it did not answer, or they were not asked for


class FleetStats(msgspec.Struct, frozen=True):
    workers: list[WorkerRow]
    router: RouterStats | None = None
