"""Which exports are under way and how each ended. A state machine, with no file, thread or clock."""

from kvbaton.kv_transfer.machine import Endings, Machine, Peer, Timing
from kvbaton.protocol.messages import Message, Release, Report
from kvbaton.protocol.transfer import Receipt


class Ledger(Machine):
    def __init__(self, timing: Timing) -> None:
        super().__init__(timing)
        self._open: dict[str, tuple[str, float]] = {}  # by export id: the request, and when it began
        self._endings = Endings[Receipt]()
        self._unwanted: list[str] = []

    def begin(self, export_id: str, request_id: str, now: float) -> bool:
        """False if the id is in use or has ended, as when a discard has overtaken its request."""
        if export_id in self._open or export_id in self._endings:
            return False
        self._open[export_id] = (request_id, now)
        return True

    def is_open(self, export_id: str) -> bool:
        """While it is, the request's blocks are its own."""
        return export_id in self._open

    def reading(self) -> set[str]:
        """The requests whose blocks must not be freed yet."""
        return {request_id for request_id, _ in self._open.values()}

    def written(self, export_id: str) -> None:
        if not self.is_open(export_id):
            self._unwanted.append(export_id)
        self._end(export_id, None)

    def fail(self, export_id: str, failure: str) -> None:
        self._end(export_id, failure)

    def take_unwanted(self) -> list[str]:
        """The exports whose files are to be removed."""
        unwanted, self._unwanted = self._unwanted, []
        return unwanted

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        if isinstance(message, Release):
            if self._endings.get(message.transfer) == Receipt():
                del self._endings[message.transfer]
                self._unwanted.append(message.transfer)
            self._end(message.transfer, f"dropped them, since {message.reason}")

    def tick(self, now: float) -> None:
        """A disk that hangs must not keep prefill's blocks for ever."""
        for export_id, (_, began) in list(self._open.items()):
            if now - began > self.timing.max_age:
                self._end(export_id, f"did not get them onto the disk within {self.timing.max_age:g} s")

    def report(self, transfer: str) -> Report:
        return Report(transfer, {}, receipt=self._endings.get(transfer))

    def _end(self, export_id: str, failure: str | None) -> None:
        self._open.pop(export_id, None)
        self._endings.record(export_id, Receipt(failure))
