"""The names by which Mooncake is asked for a peer's buffer, each made ready off the rank's thread."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future


class Peers:
    """For one thread. `answers` says whether a segment's owner is alive, and may block for a minute.

    Mooncake opens a peer inside its first read, under a lock that all reads take. One frozen peer would then
    stop the reads from every other, so it must answer a probe first.
    """

    def __init__(self, answers: Callable[[str], bool]) -> None:
        self._answers = answers
        self._names: dict[tuple[str, str], Future[str | None]] = {}
        self._tenants = Counter[str]()

    def name(self, segment: str, boot: str) -> Future[str | None]:
        """What to call the segment of the worker with this boot id. None if it did not answer."""
        known = self._names.get((segment, boot))
        if known and not (known.done() and known.result() is None):
            return known
        # Mooncake remembers a name's ports and addresses for ever, and has no call to forget them. A worker
        # that gets an earlier one's port is therefore spelled another way: with one more leading zero.
        host, _, port = segment.rpartition(":")
        name = f"{host}:{'0' * self._tenants[segment]}{port}"
        found = self._names[segment, boot] = Future[str | None]()

        def probe() -> None:
            answered = False
            try:
                answered = self._answers(segment)
            finally:
                self._tenants[segment] += answered
                found.set_result(name if answered else None)

        threading.Thread(target=probe, name="kvbaton-probe", daemon=True).start()
        return found
