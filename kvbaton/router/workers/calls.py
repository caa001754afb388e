"""The legs that are open on each worker, so that they can be broken when it is lost.

A frozen process closes nothing, and its kernel goes on acknowledging, so no socket option would end them.
"""

import asyncio

from kvbaton.router.workers.exchange import Connection, Exchange
from kvbaton.router.workers.pool import Pool


class Interrupt:
    """A block that another task can end with TimeoutError. To fire it at any other time does nothing."""

    _timeout: asyncio.Timeout | None = None

    @property
    def armed(self) -> bool:
        return self._timeout is not None and not self._timeout.expired()

    def fire(self, after: float = 0) -> None:
        if self._timeout and self.armed:
            self._timeout.reschedule(asyncio.get_running_loop().time() + after)

    async def __aenter__(self) -> None:
        self._timeout = await asyncio.timeout(None).__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: object
    ) -> None:
        timeout, self._timeout = self._timeout, None
        assert timeout
        await timeout.__aexit__(kind, error, None)


class Call(Exchange):
    """One leg."""

    heard = False  # an event has come since the fleet last looked
    severed = ""  # why
    _dialling: Interrupt | None = None

    async def dial(self, pool: Pool, url: str) -> Connection:
        self._dialling = Interrupt()
        async with self._dialling:
            return await pool.connect(url)

    def sever(self, why: str) -> None:
        self.severed = why
        if self._dialling:
            self._dialling.fire()
        self.close()


class Calls:
    """A worker is named by its URL and boot id, since the next process on its address is a stranger."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str], set[Call]] = {}

    def open(self, url: str, boot_id: str) -> Call:
        call = Call()
        self._open.setdefault((url, boot_id), set()).add(call)
        return call

    def close(self, url: str, boot_id: str, call: Call) -> None:
        """This drops an unfinished connection, at which vLLM aborts the request."""
        calls = self._open[url, boot_id]
        calls.remove(call)
        if not calls:
            del self._open[url, boot_id]
        call.close()

    def take_heard(self, url: str, boot_id: str) -> bool:
        """Whether any of the worker's open calls has had an event since this was last asked."""
        heard = False
        for call in self._open.get((url, boot_id), ()):
            heard, call.heard = heard or call.heard, False
        return heard

    def sever(self, url: str, boot_id: str, why: str) -> int:
        """Make the worker's calls end as if its process had died. Returns how many there were."""
        calls = self._open.get((url, boot_id), ())
        for call in calls:
            call.sever(why)
        return len(calls)
