"""One engine's part of an answer: which of its events the client may have, and how it ended. No I/O."""

import re
from typing import Literal

from kvbaton.protocol.resume import OBSTACLE
from kvbaton.router.formats import events

Cut = Literal["preemption", "interruption"]  # what ended an answer early

# A quote inside a JSON string is escaped, so generated text can match none of these.
_FINISH = b'"finish_reason":"'
_FAILURE = rb'data: (?P<error>\{"error".*"code": ?(?P<code>5\d\d).*)'
_ABORT = rb'"finish_reason": ?"abort"'  # from an older worker, which does not make an error of it


def obstacle(marks: bytearray | None) -> str | None:
    """Why an answer cannot go on from these marks."""
    if marks is None:
        return "that worker did not name its tokens"
    return f"it has {marks.removeprefix(OBSTACLE).decode()}" if marks.startswith(OBSTACLE) else None


class Part:
    """`stop_reason` is the word by which the worker reports a preemption."""

    def __init__(self, stop_reason: str) -> None:
        self.cut: Cut | None = None
        self.error: tuple[int, bytes] | None = None  # the code and payload of the event that cut it
        self.held = b""  # an ending that is not whole yet
        self.done = False
        self._cuts = re.compile(
            rb'%s|%s|"stop_reason": ?"(?P<preempted>%s)"' % (_FAILURE, _ABORT, stop_reason.encode())
        )

    def whole(self, body: bytes) -> bytes:
        """An unstreamed answer, or nothing if it was cut short."""
        return b"" if self._is_cut_in(body) else body

    def events(self, chunk: bytes, marks: bytearray | None) -> bytes:
        """Those of a read's events that can go out now. An empty read is the end of the connection.

        The event that ends an answer waits for the usage and `DONE`. If they never come, the next engine
        makes all three, since no mark has that event's tokens.
        """
        if not chunk:
            self.cut = None if self.done else "interruption"
            return b""
        self.done = chunk.endswith(events.DONE)
        if self.held:
            chunk, self.held = self.held + chunk, b""
        elif _FINISH not in chunk and events.ERROR not in chunk:
            return chunk
        if not self._is_cut_in(chunk) and (self.done or obstacle(marks)):
            return chunk  # one choice of several must not wait for the others
        ready = _before_ending(chunk)
        self.held = chunk[len(ready) :]
        return ready

    def _is_cut_in(self, document: bytes) -> bool:
        if (found := self._cuts.search(document)) is None:
            return False
        self.cut = "preemption" if found["preempted"] else "interruption"
        self.error = (int(found["code"]), found["error"]) if found["error"] else None
        return True


def _before_ending(chunk: bytes) -> bytes:
    """The events before the first that has a finish reason or an error."""
    at = min(at for word in (_FINISH, events.ERROR) if (at := chunk.find(word)) >= 0)
    before, end, _ = chunk[:at].rpartition(events.END)
    return before + end
