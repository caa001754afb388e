"""The router's CPU time for a request and for a streamed event, against `vllm-router`'s.

Both have their default settings, split every request, and stand before the same mock engines. They take
turns, and every answer is checked. The time is the whole process's, the kernel's share included.

    python -m benchmarks.relay [ROUNDS]
"""

import asyncio
import contextlib
import functools
import random
import statistics
import sys
from collections.abc import Awaitable, Callable, Iterator

import aiohttp
import msgspec
import uvloop

from benchmarks import mocks, servers
from benchmarks.servers import MODEL, Server

BODY_BYTES, CLIENTS, REQUESTS = 4096, 32, 1600
STREAMS, TOKENS, STEP_SECONDS = 64, 250, 0.008
JSON = {"content-type": "application/json"}
_WORDS = ("pass", "the", "baton", "before", "a", "runner", "leaves", "that", "zone,", "and", "don't", "look.")
_SYSTEM = " ".join(_WORDS * BODY_BYTES)[: BODY_BYTES // 2]
_chance = random.Random(0)

Measure = Callable[[aiohttp.ClientSession, Server], Awaitable[float]]


def body(tokens: int, stream: bool) -> bytes:
    """A chat whose first half is a system prompt that all share, and whose second is its own."""
    user = " ".join(_chance.choices(_WORDS, k=BODY_BYTES // 8))[: BODY_BYTES // 2 - 160]
    messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": user}]
    return msgspec.json.encode({"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": stream})


async def ask(session: aiohttp.ClientSession, router: Server, sent: bytes, tokens: int) -> None:
    async with session.post(router.url + mocks.PATH, data=sent, headers=JSON) as response:
        answer = await response.read()
    assert response.status == 200, answer
    if sent.endswith(b'"stream":true}'):
        assert answer == mocks.stream_of(tokens), answer
    else:
        assert msgspec.json.decode(answer)["choices"] == mocks.completion(tokens)["choices"], answer


async def per_request(session: aiohttp.ClientSession, router: Server, stream: bool = False) -> float:
    bodies = [body(1, stream) for _ in range(REQUESTS)]

    async def client() -> None:
        while bodies:
            await ask(session, router, bodies.pop(), 1)

    return await _spent(router, [client() for _ in range(CLIENTS)]) / REQUESTS


async def per_event(session: aiohttp.ClientSession, router: Server) -> float:
    """The request's own cost is left in, and is shared among its events."""
    streams = [ask(session, router, body(TOKENS, True), TOKENS) for _ in range(STREAMS)]
    return await _spent(router, streams) / (STREAMS * TOKENS)


async def _spent(router: Server, work: list[Awaitable[None]]) -> float:
    before = router.cpu_seconds()
    await asyncio.gather(*work)
    return router.cpu_seconds() - before


@contextlib.contextmanager
def ours(engines: mocks.Settings, *flags: str) -> Iterator[Server]:
    port = servers.free_port()
    workers = [
        word for role in ("prefill", "decode") for url in engines.urls(role) for word in (f"--{role}", url)
    ]
    with servers.server([*servers.KVBATON, "router", *workers, "--port", str(port), *flags], port) as router:
        router.wait("/ready")
        while router.metric("kvbaton_router_ready_workers") < len(workers) // 2:
            router.wait("/ready")
        yield router


@contextlib.contextmanager
def theirs(engines: mocks.Settings) -> Iterator[Server]:
    flags = ["--vllm-pd-disaggregation", "--kv-connector", "mooncake"]
    for url, port in zip(engines.urls("prefill"), engines.prefill, strict=True):
        flags += ["--prefill", url, str(port)]
    for url in engines.urls("decode"):
        flags += ["--decode", url]
    with servers.vllm_router(*flags) as router:
        router.wait()
        yield router


async def compare(name: str, measure: Measure, routers: tuple[Server, Server], rounds: int) -> None:
    async with aiohttp.ClientSession() as session:
        pairs = [[await measure(session, router) for router in routers] for _ in range(1 + rounds)]
    del pairs[0]  # which warms both
    mine, other = (statistics.median(column) * 1e6 for column in zip(*pairs, strict=True))
    ratios = sorted(mine / other for mine, other in pairs)
    spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{name:44} {mine:7.1f} us {other:9.1f} us   {spread}", flush=True)


async def main(rounds: int) -> None:
    print(f"{'CPU time for':44} {'kvbaton':>10} {'vllm-router':>12}   ratio, median of {rounds} pairs")
    streamed = functools.partial(per_request, stream=True)
    with mocks.engines(1, STEP_SECONDS) as engines, ours(engines) as mine, theirs(engines) as other:
        await compare("a request", per_request, (mine, other), rounds)
        await compare("a streamed request of one token", streamed, (mine, other), rounds)
        await compare("a streamed event", per_event, (mine, other), rounds)
    # With workers to choose between, ours has one of them tokenize each prompt. Theirs goes by the text.
    with mocks.engines(2, STEP_SECONDS) as engines, ours(engines) as mine, theirs(engines) as other:
        await compare("a request that is tokenized, 2+2 workers", per_request, (mine, other), rounds)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 7))
