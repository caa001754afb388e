"""Which workers serve a request: pure functions of a snapshot of the fleet.

A choice has two steps. The ranks in the best standing are kept: no failure, room for the request, and warmed
up. Then the one of them with the lowest score wins. Scores are in prompt tokens, so none needs a speed.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

import msgspec

from kvbaton.protocol.descriptor import HEADROOM_TOKENS, Compatibility, Descriptor
from kvbaton.protocol.prefixes import UNKNOWN, Prompt
from kvbaton.router.policy.load import Load

Rank = tuple[str, int]  # a worker's id, and one of its data-parallel ranks

# A token that is computed again delays its own request, and also those that queue behind it and those whose
# prefixes it evicts. So a request waits behind this many tokens to save one. See benchmarks/policies.py.
RECOMPUTE_WEIGHT = 32
_FEW_IDLE, _LEAST_WEIGHT = 8, 8  # with more idle ranks than the first, it falls as far as the second
# Beyond this many tokens before its first, a wait weighs as much as computing again. That trims the tail.
LONG_WAIT = 100_000
# A rank's cache counts for nothing once it has this many requests more than twice the least loaded rank's.
LOAD_SLACK = 8
# The placements, for each rank, after which an idle one is given a request that would otherwise share a rank.
PATIENCE = 16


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
    """It runs for every rank at every placement, and arguments by name would double its time."""
    inflight, turn, cold = load.inflight, load.last_turn, load.cold
    return Worker(
        name, url, about, inflight, turn, rank, doubted, load.backlog, load.free, cold, prompt, held
    )


class Pair(msgspec.Struct, frozen=True):
    prefill: Worker
    decode: Worker


# What a pair's link adds to the first token, in the prompt tokens that prefill would compute in that time.
Link = Callable[[Worker, Worker], float]
# Of a rank, and the tokens that it is taken to lack.
_Score = Callable[[Worker, int], float]

# A rank's standing is the sum of its faults, each of which outweighs all the lesser ones of a pair.
_COLD, _FULL, _FAILED = 1, 3, 9
_LOAD = attrgetter("inflight", "last_turn")


def place_pair(
    workers: Iterable[Worker], suspects: Sequence[str] = (), link: Link | None = None
) -> Pair | None:
    """The best compatible pair. `suspects` has a worker's id once for each attempt that it failed.

    Caches are weighed within a revision. Between revisions only load is, so that each takes its share.
    """
    groups: dict[Compatibility, tuple[list[Worker], list[Worker]]] = {}
    for worker in workers:
        about = worker.descriptor
        if (group := groups.get(about.compatibility)) is None:
            group = groups[about.compatibility] = ([], [])
        group[about.role == "decode"].append(worker)
    pairs = [_pair(*group, suspects, link) for group in groups.values() if all(group)]
    if len(pairs) == 1:
        return pairs[0]
    return min(pairs, key=lambda pair: _burden(pair, suspects), default=None)


def place_linked(
    workers: Sequence[Worker], suspects: Sequence[str], cut: Callable[[Pair], bool]
) -> Pair | None:
    """The same among the pairs that are not `cut`. It asks about every pair, so it is for when some are."""
    prefills, decodes = ([w for w in workers if w.descriptor.role == role] for role in ("prefill", "decode"))
    pairs = []
    for prefill in prefills:
        reached = (decode for decode in decodes if not cut(Pair(prefill, decode)))
        if pair := place_pair([prefill, *reached], suspects):
            pairs.append(pair)
    if not pairs:
        return None
    best = min(_burden(pair, suspects)[0] for pair in pairs)
    pairs = [pair for pair in pairs if _burden(pair, suspects)[0] == best]
    prefills = [pair.prefill for pair in pairs]
    chosen = _choose(prefills, _prefill_score(prefills))
    return next(pair for pair in pairs if pair.prefill is chosen)


def place_decode(workers: Iterable[Worker], prefill: Worker) -> Worker | None:
    """The best decode worker that can collect what this prefill worker holds."""
    decodes = (worker for worker in workers if worker.descriptor.role == "decode")
    pair = place_pair([prefill, *decodes])
    return pair.decode if pair else None


def place_whole(workers: Iterable[Worker], suspects: Sequence[str] = ()) -> Worker | None:
    """A worker that can run a request alone. Decode comes first: a long answer would stall a prefill."""
    able = [worker for worker in workers if worker.descriptor.runs_whole]
    if len(able) < 2:
        return able[0] if able else None
    orders = [(suspects.count(w.id) + w.doubted, w.descriptor.role != "decode") for w in able]
    first = min(orders)
    able = [worker for worker, order in zip(able, orders, strict=True) if order == first]
    score = _prefill_score(able)  # and a prompt stalls every answer beside it
    return _choose(_soundest(able, suspects), lambda rank, lacks: score(rank, lacks) * (rank.inflight + 1))


def _pair(prefills: list[Worker], decodes: list[Worker], suspects: Sequence[str], link: Link | None) -> Pair:
    """With a `link`: the best decode for the best prefill, and then the best prefill for that decode."""
    if len(prefills) == 1 == len(decodes):
        return Pair(prefills[0], decodes[0])
    prefills, decodes = _soundest(prefills, suspects), _soundest(decodes, suspects)
    score = _prefill_score(prefills)
    first = _choose(prefills, score)
    if link is None:
        return Pair(first, _choose(decodes, _decode_score))
    decode = _choose(decodes, lambda rank, lacks: (lacks + link(first, rank)) * (rank.inflight + 1))
    prefill = _choose(prefills, lambda rank, lacks: score(rank, lacks) + link(rank, decode))
    return Pair(prefill, decode)


def _prefill_score(ranks: list[Worker]) -> _Score:
    """The more of them are idle, the less likely is a later request to queue behind this one."""
    weight = RECOMPUTE_WEIGHT
    if len(ranks) > _FEW_IDLE and (idle := sum(not rank.inflight for rank in ranks)) > _FEW_IDLE:
        weight = max(weight * _FEW_IDLE // idle, _LEAST_WEIGHT)

    def score(rank: Worker, lacks: int) -> int:
        beyond = rank.backlog + lacks - LONG_WAIT
        return rank.backlog + weight * (lacks + beyond if beyond > 0 else lacks)

    return score


def _decode_score(rank: Worker, lacks: int) -> int:
    """What it holds need not travel, and each request that it has slows every token of the answer."""
    return lacks * (rank.inflight + 1)


def _choose(ranks: list[Worker], score: _Score) -> Worker:
    """The lowest score, then the least load. Among equals, whoever has waited longest goes next."""
    if len(ranks) == 1:
        return ranks[0]
    idlest = min(ranks, key=_LOAD)
    if not (tokens := idlest.prompt.tokens):
        return idlest
    bound = 2 * idlest.inflight + LOAD_SLACK
    best, least = idlest, score(idlest, tokens - idlest.held)
    for rank in ranks:
        scored = score(rank, tokens - rank.held if rank.inflight < bound else tokens)
        if scored < least or (scored == least and _LOAD(rank) < _LOAD(best)):
            best, least = rank, scored
    # When nearly all prompts share a prefix, a rank without it never scores best, and so would never get it.
    if best.inflight and not idlest.inflight and best.last_turn - idlest.last_turn > PATIENCE * len(ranks):
        return idlest
    return best


def _soundest(ranks: list[Worker], suspects: Sequence[str]) -> list[Worker]:
    """Those in the best standing. If these are all full, the ones that are nearest to having room."""
    if len(ranks) == 1:
        return ranks
    standings = [_standing(rank, suspects) for rank in ranks]
    best = min(standings)
    ranks = [rank for rank, standing in zip(ranks, standings, strict=True) if standing == best]
    if best % _FAILED < _FULL:
        return ranks
    nearest = min(map(_shortfall, ranks))
    return [rank for rank in ranks if _shortfall(rank) == nearest]


def _standing(rank: Worker, suspects: Sequence[str]) -> int:
    """Lower is better. Prefill is never full: its requests take room only when their turn comes."""
    faults = _FAILED * (suspects.count(rank.id) + rank.doubted) + _COLD * rank.cold
    about, free = rank.descriptor, rank.free
    if about.role == "decode" and (
        rank.inflight >= about.seats or (free is not None and free < rank.uncached + HEADROOM_TOKENS)
    ):
        return faults + _FULL
    return faults


def _shortfall(rank: Worker) -> tuple[int, int]:
    """The seats, and the tokens of cache, that must come free before the request can start."""
    tokens = 0 if rank.free is None else rank.uncached + HEADROOM_TOKENS - rank.free
    return max(0, rank.inflight + 1 - rank.descriptor.seats), max(0, tokens)


def _burden(pair: Pair, suspects: Sequence[str]) -> tuple[int, int, int]:
    prefill, decode = pair.prefill, pair.decode
    standing = _standing(prefill, suspects) + _standing(decode, suspects)
    return standing, prefill.inflight + decode.inflight, prefill.last_turn + decode.last_turn
