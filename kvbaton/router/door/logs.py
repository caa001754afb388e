"""The router's log. Every line passes here, so that no caller need remember what it may say."""

import copy
import logging
import re

from kvbaton.protocol import tracebacks
from kvbaton.protocol.logs import REQUEST_ID, json_line

# Those that see requests. The watch of pods does not, and what Kubernetes tells it is worth reading.
_SERVING = re.compile(r"(kvbaton\.router\.(?!workers\.(mirror|discovery))|uvicorn|asyncio|aiohttp)")
# `faults.described`. The client is told an engine's words, but they may repeat its prompt.
_QUOTED = re.compile(r"""(answered \d+): (['"])(?:\\.|(?!\2).)*\2?""")
# Their tasks outlive the request that happened to start them, and inherit its id.
_OF_THE_FLEET = "kvbaton.router.workers."


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(_safe(record))


class JsonFormatter(logging.Formatter):
    """A record's `fields` join the object. They must hold none of a client's text."""

    def format(self, record: logging.LogRecord) -> str:
        record = _safe(record)
        running = None if record.name.startswith(_OF_THE_FLEET) else REQUEST_ID.get()
        more = {
            "request_id": getattr(record, "request_id", running),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else record.exc_text,
        }
        return json_line(record.created, record.levelname, record.name, record.getMessage(), more)


def _safe(record: logging.LogRecord) -> logging.LogRecord:
    if not _SERVING.match(record.name):
        return record
    message = record.getMessage()
    if record.name == "asyncio":  # what follows shows a task's result, or a callback's arguments
        message = re.split(r"[(\n]", message)[0]
    message = _QUOTED.sub(r"\1", message.rstrip())
    if not message.isprintable():
        message = "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)
    error = record.exc_info and record.exc_info[1]
    frames = tracebacks.without_messages(error) if error else None
    safe = copy.copy(record)
    safe.msg, safe.args, safe.exc_info, safe.exc_text = message, None, None, frames
    return safe
