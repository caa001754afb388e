"""Lays a report out: whole for a pipe, and for a terminal with as much as fits, the totals first."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from kvbaton.cli.report import plain, say, say_table, table
from kvbaton.cli.top.rates import Figures, Report, Worker

_UNKNOWN = "-"
_GAP = 2  # between columns
_FULL = 0.9  # of a cache, from which it is coloured
_SHORTEST_NAME = 12


def amount(value: float | None) -> str:
    """In at most five characters, up to 10^15."""
    if value is None:
        return _UNKNOWN
    for unit in ("", "k", "M", "G", "T"):
        if value < 999.5:
            break
        value /= 1000 if unit != "T" else 1
    if isinstance(value, int) or not value or value >= 99.95:
        return f"{value:.0f}{unit}"
    return f"{value:.1f}{unit}" if value >= 0.095 else f"{max(value, 0.01):.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _UNKNOWN
    if seconds >= 0.9995:
        return f"{seconds:.1f}s"
    return f"{seconds * 1000:.{int(seconds < 0.00995)}f}ms"


def _percent(share: float | None) -> str:
    return _UNKNOWN if share is None else f"{share:.0%}"


def _marked(text: str, style: str, when: object) -> Text:
    return Text(text, style if when else "")


class _Column(NamedTuple):
    header: str
    need: int  # on a narrow terminal, the highest go first
    cell: Callable[[Figures], str | Text]


_COLUMNS = (
    _Column(">INFLIGHT", 12, lambda f: amount(f.inflight)),
    _Column(">BACKLOG", 3, lambda f: amount(f.backlog_tokens)),
    _Column(">RUN", 7, lambda f: amount(f.running)),
    _Column(">WAIT", 1, lambda f: amount(f.waiting)),
    _Column(">BUSY", 2, lambda f: _percent(f.busy)),
    _Column(">CACHE", 0, lambda f: _marked(_percent(f.cache_used), "yellow", (f.cache_used or 0) >= _FULL)),
    _Column(">HITS", 5, lambda f: _percent(f.cache_hits)),
    _Column(">REQ/S", 14, lambda f: amount(f.requests_per_second)),
    _Column(">IN/S", 9, lambda f: amount(f.computed_tokens_per_second)),
    _Column(">OUT/S", 8, lambda f: amount(f.generated_tokens_per_second)),
    _Column(">HAND/S", 6, lambda f: amount(f.handovers_per_second)),
    _Column(">FAIL/S", 13, lambda f: _marked(amount(n := f.failed_handovers_per_second), "red", n)),
    _Column(">BYTES/S", 11, lambda f: amount(f.wire_bytes_per_second)),
    _Column(">GAP50", 4, lambda f: duration(f.token_gap_seconds.p50 if f.token_gap_seconds else None)),
    _Column(">GAP99", 10, lambda f: duration(f.token_gap_seconds.p99 if f.token_gap_seconds else None)),
)
_HEADERS = ("WORKER", "STATE", *(column.header for column in _COLUMNS), "NODE")
_NEEDS = (-2, -1, *(column.need for column in _COLUMNS), 15)


def say_report(url: str, report: Report) -> None:
    for line in _heading(url, report):
        say(line.plain)
    say_table(_HEADERS, _rows(report, _in_order(report.workers)))
    say(_one_router(_HEADERS))


def _one_router(headers: Sequence[str]) -> str:
    own = [name for name in ("INFLIGHT", "BACKLOG") if f">{name}" in headers]
    names = " and ".join(", ".join(['"This router"', *own]).rsplit(", ", 1))
    return f"With several routers, {names} count{'' if own else 's'} only one."


@dataclass(frozen=True)
class Screen:
    url: str
    report: Report
    trouble: str = ""  # why the report is old

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, height, report = options.max_width, options.height or options.size.height, self.report
        title, *rest = _heading(self.url, report)
        title.truncate(width, overflow="crop")
        trouble = Text(plain(self.trouble), "bold red").wrap(console, width)[:3] if self.trouble else []
        lines = [*trouble, title, *(part for line in rest for part in line.wrap(console, width))]
        room = height - 1 - len(report.totals)
        if len(lines) > room:
            lines.remove(title)
            del lines[max(room, bool(trouble)) :]
        room -= len(lines)
        shown = report.workers if len(report.workers) <= room else _foremost(report.workers, room - 1)
        yield from lines
        headers, rows = _narrowed(_rows(report, _in_order(shown)), width)
        grid = table(headers, rows)
        grid.style = "dim" if self.trouble else ""
        for column in grid.columns:
            column.no_wrap, column.overflow = True, "crop"
        yield grid
        if room > len(shown):
            left = len(report.workers) - len(shown)
            note = f"{left} more workers, which --json or a pipe lists." if left else _one_router(headers)
            yield Text(note, "dim", no_wrap=True, overflow="crop")


def _heading(url: str, report: Report) -> Iterator[Text]:
    over = f"over {report.seconds:.1f} s" if report.seconds else "measuring"
    yield Text(plain("  ".join(filter(None, (url, report.model, over)))), "bold")
    router = report.router
    ended, first = router.requests_per_second or {}, router.first_token_seconds
    facts = [Text(f"{amount(ended.get('served'))} served/s")]
    facts += [
        _marked(f"{amount(rate)} {plain(outcome)}/s", "red", outcome in ("failed", "shed"))
        for outcome, rate in ended.items()
        if rate and outcome != "served"
    ]
    facts.append(_marked(f"{router.queued} queued", "yellow", router.queued))
    facts.append(
        Text("first token " + (f"p50 {duration(first.p50)} p99 {duration(first.p99)}" if first else "-"))
    )
    yield Text("This router: ") + Text(", ").join(facts)
    # Said here too, since a narrow terminal has no column for it.
    if failed := sum(total.figures.failed_handovers_per_second or 0 for total in report.totals.values()):
        yield Text(f"Hand-overs are failing, {amount(failed)} a second: try `kvbaton verify`.", "red")
    if silent := sum(each.state == "ready" and each.figures.running is None for each in report.workers):
        yield Text(f"The totals lack {silent} of the ready workers, which gave no figures.", "yellow")


def _rows(report: Report, workers: Sequence[Worker]) -> list[list[str | Text]]:
    rows: list[list[str | Text]] = []
    for role, total in report.totals.items():
        state = _marked(f"{total.ready}/{total.workers} ready", "yellow", total.ready < total.workers)
        cells = [f"all {role}", state, *(column.cell(total.figures) for column in _COLUMNS), _UNKNOWN]
        rows.append([Text(str(cell), f"bold {getattr(cell, 'style', '')}") for cell in cells])
    for each in workers:
        state = Text(plain(each.state), "green" if each.state == "ready" else "yellow")
        figures = (column.cell(each.figures) for column in _COLUMNS)
        rows.append([plain(each.id), state, *figures, plain(each.node or _UNKNOWN)])
    return rows


def _in_order(workers: Sequence[Worker]) -> list[Worker]:
    """Prefill first, and 2 before 10."""

    def place(worker: Worker) -> tuple[bool, str]:
        return worker.role != "prefill", re.sub(r"\d+", lambda number: number[0].zfill(9), worker.id)

    return sorted(workers, key=place)


def _foremost(workers: Sequence[Worker], count: int) -> list[Worker]:
    """Those in trouble, and then the most loaded of each role in turn."""

    def is_well(worker: Worker) -> bool:
        own = worker.figures
        return worker.state == "ready" and own.running is not None and not own.failed_handovers_per_second

    def load(worker: Worker) -> int:
        return (worker.figures.running or 0) + (worker.figures.waiting or 0)

    ranked = sorted(_in_order(workers), key=load, reverse=True)
    roles = ([each for each in ranked if each.role == role] for role in ("prefill", "decode"))
    return sorted(filter(None, chain(*zip_longest(*roles))), key=is_well)[: max(0, count)]


def _narrowed(rows: list[list[str | Text]], width: int) -> tuple[list[str], list[list[str | Text]]]:
    """The headers and cells of the columns that fit. A name keeps its end, where pods' names differ."""
    longest = max(_SHORTEST_NAME, width // 4)
    for row in rows:
        if cell_len(name := str(row[0])) > longest:
            name = name[-longest:]
            while cell_len(name) > longest - 2:
                name = name[1:]
            row[0] = ".." + name
    kept: list[int] = []
    used = -_GAP
    for index in sorted(range(len(_HEADERS)), key=_NEEDS.__getitem__):
        cells = (_HEADERS[index].removeprefix(">"), *(str(row[index]) for row in rows))
        used += _GAP + max(map(cell_len, cells))
        if kept and used > width:
            break
        kept.append(index)
    kept.sort()
    return [_HEADERS[index] for index in kept], [[row[index] for index in kept] for row in rows]
