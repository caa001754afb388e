"""The autoscaler against fixed fleets, in the simulator. The figures do not depend on this machine.

    python -m benchmarks.autoscaling [TRACE...] [--copies 4] [--startup 120 ...] [--window 600] [--steps]

The traces are played one after the other. With none, a wave of chats is followed by bursts of long prompts.

in target: of all requests, shed ones included, those that met both targets; then the same for each trace.
fixed for the peak: the fewest replicas that put 95% of each trace's requests in target.
fixed overall: the fewest that put 95% of all requests in target, though the hardest trace then falls short.
autoscaled: it starts from the sizing model's counts for the first trace, and knows nothing of what comes.
hours: replica-hours, with those that start or drain. Every replica has the same number of devices.
turns: steps that went the other way than their role's last.
"""

import argparse
import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.elastic import Run, replay
from benchmarks.policies import SHAPE
from kvbaton.capacity.costs import Costs
from kvbaton.capacity.engine import Profile
from kvbaton.capacity.layout import Layout, Replica
from kvbaton.capacity.scaling import Bounds, Policy
from kvbaton.capacity.search import Counts, Search, Verdict
from kvbaton.capacity.simulator import Served, simulate
from kvbaton.capacity.sizing import Targets
from kvbaton.capacity.trace import Arrival, Trace, read
from kvbaton.errors import KvbatonError

# A dense model of 70B on four devices of 80 GB: 10,000 prompt tokens a second, and what its weights leave.
PROFILE = Profile(Costs(*(1e-4 * price for price in SHAPE)), cache_tokens=450_000)
# The longest prompt of Azure's traces takes 1.6 s alone. A reader keeps up with 20 tokens a second at most.
TARGETS = Targets(first_token=2.0, token_gap=0.05)
STARTUP = 120.0  # what an engine takes with a small model, and the reading of 140 GB at 2 GB/s
COPIES = 4  # as recorded, one or two replicas serve Azure's traces, and rounding would decide the result
MOST = 64  # of a role: more than any trial needs
ROLES = ("prefill", "decode")


def generated(seconds: float = 1800) -> list[Trace]:
    source = random.Random(0)

    def trace(rate: Callable[[float], float], prompt: float, answer: float) -> Trace:
        arrivals, at = [], 0.0
        while (at := at + source.expovariate(rate(at))) < seconds:
            lengths = (min(1 + int(source.expovariate(1 / mean)), 4 * int(mean)) for mean in (prompt, answer))
            arrivals.append(Arrival(at, *lengths))
        return Trace(arrivals)

    return [
        trace(lambda at: 4 - 3 * math.cos(2 * math.pi * at / seconds), 1000, 250),
        trace(lambda at: 8 if at % 200 < 40 else 0.5, 2000, 30),
    ]


class Trial:
    """Each request comes `copies` times within a second, so that the load keeps its shape and its bursts."""

    def __init__(self, traces: Sequence[Trace], copies: int, targets: Targets = TARGETS) -> None:
        source, self.targets = random.Random(0), targets
        self._starts, self._parts = [0.0], list[Trace]()
        for part, trace in enumerate(traces):
            arrivals = [
                Arrival(
                    self._starts[-1] + each.at + (source.random() if copy else 0),
                    *(each.prompt_tokens, max(1, each.answer_tokens)),
                    [(block * copies + copy) * len(traces) + part for block in each.blocks],
                )
                for each in trace.arrivals
                for copy in range(copies)
            ]
            self._parts.append(Trace(sorted(arrivals, key=lambda arrival: arrival.at)))
            self._starts.append(self._starts[-1] + trace.arrivals[-1].at + 1)
        self.trace = Trace([each for part in self._parts for each in part.arrivals])
        layout = Layout(*[Replica(PROFILE, 1, 1)] * 2)
        self._modelled = [layout.modelled_in_bursts(layout.alone(part), targets) for part in self._parts]
        self._replayed: dict[tuple[int, Counts], list[Served]] = {}  # the misses of whole replays

    def scaled(self, startup: float, window: float | None = None, budget: int | None = None) -> Run:
        policy = Policy(dict.fromkeys(ROLES, Bounds(1, MOST)), self.targets, budget, window)
        return replay(self.trace, PROFILE, dict(zip(ROLES, self._modelled[0], strict=True)), policy, startup)

    def shares(self, run: Run) -> list[float]:
        """In target: of all the requests, and then of each trace's."""
        met = Counter(bisect_right(self._starts, s.arrival.at) - 1 for s in run.served if self._meets(s))
        return self._shares(met[part] for part in range(len(self._parts)))

    def fixed_shares(self, counts: Counts) -> list[float]:
        return self._shares(
            len(trace.arrivals) - len(self._misses(part, counts, math.inf))
            for part, trace in enumerate(self._parts)
        )

    def cheapest(self, *groups: Iterable[int]) -> Counts:
        """The smallest fixed fleet at which each group of traces, by number, has its share in target."""
        # The hardest comes first, since a replay ends at the miss that is one too many.
        hardness = [-sum(counts) for counts in self._modelled]
        ordered = [sorted(group, key=hardness.__getitem__) for group in groups]
        ordered.sort(key=lambda group: hardness[group[0]])

        def trial(counts: Counts) -> Verdict:
            for group in ordered:
                spare = (1 - self.targets.share) * sum(len(self._parts[part].arrivals) for part in group)
                misses: list[Served] = []
                for part in group:
                    misses += self._misses(part, counts, spare - len(misses))
                    if len(misses) > spare:
                        decodes = sum(s.held_up > 0 or s.token_gap > self.targets.token_gap for s in misses)
                        return Verdict(False, (len(misses) - decodes, decodes), (MOST, MOST))
            return Verdict(True, (0, 0), counts)

        if best := Search(trial, (1, 1), (1, 1)).cheapest(tuple(map(max, zip(*self._modelled, strict=True)))):
            return best
        raise KvbatonError(f"No fixed fleet of up to {MOST} in a role meets the targets: raise them.")

    def _misses(self, part: int, counts: Counts, spare: float) -> list[Served]:
        """Up to one more than `spare`. More replicas are taken never to do harm."""
        for (other, (prefills, decodes)), known in self._replayed.items():
            if other == part and not known and prefills <= counts[0] and decodes <= counts[1]:
                return known
        if (part, counts) in self._replayed:
            return self._replayed[part, counts]
        misses = []

        def is_lost(served: Served) -> bool:
            if not self._meets(served):
                misses.append(served)
            return len(misses) > spare

        simulate(self._parts[part], [PROFILE] * counts[0], [PROFILE] * counts[1], until=is_lost)
        if len(misses) <= spare:
            self._replayed[part, counts] = misses
        return misses

    def _meets(self, served: Served) -> bool:
        return served.first_token <= self.targets.first_token and served.token_gap <= self.targets.token_gap

    def _shares(self, met: Iterable[int]) -> list[float]:
        counts = list(met)
        each = (count / len(part.arrivals) for count, part in zip(counts, self._parts, strict=True))
        return [sum(counts) / len(self.trace.arrivals), *each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, metavar="TRACE", help="Mooncake's or Azure's")
    parser.add_argument("--copies", type=int, default=COPIES, help="of each request")
    parser.add_argument("--startup", type=float, nargs="+", default=[STARTUP], help="seconds; a row for each")
    parser.add_argument("--window", type=float, help="seconds, as scaleDownSeconds")
    parser.add_argument("--first-token", type=float, default=TARGETS.first_token, help="seconds")
    parser.add_argument("--token-gap", type=float, default=TARGETS.token_gap, help="seconds")
    parser.add_argument("--budget", type=int, help="replicas, of both roles together")
    parser.add_argument("--steps", action="store_true", help="print what each step's Event would say")
    args = parser.parse_args()
    if min(args.copies, args.first_token, args.token_gap, *args.startup) <= 0:
        parser.error("--copies, --startup and the targets must be above 0")
    try:
        traces = [read(path) for path in args.traces] or generated()
        trial = Trial(traces, args.copies, Targets(args.first_token, args.token_gap))
        parts = range(len(traces))
        fixed = {
            "for the peak": trial.cheapest(*([part] for part in parts)),
            "overall": trial.cheapest(parts),
        }
    except KvbatonError as error:
        raise SystemExit(str(error)) from None

    hours = trial.trace.arrivals[-1].at / 3600
    peak, overall = (sum(counts) * hours for counts in fixed.values())

    def row(name: str, shares: Sequence[float], spent: float) -> str:
        met = " ".join(f"{share:6.1%}" for share in shares)
        return f"{name:32} {spent:6.1f} {spent / peak:6.3f} {spent / overall:8.3f}  {met}"

    print(f"{len(trial.trace.arrivals)} requests in {hours:.2f} hours; prefill + decode replicas")
    print(" " * 34 + "hours  /peak /overall  in target")
    for name, counts in fixed.items():
        shares = trial.fixed_shares(counts)
        print(row(f"fixed {name}: {' + '.join(map(str, counts))}", shares, sum(counts) * hours), flush=True)
    for startup in args.startup:
        run = trial.scaled(startup, args.window, args.budget)
        line = row(f"autoscaled, start-up {startup:g} s", trial.shares(run), run.replica_seconds / 3600)
        print(f"{line}  {len(run.steps)} steps, {run.turns} turns", flush=True)
        for at, step in run.steps if args.steps else ():
            print(f"{at:8.0f} s  {step.why}")


if __name__ == "__main__":
    main()
