"""One way to serve requests, split or whole, and what is known of it without a replay."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import NamedTuple

from kvbaton.capacity import sizing
from kvbaton.capacity.costs import first_token, seconds, token_gap
from kvbaton.capacity.engine import Profile
from kvbaton.capacity.search import Counts
from kvbaton.capacity.sizing import DecodeDemand, DecodeSpeed, PrefillDemand, PrefillSpeed, Targets
from kvbaton.capacity.trace import Arrival, Trace

_WINDOW_SECONDS = 20
# Any wait will do, so the model gives the counts that only keep up.
KEEPING_UP = Targets(math.inf, math.inf, 0)


class Replica(NamedTuple):
    profile: Profile  # of each of its data-parallel ranks
    ranks: int
    devices: int


class Alone(NamedTuple):
    """A request on an idle fleet that has every earlier prompt in its caches. It can never do better."""

    arrival: Arrival
    computed: int  # prompt tokens
    computing: float  # seconds
    first_token: float
    token_gap: float


class Layout(NamedTuple):
    prefill: Replica | None
    decode: Replica

    @property
    def replicas(self) -> tuple[Replica, ...]:
        return (self.prefill, self.decode) if self.prefill else (self.decode,)

    def alone(self, trace: Trace) -> list[Alone]:
        source, decodes = self.replicas[0].profile, self.decode.profile.costs
        costs, size, found = source.costs, trace.block_tokens, []
        seen: set[int] = set()
        for arrival in trace.arrivals:
            tokens, answer = arrival.prompt_tokens, arrival.answer_tokens
            cached = size * min(len(seen.intersection(arrival.blocks)), (tokens - 1) // size)
            seen.update(arrival.blocks)
            first = seconds(costs, first_token(tokens, source.chunk, cached))
            computing = first - costs.request
            if self.prefill:
                first += costs.handover + max(
                    0, costs.step + costs.travel * (tokens - 1 - cached) - computing
                )
                first += seconds(decodes, first_token(tokens, 1, tokens - 1)) - decodes.request
            gap = seconds(decodes, token_gap(1, tokens + answer / 2)) if answer > 1 else 0
            found.append(Alone(arrival, tokens - cached, computing, first, gap))
        return found

    def modelled(self, requests: Sequence[Alone], span: float, targets: Targets) -> Counts:
        """The shared model's counts, for these requests in `span` seconds."""
        source, decode = self.replicas[0].profile, self.decode.profile
        costs, tokens = source.costs, sum(each.computed for each in requests)
        # Prompts that queue share their steps.
        computing = sum(
            each.computing - costs.step * math.ceil(each.computed / source.chunk) for each in requests
        )
        computing += costs.step * tokens / source.chunk
        answers = [max(1, each.arrival.answer_tokens) for each in requests]
        contexts = [each.arrival.prompt_tokens + each.arrival.answer_tokens / 2 for each in requests]
        context = fmean(contexts, answers)
        sequence = decode.costs.sequence + decode.costs.context * context
        if not self.prefill:
            sequence += computing / sum(answers)
        speed = DecodeSpeed(decode.costs.step, sequence, decode.seats, decode.cache_tokens, self.decode.ranks)
        decodes = sizing.decode(DecodeDemand(sum(answers) / span, context), speed, targets).replicas
        if not self.prefill:
            return (decodes,)
        lengths = [float(each.computed) for each in requests]
        demand = PrefillDemand(
            len(requests) / span, tokens / span, (1 + pvariance(lengths) / fmean(lengths) ** 2) / 2
        )
        tail = fmean(each.first_token - each.computing for each in requests)
        pace = PrefillSpeed(max(computing / tokens, costs.travel), self.prefill.ranks, tail)
        return sizing.prefill(demand, pace, targets).replicas, decodes

    def modelled_in_bursts(self, requests: Sequence[Alone], targets: Targets) -> Counts:
        """The counts that suit all but the busiest stretches of time. It is where a search starts."""
        span = max(_WINDOW_SECONDS, 10 * targets.first_token)
        windows = defaultdict[int, list[Alone]](list)
        for each in requests:
            windows[int(each.arrival.at / span)].append(each)
        needs = [
            counts
            for window in windows.values()
            for counts in [self.modelled(window, span, targets)] * len(window)
        ]
        # Only some of an overfull stretch's requests miss, so more may be left out than may miss.
        return tuple(
            sorted(role)[int((len(needs) - 1) * targets.share**4)] for role in zip(*needs, strict=True)
        )
