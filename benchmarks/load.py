"""Streamed requests, timed as their client sees them."""

import itertools
import json
import random
import statistics
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.servers import MODEL, Server


@dataclass(frozen=True)
class Timed:
    sent: float
    tokens: list[float]  # when each event came
    reason: str = ""  # our router's, for the way that it went

    @property
    def first(self) -> float:
        return self.tokens[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.tokens)]


def prompts(count: int, tokens: int) -> list[list[int]]:
    """The same at every call, and with no prefix in common."""
    source = random.Random(tokens)
    return [source.choices(range(20, 49000), k=tokens) for _ in range(count)]


def stream(
    front: Server, prompt: list[int] | str, tokens: int, leave: threading.Event | None = None
) -> Timed:
    body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    sent, event = time.perf_counter(), b""
    with front.post("/v1/completions", body | {"ignore_eos": True, "stream": True}) as response:
        timed = Timed(sent, [], response.headers.get("x-kvbaton-reason", ""))
        for event in (line for line in response if line.startswith(b"data: {")):
            timed.tokens.append(time.perf_counter())
            assert b'"choices"' in event, event
            if leave and leave.is_set():
                return timed
    assert event, "the answer is empty"
    assert json.loads(event[5:])["choices"][0]["finish_reason"] == "length", event
    return timed


def arrive(front: Server, offsets: Sequence[float], prompt_tokens: int, tokens: int) -> list[Timed]:
    return send(front, offsets, prompts(len(offsets), prompt_tokens), tokens)


def send(
    front: Server, offsets: Sequence[float], asked: Sequence[list[int] | str], tokens: int
) -> list[Timed]:
    """One request at each offset in seconds, whether or not the earlier ones have been answered."""
    began = time.perf_counter()

    def one(offset: float, prompt: list[int] | str) -> Timed:
        time.sleep(max(0, began + offset - time.perf_counter()))
        return stream(front, prompt, tokens)

    with ThreadPoolExecutor(len(offsets)) as pool:
        return list(pool.map(one, offsets, asked))


def percentile(values: Sequence[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]
