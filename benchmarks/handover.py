"""What one hand-over costs: its time against stock, prefill's time while frames flow, and the CPU of waiting.

Hand-over time is the client's time to the first token, less the prefill engine's own time to its first token
in that same request, from vLLM's metric. So prefill's noise cancels, and whatever a hand-over adds to prefill
itself is a figure of its own. A *warm* row has the prompt in prefill's prefix cache, so there is nothing to
hide the wire behind; decode never has it. vLLM recomputes the last block of a cached prompt, so a warm prompt
is one token longer, which leaves just that token to compute. It also makes stock send one block more.
"""

import contextlib
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import load, network
from benchmarks.fleets import Fleets, Side, stock

TOKENS, LAYERS, PAIRS = 2048, 30, 15
PROMPT = load.prompts(1, TOKENS + 1)[0]
Sample = dict[str, float]


def sample(side: Side, warm: bool) -> Sample:
    prefill, decode = side.engines
    prompt, own = PROMPT[: TOKENS + warm], "vllm:time_to_first_token_seconds_sum"
    with side.trial(len(prompt) - 1, warm):
        before = prefill.metric(own), prefill.cpu_seconds(), decode.cpu_seconds()
        first = load.stream(side.front, prompt, 1).first
        cpu = prefill.cpu_seconds() - before[1], decode.cpu_seconds() - before[2]
    seconds = prefill.metric(own) - before[0]
    assert 0 < seconds < first, "prefill did not report this request"
    return {
        "first token": first,
        "prefill": seconds,
        "hand-over": first - seconds,
        "prefill's CPU": cpu[0],
        "decode's CPU": cpu[1],
    }


def compare(title: str, sides: Mapping[str, tuple[Side, int]], warm: bool) -> dict[str, list[Sample]]:
    """Each side has its number of rounds, spread evenly over the run. Every other round goes backwards."""
    found: dict[str, list[Sample]] = {name: [] for name in sides}
    for side, _ in sides.values() if warm else ():
        load.stream(side.engines[0], PROMPT, 1)
    most = max(rounds for _, rounds in sides.values())
    for turn in range(most):
        for name, (side, rounds) in list(sides.items())[:: -1 if turn % 2 else 1]:
            if len(found[name]) * most <= turn * rounds:
                found[name].append(sample(side, warm))
    print(f"{title}; medians, in seconds")
    for name, samples in found.items():
        figures = ", ".join(f"{key} {median(samples, key):.3f}" for key in samples[0])
        low, high = (pick(one["hand-over"] for one in samples) for pick in (min, max))
        share = median(samples, "hand-over") / median(found["stock"], "hand-over")
        print(
            f"  {name:6} x{len(samples):<3}{figures}; hand-over {low:.3f} to {high:.3f}, {share:.3f} of stock"
        )
    return found


def median(samples: list[Sample], key: str) -> float:
    return statistics.median(one[key] for one in samples)


def wire_bytes(side: Side) -> float:
    names = ("kvbaton_transfer_bytes_total", "kvbaton_transfer_raw_bytes_total")
    before = [side.engines[1].metric(name) for name in names]
    with side.trial(TOKENS - 1, warm=True):
        load.stream(side.front, PROMPT[:TOKENS], 1)
    wire, raw = (side.engines[1].metric(name) - earlier for name, earlier in zip(names, before, strict=True))
    assert raw == (TOKENS - 1) * network.TOKEN_BYTES
    print(f"Bytes on the wire with c8, {TOKENS} tokens: {wire / raw:.4f} of the raw cache")
    return wire


def measure(fleets: Fleets) -> Iterator[tuple[str, Any]]:
    ours, lossless, theirs = fleets.ours, fleets.ours_lossless, fleets.stock
    prefill, step = fleets.unloaded(TOKENS, 3)
    rate = network.slow_rate(TOKENS, prefill)
    link = f"{rate / 1e6:.0f} Mbit/s"
    with network.shaped(rate):
        sides = {
            "alone": (fleets.alone, PAIRS),
            "c8": (ours, PAIRS),
            "none": (lossless, 3),
            "stock": (theirs, 5),
        }
        cold = compare(f"{link}, cold", sides, warm=False)
    ratios = [one["prefill"] / other["prefill"] for one, other in zip(cold["c8"], cold["alone"], strict=True)]
    print(
        f"Prefill with frames flowing: {statistics.median(ratios):.3f} of none "
        f"({min(ratios):.3f} to {max(ratios):.3f} over {PAIRS} pairs)"
    )
    layer = wire_bytes(ours) * 8 / rate / LAYERS
    print(
        f"Floor: {layer + step:.3f} s, of one layer on the wire ({layer:.3f}) and a decode step ({step:.3f})"
    )
    yield "cold", {"bits per second": rate, "layer": layer, "step": step, "samples": cold}

    with network.shaped(rate):
        yield "warm", compare(f"{link}, warm", {"c8": (ours, 3), "stock": (theirs, 3)}, warm=True)
    sides = {"c8": (ours, PAIRS), "none": (lossless, PAIRS), "stock": (theirs, PAIRS)}
    yield "loopback", compare("Loopback, warm", sides, warm=True)


def measure_fp8(fleets: Fleets) -> Iterator[tuple[str, Any]]:
    """Stock's own way to send as few bytes as `c8` does."""
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        print("An fp8 cache was not timed: vLLM needs AVX-512 for it")
        return
    rate = network.slow_rate(TOKENS, fleets.unloaded(TOKENS, 3)[0])
    with contextlib.ExitStack() as stack:
        sides = {"c8": (fleets.ours, 3), "stock": (stock(stack, "--kv-cache-dtype", "fp8"), 3)}
        with network.shaped(rate):
            yield (
                "cold",
                compare(f"{rate / 1e6:.0f} Mbit/s, cold, stock with an fp8 cache", sides, warm=False),
            )
