"""What one hand-over costs: its time against stock, prefill's time while frames flow, and the CPU of waiting.

Hand-over time is the client's time to the first token, less that of the same prefill engine alone. The *tail*
is the part of it that follows prefill's own first token in the same request, by vLLM's metric, so it has none
of prefill's noise. It can be negative: KV is whole once the last layer has attended, and prefill then has
that layer's MLP left to compute.

A *warm* row has the prompt in prefill's prefix cache, so there is nothing to hide the wire behind; decode
never has it. vLLM recomputes the last block of a cached prompt, so a warm prompt is one token longer, which
leaves just that token to compute. It also makes stock send one block more.
"""

import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import fleets, load, network
from benchmarks.fleets import Side
from benchmarks.servers import Server

TOKENS, LAYERS, PAIRS = 2048, 30, 15
PROMPT = load.prompts(1, TOKENS + 1)[0]
Sample = dict[str, float]
Samples = dict[str, list[Sample]]  # by side
_OWN = "vllm:time_to_first_token_seconds_sum"


def sample(side: Side, warm: bool) -> Sample:
    prefill, decode = side.engines
    prompt = PROMPT[: TOKENS + warm]
    with side.trial(len(prompt) - 1, warm):
        before = prefill.metric(_OWN), prefill.cpu_seconds(), decode.cpu_seconds()
        first = load.stream(side.front, prompt, 1).first
        cpu = prefill.cpu_seconds() - before[1], decode.cpu_seconds() - before[2]
    seconds = reported(prefill, before[0])
    return {
        "first token": first,
        "prefill": seconds,
        "tail": first - seconds,
        "prefill's CPU": cpu[0],
        "decode's CPU": cpu[1],
    }


def reported(prefill: Server, before: float) -> float:
    """The client may have its token before prefill has ended its step."""
    for _ in range(100):
        if seconds := prefill.metric(_OWN) - before:
            return seconds
        time.sleep(0.1)
    raise RuntimeError(f"prefill did not report this request:\n{prefill.log.read_text()[-2000:]}")


def compare(title: str, sides: Mapping[str, tuple[Side, int]], warm: bool) -> Samples:
    """Sides that share a pair of engines take turns with its prefill engine alone.

    Each has its number of rounds, spread evenly over the run. Every other round goes backwards.
    """
    first, most = max(sides.values(), key=lambda entry: entry[1])
    sides = {"alone": (first.alone, most), **sides}
    found: Samples = {name: [] for name in sides}
    if warm:
        load.stream(first.engines[0], PROMPT, 1)
    for turn in range(most):
        for name, (side, rounds) in list(sides.items())[:: -1 if turn % 2 else 1]:
            if len(found[name]) * most <= turn * rounds:
                found[name].append(sample(side, warm))
    print(f"{title}; medians, in seconds")
    for name, samples in found.items():
        figures = ", ".join(f"{key} {median(samples, key):.3f}" for key in samples[0])
        print(f"  {name:6} x{len(samples):<3}{figures}; hand-over {added(found, name):.3f}")
    return found


def added(found: Samples, name: str) -> float:
    return median(found[name], "first token") - median(found["alone"], "first token")


def against(title: str, ours: Samples, theirs: Samples) -> None:
    shares = (f"{name} {added(ours, name) / added(theirs, 'stock'):.3f}" for name in ours if name != "alone")
    print(f"{title}; against stock:", ", ".join(shares))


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


def report_cold(cold: Samples, layer: float, step: float) -> None:
    ratios = [one["prefill"] / other["prefill"] for one, other in zip(cold["c8"], cold["alone"], strict=True)]
    print(
        f"Prefill with frames flowing: {statistics.median(ratios):.3f} of none "
        f"({min(ratios):.3f} to {max(ratios):.3f} over {PAIRS} pairs)"
    )
    print(
        f"Floor: {layer + step:.3f} s, of one layer on the wire ({layer:.3f}) and a decode step ({step:.3f})"
    )


def measure() -> Iterator[tuple[str, Any]]:
    ours: dict[str, Samples] = {}
    with fleets.ours() as c8, fleets.routed(c8.engines, "none") as none:
        prefill, step = c8.unloaded(TOKENS, 3)
        rate = network.slow_rate(TOKENS, prefill)
        cold, warm = (f"{rate / 1e6:.0f} Mbit/s, {state}" for state in ("cold", "warm"))
        loopback = "Loopback, warm"
        with network.shaped(rate):
            ours[cold] = compare(cold, {"c8": (c8, PAIRS), "none": (none, 3)}, warm=False)
            ours[warm] = compare(warm, {"c8": (c8, 3)}, warm=True)
        ours[loopback] = compare(loopback, {"c8": (c8, PAIRS), "none": (none, PAIRS)}, warm=True)
        layer = wire_bytes(c8) * 8 / rate / LAYERS
    report_cold(ours[cold], layer, step)
    yield "kvbaton", {"bits per second": rate, "layer": layer, "step": step, "samples": ours}

    theirs: dict[str, Samples] = {}
    with fleets.stock() as side:
        with network.shaped(rate):
            theirs[cold] = compare(cold, {"stock": (side, 5)}, warm=False)
            theirs[warm] = compare(warm, {"stock": (side, 3)}, warm=True)
        theirs[loopback] = compare(loopback, {"stock": (side, PAIRS)}, warm=True)
    for title in ours:
        against(title, ours[title], theirs[title])
    yield "stock", theirs


def measure_fp8() -> Iterator[tuple[str, Any]]:
    """Stock's own way to send as few bytes as `c8` does."""
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        print("An fp8 cache was not timed: vLLM needs AVX-512 for it")
        return
    with fleets.ours() as side:
        rate = network.slow_rate(TOKENS, side.unloaded(TOKENS, 3)[0])
        title = f"{rate / 1e6:.0f} Mbit/s, cold, stock with an fp8 cache"
        with network.shaped(rate):
            ours = compare(title, {"c8": (side, 3)}, warm=False)
    yield "kvbaton", ours
    with fleets.stock("--kv-cache-dtype", "fp8") as side, network.shaped(rate):
        theirs = compare(title, {"stock": (side, 3)}, warm=False)
    against(title, ours, theirs)
    yield "stock", theirs
