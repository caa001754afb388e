"""One engine as a child of this process: started under the guard, listened to, and always ended."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import BinaryIO

from kvbaton.cli import engine_log, guard, logs
from kvbaton.cli.json_log import Converter
from kvbaton.protocol.cluster import LOG_FORMAT_VARIABLE

# A fault logged longer ago than this was survived, so it is not why the engine died.
_RECENT_SECONDS = 30.0
_RECENT_LINES = 5000
_MAX_LINE_BYTES = 16384


class Worker:
    def __init__(self, process: asyncio.subprocess.Process, log: BinaryIO) -> None:
        self.stage = engine_log.FIRST_STAGE
        self._process = process
        self._log = log
        self._json = Converter() if logs.is_json() else None
        self._lines: deque[tuple[float, str]] = deque(maxlen=_RECENT_LINES)
        self._ending = asyncio.create_task(self._end())

    async def ended(self) -> str:
        """Wait until all of the engine's processes are gone, and say why it ended."""
        status = await asyncio.shield(self._ending)
        since = time.monotonic() - _RECENT_SECONDS
        lines = [line for when, line in self._lines if when >= since]
        return engine_log.root_cause(lines, 128 - status if status < 0 else status)

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGCONT)  # the guard may have been frozen with the rest

    async def _end(self) -> int:
        listening = asyncio.create_task(self._listen())
        status = await self._process.wait()
        if status < 0:  # the guard itself was killed, so its work falls to us
            _signal_session(self._process.pid, signal.SIGTERM)
            await asyncio.wait([listening], timeout=guard.GRACE_SECONDS)
            _signal_session(self._process.pid, signal.SIGKILL)
        await listening
        return status

    async def _listen(self) -> None:
        assert self._process.stdout
        unfinished = b""
        while chunk := await self._process.stdout.read(65536):
            *lines, unfinished = (unfinished[-_MAX_LINE_BYTES:] + chunk).split(b"\n")
            self._take(chunk, lines)
        if unfinished:  # as a progress bar is; our own last line must start a line
            self._take(b"\n", [unfinished])
        if self._json:
            self._write(self._json.flush().encode())

    def _take(self, chunk: bytes, lines: Sequence[bytes]) -> None:
        """`lines` are those that `chunk` completes."""
        texts = [line[:_MAX_LINE_BYTES].decode(errors="replace") for line in lines]
        self._write("".join(map(self._json.feed, texts)).encode() if self._json else chunk)
        for text in texts:
            self._lines.append((time.monotonic(), text))
            self.stage = engine_log.next_stage(self.stage, text)

    def _write(self, data: bytes) -> None:
        # Keep reading when the disk is full or the terminal is gone, or the engine would block.
        with contextlib.suppress(OSError):
            self._log.write(data)
            self._log.flush()


def _signal_session(session: int, number: signal.Signals) -> None:
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, number)


@contextlib.asynccontextmanager
async def running(argv: Sequence[str], env: Mapping[str, str], log: BinaryIO) -> AsyncIterator[Worker]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", guard.__file__, *argv),
        env={**env, LOG_FORMAT_VARIABLE: "json"} if logs.is_json() else dict(env),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,  # the terminal's signals come to us alone, and we stop things in order
    )
    worker = Worker(process, log)
    try:
        yield worker
    finally:
        worker.stop()
        try:
            await worker.ended()
        except asyncio.CancelledError:  # told to stop while stopping, which cannot go any faster
            await worker.ended()
            raise
