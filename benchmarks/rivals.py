"""Other routers' policies, for the simulator. Each knows all that ours does: caches, and both loads."""

import itertools
from collections.abc import Callable, Iterator
from operator import attrgetter

from kvbaton.capacity.simulator import Policy
from kvbaton.router.policy.placement import Pair, Worker

Choice = Callable[[list[Worker]], Worker]
_REQUESTS = attrgetter("inflight", "last_turn")
_TOKENS = attrgetter("backlog", "inflight", "last_turn")


def _by_role(prefill: Choice, decode: Choice) -> Policy:
    def policy(workers: list[Worker]) -> Pair:
        prefills = [worker for worker in workers if worker.descriptor.role == "prefill"]
        return Pair(prefill(prefills), decode(workers[len(prefills) :]))

    return policy


def _least(key: Callable[[Worker], object]) -> Choice:
    return lambda ranks: min(ranks, key=key)


ROUND_ROBIN = _by_role(*[_least(attrgetter("last_turn"))] * 2)
LEAST_LOAD = {
    "requests": _by_role(_least(_REQUESTS), _least(_REQUESTS)),
    "tokens": _by_role(_least(_TOKENS), _least(_REQUESTS)),
}


def _sticky(share: float, load: Callable[[Worker], tuple[int, ...]], excess: float) -> Choice:
    """The longest prefix, if over `share` of the prompt and with a load within `excess` of the least."""

    def choice(ranks: list[Worker]) -> Worker:
        idlest, most = min(ranks, key=load), max(rank.held for rank in ranks)
        warm = min((rank for rank in ranks if rank.held == most), key=load)
        stays = most > share * warm.prompt.tokens and load(warm)[0] - load(idlest)[0] <= excess
        return warm if stays else idlest

    return choice


def threshold(share: float, unit: str, excess: int) -> Policy:
    """With load in requests it is the rule of SGLang's and vLLM's routers, and in tokens that of llm-d."""
    load = {"requests": _REQUESTS, "tokens": _TOKENS}[unit]
    return _by_role(_sticky(share, load, excess), _sticky(share, _REQUESTS, 8))


def thresholds() -> Iterator[tuple[float, str, int]]:
    limits = [("requests", 4), ("requests", 32), *(("tokens", 16_000 << n) for n in range(4))]
    return ((share, *limit) for share, limit in itertools.product((0, 0.1, 0.3, 0.5), limits))
