"""Requests per second within limits on the first token and on the gaps between tokens; and where we lose.

The limits are multiples of what one idle engine takes, so that they mean the same on any machine. Five
prefills for the first token leave room for a queue on every side: stock, the slowest, needs 2.3 when idle.
Ten decode steps for the longest gap let a plain engine through if its chunks are small. A side's figure is
the rate at which nine requests in ten still keep both limits.
"""

import itertools
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks import fleets, load, network
from benchmarks.fleets import Side

PROMPT, ANSWER, REQUESTS = 512, 16, 30
FIRST_TOKEN_PREFILLS, GAP_STEPS, SHARE = 5, 10, 0.9
# Requests in the time of one prefill. Slow arrivals take longest, so a sweep stops when it has its figure.
LOADS = (2.4, 2.0, 1.6, 1.3, 1.1, 0.9, 0.75, 0.6, 0.5, 0.4, 0.3, 0.2)
CHUNK = 128
BURST, SHORT_PROMPT, SHORT_ANSWER = 12, 32, 32
Point = dict[str, Any]


def arrivals(rate: float) -> list[float]:
    """A Poisson process with exactly this mean, and the same pattern at every rate."""
    source = random.Random(0)
    offsets = list(itertools.accumulate(source.expovariate(1) for _ in range(REQUESTS)))
    return [(offset - offsets[0]) / offsets[-1] * REQUESTS / rate for offset in offsets]


def point(side: Side, rate: float, limits: Mapping[str, float]) -> Point:
    with side.trial(REQUESTS * (PROMPT - 1)):
        found = load.arrive(side.front, arrivals(rate), PROMPT, ANSWER)
    firsts, gaps = [one.first for one in found], [max(one.gaps) for one in found]
    prompt, smooth = (
        [first <= limits["first token"] for first in firsts],
        [gap <= limits["gap"] for gap in gaps],
    )
    return {
        "rate": rate,
        "both limits": statistics.mean(map(all, zip(prompt, smooth, strict=True))),
        "first token alone": statistics.mean(prompt),
        "first tokens": firsts,
        "longest gaps": gaps,
    }


def goodput(curve: Sequence[Point], key: str) -> float | None:
    """Interpolated between the rates on either side, if the curve has both. Its highest rate comes first."""
    for high, low in itertools.pairwise(curve):
        if high[key] < SHARE <= low[key]:
            return low["rate"] + (high["rate"] - low["rate"]) * (low[key] - SHARE) / (low[key] - high[key])
    return None


def sweep(name: str, side: Side, rates: Sequence[float], limits: Mapping[str, float]) -> list[Point]:
    curve = []
    for rate in rates:
        curve.append(last := point(side, rate, limits))
        print(
            f"  {name:12} at {rate:.3f} a second: {last['both limits']:.2f} keep both limits, "
            f"{last['first token alone']:.2f} the first token's"
        )
        if last["both limits"] >= SHARE:
            break
    for key in ("both limits", "first token alone"):
        figure = goodput(curve, key)
        print(f"{name}, {key}:", f"{figure:.3f} requests a second" if figure else "outside the rates tried")
    return curve


def measure() -> Iterator[tuple[str, Any]]:
    with fleets.ours() as side:
        prefill, step = side.unloaded(PROMPT, 5)
        limits = {"first token": FIRST_TOKEN_PREFILLS * prefill, "gap": GAP_STEPS * step}
        link, rates = network.slow_rate(PROMPT, prefill), [share / prefill for share in LOADS]
        print(f"First token within {limits['first token']:.2f} s, and no gap over {limits['gap']:.2f} s")
        print(f"The link has {link / 1e6:.0f} Mbit/s")
        yield "limits", limits
        # A pair has one engine for prompts, so it has no chance at the rates that two can take.
        pair_rates = [rate for rate in rates if rate < 1.5 / prefill]
        with network.shaped(link):
            yield "kvbaton", sweep("kvbaton", side, pair_rates, limits)
    with fleets.stock() as side, network.shaped(link):
        yield "stock", sweep("stock", side, pair_rates, limits)
    name = f"two plain engines, chunks of {CHUNK}"
    with fleets.plain(CHUNK) as side:
        yield name, sweep(name, side, rates, limits)


def burst(side: Side, prompt: int, answer: int) -> float:
    """Requests a second when all come at once."""
    with side.trial(BURST * (prompt - 1)):
        found = load.arrive(side.front, [0] * BURST, prompt, answer)
    return BURST / (max(one.tokens[-1] for one in found) - min(one.sent for one in found))


def lone(side: Side, prompt: int) -> float:
    with side.trial(BURST * (prompt - 1)):
        return statistics.median(load.stream(side.front, one, 1).first for one in load.prompts(BURST, prompt))


def measure_losses() -> Iterator[tuple[str, Any]]:
    """With no limits and on loopback, where a hand-over has little to hide."""
    starts = {"kvbaton": fleets.ours, "stock": fleets.stock, f"plain, {CHUNK}": lambda: fleets.plain(CHUNK)}
    for name, start in starts.items():
        with start() as side:
            found = {
                f"seconds to the first token of {SHORT_PROMPT}": lone(side, SHORT_PROMPT),
                f"requests a second, {SHORT_PROMPT} tokens in": burst(side, SHORT_PROMPT, SHORT_ANSWER),
                f"requests a second, {PROMPT} tokens in": burst(side, PROMPT, ANSWER),
            }
        print(f"{name}:", "; ".join(f"{figure:.3f} {title}" for title, figure in found.items()))
        yield name, found
