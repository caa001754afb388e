"""The cheapest fleet for a workload: the shared model proposes, and replays in the simulator decide."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from kvbaton.capacity.layout import KEEPING_UP, Alone, Layout
from kvbaton.capacity.search import MOST_REPLICAS, Counts, Search, Verdict
from kvbaton.capacity.simulator import Outcome, Served, simulate
from kvbaton.capacity.sizing import Targets
from kvbaton.capacity.trace import Trace

# With no shared prefixes a trace's blocks mean nothing, and large ones would waste the cache.
_BLOCK_TOKENS = 128

# Entered for each replay, with its counts and its number of requests. What it yields is called as each ends.
Watch = Callable[[Counts, int], AbstractContextManager[Callable[[], None]]]


class Fleet(NamedTuple):
    """Counts that meet the targets, and how they did in a replay."""

    prefill: int  # 0 if it does not split
    decode: int
    devices: int
    share: float  # of all requests, which met both limits
    # Seconds that the targets' share of the requests stayed within.
    first_token: float
    token_gap: float
    longest_gap: float
    batch: float  # of a decode rank, on average


class Planner:
    """For one layout. `rate` is given for a load that lasts, of which the trace is only a sample."""

    def __init__(
        self,
        trace: Trace,
        layout: Layout,
        targets: Targets,
        max_model_len: int,
        rate: float | None = None,
        watch: Watch = lambda *_: nullcontext(lambda: None),
    ) -> None:
        self._layout, self._targets, self._rate, self._watch = layout, targets, rate, watch
        block = trace.block_tokens if any(each.blocks for each in trace.arrivals) else _BLOCK_TOKENS
        caches = (replica.profile.cache_tokens // block * block for replica in layout.replicas)
        self.context = min(max_model_len, *caches)
        fitting = [each for each in trace.arrivals if each.prompt_tokens + each.answer_tokens <= self.context]
        self._trace, self._count = Trace(fitting, block), len(trace.arrivals)
        self.too_long = self._count - len(fitting)
        self._needed = math.ceil(self._count * targets.share - 1e-9)
        self._alone = layout.alone(self._trace)
        self._hopeless = {id(each.arrival) for each in self._alone if not self._meets(each)}
        self._fleets: dict[Counts, Fleet] = {}
        least = (1,) * len(layout.replicas)
        if rate and fitting:  # a sample ends before a queue that grows slowly would show
            least = layout.modelled(self._alone, len(fitting) / rate, KEEPING_UP)
        self._search = Search(self._replay, tuple(each.devices for each in layout.replicas), least)

    def cheapest(self) -> Fleet | str:
        """Or why there is none."""
        if reason := self.obstacle():
            return reason
        if counts := self._search.cheapest(self.modelled()):
            return self._fleets[counts]
        if all(max(counts) < MOST_REPLICAS for counts in self._search.tried) and self._search.tried:
            return "too many miss even with a rank for each request: the limits leave almost no time to spare"
        return f"it would take more than {MOST_REPLICAS} replicas of a role, the most in one deployment"

    def cheapest_within(self, devices: int) -> Fleet | str:
        """For a layout of one role, whose cost only matters if it can beat another's."""
        if reason := self.obstacle():
            return reason
        most = (min(devices // self._layout.decode.devices, MOST_REPLICAS),)
        for counts in (min(self.modelled(), most), most):
            if self._search.passes(counts):
                return self._fleets[self._search.trimmed(counts)]
        return f"it misses the limits at the same cost, {devices} devices"

    def modelled(self) -> Counts:
        if self._rate:
            return self._layout.modelled(self._alone, len(self._alone) / self._rate, self._targets)
        return self._layout.modelled_in_bursts(self._alone, self._targets)

    def obstacle(self) -> str | None:
        """What no count can overcome."""
        if len(self._alone) - len(self._hopeless) >= self._needed:
            return None
        targets, spare = self._targets, self._count - self._needed
        causes = []
        if self.too_long:
            causes.append(f"{self._part(self.too_long)} are longer than the {self.context:,} tokens that fit")
        if late := [each for each in self._alone if each.first_token > targets.first_token]:
            worst = sorted(late, key=lambda each: -each.first_token)[spare if spare < len(late) else -1]
            causes.append(
                f"{self._part(len(late))} get their first token late even on idle engines (a prompt of "
                f"{worst.arrival.prompt_tokens:,} tokens takes {shown(worst.first_token)}, of which "
                f"computing is {shown(worst.computing)})"
            )
        if slow := [each.token_gap for each in self._alone if each.token_gap > targets.token_gap]:
            step = sorted(slow, reverse=True)[spare if spare < len(slow) else -1]
            causes.append(
                f"for {self._part(len(slow))} a step is longer than the token gap even with no other answer "
                f"in it ({shown(step)})"
            )
        return ", and ".join(causes)

    def _part(self, count: int) -> str:
        return "all requests" if count == self._count else f"{count:,} of {self._count:,} requests"

    def _meets(self, request: Served | Alone) -> bool:
        return (
            request.first_token <= self._targets.first_token and request.token_gap <= self._targets.token_gap
        )

    def _replay(self, counts: Counts) -> Verdict:
        """It stops at the miss that is one too many."""
        replicas, limit = self._layout.replicas, self._targets.first_token
        spare, blame = len(self._alone) - len(self._hopeless) - self._needed, [0] * len(counts)

        def is_lost(served: Served) -> bool:
            step()
            if not self._meets(served) and id(served.arrival) not in self._hopeless:
                by_decode = served.held_up >= min(served.first_token - limit, limit / 2)
                blame[-1 if by_decode else 0] += 1
            return sum(blame) > spare

        ranks = [[each.profile] * (count * each.ranks) for each, count in zip(replicas, counts, strict=True)]
        with self._watch(counts, len(self._alone)) as step:
            outcome = simulate(
                self._trace, ranks[0] if self._layout.prefill else [], ranks[-1], until=is_lost
            )
        if sum(blame) <= spare:
            self._fleets[counts] = self._fleet(counts, outcome)
            return Verdict(True, tuple(blame), counts)
        computing = _most_at_once((each.arrival.at, each.first_token) for each in outcome.served)
        answering = _most_at_once((each.arrival.at, each.last_token) for each in outcome.served)
        at_once = zip((computing, answering)[-len(counts) :], replicas, strict=True)
        return Verdict(False, tuple(blame), tuple(math.ceil(most / each.ranks) for most, each in at_once))

    def _fleet(self, counts: Counts, outcome: Outcome) -> Fleet:
        served = outcome.served

        def within(values: Iterable[float]) -> float:
            return sorted(values)[self._needed - 1]

        stepping = sum(busy for name, busy in outcome.busy.items() if name.startswith("decode"))
        return Fleet(
            prefill=counts[0] if self._layout.prefill else 0,
            decode=counts[-1],
            devices=self._search.cost(counts),
            share=sum(map(self._meets, served)) / self._count,
            first_token=within(each.first_token for each in served),
            token_gap=within(each.token_gap for each in served),
            longest_gap=within(each.longest_gap for each in served),
            batch=sum(each.last_token - each.first_token for each in served) / stepping,
        )


def better(fleets: Sequence[Fleet]) -> Fleet:
    """At equal cost the one that misses fewer, and then the simpler."""
    return min(fleets, key=lambda fleet: (fleet.devices, -fleet.share, fleet.prefill))


def shown(seconds: float) -> str:
    """As a limit is written."""
    if seconds < 0.9995:
        return f"{round(seconds * 1e3, 3):.3g}ms"
    return f"{seconds:.3g}s" if seconds < 100 else f"{seconds:.0f}s"


def _most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    """Each is a start and a length, which is NaN if it has not ended."""
    changes = []
    for start, length in spans:
        changes += [(start, 1), (math.inf if math.isnan(length) else start + length, -1)]
    return max(itertools.accumulate(change for _, change in sorted(changes)))
