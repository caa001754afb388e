"""Traces of requests, in Mooncake's format (JSON lines) or Azure's (CSV)."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from charset_normalizer import from_bytes

from kvbaton.capacity.timestamps import seconds_of
from kvbaton.errors import KvbatonError

MOONCAKE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOST_TITLE_LINES = 1000
# A count of tokens is whole, so a mark before three digits groups thousands, and any other is decimal.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*([.,]0\d?)?")
_JSON = re.compile(r"""(?:^|\r)[ \t]*\[?[ \t]*\{\s*["']""", re.MULTILINE)


class Arrival(msgspec.Struct, frozen=True):
    at: float  # seconds after the trace's first
    prompt_tokens: int
    answer_tokens: int
    # A number for each whole block of the prompt, which stands for that block and all before it.
    blocks: Sequence[int] = ()


@dataclass(frozen=True)
class Trace:
    arrivals: Sequence[Arrival]  # in order of time
    block_tokens: int = MOONCAKE_BLOCK_TOKENS


class _MooncakeRow(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int] = []


def read(path: Path) -> Trace:
    """The format is told from the content. Rows may be in any order."""
    try:
        text = from_bytes(path.read_bytes()).best()
    except OSError as error:
        raise KvbatonError(f"Cannot read the trace {path}: {error.strerror}.") from error
    try:
        if text is None:
            raise ValueError("is not text: give a trace as JSON lines or CSV, not compressed")
        # Files that were joined have a byte-order mark in the middle, and a pasted one may have its fence.
        content = re.sub(r"(?m)^```\w*(?=\r?$)", "", str(text).replace("\ufeff", ""))
        if not content.strip():
            raise ValueError("is empty")
        is_json = _JSON.search(content)
        arrivals = sorted((_mooncake if is_json else _azure)(content), key=lambda arrival: arrival.at)
        if not arrivals:
            raise ValueError("has no requests")
    except ValueError as error:
        raise KvbatonError(f"{path} {error}.") from error
    return Trace([msgspec.structs.replace(each, at=each.at - arrivals[0].at) for each in arrivals])


def _mooncake(text: str) -> Iterator[Arrival]:
    begun = False
    parents: dict[int, tuple[int | None, int]] = {}  # the id before each, and the line that first had it
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        begun = begun or bool(re.search(r"""\{\s*(["']|$)""", line))  # what comes before is a title
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise ValueError(f"line {number} begins a JSON array: give one request a line, with no array")
        if not begun or not line.strip():
            continue
        try:
            fields = msgspec.json.decode(line, type=dict[str, object])
            row = msgspec.convert({k.lower(): v for k, v in fields.items()}, _MooncakeRow, strict=False)
        except msgspec.DecodeError as error:
            raise ValueError(f"line {number} is not one request in Mooncake's format: {error}") from error
        whole, rest = divmod(row.input_length, MOONCAKE_BLOCK_TOKENS)
        if len(row.hash_ids) not in (0, whole, whole + bool(rest)):
            raise ValueError(
                f"line {number} has {len(row.hash_ids)} hash_ids for {row.input_length} tokens: "
                f"give one for each {MOONCAKE_BLOCK_TOKENS}"
            )
        blocks = tuple(row.hash_ids[:whole])
        for parent, block in zip((None, *blocks), blocks, strict=False):
            if (first := parents.setdefault(block, (parent, number)))[0] != parent:
                raise ValueError(
                    f"line {number} has the hash id {block} after other blocks than line {first[1]}: "
                    "an id must stand for its block and all before it"
                )
        yield Arrival(row.timestamp / 1000, row.input_length, row.output_length, blocks)


def _azure(text: str) -> Iterator[Arrival]:
    rows = dict(_table(text))
    counts = [(number, cell) for number, cells in rows.items() for cell in cells[1:]]
    marked = [(number, cell) for number, cell in counts if _GROUPED.fullmatch(cell)]
    if marked and all(re.fullmatch(r"\d+[.,]000", cell) for _, cell in marked):
        number, cell = marked[0]
        raise ValueError(
            f"line {number} has {cell!r}, whose zeros may be decimals or thousands: drop the mark"
        )
    times = seconds_of({number: cells[0] for number, cells in rows.items()})
    for number, (_, prompt, answer) in rows.items():
        yield Arrival(times[number], _count(number, 1, prompt, least=1), _count(number, 2, answer, least=0))


def _table(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line, and its cells of `_AZURE_COLUMNS`."""
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, header = _header(lines)
    if twice := [name for name in _AZURE_COLUMNS if header.count(name.lower()) > 1]:
        raise ValueError(f"line {start} has two columns named {twice[0]}: keep one")
    columns = [header.index(name.lower()) for name in _AZURE_COLUMNS]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    number = start + 1  # where the next row begins
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            # Files that were joined have the header again.
            if any(cells) and not (_name(cells[0]) == header[0] and list(map(_name, cells)) == header):
                if len(cells) <= max(columns) or any(cells[len(header) :]):
                    raise ValueError(
                        f"line {number} has {len(cells)} cells, and its header has {len(header)}"
                    )
                yield number, [cells[column] for column in columns]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {number} is not CSV: {error}") from error


def _header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Its line, the delimiter that yields it, and its names. A title above it need not be CSV."""
    nearest = ""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            with suppress(csv.Error):
                names = list(map(_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
                if not (missing := [name for name in _AZURE_COLUMNS if name.lower() not in names]):
                    return number, delimiter, names
                if len(missing) < len(_AZURE_COLUMNS):
                    nearest = f": line {number} lacks {' and '.join(missing)}"
    columns = ", ".join(_AZURE_COLUMNS)
    raise ValueError(
        f"has neither Mooncake's JSON lines nor a header with Azure's columns, {columns}{nearest}"
    )


def _name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _count(line: int, column: int, cell: str, least: int) -> int:
    grouped = _GROUPED.fullmatch(cell)
    with suppress(ValueError):
        count = float((cell.replace(grouped[1], "") if grouped else cell).replace(",", "."))
        if count.is_integer() and count >= least:
            return int(count)
    raise ValueError(
        f"line {line} has {cell[:40]!r} for {_AZURE_COLUMNS[column]}: give a whole number, {least} or more"
    )
