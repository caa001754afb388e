"""The gaps between a stream's tokens while long prompts arrive, against two plain engines.

Four streams decode throughout. Long prompts arrive evenly, at a pace that keeps one engine busy for 0.8 of
the time. Ours runs on the slow link, and the plain engines need none.
"""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import fleets, load, network
from benchmarks.fleets import Side

STREAMS, STREAM_PROMPT = 4, 128
LONG_PROMPTS, LONG_TOKENS, LONG_ANSWER, BUSY = 4, 2048, 8, 0.8
CHUNKS = (32, 128, 512, 2048)


def disturb(side: Side, interval: float) -> dict[str, list[float]]:
    leave = threading.Event()
    with side.trial(LONG_PROMPTS * (LONG_TOKENS - 1)), ThreadPoolExecutor(STREAMS) as pool:
        prompts = load.prompts(STREAMS, STREAM_PROMPT)
        streams = [pool.submit(load.stream, side.front, prompt, 4096, leave) for prompt in prompts]
        try:
            time.sleep(interval / 2)
            began, offsets = time.perf_counter(), [turn * interval for turn in range(LONG_PROMPTS)]
            long = load.arrive(side.front, offsets, LONG_TOKENS, LONG_ANSWER)
            ended = time.perf_counter()
        finally:
            leave.set()
    found = [stream.result() for stream in streams]
    assert all(one.tokens[0] < began and ended < one.tokens[-1] for one in found), "a stream missed a part"
    gaps = [gap for one in found for at, gap in zip(one.tokens[1:], one.gaps, strict=True) if at > began]
    return {"gaps": gaps, "first tokens": [one.first for one in long]}


def report(name: str, found: dict[str, list[float]], ours: dict[str, list[float]]) -> None:
    gaps, p99 = found["gaps"], load.percentile(found["gaps"], 99)
    print(
        f"{name:12} {len(gaps):5} gaps: median {statistics.median(gaps):.3f} s, p99 {p99:.3f}, "
        f"longest {max(gaps):.3f}; our p99 is {load.percentile(ours['gaps'], 99) / p99:.3f} of it. "
        f"A long prompt's first token: {statistics.median(found['first tokens']):.2f} s"
    )


def measure() -> Iterator[tuple[str, Any]]:
    with fleets.ours() as side:
        prefill, _ = side.unloaded(LONG_TOKENS, 1)
        rate, interval = network.slow_rate(LONG_TOKENS, prefill), prefill / BUSY
        print(
            f"A prompt of {LONG_TOKENS} tokens every {interval:.1f} s; the link has {rate / 1e6:.0f} Mbit/s"
        )
        with network.shaped(rate):
            ours = disturb(side, interval)
    report("kvbaton", ours, ours)
    yield "kvbaton", ours
    for chunk in CHUNKS:
        with fleets.plain(chunk) as side:
            found = disturb(side, interval)
        report(f"plain, {chunk}", found, ours)
        yield f"plain, {chunk}", found
