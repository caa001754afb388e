"""One router with 2,000 streams at once, and then with ten times the requests that its engines can serve.

The engines are mocks with 2,000 seats, and slow enough that they, and not this machine, set the capacity.
Requests arrive at random, whether or not earlier ones have been answered. Every answer is checked.
"""

import asyncio
import itertools
import random
import resource
import statistics
import time
from dataclasses import dataclass, field

import aiohttp
import psutil
import uvloop

from benchmarks import mocks, relay
from benchmarks.load import percentile
from benchmarks.servers import Server

STREAMS, WORKERS, STEP_SECONDS = 2000, 2, 0.5
TOKENS = range(20, 141)  # of an answer
CAPACITY = STREAMS / (statistics.mean(TOKENS) * STEP_SECONDS)  # requests a second
# Each is a load, as a share of that capacity, and how many seconds it lasts.
PHASES = ((0.8, 40), (10, 20), (10, 20), (10, 20))


@dataclass
class Phase:
    """Of the requests that were sent in it."""

    answers: list[list[float]] = field(default_factory=list)  # when each was sent, and when each read came
    refusals: list[float] = field(default_factory=list)  # the seconds that each took
    failures: list[str] = field(default_factory=list)
    sent: int = 0
    seconds: float = 0.0  # that it really took to send them
    memory: int = 0  # the router's largest, in bytes


async def ask(session: aiohttp.ClientSession, router: Server, sent: bytes, tokens: int, phase: Phase) -> None:
    times, reads = [time.perf_counter()], []
    try:
        async with session.post(router.url + mocks.PATH, data=sent, headers=relay.JSON) as response:
            async for read in response.content.iter_any():
                times.append(time.perf_counter())
                reads.append(read)
    except (aiohttp.ClientError, OSError) as error:
        phase.failures.append(repr(error))
        return
    if response.status == 429 and "retry-after" in response.headers:
        phase.refusals.append(times[-1] - times[0])
    elif b"".join(reads) == mocks.stream_of(tokens):
        # The last token, and what ends the stream, may come in reads of their own.
        phase.answers.append(times[: tokens + 1])
    else:
        phase.failures.append(repr(b"".join(reads)[-300:]))


async def run(router: Server, schedule: list[list[tuple[float, int]]]) -> list[Phase]:
    """For each phase, its requests: the seconds since the one before, and the tokens asked for."""
    process, phases, due = psutil.Process(router.process.pid), [], time.perf_counter()

    async def watch() -> None:
        while True:
            phases[-1].memory = max(phases[-1].memory, process.memory_info().rss)
            await asyncio.sleep(0.2)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session:
        watcher = asyncio.create_task(watch())
        async with asyncio.TaskGroup() as clients:
            for requests in schedule:
                phases.append(phase := Phase(sent=len(requests)))
                began = time.perf_counter()
                for gap, tokens in requests:
                    due += gap
                    # One that is late must not wait a turn of the loop, or the load would fall short.
                    if (early := due - time.perf_counter()) > 0:
                        await asyncio.sleep(early)
                    clients.create_task(ask(session, router, relay.body(tokens, True), tokens, phase))
                phase.seconds = time.perf_counter() - began
        watcher.cancel()
    return phases


def most_at_once(answers: list[list[float]]) -> int:
    """Streams between their first token and their last."""
    changes = sorted(change for times in answers for change in ((times[1], 1), (times[-1], -1)))
    return max(itertools.accumulate(step for _, step in changes))


def report(name: str, phase: Phase) -> None:
    first = [times[1] - times[0] for times in phase.answers]
    gaps = [later - earlier for times in phase.answers for earlier, later in itertools.pairwise(times[1:])]
    counts = f"{phase.sent:6} {len(phase.answers):6} {len(phase.refusals):6} {len(phase.failures):6}"
    spans = (
        f"{percentile(each, 50) * 1e3:6.0f} {percentile(each, 99) * 1e3:5.0f}" if each[1:] else f"{'-':>12}"
        for each in (first, gaps, phase.refusals)
    )
    print(f"{name:22} {counts}  {'  '.join(spans)}  {phase.memory / 2**20:6.0f}", flush=True)


async def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))  # the mocks inherit it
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
