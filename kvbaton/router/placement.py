"""Which workers serve a request: pure functions of a snapshot of the fleet."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from kvbaton.protocol.descriptor import Compatibility, Descriptor, Role
from kvbaton.protocol.prefixes import UNKNOWN, Prompt
from kvbaton.router.load import Load

Rank = tuple[str, int]  # a worker's id, and one of its data-parallel ranks


class Worker(msgspec.Struct, frozen=True):
    """One data-parallel rank of a worker, at one moment and for one request. Each rank has its own cache."""

    id: str
    url: str
    descriptor: Descriptor
    inflight: int = 0  # this, `last_turn`, `backlog`, `free` and `cold` are those of its `Load`
    last_turn: int = 0
    rank: int = 0
    doubted: bool = False  # it may have just died, and having no load would then draw every request
    backlog: int = 0
    free: int | None = None
    cold: bool = False
    prompt: Prompt = UNKNOWN
    held: int = 0  # the prompt's first tokens that its cache has, or will have from requests on their way

    @property
    def model(self) -> str:
        return self.descriptor.compatibility.model

    @property
    def uncached(self) -> int:
        return self.prompt.tokens - self.held


def seen(
    name: str, url: str, about: Descriptor, rank: int, load: Load, prompt: Prompt, held: int, doubted: bool
) -> Worker:
    return Worker(
        *(name, url, about, load.inflight, load.last_turn, rank, doubted),
        *(load.backlog, load.free, load.cold, prompt, held),
    )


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
