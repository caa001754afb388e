"""One engine under `serve`: started, watched, and started again at its address when it fails."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from kvbaton.cli import logs, report, watch
from kvbaton.cli.admission import POLL_SECONDS, Admission
from kvbaton.cli.backoff import Backoff
from kvbaton.cli.lifetime import first_of
from kvbaton.cli.worker import running
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.probe import ProbeResult


@dataclass(frozen=True)
class Engine:
    id: str  # as the router will name it
    role: Role
    url: str
    argv: Sequence[str]
    env: Mapping[str, str]
    stall_seconds: int


class Supervisor:
    """Entering it starts the engine, and leaving it ends whichever run is then the latest."""

    def __init__(self, engine: Engine, log: Path) -> None:
        self.engine = engine
        self._path = log
        self._run = contextlib.AsyncExitStack()
        self._backoff = Backoff()

    async def __aenter__(self) -> Self:
        self._log = self._path.open("wb", buffering=0)  # of all its runs, so that `tail -f` goes on
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._log:
            await self._run.aclose()

    @property
    def stage(self) -> str:
        return self._worker.stage

    def stop(self) -> None:
        self._worker.stop()

    async def watch_first_start(self) -> NoReturn:
        """What fails before it has ever served is misconfigured, and another start would fail alike."""

        async def stuck() -> str:
            await watch.until_up(self.engine.url)
            return await self._until_stuck()

        cause = await first_of(self._worker.ended(), stuck())
        raise KvbatonError(f"{self.engine.id} stopped: {cause} (its log: {self._path})")

    async def keep(self, admission: Admission, *, paired: bool) -> NoReturn:
        """Call it as serving begins. `paired` says whether it has hand-overs to prove."""
        name = self.engine.id
        # Nobody watches a restart load, so it has a limit, which the first start cannot know.
        load_seconds = time.monotonic() - self._started + self.engine.stall_seconds
        cause = await first_of(self._worker.ended(), self._until_stuck())
        while (pause := self._backoff.failed(time.monotonic())) is not None:
            admission.admit(name, False)
            line = f"{name} stopped: {cause} (its log: {self._path}). Restarting it in {pause:g} s"
            with contextlib.suppress(OSError):  # a terminal that is gone is no reason to stop serving
                report.complain("warning", line)
            await self._run.aclose()
            with contextlib.suppress(OSError):
                note = logs.remark(line) if logs.is_json() else f"\nkvbaton: {line}\n"
                self._log.write(f"{note}\n".encode(errors="replace"))
            await asyncio.sleep(pause)
            try:
                await self._start()
                cause = await first_of(self._worker.ended(), self._return(admission, load_seconds, paired))
            except KvbatonError as error:
                cause = str(error)
        raise KvbatonError(
            f"{name} failed {self._backoff.failures} times in a row, so serving ends: "
            f"{cause} (its log: {self._path})"
        )

    async def _start(self) -> None:
        self._started = time.monotonic()
        try:
            run = running(self.engine.argv, self.engine.env, self._log)
            self._worker = await self._run.enter_async_context(run)
        except OSError as error:
            raise KvbatonError(f"no process could be started: {error}") from None

    async def _until_stuck(self) -> str:
        return await watch.until_stuck(self.engine.url, self.engine.role, self.engine.stall_seconds)

    async def _return(self, admission: Admission, load_seconds: float, paired: bool) -> str:
        """Bring a new run into service. Returns, or raises, why it is of no use."""
        try:
            async with asyncio.timeout(load_seconds):
                await watch.until_up(self.engine.url)
        except TimeoutError:
            return (
                f"it was still {self.stage} after {load_seconds:.0f} s "
                f"(raise {watch.STALL_VARIABLE} if loading can take that long)"
            )
        return await first_of(self._until_stuck(), self._rejoin(admission, paired))

    async def _rejoin(self, admission: Admission, paired: bool) -> str:
        """It never returns."""
        name = self.engine.id
        probes = await admission.prove(name)
        # With no peer to prove it against, it is still the best that there is, and may serve alone.
        admission.admit(name)
        self._backoff.recovered(time.monotonic())
        if probes:
            _tell(f"{name} is back. {_passed(probes)}")
        elif not paired:
            _tell(f"{name} is back")
        else:
            _tell(f"{name} is back. Its hand-over will be probed when a peer is ready")
            while not (probes := await admission.prove(name)):
                await asyncio.sleep(POLL_SECONDS)
            _tell(_passed(probes))
        return await asyncio.Future[str]()


def _passed(probes: Sequence[ProbeResult]) -> str:
    return "\n".join(map(report.hand_over, probes))


def _tell(line: str) -> None:
    with contextlib.suppress(OSError):
        report.say(line)
