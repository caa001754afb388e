"""Which workers serve a request: pure functions of a snapshot of the fleet."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from kvbaton.protocol.descriptor import Compatibility, Descriptor, Role

# Of one data-parallel rank: its requests in flight, and the fleet's count of placements at its last.
Load = tuple[int, int]


class Worker(msgspec.Struct, frozen=True):
    """A worker at one moment, seen as the data-parallel rank that would take its next request.

    The load is that rank's alone, so an engine's share of the requests goes with its number of ranks.
    """

    id: str
    url: str
    descriptor: Descriptor
    inflight: int = 0
    last_turn: int = 0  # the fleet's count of placements when it was last chosen
    rank: int = 0
    doubted: bool = False  # it may have just died, and having no load would then draw every request

    @property
    def model(self) -> str:
        return self.descriptor.compatibility.model


class Pair(msgspec.Struct, frozen=True):
    prefill: Worker
    decode: Worker


def place_rank(loads: Sequence[Load]) -> int:
    """The least loaded of an engine's ranks. Among equals, the one that has waited longest."""
    return loads.index(min(loads))


def place_pair(workers: Iterable[Worker], suspects: Sequence[str] = ()) -> Pair | None:
    """The least loaded compatible pair. `suspects` has a worker's id once for each attempt that it failed."""
    best: dict[Role, dict[Compatibility, Worker]] = {"prefill": {}, "decode": {}}
    for worker in sorted(workers, key=lambda worker: _cost(suspects, worker)):
        best[worker.descriptor.role].setdefault(worker.descriptor.compatibility, worker)
    pairs = [Pair(p, d) for key, p in best["prefill"].items() if (d := best["decode"].get(key))]
    return min(pairs, key=lambda pair: _cost(suspects, pair.prefill, pair.decode), default=None)


def place_linked(
    workers: Sequence[Worker], suspects: Sequence[str], cut: Callable[[Pair], bool]
) -> Pair | None:
    """The same among the pairs that are not `cut`. It weighs every pair, so it is for when some are."""
    prefills, decodes = ([w for w in workers if w.descriptor.role == role] for role in ("prefill", "decode"))
    pairs = (
        Pair(p, d)
        for p in prefills
        for d in decodes
        if p.descriptor.compatibility == d.descriptor.compatibility
    )
    linked = (pair for pair in pairs if not cut(pair))
    return min(linked, key=lambda pair: _cost(suspects, pair.prefill, pair.decode), default=None)


def place_decode(workers: Iterable[Worker], prefill: Worker) -> Worker | None:
    """The least loaded decode worker that can collect what this prefill worker holds."""
    decodes = (worker for worker in workers if worker.descriptor.role == "decode")
    pair = place_pair([prefill, *decodes])
    return pair.decode if pair else None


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
        failures += suspects.count(worker.id) + worker.doubted
        load += worker.inflight
        turns += worker.last_turn
    return failures, load, turns
