"""Which workers serve a request: pure functions of a snapshot of the fleet."""

from collections.abc import Iterable, Sequence

import msgspec

from kvbaton.protocol.descriptor import Compatibility, Descriptor, Role


class Worker(msgspec.Struct, frozen=True):
    """A worker that takes traffic, at one moment."""

    id: str
    url: str
    descriptor: Descriptor
    inflight: int = 0
    last_turn: int = 0  # the fleet's count of placements when it was last chosen


class Pair(msgspec.Struct, frozen=True):
    prefill: Worker
    decode: Worker


def place_pair(workers: Iterable[Worker], suspects: Sequence[str] = ()) -> Pair | None:
    """The least loaded compatible pair. `suspects` has a worker's id once for each attempt that it failed."""
    best: dict[Role, dict[Compatibility, Worker]] = {"prefill": {}, "decode": {}}
    for worker in sorted(workers, key=lambda worker: _cost(suspects, worker)):
        best[worker.descriptor.role].setdefault(worker.descriptor.compatibility, worker)
    pairs = [Pair(p, d) for key, p in best["prefill"].items() if (d := best["decode"].get(key))]
    return min(pairs, key=lambda pair: _cost(suspects, pair.prefill, pair.decode), default=None)


def place_whole(workers: Iterable[Worker], suspects: Sequence[str] = ()) -> Worker | None:
    """A worker that can run a request alone. Decode comes first: a long answer would stall a prefill."""

    def cost(worker: Worker) -> tuple[int, ...]:
        failures, *load = _cost(suspects, worker)
        return failures, worker.descriptor.role != "decode", *load

    return min((worker for worker in workers if worker.descriptor.runs_whole), key=cost, default=None)


def _cost(suspects: Sequence[str], *workers: Worker) -> tuple[int, int, int]:
    """Failures, then load. Among equals, whoever has waited longest goes next."""
    failures = load = turns = 0
    for worker in workers:
        failures += suspects.count(worker.id)
        load += worker.inflight
        turns += worker.last_turn
    return failures, load, turns
