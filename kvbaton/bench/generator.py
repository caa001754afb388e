"""The open loop: each request leaves when it is due, whatever has been answered."""

import asyncio
import contextlib
import os
import resource
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import aiohttp

from kvbaton.bench.outcome import BadAnswerError, Outcome, Reader, complaint

TIMEOUT_SECONDS = 600
# A server that compressed its stream would hold tokens back.
_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
_TURN_SECONDS = 0.005
_ERROR_BYTES = 2**16
_MOST_FILES = 2**16


class Request(NamedTuple):
    at: float  # seconds after the start
    body: bytes  # JSON that asks for a stream
    answer_tokens: int | None = None  # that it asks for


class Generator:
    """One run against one route. It never retries, and follows no redirect.

    `outcomes` is in order of sending and grows during the run. Cancel `run` to stop early: what was under
    way then stays `unfinished`.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        *,
        timeout: float = TIMEOUT_SECONDS,
        on_end: Callable[[Outcome], None] = lambda _: None,
        keep_bodies: bool = False,
    ) -> None:
        """The session must not limit its connections, or the loop would be closed."""
        self._session, self._url, self._timeout = session, url, timeout
        self._on_end, self._keep_bodies = on_end, keep_bodies
        self.outcomes: list[Outcome] = []

    async def run(self, requests: Iterable[Request]) -> list[Outcome]:
        """`requests` are in order of time. Each is drawn only when the one before it has left."""
        allow_many_connections()
        async with asyncio.TaskGroup() as clients:
            began = rested = time.perf_counter()
            for request in requests:
                due = began + request.at
                # Late ones do not each wait a turn of the loop, or the load would fall short.
                while (now := time.perf_counter()) < due or now > rested + _TURN_SECONDS:
                    await asyncio.sleep(max(0, due - now))
                    rested = time.perf_counter()
                clients.create_task(self._ask(request, due))
        return self.outcomes

    async def _ask(self, request: Request, due: float) -> None:
        self.outcomes.append(outcome := Outcome(due, time.perf_counter(), asked_tokens=request.answer_tokens))
        try:
            async with (
                asyncio.timeout(self._timeout) as limit,
                self._session.post(
                    self._url, data=request.body, headers=_HEADERS, allow_redirects=False
                ) as response,
            ):
                outcome.status, outcome.headers = response.status, response.headers
                await (self._read if response.status == 200 else _read_error)(response, outcome)
        except (aiohttp.ClientError, OSError, BadAnswerError) as error:
            outcome.error = f"not done within {self._timeout:g} s" if limit.expired() else _cause(error)
        if outcome.error:
            outcome.state = "refused" if outcome.status == 429 else "failed"
            outcome.ended = time.perf_counter()
        else:
            outcome.state = "completed"
        self._on_end(outcome)

    async def _read(self, response: aiohttp.ClientResponse, outcome: Outcome) -> None:
        reader = Reader(outcome)
        async for data in response.content.iter_any():
            reader.feed(data, time.perf_counter())
            if self._keep_bodies:
                outcome.body += data
        reader.close(time.perf_counter())


async def _read_error(response: aiohttp.ClientResponse, outcome: Outcome) -> None:
    try:
        body = await response.content.readexactly(_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        body = short.partial
    outcome.error = f"HTTP {response.status}: {complaint(body)}".removesuffix(": ")


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        plain = not isinstance(error, aiohttp.ClientSSLError) and (error.errno or 0) > 0
        return f"cannot connect: {os.strerror(error.errno or 0) if plain else error.os_error}"
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "cannot connect in time"
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ClientConnectionError):
        return "the connection broke"
    return complaint((str(error) or type(error).__name__).encode())


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files would show as the server's failures."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < _MOST_FILES:
        with contextlib.suppress(ValueError, OSError):
            wanted = _MOST_FILES if most == resource.RLIM_INFINITY else min(most, _MOST_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
