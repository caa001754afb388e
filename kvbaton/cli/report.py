"""What the commands print. Users' text never passes through rich's markup."""

import json
import logging
import shlex
import sys
import time
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Literal, Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kvbaton.protocol.cluster import API_KEY_VARIABLE, ERROR_PREFIX
from kvbaton.protocol.probe import ProbeResult
from kvbaton.router.door import logs

READY = "ready"
# Kubernetes keeps the last 2048 bytes of a failed container's output, and an error must fit them whole.
_MAX_LINE_BYTES = 1900
_PREFIXES = {"error": ERROR_PREFIX, "warning": "kvbaton: warning: "}


def say(line: str) -> None:
    print(line, flush=True)


def complain(level: Literal["error", "warning"], message: str) -> None:
    """Always one line, and with no control characters, whatever the message quotes."""
    line = "".join(each if each.isprintable() else " " for each in message)
    encoded = (_PREFIXES[level] + line).encode()
    if len(encoded) > _MAX_LINE_BYTES:  # the cure is at the end, so the middle goes
        encoded = encoded[: _MAX_LINE_BYTES - 305] + b" ... " + encoded[-300:]
    print(encoded.decode(errors="ignore"), file=sys.stderr, flush=True)


def send_log_to(handler: logging.Handler) -> None:
    """This process's own log, which is the router's."""
    handler.setFormatter(logs.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("kvbaton").setLevel(logging.INFO)


class Loading:
    """Each worker's stage: a live table on a terminal, and elsewhere a line for each change."""

    def __init__(self, workers: Iterable[str]) -> None:
        console = Console()
        self._live = console.is_terminal and not console.is_dumb_terminal
        self._table = Progress(
            SpinnerColumn(finished_text="[green]+"),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            TextColumn("{task.fields[stage]}", markup=False),
            console=console,
            refresh_per_second=4,
        )
        self._rows = {worker: self._table.add_task(worker, total=1, stage="") for worker in workers}
        self._stages: dict[str, str] = {}
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._table.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._live:
            self._table.stop()

    def show(self, worker: str, stage: str) -> None:
        if self._stages.get(worker) == stage:
            return
        self._stages[worker] = stage
        self._table.update(self._rows[worker], stage=stage, completed=stage == READY)
        if not self._live:
            say(f"{time.monotonic() - self._began:4.0f} s  {worker}: {stage}")


def hand_over(probe: ProbeResult) -> str:
    figures = [f"{probe.tokens} tokens as {probe.codec} over {probe.transport}"]
    if probe.wire_bytes and probe.raw_bytes:
        share = probe.wire_bytes / probe.raw_bytes
        figures.append(f"{probe.wire_bytes:,} bytes ({share:.2f} of the raw cache)")
    if probe.bytes_per_second is not None:
        figures.append(f"{probe.bytes_per_second / 1e6:,.1f} MB/s")
    if probe.codec_error is not None:
        figures.append(f"codec error {probe.codec_error:.2%}")
    if probe.logprob_gap is not None:
        figures.append(f"logprob gap {probe.logprob_gap:.2g}")
    return f"Hand-over {probe.prefill} -> {probe.decode} passed: {', '.join(figures)}"


def curl_line(url: str, model: str, question: Mapping[str, object], *, keyed: bool) -> str:
    """A request to paste into a shell. It names the key's variable, since output ends up in logs."""
    body = {"model": model, **question, "max_tokens": 32}
    target = url + ("/v1/chat/completions" if "messages" in question else "/v1/completions")
    words = shlex.join(["curl", target, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
    return words + (f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if keyed else "")
