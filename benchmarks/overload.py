"""One router with 2,000 streams at once, and then with ten times the requests that its engines can serve.

The engines are mocks with 2,000 seats, and slow enough that they, and not this machine, set the capacity.
Requests arrive at random, whether or not earlier ones have been answered. Every answer is checked.
"""

import asyncio
import itertools
import math
import random
import statistics
import time
from dataclasses import dataclass, field

import psutil
import uvloop

from benchmarks import mocks, relay
from benchmarks.servers import Server
from kvbaton.bench.generator import Generator, Request, allow_many_connections
from kvbaton.bench.outcome import Outcome
from kvbaton.bench.summary import percentile
from kvbaton.cli.client import Client

STREAMS, WORKERS, STEP_SECONDS = 2000, 2, 0.5
TOKENS = range(20, 141)  # of an answer
CAPACITY = STREAMS / (statistics.mean(TOKENS) * STEP_SECONDS)  # requests a second
# Each is a load, as a share of that capacity, and how many seconds it lasts.
PHASES = ((0.8, 40), (10, 20), (10, 20), (10, 20))


@dataclass
class Phase:
    """Of the requests that were due in it."""

    answers: list[Outcome] = field(default_factory=list)
    refusals: list[float] = field(default_factory=list)  # the seconds that each took
    failures: list[str] = field(default_factory=list)
    sent: int = 0
    seconds: float = 0.0  # that it really took to send them
    memory: int = 0  # the router's largest, in bytes

    def add(self, one: Outcome, tokens: int) -> None:
        if one.state == "refused" and "retry-after" in one.headers:
            self.refusals.append(one.whole)
        elif one.state == "completed" and one.body == mocks.stream_of(tokens):
            self.answers.append(one)
        else:
            self.failures.append(one.error or repr(one.body[-300:]))


async def run(router: Server, schedule: list[list[tuple[float, int]]]) -> list[Phase]:
    """For each phase, its requests: the seconds since the one before, and the tokens asked for."""
    process, memory = psutil.Process(router.process.pid), list[tuple[float, int]]()

    async def watch() -> None:
        while True:
            memory.append((time.perf_counter(), process.memory_info().rss))
            await asyncio.sleep(0.2)

    gaps, lengths = zip(*itertools.chain(*schedule), strict=True)
    bodies = (relay.body(tokens, True) for tokens in lengths)
    async with Client(router.url) as client:
        watcher = asyncio.create_task(watch())
        generator = Generator(client.session, router.url + mocks.PATH, keep_bodies=True)
        outcomes = await generator.run(map(Request, itertools.accumulate(gaps), bodies))
        watcher.cancel()
    phases, left = [], iter(outcomes)
    for requests in schedule:
        some = list(itertools.islice(left, len(requests)))
        began, until = some[0].sent, math.inf if requests is schedule[-1] else some[-1].sent
        phases.append(phase := Phase(sent=len(some), seconds=some[-1].sent - began))
        phase.memory = max(size for at, size in memory if began <= at <= until)
        for one, (_, tokens) in zip(some, requests, strict=True):
            phase.add(one, tokens)
    return phases


def most_at_once(answers: list[Outcome]) -> int:
    """Streams between their first token and their last."""
    changes = sorted(change for one in answers for change in ((one.tokens[0], 1), (one.ended, -1)))
    return max(itertools.accumulate(step for _, step in changes))


def report(name: str, phase: Phase) -> None:
    first, gaps = [one.first for one in phase.answers], [gap for one in phase.answers for gap in one.gaps]
    counts = f"{phase.sent:6} {len(phase.answers):6} {len(phase.refusals):6} {len(phase.failures):6}"
    spans = (
        f"{percentile(each, 50) * 1e3:6.0f} {percentile(each, 99) * 1e3:5.0f}" if each[1:] else f"{'-':>12}"
        for each in (first, gaps, phase.refusals)
    )
    print(f"{name:22} {counts}  {'  '.join(spans)}  {phase.memory / 2**20:6.0f}", flush=True)


async def main() -> None:
    allow_many_connections()  # which the mocks inherit
    chance = random.Random(0)
    with mocks.engines(WORKERS, STEP_SECONDS, STREAMS // WORKERS) as engines, relay.ours(engines) as router:
        idle = psutil.Process(router.process.pid).memory_info().rss
        print(
            f"The engines serve {CAPACITY:.0f} requests a second. The idle router has {idle / 2**20:.0f} MiB."
        )
        print(f"{'':50}  {'first token':>12}  {'next token':>12}  {'refusal':>12}  memory")
        print(f"{'':22}   sent served    429 failed  {'  '.join(['p50  p99 ms'.rjust(12)] * 3)}     MiB")
        (burst,) = await run(router, [[(5 / STREAMS, 30)] * STREAMS])
        report(f"{most_at_once(burst.answers)} streams at once", burst)
        schedule = [
            [(chance.expovariate(rate), chance.choice(TOKENS)) for _ in range(round(rate * seconds))]
            for rate, seconds in ((load * CAPACITY, seconds) for load, seconds in PHASES)
        ]
        phases = await run(router, schedule)
        for phase in phases:
            report(f"{phase.sent / phase.seconds / CAPACITY:.1f} x capacity, {phase.seconds:.0f} s", phase)
    if failures := [failure for phase in (burst, *phases) for failure in phase.failures]:
        raise SystemExit(f"{len(failures)} requests failed. The first: {failures[0]}")
    if most_at_once(burst.answers) < STREAMS:
        raise SystemExit(f"There were never {STREAMS} streams at once.")


if __name__ == "__main__":
    uvloop.run(main())
