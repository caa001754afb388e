"""The format of all that a command and its engines write: text, or one JSON object a line."""

import logging
import sys
import time
from typing import Literal, TextIO

from kvbaton.cli.json_log import Converted
from kvbaton.protocol.cluster import ERROR_PREFIX
from kvbaton.protocol.logs import ACCESS_LOGGER, COMMAND_LOGGER, LogFormat, json_line
from kvbaton.router.door.logs import Formatter, JsonFormatter

# Kubernetes keeps the last 2048 bytes of a failed container's output, and an error must fit them whole.
_MAX_LINE_BYTES = 1900
_PREFIXES = {"error": ERROR_PREFIX, "warning": "kvbaton: warning: "}


def use_format(log_format: LogFormat | None) -> None:
    """For the rest of this process's life."""
    if log_format == "json" and not is_json():
        logging.lastResort = logging.StreamHandler(sys.stderr)
        logging.lastResort.setLevel(logging.WARNING)
        logging.lastResort.setFormatter(JsonFormatter())
        sys.stderr = Converted(sys.stderr)


def is_json() -> bool:
    return isinstance(sys.stderr, Converted)


def stderr() -> TextIO:
    """For lines that are in the right format already."""
    return sys.stderr.stream if isinstance(sys.stderr, Converted) else sys.stderr


def send_log_to(handler: logging.Handler | None = None) -> None:
    """This process's own log, which is the router's or the operator's. The default is standard error."""
    handler = handler or logging.StreamHandler(stderr())
    handler.setFormatter(JsonFormatter() if is_json() else Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("kvbaton").setLevel(logging.INFO)
    logging.getLogger(ACCESS_LOGGER).setLevel(logging.INFO if is_json() else logging.WARNING)


def remark(text: str) -> str:
    return _json("info", text) if is_json() else text


def complaint(level: Literal["error", "warning"], text: str) -> str:
    """`text` is printable."""
    shown, kept = text, min(len(text), _MAX_LINE_BYTES)
    while True:
        line = _json(level, shown) if is_json() else _PREFIXES[level] + shown
        if len(line.encode()) <= _MAX_LINE_BYTES:
            return line
        kept = kept * 19 // 20
        tail = kept // 6  # the cure is at the end, so the middle goes
        shown = f"{text[: kept - tail]} ... {text[-tail:]}"


def _json(level: str, message: str) -> str:
    return json_line(time.time(), level.upper(), COMMAND_LOGGER, message, {})
