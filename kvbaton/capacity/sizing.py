"""How many replicas of each role a demand takes: the one model behind `kvbaton plan` and the autoscaler.

Every input is a mean that a running fleet reports, or that a trace and `costs` give. Prefill is a queue in
front of its ranks. Decode is a batch that grows until its step, its seats or its cache set a limit.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean
from typing import Literal, NamedTuple

MOST_REPLICAS = 10_000
# The rest is for answers to grow into, and for KV that is on its way.
CACHE_FILL = 0.9

Limit = Literal["first token", "token gap", "cache", "seats"]


class Targets(NamedTuple):
    first_token: float  # seconds
    token_gap: float  # seconds: the mean over one answer
    share: float = 0.95  # of the requests, which meet both


class Need(NamedTuple):
    replicas: int  # from 1 to MOST_REPLICAS
    limit: Limit  # what one fewer would break
    reachable: bool = True  # if not, an idle rank misses the target too, and `replicas` only keeps up


class PrefillDemand(NamedTuple):
    prompts: float  # a second
    tokens: float  # to compute a second. To clear a backlog, add it over the seconds allowed for that
    # Half the sum of the squared coefficients of variation of the times between prompts and of their lengths.
    variation: float = 1


class PrefillSpeed(NamedTuple):
    token: float  # a rank's seconds in steps, over the prompt tokens that it computed in them
    ranks: int = 1  # data-parallel, of one replica
    handover: float = 0  # seconds from a prompt's end to its first token


class DecodeDemand(NamedTuple):
    tokens: float  # of answers, a second
    context: float  # the tokens of cache that a running answer holds


class DecodeSpeed(NamedTuple):
    step: float  # seconds of a step, whatever its batch
    sequence: float  # and for each answer in it
    seats: int  # of one rank, as is the next
    cache_tokens: int  # 0 if that is not known
    ranks: int = 1


def prefill(demand: PrefillDemand, speed: PrefillSpeed, targets: Targets) -> Need:
    """The fewest at which few enough prompts wait too long, by Erlang's C with Allen and Cunneen's term."""
    busy = demand.tokens * speed.token  # ranks
    if busy <= 0 or demand.prompts <= 0:
        return Need(_fewest(lambda replicas: replicas * speed.ranks > busy), "first token")
    own = busy / demand.prompts
    left = targets.first_token - own - speed.handover
    # Near a target that no count meets, each further replica buys almost nothing.
    patience = max(left / own, 0.25) / max(demand.variation, 1e-3)

    def enough(replicas: int) -> bool:
        spare = (ranks := replicas * speed.ranks) - busy
        return spare > 0 and _waits(ranks, busy) * math.exp(-spare * patience) <= _misses(targets)

    return Need(_fewest(enough), "first token", left > 0)


def decode(demand: DecodeDemand, speed: DecodeSpeed, targets: Targets) -> Need:
    """The fewest at which a rank's batch, as it comes and goes by chance, stays under its first limit."""
    alone = speed.step + speed.sequence
    reachable = alone < targets.token_gap
    batches: dict[Limit, float] = {"seats": speed.seats}
    if speed.sequence > 0:
        # Near a target that no count meets, each further replica buys almost nothing.
        gap = max(targets.token_gap, 1.15 * alone)
        batches["token gap"] = (gap - speed.step) / speed.sequence
    if speed.cache_tokens and demand.context > 0:
        batches["cache"] = CACHE_FILL * speed.cache_tokens / demand.context
    limit = min(batches, key=batches.__getitem__)
    deviations = NormalDist().inv_cdf(1 - _misses(targets))

    def enough(replicas: int) -> bool:
        rate = demand.tokens / (ranks := replicas * speed.ranks)
        if (spare := 1 - rate * speed.sequence) <= 0:
            return False
        batch = rate * speed.step / spare  # Little's law, with a step that grows with the batch
        # The router evens the ranks out, so it is the fleet's count that varies.
        return batch + deviations * math.sqrt(batch / spare / ranks) <= max(batches[limit], 1)

    return Need(_fewest(enough), limit, reachable)


def step_line(seen: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """`step` and `sequence` from (mean batch, mean seconds of a step), all above 0, with the latest last.

    The line goes through the latest. Batches that hardly differ show no slope, and then half of a step is
    taken to grow with its batch.
    """
    batch, took = seen[-1]
    batches, steps = (fmean(column) for column in zip(*seen, strict=True))
    doubt = (0.05 * batches) ** 2
    together = fmean((x - batches) * (y - steps) for x, y in seen) + doubt * took / batch / 2
    slope = together / (fmean((x - batches) ** 2 for x, _ in seen) + doubt)
    slope = min(max(slope, 0), 0.9 * took / batch)
    return took - slope * batch, slope


def _misses(targets: Targets) -> float:
    """Each role may cause half of them."""
    return max((1 - targets.share) / 2, 1e-6)


def _waits(ranks: int, busy: float) -> float:
    """Erlang's C: the chance that every rank is busy. Terms far below the mean add nothing to its sum."""
    inverse = term = 1.0
    for taken in range(ranks, 0, -1):
        term *= taken / busy
        inverse += term
        if inverse > 1e15:
            return 0
        if term < 1e-15 * inverse:
            break
    return ranks / (inverse * (ranks - busy) + busy)


def _fewest(enough: Callable[[int], bool]) -> int:
    return 1 + bisect_left(range(1, MOST_REPLICAS), True, key=enough)
