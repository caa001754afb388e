"""`--split auto` against the better of `always` and `never`, on one prefill and one decode engine.

The measure is the mean time from sending a request to its last token. Requests arrive at Poisson times
whatever has been answered, and each streams an answer, so a prompt that runs whole delays the others too.
The rate keeps one engine busy with prompts for `BUSY` of the time. On the slow link, C8 takes twice as long
to carry a long prompt as prefill takes to compute it.

The three routers share the engines, take turns, and get the same arrivals. One `auto` router meets every
case, with one unmeasured run after each change of link. The model has fewer layers, with random weights,
so that a run of minutes holds hundreds of requests.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import fleets, load, network
from benchmarks.fleets import Side
from benchmarks.load import Timed

SHORT, LONG, ANSWER = 32, 512, 16
LOADS = {"short": (SHORT,), "long": (LONG,), "mixed": (SHORT, SHORT, SHORT, LONG)}  # lengths, in turn
BUSY, SLOWER, TARGET = 0.4, 2.0, 1.1
C8_SHARE = network.TOKEN_VALUES * 1.07 / network.TOKEN_BYTES  # an int8 for each value, and the scales
SETTINGS = ("always", "never", "auto")


def workload(
    lengths: Sequence[int], interval: float, seconds: float, seed: int
) -> tuple[list[float], list[int]]:
    """Arrival times and prompts' lengths. Their number is fixed, so that every seed offers the same load."""
    source = random.Random(seed)
    prompts = list(lengths) * max(1, round(seconds / interval / len(lengths)))
    source.shuffle(prompts)
    return sorted(source.uniform(0, interval * len(prompts)) for _ in prompts), prompts


def run(side: Side, offsets: Sequence[float], lengths: Sequence[int]) -> list[Timed]:
    source = random.Random(0)
    prompts = [source.choices(range(20, 49000), k=length) for length in lengths]
    with side.trial(0):
        found = load.send(side.front, offsets, prompts, ANSWER)
    if fell_back := {one.reason for one in found} & {"failed", "no_pair", "leg_refused"}:
        raise RuntimeError(f"a request ran whole as a fallback ({fell_back}):\n{side.front.log.read_text()}")
    return found


def latency(found: Sequence[Timed]) -> float:
    return statistics.fmean(one.tokens[-1] - one.sent for one in found)


def report(case: str, found: Mapping[str, Sequence[Timed]]) -> float:
    ratio = latency(found["auto"]) / min(latency(found["always"]), latency(found["never"]))
    print(f"{case}, {len(found['auto'])} requests a side: auto takes {ratio:.2f} of the better")
    for setting, some in found.items():
        gap = load.percentile([gap for one in some for gap in one.gaps], 99)
        reasons = ", ".join(
            f"{name} {count}" for name, count in Counter(one.reason for one in some).most_common()
        )
        print(
            f"  {setting:7}latency {latency(some):.3f} s, first token "
            f"{statistics.fmean(one.first for one in some):.3f} s, p99 gap {gap:.3f} s; {reasons}"
        )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="of the model's 30")
    parser.add_argument("--seconds", type=float, default=8, help="of arrivals in one turn; half for short")
    parser.add_argument("--rounds", type=int, default=4, help="turns for each router in each case")
    parser.add_argument("--links", nargs="+", choices=("fast", "slow"), default=("fast", "slow"))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/split.json"))
    args = parser.parse_args()
    network.isolate()
    sys.stdout.reconfigure(line_buffering=True)
    cut = ("--load-format", "dummy", "--hf-overrides", json.dumps({"num_hidden_layers": args.layers}))
    ratios, samples = [], {}
    with fleets.pair(*cut) as engines, contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(fleets.routed(engines, "c8", name)) for name in SETTINGS}
        prefill = {n: min(sides["always"].unloaded(n, 1)[0] for _ in range(5)) for n in (SHORT, LONG)}
        rate = LONG * network.TOKEN_BYTES * args.layers / 30 * C8_SHARE * 8 / (SLOWER * prefill[LONG])
        print(
            f"Prefill takes {prefill[SHORT]:.3f} and {prefill[LONG]:.3f} s; slow is {rate / 1e6:.1f} Mbit/s"
        )
        intervals = {name: statistics.fmean(map(prefill.get, some)) / BUSY for name, some in LOADS.items()}
        for link in args.links:
            with network.shaped(rate) if link == "slow" else contextlib.nullcontext():
                run(sides["auto"], *workload(LOADS["mixed"], intervals["mixed"], args.seconds, seed=-1))
                for name, lengths in LOADS.items():
                    found, seconds = defaultdict(list), args.seconds / (2 if name == "short" else 1)
                    for turn, order in zip(range(args.rounds), itertools.cycle((SETTINGS, SETTINGS[::-1]))):
                        arrivals = workload(lengths, intervals[name], seconds, seed=turn + 10)
                        for setting in order:
                            found[setting] += run(sides[setting], *arrivals)
                    ratios.append(report(f"{name} prompts, {link} link", found))
                    samples[f"{name}, {link}"] = {key: list(map(vars, some)) for key, some in found.items()}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(samples))
    print(f"The worst case is {max(ratios):.2f}, against a target of at most {TARGET}")


if __name__ == "__main__":
    main()
