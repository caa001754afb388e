"""What a fleet is doing: the answer of `GET /fleet?stats=true`, which `top` and the autoscaler read.

Counts run from a process's start, so a reader takes the difference of two answers with the same `boot_id`.
"""

import msgspec

from kvbaton.protocol.descriptor import Role


class Histogram(msgspec.Struct, frozen=True):
    bounds: tuple[float, ...] = ()  # each bucket's upper bound in seconds, but the last's, which has none
    counts: tuple[int, ...] = (0,)  # of each bucket alone
    total: float = 0.0  # the sum of all values


class EngineStats(msgspec.Struct, frozen=True):
    """One worker's own figures, over all its data-parallel ranks."""

    boot_id: str
    ranks: int  # data-parallel
    seats: int  # the requests that it runs at once
    cache_tokens: int  # 0 if that is not known
    running: int
    waiting: int
    cache_used: float  # from 0 to 1
    computed_tokens: int  # of prompts, as are the next two
    cached_tokens: int
    received_tokens: int
    generated_tokens: int
    busy_seconds: float  # in steps that computed something, summed over its data-parallel ranks
    steps: int  # of those
    handovers: int  # that ended well
    failed_handovers: int
    wire_bytes: int
    token_gaps: Histogram


class RouterStats(msgspec.Struct, frozen=True):
    """One router's own. Routers share no counts, so a fleet's are the sum over its routers."""

    boot_id: str
    uptime: float  # seconds, by which two answers are apart
    model: str
    queued: int
    requests: dict[str, int]  # that have ended, by the outcomes of its metrics
    first_tokens: Histogram  # from a request's arrival, of streamed answers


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
