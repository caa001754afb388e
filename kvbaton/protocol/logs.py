"""The lines of a log in JSON, which every component writes and the operator reads."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

from kvbaton.protocol.cluster import ERROR_PREFIX

LogFormat = Literal["text", "json"]

# What a command says for itself. Its error is why the command failed.
COMMAND_LOGGER = "kvbaton"
# A line for each request that ends. It is enabled only with JSON.
ACCESS_LOGGER = "kvbaton.router.access"
# Of the request that the router's running task serves.
REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)


def json_line(time: float, level: str, logger: str, message: str, more: Mapping[str, object]) -> str:
    """Printable ASCII, whatever it quotes. Those of `more` that are None are left out."""
    stamp = datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    fields = {"time": stamp, "level": level, "logger": logger, "message": message}
    rest = {name: value for name, value in more.items() if value is not None and name not in fields}
    return json.dumps(fields | rest, separators=(",", ":"), default=str)


def error_in(line: str) -> str | None:
    """The cause, if this is the line that a failing command ends with, in either format."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return line.partition(ERROR_PREFIX)[2] or None
    ours = (fields.get("level"), fields.get("logger")) == ("ERROR", COMMAND_LOGGER)
    return str(fields.get("message")) if ours else None
