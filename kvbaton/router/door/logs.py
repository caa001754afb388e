"""The router's log. Every line passes here, so that no caller need remember what it may say."""

import logging
import re

from kvbaton.protocol import tracebacks

# Those that see requests. The watch of pods does not, and what Kubernetes tells it is worth reading.
_SERVING = re.compile(r"(kvbaton\.router\.(?!workers\.(mirror|discovery))|uvicorn|asyncio|aiohttp)")
# `faults.described`. The client is told an engine's words, but they may repeat its prompt.
_QUOTED = re.compile(r"""(answered \d+): (['"])(?:\\.|(?!\2).)*\2?""")


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if not _SERVING.match(record.name):
            return super().format(record)
        message = record.getMessage()
        if record.name == "asyncio":  # what follows shows a task's result, or a callback's arguments
            message = re.split(r"[(\n]", message)[0]
        message = _QUOTED.sub(r"\1", message.rstrip())
        if not message.isprintable():
            message = "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)
        error = record.exc_info and record.exc_info[1]
        frames = tracebacks.without_messages(error) if error else None
        safe = {"msg": message, "args": None, "exc_info": None, "exc_text": frames}
        return super().format(logging.makeLogRecord(vars(record) | safe))
