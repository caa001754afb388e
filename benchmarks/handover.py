"""What one hand-over costs: its time against stock, prefill's time while frames flow, and the CPU of waiting.

Hand-over time is the client's time to the first token, less that of one engine alone. The *tail* is the part
of it that follows prefill's own first token in the same request, by vLLM's metric, so it has none of
prefill's noise. It can be negative: KV is whole once the last layer has attended, and prefill then has that
layer's MLP left to compute.

A *warm* row has the prompt in prefill's prefix cache, so there is nothing to hide the wire behind; decode
never has it. vLLM recomputes the last block of a cached prompt, so a warm prompt is one token longer, which
leaves just that token to compute. It also makes stock send one block more.
"""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import load, network
from benchmarks.fleets import Fleets, Side, stock
from benchmarks.servers import Server

TOKENS, LAYERS, PAIRS = 2048, 30, 15
PROMPT = load.prompts(1, TOKENS + 1)[0]
Sample = dict[str, float]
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
    firsts = {name: median(samples, "first token") for name, samples in found.items()}
    added = {name: first - firsts["alone"] for name, first in firsts.items()}
    for name, samples in found.items():
        figures = ", ".join(f"{key} {median(samples, key):.3f}" for key in samples[0])
        share = added[name] / added["stock"]
        print(f"  {name:6} x{len(samples):<3}{figures}; hand-over {added[name]:.3f}, {share:.3f} of stock")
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
    alone, ours, lossless, theirs = fleets.alone, fleets.ours, fleets.ours_lossless, fleets.stock
    prefill, step = fleets.unloaded(TOKENS, 3)
    rate = network.slow_rate(TOKENS, prefill)
    link = f"{rate / 1e6:.0f} Mbit/s"
    with network.shaped(rate):
        sides = {"alone": (alone, PAIRS), "c8": (ours, PAIRS), "none": (lossless, 3), "stock": (theirs, 5)}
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
        sides = {"alone": (alone, 3), "c8": (ours, 3), "stock": (theirs, 3)}
        yield "warm", compare(f"{link}, warm", sides, warm=True)
    each = {"alone": alone, "c8": ours, "none": lossless, "stock": theirs}
    yield (
        "loopback",
        compare("Loopback, warm", {name: (side, PAIRS) for name, side in each.items()}, warm=True),
    )


def measure_fp8(fleets: Fleets) -> Iterator[tuple[str, Any]]:
    """Stock's own way to send as few bytes as `c8` does."""
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        print("An fp8 cache was not timed: vLLM needs AVX-512 for it")
        return
    rate = network.slow_rate(TOKENS, fleets.unloaded(TOKENS, 3)[0])
    with contextlib.ExitStack() as stack:
        theirs = stock(stack, "--kv-cache-dtype", "fp8")
        sides = {"alone": (fleets.alone, 3), "c8": (fleets.ours, 3), "stock": (theirs, 3)}
        with network.shaped(rate):
            yield (
                "cold",
                compare(f"{rate / 1e6:.0f} Mbit/s, cold, stock with an fp8 cache", sides, warm=False),
            )
