"""A column of dates and times, however they are spelled."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from dateutil import parser

_TIME = re.compile(r"\d:\d\d")
_SECONDS = re.compile(r"\d:\d\d:\d\d")
_YEAR_LAST = re.compile(r"(\d\d?)[./-](\d\d?)[./-](\d\d)(\d\d)?")
# Since 1970, in seconds or their thousandths, millionths or billionths. Smaller numbers could be anything.
_EPOCH = re.compile(r"([12]\d{9})((?:\d{3}){0,3})(?:[.,](\d+))?")
# What a cell leaves out is taken from this, and not from today, so that it shows.
_NO_DATE = datetime(1, 1, 1)


def seconds_of(cells: Mapping[int, str]) -> dict[int, float]:
    """Each line's time, in seconds after the earliest. Raises a ValueError that names a line."""
    day_first = _is_day_first(cells)
    moments = {line: _moment(line, cell, day_first) for line, cell in cells.items()}
    _check_seconds(cells)
    zones = {moment.tzname() or "": line for line, moment in moments.items() if moment.tzinfo}
    if len(zones) > 1 and (name := next((each for each in zones if not each.startswith("UTC")), None)):
        raise ValueError(f"line {zones[name]} is in {name} and others are not: write offsets, like -08:00")
    if len(lines := {moment.tzinfo is None: line for line, moment in reversed(moments.items())}) > 1:
        raise ValueError(f"line {lines[False]} has a time zone and line {lines[True]} has none: give all one")
    aware = {
        line: moment if moment.tzinfo else moment.replace(tzinfo=UTC) for line, moment in moments.items()
    }
    first = min(aware.values(), default=_NO_DATE)
    return {line: (moment - first).total_seconds() for line, moment in aware.items()}


def _check_seconds(cells: Mapping[int, str]) -> None:
    """A spreadsheet may save only the minutes, and each minute's requests would then come at once."""
    if len(set(cells.values())) < len(cells) and not any(
        _SECONDS.search(cell) or _EPOCH.fullmatch(cell) for cell in cells.values()
    ):
        line, cell = next(iter(cells.items()))
        raise ValueError(f"line {line} has {cell[:40]!r}, and no time has seconds: save them with the times")


def _is_day_first(cells: Mapping[int, str]) -> bool:
    """One answer for the whole column. Within a single day it makes no difference."""
    matches = {line: match for line, cell in cells.items() if (match := _YEAR_LAST.match(cell))}
    if len(years := {match[3]: line for line, match in matches.items() if not match[4]}) > 1:
        line = max(years.values())
        raise ValueError(
            f"line {line} has {cells[line]!r}, whose year may be first or last: write YYYY-MM-DD"
        )
    dates = {(int(match[1]), int(match[2])): line for line, match in matches.items()}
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


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    """A name such as CST has several meanings, but its offset does not matter while every line has it."""
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    return timezone(timedelta(0), name) if name else None


def _moment(line: int, cell: str, day_first: bool) -> datetime:
    if epoch := _EPOCH.fullmatch(cell):
        return datetime.fromtimestamp(float(f"{epoch[1]}.{epoch[2]}{epoch[3] or ''}"), UTC)
    # Without a time of day, dateutil would take a bare number for a date.
    if _TIME.search(cell):
        with suppress(ValueError):
            return datetime.fromisoformat(cell)  # a hundred times as fast
        with suppress(ValueError, OverflowError):
            dayfirst = day_first and bool(_YEAR_LAST.match(cell))
            moment: datetime = parser.parse(cell, default=_NO_DATE, dayfirst=dayfirst, tzinfos=_zone)
            if moment.year != _NO_DATE.year:
                return moment
    raise ValueError(f"line {line} has {cell[:40]!r} for its time: write it like 2023-11-16 18:15:46.68")
