"""Asks the router at each interval, and holds the terminal meanwhile."""

import asyncio
import contextlib
import os
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live

from kvbaton.cli.client import Client, RefusedError
from kvbaton.cli.report import say_json
from kvbaton.cli.top.rates import History, Report
from kvbaton.cli.top.view import Screen, say_report
from kvbaton.errors import KvbatonError
from kvbaton.protocol.stats import PATIENCE_SECONDS, SHARED_SECONDS, FleetStats

_CALL_SECONDS = PATIENCE_SECONDS + 8
_STDIN = 0


def run(url: str, key: str | None, interval: float, *, as_json: bool) -> None:
    asyncio.run(_run(Client(url, key), interval, as_json))


async def _run(client: Client, interval: float, as_json: bool) -> None:
    history, console = History(), Console()
    async with client:
        report = await _read(client, history)  # a wrong URL or key ends it here, before it takes the screen
        if not as_json and sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
            watching = asyncio.current_task()
            assert watching
            with contextlib.suppress(asyncio.CancelledError), _Terminal(console, watching.cancel) as terminal:
                await _watch(client, history, report, interval, terminal.show)
            return
        await asyncio.sleep(interval)
        report = await _read(client, history)
    if as_json:
        say_json(report)
    else:
        say_report(client.url, report)


async def _read(client: Client, history: History) -> Report:
    try:
        found = await client.get("/fleet?stats=true", FleetStats, _CALL_SECONDS)
    except RefusedError as error:
        if error.status == 404:
            raise KvbatonError(f"{client.url} has no /fleet: give the URL of kvbaton's router") from None
        raise
    if found.router is None:
        raise KvbatonError(f"the router at {client.url} gives no figures: upgrade it to this version")
    return history.report(found.router, found.workers)


async def _watch(
    client: Client, history: History, report: Report, interval: float, show: Callable[[Screen], None]
) -> None:
    show(Screen(client.url, report))
    heard, pause = time.monotonic(), SHARED_SECONDS  # the first rates come as soon as they can
    while True:
        await asyncio.sleep(pause)
        try:
            report = await _read(client, history)
        except KvbatonError as error:
            show(Screen(client.url, report, f"{time.monotonic() - heard:.0f} s old, retrying: {error}"))
            pause = SHARED_SECONDS
        else:
            show(Screen(client.url, report))
            heard, pause = time.monotonic(), interval


class _Terminal:
    """The alternate screen and the keyboard. Both are given back at the end, and during a Ctrl-Z."""

    def __init__(self, console: Console, end: Callable[[], object]) -> None:
        self._live = Live(console=console, screen=True, auto_refresh=False)
        self._end = end
        self._loop = asyncio.get_running_loop()
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            self._loop.add_signal_handler(number, self._end)
        self._loop.add_signal_handler(signal.SIGWINCH, self._live.refresh)
        self._loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        self._take()
        return self

    def __exit__(self, *_: object) -> None:
        for number in (signal.SIGWINCH, signal.SIGTSTP):
            self._loop.remove_signal_handler(number)
        with contextlib.suppress(OSError, termios.error):  # the terminal may be gone
            self._held.close()

    def show(self, screen: Screen) -> None:
        self._live.update(screen, refresh=True)

    def _take(self) -> None:
        if os.isatty(_STDIN):
            self._held.callback(termios.tcsetattr, _STDIN, termios.TCSAFLUSH, termios.tcgetattr(_STDIN))
            tty.setcbreak(_STDIN)
            self._loop.add_reader(_STDIN, self._read_keys)
            self._held.callback(self._loop.remove_reader, _STDIN)
        self._live.start(refresh=True)
        self._held.callback(self._live.stop)

    def _suspend(self) -> None:
        self._held.close()
        signal.raise_signal(signal.SIGSTOP)
        self._take()

    def _read_keys(self) -> None:
        try:
            keys = os.read(_STDIN, 1024)
        except OSError:
            keys = b""
        if not keys or b"q" in keys.lower():
            self._end()
