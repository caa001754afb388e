"""A column of dates and times, however they are spelled."""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from dateutil import parser

_TIME = re.compile(r"\d:\d\d")
_SECONDS = re.compile(r"\d:\d\d:\d\d")
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,:]\d+)?)?(?:\s*[AaPp]\.? ?[Mm]\b\.?)?"
_OFFSET = r"[+-]\d\d?(?::?\d\d)?"
_TIME_OF_DAY = re.compile(rf"{_CLOCK}(?:\s*{_OFFSET}(?![\d/.-]))?")
_YEAR_LAST = re.compile(r"(?<!\d)(\d\d?)\W+(\d\d?)\W+(\d\d)(\d\d)?(?!\d)")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d[\d.:+Z-]*")
# What dateutil refuses or misreads, and how it takes the same. They apply in this order.
_RESPELLINGS = [
    (re.compile(spelled), plain)
    for spelled, plain in (
        ("\u2212", "-"),
        (r"\s@\s", " "),  # Kibana
        (r"^(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일] ?", r"\1-\2-\3 "),
        (r"(/\d{4}):(?=\d\d:)", r"\1 "),  # Apache
        (r"^(\d{8})[T _-]?(\d\d)(\d\d)(\d\d)(?!\d)", r"\1 \2:\3:\4"),  # ISO 8601's basic form
        (r"^(\d\d)(\d\d)(\d\d) (?=\d\d?:)", r"\1/\2/\3 "),
        (r"^([^\s:]{6,}[ T])(\d\d?)\.(\d\d)\.(\d\d)(?![\d:])", r"\1\2:\3:\4"),  # Oracle, and Finnish
        # dateutil gives GMT+1 the sign of a TZ variable, the reverse of what everyone else means.
        (rf"({_CLOCK})\s*\(?[A-Z]{{3,5}} ?({_OFFSET})\)?", r"\1 \2"),
        # A name adds nothing to an offset. Go, Java and JavaScript write both.
        (rf"({_CLOCK}\s*{_OFFSET})(?: [A-Z]{{3,5}}| [+-]\d+| ?\[.*\]| \(.*\))(?: m=\S+)?$", r"\1"),
    )
]
# Since 1970, in seconds or their thousandths, millionths or billionths. Smaller numbers could be anything.
_EPOCH = re.compile(r"([12]\d{9})((?:\d{3}){0,3})(?:[.,](\d+))?")
# What a cell leaves out is taken from this, and not from today, so that it shows.
_NO_DATE = datetime(1, 1, 1)


def seconds_of(cells: Mapping[int, str]) -> dict[int, float]:
    """Each line's time, in seconds after the earliest. Raises a ValueError that names a line."""
    plain = {line: _respelled(cell) for line, cell in cells.items()}
    dates = {line: date for line, cell in plain.items() if (date := _year_last(cell))}
    day_first = _is_day_first(dates, cells)
    moments: dict[int, datetime] = {}
    for line, cell in plain.items():
        if not (moment := _moment(cell, day_first and line in dates)):
            raise ValueError(
                f"line {line} has {cells[line][:40]!r} for its time: write it like 2023-11-16 18:15:46.68"
            )
        moments[line] = moment
    _check_seconds(plain)
    _check_hours(moments, plain)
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


def _respelled(cell: str) -> str:
    if not _ISO.fullmatch(cell):
        for spelled, plain in _RESPELLINGS:
            cell = spelled.sub(plain, cell)
    return cell


def _year_last(cell: str) -> re.Match[str] | None:
    """A date in numbers that does not begin with a whole year, wherever it stands in the cell."""
    return None if _ISO.fullmatch(cell) else _YEAR_LAST.search(_TIME_OF_DAY.sub("T", cell))


def _check_hours(moments: Mapping[int, datetime], cells: Mapping[int, str]) -> None:
    """A 12-hour clock that lost its AM and PM goes from 12 to 1 in a day, and from 11 to 12 overnight."""
    if not all(1 <= moment.hour <= 12 for moment in moments.values()):
        return
    for pair in itertools.pairwise(moments):
        other, twelve = sorted(pair, key=lambda line: moments[line].hour)
        days = (moments[twelve].date() - moments[other].date()).days
        jumps = moments[twelve].hour == 12 and (moments[other].hour, days) in ((1, 0), (11, 1))
        if jumps and _TIME.search(cell := cells[pair[1]]) and not re.search(r"(?i)[ap]\.? ?m\b", cell):
            raise ValueError(f"line {pair[1]} has {cell[:40]!r}, which may be AM or PM: use a 24-hour clock")


def _check_seconds(cells: Mapping[int, str]) -> None:
    """A spreadsheet may save only the minutes, and each minute's requests would then come at once."""
    if len(set(cells.values())) < len(cells) and not any(
        _SECONDS.search(cell) or _EPOCH.fullmatch(cell) for cell in cells.values()
    ):
        line, cell = next(iter(cells.items()))
        raise ValueError(f"line {line} has {cell[:40]!r}, and no time has seconds: save them with the times")


def _is_day_first(matches: Mapping[int, re.Match[str]], cells: Mapping[int, str]) -> bool:
    """One answer for the whole column. Within a single day it makes no difference."""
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


def _moment(cell: str, day_first: bool) -> datetime | None:
    if epoch := _EPOCH.fullmatch(cell):
        return datetime.fromtimestamp(float(f"{epoch[1]}.{epoch[2]}{epoch[3] or ''}"), UTC)
    # Without a time of day, dateutil would take a bare number for a date.
    if _TIME.search(cell):
        with suppress(ValueError):
            return datetime.fromisoformat(cell)  # a hundred times as fast
        with suppress(ValueError, OverflowError):
            moment: datetime = parser.parse(cell, default=_NO_DATE, dayfirst=day_first, tzinfos=_zone)
            if moment.year != _NO_DATE.year:
                return moment
    return None
