"""Running a command's main coroutine until it fails or is told to stop."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_REAP_SECONDS = 1.0


def run_until_stopped(main: Coroutine[Any, Any, None], drain: Callable[[], None] | None = None) -> None:
    """Ctrl-C, SIGTERM and SIGHUP cancel `main`, and it is left to finish its clean-up.

    Given `drain`, the first SIGTERM calls that instead.
    """
    uvloop.run(_stoppable(main, drain))


@contextlib.contextmanager
def exit_when_stopped() -> Iterator[None]:
    """For long work before the loop runs. A container's first process ignores unhandled signals."""
    before = {number: signal.signal(number, lambda *_: sys.exit(0)) for number in _stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop_signals() -> list[int]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


async def _stoppable(main: Coroutine[Any, Any, None], drain: Callable[[], None] | None) -> None:
    task = asyncio.create_task(main)

    def stop(number: int) -> None:
        nonlocal drain
        if drain and number == signal.SIGTERM:
            drain()
            drain = None
        elif not task.cancelling():
            task.cancel()

    for number in _stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    reaper = asyncio.create_task(_reap_orphans())
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await task
    finally:
        reaper.cancel()


async def _reap_orphans() -> None:
    """A container's first process inherits whatever `kubectl exec` leaves behind."""
    seen = None
    while os.getpid() == 1:
        await asyncio.sleep(_REAP_SECONDS)
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            # The loop collects its own children at once, and must be the one to do it.
            if ended and ended.si_pid == seen:
                os.waitpid(ended.si_pid, 0)
            seen = ended.si_pid if ended else None


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Run them together until one returns or raises, then cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
