"""What the commands print. Users' text never passes through rich's markup."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Literal, Self

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

from kvbaton.cli import logs
from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import API_KEY_VARIABLE
from kvbaton.protocol.probe import ProbeResult

READY = "ready"


def say(line: str) -> None:
    write(f"{logs.remark(line)}\n")


def write(text: str | bytes) -> None:
    """To standard output. A reader that has gone, such as `head`, stops nothing."""
    try:
        if isinstance(text, bytes):
            sys.stdout.buffer.write(text)
        else:
            sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Or Python would try the same bytes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise KvbatonError(f"cannot write to standard output: {error.strerror}") from None


def plain(text: str) -> str:
    """One line with no control characters, whoever wrote the text."""
    return "".join(each if each.isprintable() else " " for each in text)


def say_json(report: object) -> None:
    """Anything that msgspec encodes. It comes out as ASCII, and a number that is not finite as null."""
    say(json.dumps(json.loads(msgspec.json.encode(report)), indent=2))


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A header that starts with `>` aligns its column to the right. Give a cell as `Text` to colour it."""
    built = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        justify: Literal["left", "right"] = "right" if header.startswith(">") else "left"
        built.add_column(Text(plain(header.removeprefix(">"))), justify=justify, overflow="fold")
    for row in rows:
        built.add_row(*(Text(plain(str(cell)), getattr(cell, "style", "")) for cell in row))
    return built


def say_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A `table`. When piped it is plain, with each row on one line however long."""
    console = Console()
    if console.is_terminal:
        console.print(table(headers, rows))
        return
    # Not by rich, which takes a second for every thousand rows.
    lines = [[plain(str(cell)) for cell in row] for row in ([h.removeprefix(">") for h in headers], *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (g + c if h.startswith(">") else c + g for h, c, g in zip(headers, line, gaps, strict=True))
        say("  ".join(cells).rstrip())


@contextmanager
def progress(what: str, total: int | None) -> Iterator[Callable[[], None]]:
    """A bar on standard error, if that is a terminal, which is gone at the end. Each call is one step."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("") if total is None else MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal or console.is_dumb_terminal,
    ) as bar:
        task = bar.add_task(plain(what), total=total)
        yield lambda: bar.advance(task)


def complain(level: Literal["error", "warning"], message: str) -> None:
    """Always one line, and with no control characters, whatever the message quotes."""
    print(logs.complaint(level, plain(message)), file=logs.stderr(), flush=True)


class Loading:
    """Each worker's stage: a live table on a terminal, and elsewhere a line for each change."""

    def __init__(self, workers: Iterable[str]) -> None:
        console = Console()
        self._live = console.is_terminal and not console.is_dumb_terminal and not logs.is_json()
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
    floor = " (the link may be faster: `kvbaton verify` times it)" if probe.bytes_per_second else ""
    return f"Hand-over {probe.prefill} -> {probe.decode} passed: {', '.join(figures)}{floor}"


def curl_line(url: str, model: str, question: Mapping[str, object], *, keyed: bool) -> str:
    """A request to paste into a shell. It names the key's variable, since output ends up in logs."""
    body = {"model": model, **question, "max_tokens": 32}
    target = url + ("/v1/chat/completions" if "messages" in question else "/v1/completions")
    words = shlex.join(["curl", target, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
    return words + (f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if keyed else "")
