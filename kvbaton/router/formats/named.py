"""Streams of named events, as the Responses and Messages APIs have. No I/O.

A worker frames them with unnamed events, which are for the router alone (`protocol/resume.py`). Nothing here
searches inside a named one for those: it may repeat any JSON of the client's, such as a tool's schema.
"""

import msgspec

from kvbaton.protocol.resume import ENDING
from kvbaton.router.errors import MESSAGES_PATH, error_code, error_json
from kvbaton.router.formats import events, part, rewrite
from kvbaton.router.formats.body import Fields, field, raw, split_object

# The events that bring in new ids, and the member that has them.
_INTRODUCTIONS = {b"response.created": "response", b"response.output_item.added": "item"}
_OPENING_TIME = "created_at"
_REPEATS = (b"response.in_progress", *rewrite.RESPONSE_ENDINGS)  # of the response, with that time


class Part(part.Part):
    """With an `error` and no `cut`, an engine has refused the request in mid-stream."""

    def whole(self, body: bytes) -> bytes:
        return body  # a worker makes a stream of a preemption, and an error of an abort

    def events(self, chunk: bytes, marks: bytearray | None) -> bytes:
        if not chunk:
            self.cut = None if self.done else "interruption"
        ready = b""
        for text in chunk.split(events.END)[:-1]:
            event = text + events.END
            if self.cut or self.done:
                break
            if event == events.DONE:
                ready, self.held, self.done = ready + self.held.removeprefix(ENDING), b"", True
            elif self.held or event == ENDING:
                self.held += event
            elif not event.startswith(events.DATA):
                ready += event
            elif not self._is_cut_in(event):
                payload = text.removeprefix(events.DATA)
                self.error, self.done = (error_code(payload), payload), True
        return ready


class Transcript:
    """What the client has been told. An engine that takes over tells it all again, under ids of its own."""

    def __init__(self) -> None:
        self.count = 0  # of events
        self._told: dict[int, list[bytes]] = {}  # the ids that an event brought in, by its number
        self._created: Fields = {}
        self.rewind()

    def rewind(self) -> None:
        """The next events are another engine's, from its first."""
        self._seen, self._took_over = 0, bool(self.count)
        self._renamed: list[tuple[bytes, bytes]] = []

    def news(self, chunk: bytes) -> bytes:
        """Of these whole events, those that the client lacks, with the ids that it knows."""
        return b"".join(self._new(text + events.END) for text in chunk.split(events.END)[:-1])

    def _new(self, event: bytes) -> bytes:
        if not event.startswith(events.NAME):
            return event
        name, number = events.name_of(event), self._seen
        self._seen += 1
        if member := _INTRODUCTIONS.get(name):
            subject = split_object(split_object(events.payload_of(event))[member])
            ids = [bytes(subject[key]) for key in ("id", "call_id") if field(subject, key)]
            pairs = zip(ids, self._told.setdefault(number, ids), strict=False)
            self._renamed += [(own, told) for own, told in pairs if own != told]
            if _OPENING_TIME in subject:
                self._created = self._created or {_OPENING_TIME: subject[_OPENING_TIME]}
        if number < self.count:
            return b""
        self.count += 1
        for own, told in self._renamed:
            event = event.replace(own, told)
        if self._took_over and name in _REPEATS:
            return rewrite.named(event, lambda subject: subject | self._created)
        return event


def error_event(path: str, status: int, message: str, number: int) -> bytes:
    """`number` counts the events before it."""
    error = error_json(status, message, path)
    if path != MESSAGES_PATH:
        # The documented members, and also `error`, without which OpenAI's client raises nothing.
        documented = {"type": "error", "code": str(status), "message": message, "param": None}
        members = {name: raw(value) for name, value in (documented | {"sequence_number": number}).items()}
        error = msgspec.json.encode(members | split_object(error))
    return events.NAME + b"error\n" + events.event(error)
