"""Watching an engine through its own server: until it is up, until it is stuck, and until it is drained."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping

import aiohttp

from kvbaton.cli import report
from kvbaton.cli.activity import Activity, Progress, activity_of
from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import SETTLE_SECONDS
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.routes import DRAIN_PATH, SECRET_HEADER, deployment_secret, secret_proof

STALL_VARIABLE = "KVBATON_STALL_SECONDS"
# Twice a lease's maximum age, which is the longest that a sound prefill engine waits for free blocks.
_STALL_SECONDS = 600

_EAGER_SECONDS = 0.5
_ROUTINE_SECONDS = 5.0
_PATIENCE_SECONDS = 30.0
_SILENT_READINGS = 4  # in a row. A hung engine must not hold its devices for the whole drain.


def stall_seconds(env: Mapping[str, str] = os.environ) -> int:
    text = env.get(STALL_VARIABLE) or str(_STALL_SECONDS)
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise KvbatonError(f"{STALL_VARIABLE} is {text!r}: set it to a whole number above 0, or unset it")
    return int(text)


async def until_up(url: str) -> None:
    while await _read(url) is None:
        await asyncio.sleep(_EAGER_SECONDS)


async def until_stuck(url: str, role: Role, limit: float) -> str:
    """For an engine that is up. Returns the cause."""
    progress = Progress(role, limit)
    # Each is so short that no single reading can reach the limit.
    pause, patience = min(_ROUTINE_SECONDS, limit / 4), min(_PATIENCE_SECONDS, limit / 2)
    while True:
        began = time.monotonic()
        await asyncio.sleep(pause)
        activity = await _read(url, patience)
        # Any longer, and it was this process that stood still, as in a frozen container.
        elapsed = min(time.monotonic() - began, pause + patience)
        if fault := progress.fault(activity, elapsed):
            return f"{fault} (raise {STALL_VARIABLE} if a sound engine can take that long)"


async def drain(url: str, seconds: float) -> None:
    """Returns when the engine has nothing left to do, or after `seconds`."""
    activity, quiet, silent = None, 0, 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await _announce_drain(url)
            settled = time.monotonic() + SETTLE_SECONDS
            # One reading is not one instant: a request can become a lease between two of its gauges.
            while (quiet < 2 or time.monotonic() < settled) and silent < _SILENT_READINGS:
                await asyncio.sleep(_EAGER_SECONDS)
                activity = await _read(url)
                quiet = quiet + 1 if activity and activity.idle else 0
                silent = 0 if activity else silent + 1
    if activity is None:
        report.complain("warning", "the drain ended because the engine did not answer")
    elif not activity.idle:
        report.complain(
            "warning",
            f"the drain ended after {seconds:g} s with {activity.requests} requests and "
            f"{activity.transfers} hand-overs open, which routers move to other workers where they can: "
            "raise drainSeconds (--drain-seconds) to let them finish here",
        )


async def _announce_drain(url: str) -> None:
    """Routers read it in the descriptor, so it reaches them with no Kubernetes, and sooner than a probe."""
    headers = {SECRET_HEADER: secret_proof(deployment_secret())}
    timeout = aiohttp.ClientTimeout(_PATIENCE_SECONDS)
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # the readings then fail too, and say so
        async with aiohttp.request("POST", url + DRAIN_PATH, headers=headers, timeout=timeout):
            pass


async def _read(url: str, patience: float = _PATIENCE_SECONDS) -> Activity | None:
    timeout = aiohttp.ClientTimeout(patience)
    try:
        async with aiohttp.request("GET", f"{url}/metrics", timeout=timeout, raise_for_status=True) as answer:
            return activity_of(await answer.text())
    except (aiohttp.ClientError, TimeoutError):
        return None
