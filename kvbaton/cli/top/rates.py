"""From a router's successive answers to rates over the last interval. These structs are also `top`'s JSON.

Each process is timed by its own clock, so an answer that comes late bends no rate. None is "not known".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, get_args

from msgspec import Struct

from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.stats import EngineStats, Histogram, RouterStats, WorkerRow

S = TypeVar("S", EngineStats, RouterStats)

_ROUTERS = 32  # that are remembered, since a load balancer may pick another each time


class Latency(Struct, frozen=True):
    p50: float
    p99: float


class Figures(Struct, frozen=True):
    """Of one worker, or of all those of a role."""

    inflight: int
    backlog_tokens: int
    running: int | None
    waiting: int | None
    cache_used: float | None
    cache_hits: float | None
    busy: float | None
    requests_per_second: float | None
    computed_tokens_per_second: float | None
    generated_tokens_per_second: float | None
    handovers_per_second: float | None
    failed_handovers_per_second: float | None
    wire_bytes_per_second: float | None
    token_gap_seconds: Latency | None


class Total(Struct, frozen=True):
    workers: int
    ready: int
    figures: Figures


class Worker(Struct, frozen=True):
    id: str
    role: Role
    node: str | None
    state: str
    figures: Figures


class Router(Struct, frozen=True):
    queued: int
    requests_per_second: dict[str, float] | None  # by outcome
    first_token_seconds: Latency | None


class Report(Struct, frozen=True):
    model: str
    seconds: float | None  # that the router's rates cover
    router: Router
    totals: dict[Role, Total]
    workers: list[Worker]


@dataclass(frozen=True)
class Span(Generic[S]):
    """The last two readings of one process. They are the same until there has been a second."""

    then: S
    now: S

    @property
    def seconds(self) -> float:
        return self.now.uptime - self.then.uptime

    def to(self, reading: S) -> "Span[S]":
        if reading.boot_id != self.now.boot_id:
            return Span(reading, reading)
        # A router gives the same answer for a while, and another router may give an older one.
        return Span(self.now, reading) if reading.uptime > self.now.uptime else self


class History:
    def __init__(self) -> None:
        self._routers: dict[str, Span[RouterStats]] = {}  # by boot id, with the latest last
        self._workers: dict[str, Span[EngineStats]] = {}

    def report(self, router: RouterStats, rows: Sequence[WorkerRow]) -> Report:
        own = self._routers.pop(router.boot_id, Span(router, router)).to(router)
        self._routers = dict([*self._routers.items(), (router.boot_id, own)][-_ROUTERS:])
        self._workers = {row.id: self._workers[row.id] for row in rows if row.id in self._workers}
        for row in rows:
            if row.stats:
                self._workers[row.id] = self._workers.get(row.id, Span(row.stats, row.stats)).to(row.stats)
        totals = {}
        for role in get_args(Role):
            some = [row for row in rows if row.role == role]
            totals[role] = Total(len(some), sum(row.state == "ready" for row in some), self._figures(some))
        workers = [Worker(row.id, row.role, row.node, row.state, self._figures([row])) for row in rows]
        return Report(router.model, own.seconds or None, _router(own), totals, workers)

    def _figures(self, rows: Sequence[WorkerRow]) -> Figures:
        spans = [self._workers[row.id] for row in rows if row.stats]
        latest, timed = [span.now for span in spans], [span for span in spans if span.seconds]
        ours = [span for span in timed if not span.now.upstream]

        def rate(
            count: Callable[[EngineStats], float], over: Sequence[Span[EngineStats]] = timed
        ) -> float | None:
            return sum((count(span.now) - count(span.then)) / span.seconds for span in over) if over else None

        prompts = rate(lambda each: each.cached_tokens + each.computed_tokens + each.received_tokens)
        # Where a cache's size is not known, each rank's counts the same.
        sized = all(each.cache_tokens for each in latest)
        sizes = [each.cache_tokens if sized else each.ranks for each in latest]
        used = sum(each.cache_used * size for each, size in zip(latest, sizes, strict=True))
        busy = rate(lambda each: each.busy_seconds + each.step_seconds)
        gaps = (span.now.token_gaps.since(span.then.token_gaps) for span in timed)
        return Figures(
            inflight=sum(row.inflight for row in rows),
            backlog_tokens=sum(row.backlog for row in rows),
            running=sum(each.running for each in latest) if latest else None,
            waiting=sum(each.waiting for each in latest) if latest else None,
            cache_used=_share(used, sum(sizes)),
            cache_hits=_share(rate(lambda each: each.cached_tokens), prompts),
            busy=_share(busy, sum(span.now.ranks for span in timed)),
            requests_per_second=rate(lambda each: each.requests),
            computed_tokens_per_second=rate(lambda each: each.computed_tokens),
            generated_tokens_per_second=rate(lambda each: each.generated_tokens),
            handovers_per_second=rate(lambda each: each.handovers, ours),
            failed_handovers_per_second=rate(lambda each: each.failed_handovers, ours),
            wire_bytes_per_second=rate(lambda each: each.wire_bytes, ours),
            token_gap_seconds=_latency(sum(gaps, Histogram())),
        )


def _router(span: Span[RouterStats]) -> Router:
    then, now = span.then, span.now
    if not span.seconds:
        return Router(now.queued, None, None)
    ended = {
        name: (count - then.requests.get(name, 0)) / span.seconds for name, count in now.requests.items()
    }
    return Router(now.queued, ended, _latency(now.first_tokens.since(then.first_tokens)))


def _share(part: float | None, whole: float | None) -> float | None:
    return min(1.0, max(0.0, part / whole)) if whole and part is not None else None


def _latency(values: Histogram) -> Latency | None:
    p50, p99 = values.quantile(0.5), values.quantile(0.99)
    return None if p50 is None or p99 is None else Latency(p50, p99)
