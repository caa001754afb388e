"""An engine's log: keeps clients' text out of it, and gives each line a level.

vLLM's server logs no request by default, but its warnings and errors quote the ones that it finds fault with.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any

from kvbaton.protocol import tracebacks

# Those that see requests. Why an engine died is logged by others, and stays as it is.
_SERVING = re.compile(
    r"uvicorn\.error|vllm\.(entrypoints\.(?!launcher|cli)|renderers|parser|tool_parsers|reasoning|multimodal"
    r"|sampling_params|v1\.structured_output|v1\.engine\.(detokenizer|input_processor))"
)
_REQUEST_ID = re.compile(r"(chatcmpl-|cmpl-|resp_)[-\w.:/+=@]+", re.ASCII)


class _Withheld:
    def __init__(self, value: object) -> None:
        self._kind = type(value).__name__

    def __repr__(self) -> str:
        return f"<{self._kind} withheld>"


class _Levelled(logging.Formatter):
    """As vLLM's own, with the logger's name in place of the file's. `cli/json_log.py` reads it."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname} {self.formatTime(record, '%m-%d %H:%M:%S')} [{record.name}] "
        return prefix + super().format(record).replace("\n", "\r\n" + prefix)


def show_levels() -> None:
    """vLLM sets up only its own loggers. Ours, and other libraries', would print the bare message."""
    if logging.lastResort:
        logging.lastResort.setFormatter(_Levelled())


def withhold_requests() -> None:
    """For a server that has started, so that what stops one from starting is still told in full."""
    if logging.getLogger("vllm").isEnabledFor(logging.DEBUG):
        return
    make = logging.getLogRecordFactory()

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if record.name and record.levelno >= logging.WARNING and _SERVING.match(record.name):
            _withhold(record)
        return record

    logging.setLogRecordFactory(make_record)


def _withhold(record: logging.LogRecord) -> None:
    if not isinstance(record.msg, str):
        record.msg = _Withheld(record.msg)
    if isinstance(record.args, Mapping) and "%(" in str(record.msg):
        record.args = {name: _shown(value) for name, value in record.args.items()}
    elif record.args:
        values = record.args if isinstance(record.args, tuple) else (record.args,)
        record.args = tuple(map(_shown, values))
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info, record.exc_text = None, tracebacks.without_messages(error)


def _shown(value: object) -> object:
    is_id = isinstance(value, str) and _REQUEST_ID.fullmatch(value)
    return value if is_id or value is None or isinstance(value, int | float) else _Withheld(value)
