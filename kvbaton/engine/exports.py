"""Holds back prefill's reply until the file of hidden states that it names is whole, or has failed.

It runs on the HTTP server's loop, and `patches.py` hooks it in.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from kvbaton.engine.reports import inspect
from kvbaton.kv_transfer.machine import Timing
from kvbaton.protocol.routes import deployment_secret
from kvbaton.protocol.transfer import STATES_ERROR, STATES_PATH

PENDING = "kvbaton_export"  # in a finished request's `kv_transfer_params`, from the scheduler
_FIRST_SECONDS, _GROWTH, _LONGEST_SECONDS = 0.002, 1.3, 0.1


class Pending(msgspec.Struct, frozen=True):
    export_id: str
    exporter: str  # the control address of the rank that writes it
    path: str


def generate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
    """In place of the engine client's `generate`."""
    return _once_written(original(*args, **kwargs))


async def _once_written(outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(outputs):
        async for output in outputs:
            if PENDING in (output.kv_transfer_params or ()):
                pending = msgspec.convert(output.kv_transfer_params[PENDING], Pending)
                failure = await _failure(pending)
                output.kv_transfer_params = (
                    {STATES_ERROR: failure} if failure else {STATES_PATH: pending.path}
                )
            yield output


async def _failure(pending: Pending) -> str | None:
    timing, pause = Timing(), _FIRST_SECONDS
    deadline = time.monotonic() + timing.max_age + timing.stall  # after the exporter's own
    while time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(_LONGEST_SECONDS, pause * _GROWTH)
        with suppress(TimeoutError):
            if receipt := (await inspect(pending.exporter, deployment_secret(), pending.export_id)).receipt:
                return receipt.failure
    return "had no word from the rank that writes them"
