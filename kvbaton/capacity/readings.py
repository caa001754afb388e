"""What a fleet did between two polls of its routers, or why that cannot be told."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.stats import EngineStats, FleetStats, RouterStats, WorkerRow


class Unknown(Exception):
    """The figures do not show the demand. Its text has no numbers, so that a condition can carry it."""


class Stale(Unknown):
    """They have not moved. The earlier reading is still good to count from."""


class Reading(NamedTuple):
    routers: Mapping[str, RouterStats]  # by boot id
    workers: Mapping[str, WorkerRow]  # each once, with the requests and backlogs of all routers

    @property
    def queued(self) -> int:
        return sum(router.queued for router in self.routers.values())

    def serving(self, role: Role) -> int:
        return sum(row.role == role and row.state == "ready" for row in self.workers.values())


class Usage(NamedTuple):
    """One role's part of an interval."""

    computed: int  # prompt tokens
    placed: int  # those, and what its backlog grew by
    generated: int
    steps: int
    busy: float  # seconds in those steps
    gap: float  # the mean between two tokens of an answer, or 0
    backlog: int  # at the end, as are the rest
    inflight: int
    context: float  # the tokens of cache for each running request, or 0
    engine: EngineStats  # the newest replica's, for its size


class Interval(NamedTuple):
    seconds: float
    admitted: int  # requests that were placed on workers
    unplaced: int  # those that were shed or gave up waiting, and what the routers' queues grew by
    unanswered: int  # the same, and the growth of those that are placed but not yet running on decode
    queued: int  # at the end
    roles: Mapping[Role, Usage]


def read(answers: Sequence[FleetStats | None]) -> Reading:
    """`answers` has one entry for each router, and None for one that gave none."""
    if not answers:
        raise Unknown("no router is ready")
    routers: dict[str, RouterStats] = {}
    workers: dict[str, WorkerRow] = {}
    for answer in answers:
        if answer is None or answer.router is None:
            raise Unknown("a router gave no figures")
        if answer.router.boot_id in routers:
            continue
        routers[answer.router.boot_id] = answer.router
        for row in answer.workers:
            workers[row.id] = _joined(workers[row.id], row) if row.id in workers else row
    for row in workers.values():
        if row.state == "ready" and row.stats is None:
            raise Unknown(f"a {row.role} worker gave no figures")
    return Reading(routers, workers)


def _joined(one: WorkerRow, other: WorkerRow) -> WorkerRow:
    """A worker's own counts are the same whoever asks, but each router knows only its own requests."""
    return msgspec.structs.replace(
        one,
        state="ready" if other.state == "ready" else one.state,
        inflight=one.inflight + other.inflight,
        backlog=one.backlog + other.backlog,
        stats=other.stats or one.stats,
    )


def between(before: Reading, after: Reading, roles: Collection[Role]) -> Interval:
    if before.routers.keys() != after.routers.keys():
        raise Unknown("a router has started or stopped")
    routers = [(before.routers[boot], router) for boot, router in after.routers.items()]
    if any(new.requests.get(name, 0) < count for old, new in routers for name, count in old.requests.items()):
        raise Unknown("a router's counts have started again")
    if (seconds := min(new.uptime - old.uptime for old, new in routers)) <= 0:
        raise Stale("a router's figures are stale")

    def ended(*outcomes: str) -> int:
        return sum(
            new.requests.get(name, 0) - old.requests.get(name, 0) for old, new in routers for name in outcomes
        )

    usages = {role: _usage(role, before, after) for role in roles}
    (inflight, running), (was_inflight, was_running) = _answering(after), _answering(before)
    abandoned = sum(new.abandoned - old.abandoned for old, new in routers)
    admitted = max(0, ended("served", "failed", "cancelled") - abandoned + inflight - was_inflight)
    unplaced = ended("shed") + abandoned + after.queued - before.queued
    unanswered = unplaced + max(0, inflight - running) - max(0, was_inflight - was_running)
    return Interval(seconds, admitted, unplaced, unanswered, after.queued, usages)


def _answering(reading: Reading) -> tuple[int, int]:
    """A request counts on decode from its placement to its end, split or not."""
    rows = [row for row in reading.workers.values() if row.role == "decode"]
    return sum(row.inflight for row in rows), sum(row.stats.running for row in rows if row.stats)


def _usage(role: Role, before: Reading, after: Reading) -> Usage:
    """Only workers that are in both readings count. A replica that comes or goes has little to do then."""
    changes: list[tuple[float, ...]] = []
    backlog = growth = inflight = running = 0
    cache, ready = 0.0, []
    for name, row in after.workers.items():
        old = before.workers.get(name)
        if row.role != role or not (new := row.stats) or not old or not old.stats:
            continue
        changes.append(tuple(now - then for now, then in zip(_counts(new), _counts(old.stats), strict=True)))
        if new.boot_id != old.stats.boot_id or min(changes[-1]) < 0:
            raise Unknown(f"a {role} worker's counts have started again")
        backlog, growth = backlog + row.backlog, growth + row.backlog - old.backlog
        inflight, running = inflight + row.inflight, running + new.running
        cache += new.cache_used * new.cache_tokens
        if row.state == "ready":
            ready.append(new)
    if not ready:
        raise Unknown(f"no {role} worker is ready")
    computed, generated, steps, busy, gaps, waited, handovers = map(sum, zip(*changes, strict=True))
    if running and not steps:
        raise Stale(f"the {role} workers have requests, and report no steps")
    if (computed or generated) and not (steps and busy):
        raise Unknown(f"the {role} workers do not report their time in steps")
    if role == "decode":  # it computes the last token of each prompt that it receives
        computed = max(0, computed - handovers)
    return Usage(
        computed=int(computed),
        placed=int(computed) + growth,
        generated=int(generated),
        steps=int(steps),
        busy=busy,
        gap=waited / gaps if gaps else 0,
        backlog=backlog,
        inflight=inflight,
        context=cache / running if running else 0,
        engine=ready[-1],
    )


def _counts(stats: EngineStats) -> tuple[float, ...]:
    gaps = stats.token_gaps
    return (
        *(stats.computed_tokens, stats.generated_tokens, stats.steps, stats.busy_seconds),
        *(sum(gaps.counts), gaps.total, stats.handovers),
    )
