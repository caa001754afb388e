"""What it costs the router to keep a stream's token ids, in CPU time for each event that it relays.

The workers are stand-ins, since no engine here makes tokens fast enough to load a router. They write vLLM's
chat chunks, one for each stream at every step. Two routers take turns, and the workers of only one mark their
events with tokens.
"""

import asyncio
import contextlib
import functools
import re
import statistics
import sys
from collections.abc import AsyncIterator

import aiohttp
import msgspec
import psutil
import uvloop
from aiohttp import web

from kvbaton.protocol import resume
from kvbaton.protocol.descriptor import PROTOCOL_VERSION, Compatibility, Descriptor, Role
from kvbaton.protocol.routes import DESCRIPTOR_PATH

STREAMS, TOKENS, STEP_SECONDS, ROUNDS = 32, 200, 0.008, 9
PATH = "/v1/chat/completions"
CHUNK = (
    b'data: {"id":"chatcmpl-8f2b6c1d9e3a4b57","object":"chat.completion.chunk","created":1790000000,'
    b'"model":"HuggingFaceTB/SmolLM2-135M-Instruct","choices":[{"index":0,"delta":{"content":" baton"},'
    b'"logprobs":null,"finish_reason":null,"token_ids":null}]}'
)


async def generate(marks: bool, request: web.Request) -> web.StreamResponse:
    body = await request.json()
    if not body.get("stream"):
        return web.json_response({})
    event = CHUNK + (resume.MARK + b"[31415]," if marks and resume.FIELD in body else b"") + b"\n\n"
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(TOKENS):
        await response.write(event)
        await asyncio.sleep(STEP_SECONDS)
    await response.write(b"data: [DONE]\n\n")
    return response


@contextlib.asynccontextmanager
async def worker(role: Role, marks: bool) -> AsyncIterator[str]:
    same = Compatibility(PROTOCOL_VERSION, "model", "", "", "")
    descriptor = Descriptor(role, "", same, ("",), True, "", 1, "tcp", "cpu", "float32", 128, 4096, 50000)

    async def describe(_: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(descriptor))

    app = web.Application()
    app.add_routes([web.post(PATH, functools.partial(generate, marks)), web.get(DESCRIPTOR_PATH, describe)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def router(session: aiohttp.ClientSession, marked: bool) -> AsyncIterator[tuple[str, psutil.Process]]:
    async with worker("prefill", marked) as prefill, worker("decode", marked) as decode:
        flags = ("--port", "0", "--prefill", prefill, "--decode", decode)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "kvbaton", "router", *flags, stdout=asyncio.subprocess.PIPE
        )
        try:
            assert process.stdout
            url = re.findall(r"http://[\d.:]+", (await process.stdout.readline()).decode())[0]
            async with asyncio.timeout(30):
                while (await (await session.get(f"{url}/fleet")).text()).count('"ready"') < 2:
                    await asyncio.sleep(0.1)
            yield url, psutil.Process(process.pid)
        finally:
            process.kill()
            await process.wait()


async def seconds_per_event(session: aiohttp.ClientSession, url: str, process: psutil.Process) -> float:
    async def stream() -> None:
        async with session.post(url + PATH, json={"messages": [], "stream": True}) as response:
            assert await response.read() == (CHUNK + b"\n\n") * TOKENS + b"data: [DONE]\n\n"

    before = sum(process.cpu_times()[:2])
    await asyncio.gather(*(stream() for _ in range(STREAMS)))
    return float(sum(process.cpu_times()[:2]) - before) / (STREAMS * TOKENS)


async def main() -> None:
    async with (
        aiohttp.ClientSession() as session,
        router(session, marked=False) as plain,
        router(session, marked=True) as marked,
    ):
        rounds = [
            (await seconds_per_event(session, *plain), await seconds_per_event(session, *marked))
            for _ in range(ROUNDS)
        ]
    without, with_ids = (statistics.median(column) * 1e6 for column in zip(*rounds, strict=True))
    ratios = sorted(ours / theirs for theirs, ours in rounds)
    print(f"Router CPU for an event: {without:.1f} us, and {with_ids:.1f} us with token ids")
    print(
        f"Ratio: {statistics.median(ratios):.2f} (from {ratios[0]:.2f} to {ratios[-1]:.2f}, {ROUNDS} pairs)"
    )


if __name__ == "__main__":
    uvloop.run(main())
