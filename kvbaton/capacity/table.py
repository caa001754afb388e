"""Columns of a CSV file as people save it: the first a time, and the others counts."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

_MOST_TITLE_LINES = 1000
_TIME = re.compile(r"\d[:.]\d\d|\d{6}")
_SPLIT_NUMBER = re.compile(r"(^[1-9]\d{0,2}|:\d\d),\d{3}$")


class NoHeaderError(ValueError):
    """Its text names the line that came nearest, if any did."""


def name_of(text: str) -> str:
    """What is the same in `hash_ids`, `hashIds` and `Hash IDs`."""
    return re.sub(r"[\W_]", "", text).lower()


def rows(text: str, names: Sequence[str]) -> dict[int, list[str]]:
    """Each row's cells of these columns, by its line. Raises a ValueError that names a line."""
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, header = _header(lines, names)
    if twice := [name for name in names if header.count(name_of(name)) > 1]:
        raise ValueError(f"line {start} has two columns named {twice[0]}: keep one")
    columns = [header.index(name_of(name)) for name in names]
    for number, line in enumerate(lines[: start - 1], 1):
        if _is_row(line, delimiter, columns):
            raise ValueError(f"line {number} is a row above the header of line {start}: put the header first")
    found = {
        number: cells
        for number, cells in _records(lines, start, delimiter, columns)
        # Files that were joined have the header again.
        if any(cells) and not (_title(cells[0]) == header[0] and list(map(_title, cells)) == header)
    }
    fewest = min(map(len, [header, *found.values()]))
    for number, cells in found.items():
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            size = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
            raise ValueError(f"line {number} has {size}, and its header has {len(header)}")
        if delimiter == "," and len(cells) > fewest and (pair := _split_number(cells, columns)):
            raise ValueError(f"line {number} has {pair!r}, which may be one cell or two: drop the comma")
    return {number: [cells[column] for column in columns] for number, cells in found.items()}


def _records(
    lines: Sequence[str], start: int, delimiter: str, columns: Sequence[int]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    number = start + 1  # where the next record begins
    try:
        for record in reader:
            end = start + reader.line_num
            # `strict` would not do: two stray quotes make a valid cell of all the rows between them.
            if (
                end > number
                and sum(_is_row(each, delimiter, columns) for each in lines[number - 1 : end]) > 1
            ):
                raise ValueError(f"line {number} opens a quote that takes in the rows below it: close it")
            yield number, [cell.strip() for cell in record]
            number = end + 1
    except csv.Error as error:
        raise ValueError(f"line {number} is not CSV ({error}): check its quotes") from error


def _is_row(line: str, delimiter: str, columns: Sequence[int]) -> bool:
    """Whether the line could be one by itself, with its quotes or without them."""
    for text in (line, line.replace('"', "")):
        with suppress(IndexError):
            cells = _cells(text, delimiter)
            time, *counts = (cells[column] for column in columns)
            if _TIME.search(time) and all(re.fullmatch(r"\d[\d\W]*", count) for count in counts):
                return True
    return False


def _split_number(cells: Sequence[str], columns: Sequence[int]) -> str | None:
    """An unquoted 4,808 pushes the last count into the next column, where there is one."""
    if not "".join(cells[max(columns) + 1 :][:1]).isdigit():
        return None
    return next(filter(_SPLIT_NUMBER.search, (",".join(cells[at : at + 2]) for at in columns)), None)


def _header(lines: Sequence[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
    """Its line, the delimiter that yields it, and its names. A title above it need not be CSV."""
    nearest = ""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            header = list(map(_title, _cells(line, delimiter)))
            if not (missing := [name for name in names if name_of(name) not in header]):
                return number, delimiter, header
            if len(missing) < len(names):
                nearest = f"line {number} lacks {' and '.join(missing)}"
    raise NoHeaderError(nearest)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _title(cell: str) -> str:
    """Exports put the zone after a time's name, as in `TIMESTAMP [UTC]`."""
    return name_of(re.sub(r"(?i)[\[(_ ](utc|gmt|local time)\b[-+:\d]*[\])]?\s*$", "", cell))
