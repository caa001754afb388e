"""The HTTP server's end of a worker's feed: every rank's updates to one router, as lines of JSON."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton.engine.reports import follow

_STOP_CHECK_SECONDS = 0.5


class Updates(Response):
    """It holds no backlog: a rank is asked again only once its last update has been sent.

    It ends when a rank falls silent, or the server is `stopping`, which would otherwise wait for it.
    """

    def __init__(self, feeds: Sequence[str], secret: bytes, stopping: Callable[[], bool]) -> None:
        super().__init__()
        self._feeds, self._secret, self._stopping = feeds, secret, stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"application/x-ndjson")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        jobs = (
            _until_gone(receive),
            self._until_stopping(),
            *(self._relay(feed, send) for feed in self._feeds),
        )
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await send({"type": "http.response.body", "body": b""})

    async def _relay(self, feed: str, send: Send) -> None:
        async with aclosing(follow(feed, self._secret)) as updates:
            async for update in updates:
                line = msgspec.json.encode(update) + b"\n"
                await send({"type": "http.response.body", "body": line, "more_body": True})

    async def _until_stopping(self) -> None:
        while not self._stopping():  # uvicorn has only a flag
            await asyncio.sleep(_STOP_CHECK_SECONDS)


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
