"""A column of dates and times, however they are spelled."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser

_TIME = re.compile(r"\d:\d\d")
_YEAR_LAST = re.compile(r"(\d\d?)[./-](\d\d?)[./-]\d\d")
# What a cell leaves out is taken from this, and not from today, so that it shows.
_NO_DATE = datetime(1, 1, 1)


def seconds_of(cells: Mapping[int, str]) -> dict[int, float]:
    """Each line's time, in seconds after the earliest. Raises a ValueError that names a line."""
    day_first = _is_day_first(cells)
    moments = {line: _moment(line, cell, day_first) for line, cell in cells.items()}
    if len(lines := {moment.tzinfo is None: line for line, moment in reversed(moments.items())}) > 1:
        raise ValueError(f"line {lines[False]} has a time zone and line {lines[True]} has none: give all one")
    aware = {
        line: moment if moment.tzinfo else moment.replace(tzinfo=UTC) for line, moment in moments.items()
    }
    first = min(aware.values(), default=_NO_DATE)
    return {line: (moment - first).total_seconds() for line, moment in aware.items()}


def _is_day_first(cells: Mapping[int, str]) -> bool:
    """One answer for the whole column. Within a single day it makes no difference."""
    dates = {(int(m[1]), int(m[2])): line for line, cell in cells.items() if (m := _YEAR_LAST.match(cell))}
    day_first = [line for (first, _), line in dates.items() if first > 12]
    month_first = [line for (_, second), line in dates.items() if second > 12]
    if day_first and month_first:
        raise ValueError(
            f"line {day_first[0]} has the day first and line {month_first[0]} the month: write YYYY-MM-DD"
        )
    if len(dates) > 1 and not day_first and not month_first:
        line = max(dates.values())
        raise ValueError(
            f"line {line} has {cells[line]!r}, which may be day or month first: write YYYY-MM-DD"
        )
    return bool(day_first)


def _moment(line: int, cell: str, day_first: bool) -> datetime:
    # Without a time of day, dateutil would take a bare number for a date.
    if _TIME.search(cell):
        with suppress(ValueError):
            return datetime.fromisoformat(cell)  # a hundred times as fast
        with suppress(ValueError, OverflowError):
            dayfirst = day_first and bool(_YEAR_LAST.match(cell))
            moment: datetime = parser.parse(cell, default=_NO_DATE, dayfirst=dayfirst)
            if moment.year != _NO_DATE.year:
                return moment
    raise ValueError(f"line {line} has {cell[:40]!r} for its time: write it like 2023-11-16 18:15:46.68")
