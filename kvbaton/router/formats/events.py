"""Server-sent events as vLLM writes them: `data: JSON`, or a comment, and then a blank line.

In the Responses and Messages APIs, a line with the event's name comes first.
"""

import re
from typing import Any

import msgspec

from kvbaton.protocol.resume import MARK

END = b"\n\n"
DATA = b"data: "
NAME = b"event: "
DONE = b"data: [DONE]\n\n"
ERROR = b'data: {"error"'  # a quote inside a JSON string is escaped, so generated text cannot match
_CHUNK = b'data: {"id"'
_NOTABLE = re.compile(rb'"(?:finish_reason":"|error"|prompt_tokens_details")')
_MARKS = re.compile(re.escape(MARK) + rb"(.*)")  # nor can it hold a line break


class Splitter:
    """Regroups reads into whole events. It never decodes, so a read may end inside a character."""

    def __init__(self) -> None:
        self.partial = b""

    def feed(self, data: bytes) -> bytes:
        """The events that this read completes, joined; empty if there are none."""
        data = self.partial + data
        if data.endswith(END):
            self.partial = b""
            return data
        events, end, self.partial = data.rpartition(END)
        return events + end


def event(payload: bytes) -> bytes:
    return DATA + payload + END


def name_of(event: bytes) -> bytes:
    return event[len(NAME) : event.index(b"\n")] if event.startswith(NAME) else b""


def payload_of(event: bytes) -> bytes:
    return event.partition(DATA)[2].removesuffix(END)


def are_plain(data: bytes) -> bool:
    """Whether a read that begins at an event is whole chunks of a completion, which end nothing.

    Only their marks are the router's business. It must look at a finish, an error, cache hits and `DONE`.
    """
    return (
        data.startswith(_CHUNK)
        and data.endswith(END)
        and not data.endswith(DONE)
        and _NOTABLE.search(data) is None
    )


def unmarked(events: bytes) -> tuple[bytes, bytes | None]:
    """The events without a worker's marks, and those marks joined; None if there are none."""
    parts = _MARKS.split(events)
    return b"".join(parts[::2]), b"".join(parts[1::2]) if len(parts) > 1 else None


def first_result(events: bytes) -> bytes | None:
    """The payload of the first event that shows whether generation began.

    Comments do not, and nor does chat's opening role chunk, which vLLM sends even before an error. Nor does
    usage, which is all that it says of a request that was preempted before its first token.
    """
    for text in events.split(END):
        if text.startswith(DATA) and not _says_nothing(payload := text.removeprefix(DATA)):
            return payload
        if text.startswith(NAME):  # a worker holds these until its engine has answered
            return payload_of(text)
    return None


def _says_nothing(payload: bytes) -> bool:
    if b'"choices":[]' in payload:
        return True
    if b'"role"' not in payload:
        return False
    try:
        choice: dict[str, Any] = msgspec.json.decode(payload)["choices"][0]
        said = {name for name, value in choice["delta"].items() if value}
    except (ValueError, LookupError):
        return False
    return said == {"role"} and not choice.get("finish_reason")
