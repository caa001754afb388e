"""Placement against other policies, in the simulator. The figures do not depend on this machine.

    python -m benchmarks.policies [TRACE] [--workers 8] [--busy 0.8] [--cache 1000000] [--copies 1]

hits: prompt tokens that prefill found in its cache, of all prompt tokens.
pooled: the same for one cache as large as all prefill ranks' together, which serves each request on arrival.
load: the busiest rank's seconds in steps over its role's mean, and the same for its count of requests.
busy: prefill's seconds in steps under round robin, over the time from the first arrival to the last.
threshold: the best of 24 settings on this very trace, by each measure. `rivals.py` has the rule.
"""

import argparse
import math
import random
import statistics
from collections import Counter
from pathlib import Path

from benchmarks import rivals
from kvbaton.capacity.cache import Cache
from kvbaton.capacity.costs import Costs
from kvbaton.capacity.engine import Profile
from kvbaton.capacity.simulator import Outcome, Policy, routers_policy, simulate
from kvbaton.capacity.trace import Arrival, Trace, read
from kvbaton.errors import KvbatonError

# In the proportions of a dense model of 70B, taking a prompt token as 1. Attending to 53,000 tokens takes as
# many operations as the token's own weights. A step reads all weights, which takes as long as 150 tokens, and
# 430,000 tokens of KV are as many bytes. The link is four times as fast as prefill.
SHAPE = Costs(step=150, token=1, pair=1 / 53_000, sequence=1, context=150 / 430_000, handover=50, travel=0.25)


def conversations(count: int = 3000, seconds: float = 3600) -> Trace:
    """Chats that share a system prompt, and come back with more after a pause."""
    source, arrivals, blocks = random.Random(0), [], iter(range(1, 1 << 62))
    for _ in range(count):
        at, prefix, more = source.uniform(0, seconds), (0,), source.lognormvariate(2.2, 1)
        while at < seconds and len(prefix) + more < 240:
            prefix += tuple(next(blocks) for _ in range(int(more)))
            arrivals.append(
                Arrival(at, len(prefix) * 512 + source.randrange(512), source.randint(1, 700), prefix)
            )
            at += source.expovariate(1 / 120) if source.random() < 0.6 else math.inf
            more = source.lognormvariate(0.5, 1)
    return Trace(sorted(arrivals, key=lambda arrival: arrival.at))


def multiplied(trace: Trace, copies: int) -> Trace:
    """As if from so many times the users: each copy has its own blocks, and begins at another point."""
    span = trace.arrivals[-1].at + 1e-3
    arrivals = [
        Arrival(
            (each.at + span * copy / copies) % span,
            *(each.prompt_tokens, each.answer_tokens, [block * copies + copy for block in each.blocks]),
        )
        for copy in range(copies)
        for each in trace.arrivals
    ]
    return Trace(sorted(arrivals, key=lambda arrival: arrival.at), trace.block_tokens)


def pooled_hit_rate(trace: Trace, tokens: int) -> float:
    size, cache, found = trace.block_tokens, Cache(tokens // trace.block_tokens), 0
    for each in trace.arrivals:
        hits, blocks = (
            min(cache.hits(each.blocks), (each.prompt_tokens - 1) // size),
            -(-each.prompt_tokens // size),
        )
        cache.take(each.blocks[:hits], blocks - hits)
        cache.name(each.blocks[hits:])
        cache.release(each.blocks, unfilled=blocks - len(each.blocks))
        found += hits * size
    return found / sum(each.prompt_tokens for each in trace.arrivals)


class Trial:
    """A trace and a fleet, whose speed is set so that prefill is `busy` under round robin."""

    def __init__(self, trace: Trace, workers: int, cache: int, busy: float, shape: Costs = SHAPE) -> None:
        self.trace, self.workers, self._cache = trace, workers, cache
        self.pooled = pooled_hit_rate(trace, workers * cache)
        span = trace.arrivals[-1].at
        self.scale = busy * workers * span / sum(each.prompt_tokens for each in trace.arrivals)
        for _ in range(8):
            self._costs = Costs(*(self.scale * price for price in shape))
            self.round_robin = self.run(rivals.ROUND_ROBIN)
            self.busy = sum(_of_role(self.round_robin.busy, "prefill")) / workers / span
            if abs(self.busy - busy) < 0.002:
                break
            self.scale *= busy / self.busy

    def run(self, policy: Policy) -> Outcome:
        fleet = [Profile(self._costs, self._cache)] * self.workers
        return simulate(self.trace, fleet, fleet, policy)

    def row(self, name: str, outcome: Outcome) -> str:
        requests = Counter(name for served in outcome.served for name in (served.prefill, served.decode))
        loads = [
            max(each) / (sum(each) / self.workers)
            for role in ("prefill", "decode")
            for each in (_of_role(outcome.busy, role), _of_role(requests, role))
        ]
        return (
            f"{name:52} {outcome.hit_rate:6.1%} {outcome.hit_rate / (self.pooled or math.nan):7.3f}  "
            + " ".join(f"{load:5.2f}" for load in loads)
            + f" {mean(outcome):7.3f} {mean(outcome) / mean(self.round_robin):6.3f}"
            + f" {p99(outcome):7.2f} {p99(outcome) / p99(self.round_robin):6.3f}"
        )


def _of_role(figures: dict[str, float], role: str) -> list[float]:
    return [figure for name, figure in figures.items() if name.startswith(role)]


def mean(outcome: Outcome) -> float:
    return statistics.fmean(served.first_token for served in outcome.served)


def p99(outcome: Outcome) -> float:
    return statistics.quantiles((served.first_token for served in outcome.served), n=100)[98]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", nargs="?", type=Path, help="Mooncake's or Azure's; else chats are generated")
    parser.add_argument("--workers", type=int, default=8, help="of each role")
    parser.add_argument("--busy", type=float, default=0.8)
    parser.add_argument("--cache", type=int, default=1_000_000, help="tokens on each worker")
    parser.add_argument("--copies", type=int, default=1, help="of the trace, at once")
    parser.add_argument("--seconds", type=float, default=math.inf, help="of the trace")
    parser.add_argument("--linear", action="store_true", help="a prompt token costs the same at any position")
    parser.add_argument(
        "--threshold", nargs=3, metavar=("SHARE", "UNIT", "EXCESS"), help="in place of tuning it"
    )
    args = parser.parse_args()
    try:
        trace = multiplied(read(args.trace) if args.trace else conversations(), args.copies)
        trace = Trace([each for each in trace.arrivals if each.at <= args.seconds], trace.block_tokens)
        trial = Trial(
            trace, args.workers, args.cache, args.busy, SHAPE._replace(pair=0) if args.linear else SHAPE
        )
    except KvbatonError as error:
        raise SystemExit(str(error)) from None
    print(
        f"{len(trace.arrivals)} requests on {args.workers}+{args.workers} workers; prefill is "
        f"{trial.busy:.1%} busy, at {1 / trial.scale:.0f} tokens a second before attention; "
        f"pooled hits {trial.pooled:.1%}"
    )
    print(" " * 55 + "hits /pooled       P load      D load  mean s    /RR   p99 s    /RR")
    print(trial.row("kvbaton", trial.run(routers_policy)))
    print(trial.row("round robin", trial.round_robin))
    for unit, policy in rivals.LEAST_LOAD.items():
        print(trial.row(f"least load in {unit}", trial.run(policy)), flush=True)
    given = args.threshold and [(float(args.threshold[0]), args.threshold[1], int(args.threshold[2]))]
    tried = {setting: trial.run(rivals.threshold(*setting)) for setting in given or rivals.thresholds()}
    keeping = [setting for setting, outcome in tried.items() if outcome.hit_rate >= 0.95 * trial.pooled]
    for title, settings in (("threshold", tried), ("  with 0.95 of pooled", keeping)):
        for measure in (mean, p99) if settings else ():
            share, unit, excess = best = min(settings, key=lambda setting: measure(tried[setting]))
            print(trial.row(f"{title}, best {measure.__name__}: {share}, {excess} {unit}", tried[best]))


if __name__ == "__main__":
    main()
