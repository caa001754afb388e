"""Turns what other code prints into lines of JSON.

An engine's output comes from vLLM's loggers, uvicorn's, C++ libraries and Python itself. No setting reaches
them all, so it is converted where it is read. Text is only ever a message, so none can forge an object.
"""

import io
import re
import time
from dataclasses import dataclass, field
from typing import TextIO

from kvbaton.protocol.logs import json_line

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PROCESS = re.compile(r"(?:\((?P<name>\S+) pid=\d+(?:, ip=\S+)?\) )*(?:\[rank\d+\]: ?)?")
_LEVEL = "(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL)"
_STAMP = r"[\d-]+ [\d:.]+"
# Each prefix, and its logger unless it names one. None can name the logger of the command itself.
_PREFIXES = [
    (re.compile(rf"{_LEVEL} {_STAMP} \[(?P<source>\S+\.py:\d+)\] ?"), "vllm"),
    (re.compile(rf"{_LEVEL} {_STAMP} \[(?!kvbaton\])(?P<logger>[\w.]+)\] ?"), ""),  # engine/logs.py
    (re.compile(rf"{_LEVEL}:(?!kvbaton:)(?P<logger>[\w.]+):"), ""),  # Python's default
    (re.compile(rf"{_LEVEL}: +(?!Logging before)"), "uvicorn"),
    (re.compile(r"\[?(?P<level>[IWEF])\d{4,8} [\d:.]+ +(?:\d+ )?(?P<source>\S+:\d+)\] ?"), "native"),  # glog
    (re.compile(r"(?P<source>\S+:\d+): (?=\w*(?P<level>W)arning: )"), "py.warnings"),
]
_INITIALS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL"}
_TRACEBACK = "Traceback (most recent call last):"
_MAX_LINES = 200  # of one message

# vLLM puts a prefix before the router's id, and after it a prompt's or a turn's index and random digits.
_REQUEST = re.compile(r"(?<![-\w/])(chatcmpl-|cmpl-|resp_)([-\w.:/+=@]*[-\w/+=@])", re.ASCII)
_INDEXES = {"chatcmpl-": "", "cmpl-": r"-\d+", "resp_": r"_\d+"}
_RANDOM = "(-[0-9a-f]{8})?"
# A client's id may end like either, so only where a line comes from tells what has been added by then.
_BEFORE_INDEX = re.compile(r"\b(serving|http|exception|vllm_error|validation|request_logger)\.py:")
_BEFORE_RANDOM = "Received request "


@dataclass(frozen=True)
class _Origin:
    process: str | None
    level: str = "INFO"
    logger: str = "output"
    source: str | None = None


@dataclass
class _Message:
    origin: _Origin
    lines: list[str] = field(default_factory=list)


class Converter:
    """Of one stream. The lines of one message, such as a traceback, become one object."""

    def __init__(self) -> None:
        self._open: _Message | None = None

    def feed(self, line: str) -> str:
        """`line` has no newline. Returns the lines of JSON that it completes."""
        origin, text = _parsed(line)
        traceback = _Origin(origin.process, "ERROR", "traceback")
        if origin.logger == "output" and (text == _TRACEBACK or self._is_open(traceback)):
            origin, goes_on = traceback, text == _TRACEBACK or text.startswith(" ")
        else:  # vLLM ends each line of a message but the last with a carriage return
            goes_on = origin.logger != "output" and line.endswith("\r")
        done = "" if self._is_open(origin) else self.flush()
        self._open = self._open or _Message(origin)
        self._open.lines.append(text)
        return done if goes_on and len(self._open.lines) < _MAX_LINES else done + self.flush()

    def flush(self) -> str:
        message, self._open = self._open, None
        if message is None or not (text := "\n".join(message.lines).strip("\n")):
            return ""
        origin = message.origin
        more = {
            "request_id": _request_id(text, origin.source or ""),
            "process": origin.process,
            "source": origin.source,
        }
        return json_line(time.time(), origin.level, origin.logger, text, more) + "\n"

    def _is_open(self, origin: _Origin) -> bool:
        return self._open is not None and self._open.origin == origin


class Converted(io.TextIOBase):
    """Stands in for standard error, which libraries write to as they please."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._converter = Converter()
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self.stream.write("".join(map(self._converter.feed, lines)))
        self.stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self.stream.fileno()


def _parsed(line: str) -> tuple[_Origin, str]:
    line = _COLOUR.sub("", line).rstrip()
    process = _PROCESS.match(line)
    assert process  # every part of it is optional
    line = line[process.end() :]
    for pattern, logger in _PREFIXES:
        if match := pattern.match(line):
            found = match.groupdict()
            level = _INITIALS.get(found["level"], found["level"])
            origin = _Origin(process["name"], level, found.get("logger", logger), found.get("source"))
            return origin, line[match.end() :]
    if "\r" in line:  # a progress bar rewrites its line, and only the last state stands
        return _parsed(line.rpartition("\r")[2])
    return _Origin(process["name"]), line


def _request_id(text: str, source: str) -> str | None:
    """Only of a message that is about one request."""

    def added(prefix: str) -> str:
        if text.startswith(_BEFORE_RANDOM):
            return _INDEXES[prefix]
        return "" if _BEFORE_INDEX.search(source) else _INDEXES[prefix] + _RANDOM

    ids = {re.sub(f"{added(prefix)}$", "", rest) for prefix, rest in _REQUEST.findall(text)}
    return ids.pop() if len(ids) == 1 else None
