"""`kvbaton bench`'s generator as plain calls, for exact prompts and for runs in which none may fail."""

import asyncio
import random
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec

from benchmarks.servers import MODEL, Server
from kvbaton.bench.generator import Generator, Request
from kvbaton.bench.outcome import Outcome
from kvbaton.bench.summary import percentile
from kvbaton.cli.client import Client

__all__ = ["Timed", "arrive", "percentile", "prompts", "replay", "send", "stream"]
Prompt = list[int] | str


@dataclass(frozen=True)
class Timed:
    """What the benchmarks keep of an outcome, and save as JSON."""

    sent: float  # when it was due
    tokens: list[float]  # when each event came
    reason: str = ""  # our router's, for the way that it went

    @property
    def first(self) -> float:
        return self.tokens[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.tokens)]


def prompts(count: int, tokens: int) -> list[list[int]]:
    """The same at every call, and with no prefix in common."""
    source = random.Random(tokens)
    return [source.choices(range(20, 49000), k=tokens) for _ in range(count)]


def stream(front: Server, prompt: Prompt, tokens: int, leave: threading.Event | None = None) -> Timed:
    return replay(front, [(0, prompt, tokens)], leave)[0]


def arrive(front: Server, offsets: Sequence[float], prompt_tokens: int, tokens: int) -> list[Timed]:
    return send(front, offsets, prompts(len(offsets), prompt_tokens), tokens)


def send(front: Server, offsets: Sequence[float], asked: Sequence[Prompt], tokens: int) -> list[Timed]:
    return replay(front, [(at, prompt, tokens) for at, prompt in zip(offsets, asked, strict=True)])


def replay(
    front: Server, asked: Iterable[tuple[float, Prompt, int]], leave: threading.Event | None = None
) -> list[Timed]:
    """Each is an offset in seconds, a prompt and its answer's tokens, in order of time.

    Once `leave` is set, the streams are left at their next token.
    """
    common = {"model": MODEL, "temperature": 0, "ignore_eos": True, "stream": True}
    requests = [
        Request(at, msgspec.json.encode(common | {"prompt": prompt, "max_tokens": tokens}))
        for at, prompt, tokens in asked
    ]
    outcomes = asyncio.run(_run(front, requests, leave))
    for one in outcomes:
        assert one.state == "unfinished" or (one.state, one.finish_reason) == ("completed", "length"), one
    return [Timed(one.due, list(one.tokens), one.headers.get("x-kvbaton-reason", "")) for one in outcomes]


async def _run(front: Server, requests: list[Request], leave: threading.Event | None) -> list[Outcome]:
    async with Client(front.url) as client:
        generator = Generator(client.session, f"{client.url}/v1/completions")
        if leave is None:
            return await generator.run(requests)
        running, left = asyncio.create_task(generator.run(requests)), None
        while not (await asyncio.wait([running], timeout=0.05))[0]:
            left = left or (leave.is_set() and time.perf_counter())
            if left and all(one.tokens and one.tokens[-1] > left for one in generator.outcomes):
                running.cancel()
        return generator.outcomes if running.cancelled() else running.result()
