"""Traces of requests, in Mooncake's format (JSON lines) or Azure's (CSV)."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from charset_normalizer import from_bytes

from kvbaton.capacity import table
from kvbaton.capacity.timestamps import seconds_of
from kvbaton.errors import KvbatonError

MOONCAKE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOST_BYTES = 128 * 2**20  # of text, whose rows take many times that in memory
_MOST_TOKENS = 10**9
_DAY = 86400
_LONGEST_PAUSE = 360 * _DAY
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
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=3e18)]  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=_MOST_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)]
    hash_ids: list[int] | None = None


_FIELDS = {table.name_of(name): name for name in (*_AZURE_COLUMNS, *_MooncakeRow.__struct_fields__)}


def read(path: Path) -> Trace:
    """The format is told from the content. Rows may be in any order."""
    try:
        with path.open("rb") as file:
            unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = unpacked.read(_MOST_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise KvbatonError(f"{path} is a damaged gzip file: {error}.") from error
    except OSError as error:
        raise KvbatonError(f"Cannot read the trace {path}: {error.strerror}.") from error
    try:
        if len(data) > _MOST_BYTES:
            raise ValueError(f"has over {_MOST_BYTES // 2**20} MiB: give a part, such as its busiest hour")
        if (text := from_bytes(data).best()) is None:
            raise ValueError("is not text: give a trace as JSON lines or CSV, plain or in gzip")
        # Files that were joined have a byte-order mark in the middle, and a pasted one may have its fence.
        content = re.sub(r"(?m)^```\w*(?=\r?$)", "", str(text).replace("\ufeff", "")).rstrip("\x1a")
        if not content.strip():
            raise ValueError("is empty")
        arrivals = _in_order(dict(_arrivals(content)))
    except table.NoHeaderError as nearest:
        lacks = (
            f"neither Mooncake's JSON lines nor a header with Azure's columns, {', '.join(_AZURE_COLUMNS)}"
        )
        raise KvbatonError(f"{path} has {lacks}: {nearest}".removesuffix(": ") + ".") from None
    except ValueError as error:
        raise KvbatonError(f"{path} {error}.") from error
    return Trace([msgspec.structs.replace(each, at=each.at - arrivals[0].at) for each in arrivals])


def _arrivals(text: str) -> Iterator[tuple[int, Arrival]]:
    """Each with its line."""
    if not _JSON.search(text):
        return _azure(table.rows(text, _AZURE_COLUMNS))
    objects = dict(_objects(text))
    if all("ContextTokens" in each and "input_length" not in each for each in objects.values()):
        keys = ("timestamp", *_AZURE_COLUMNS[1:])
        return _azure({line: [str(each.get(key, "")) for key in keys] for line, each in objects.items()})
    return _mooncake(objects)


def _in_order(arrivals: Mapping[int, Arrival]) -> list[Arrival]:
    if not (lines := sorted(arrivals, key=lambda line: arrivals[line].at)):
        raise ValueError("has no requests")
    # A time that was missing is often saved as 1970, or as the year 1.
    for earlier, later in itertools.pairwise(lines):
        if (pause := arrivals[later].at - arrivals[earlier].at) > _LONGEST_PAUSE:
            raise ValueError(
                f"line {earlier} is {pause / _DAY:,.0f} days before line {later}, with no request between "
                "them: mend the time that is wrong"
            )
    return [arrivals[line] for line in lines]


def _objects(text: str) -> Iterator[tuple[int, dict[str, object]]]:
    """Each line's fields, under the formats' own spelling of their names."""
    begun = False
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        # What comes before an object's start, or the end of one that was cut, is a title.
        begun = begun or bool(re.search(r"""\{\s*(["']|$)|^[^{]*\}\s*$""", line))
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise ValueError(f"line {number} begins a JSON array: give one request a line, with no array")
        if not begun or not line.strip():
            continue
        try:
            written = msgspec.json.decode(line, type=dict[str, object])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"line {number} is not one request as a JSON object: {error}") from error
        fields: dict[str, object] = {}
        for key, value in written.items():
            if fields.setdefault(name := _FIELDS.get(table.name_of(key), key), value) != value:
                raise ValueError(f"line {number} has two fields named {name}: keep one")
        yield number, fields


def _mooncake(objects: Mapping[int, Mapping[str, object]]) -> Iterator[tuple[int, Arrival]]:
    rows = {number: _mooncake_row(number, fields) for number, fields in objects.items()}
    earliest = min(rows, key=lambda number: rows[number].timestamp)
    if 1e9 <= (stamp := rows[earliest].timestamp) < 3e9:
        raise ValueError(
            f"line {earliest} has the timestamp {stamp:.15g}, which may be seconds since 1970 or "
            "milliseconds: give milliseconds, since 1970 or since the first request"
        )
    parents: dict[int, tuple[int | None, int]] = {}  # the id before each, and the line that first had it
    for number, row in rows.items():
        ids = row.hash_ids or []
        whole, rest = divmod(row.input_length, MOONCAKE_BLOCK_TOKENS)
        if len(ids) not in (0, whole, whole + bool(rest)):
            raise ValueError(
                f"line {number} has {len(ids)} hash_ids for {row.input_length} tokens: "
                f"give one for each {MOONCAKE_BLOCK_TOKENS}"
            )
        blocks = tuple(ids[:whole])
        for parent, block in zip((None, *blocks), blocks, strict=False):
            if (first := parents.setdefault(block, (parent, number)))[0] != parent:
                raise ValueError(
                    f"line {number} has the hash id {block} after other blocks than line {first[1]}: "
                    "an id must stand for its block and all before it"
                )
        # Beyond any date in milliseconds are the microseconds and nanoseconds since 1970.
        in_a_second = 1e9 if row.timestamp >= 1e18 else 1e6 if row.timestamp >= 1e15 else 1e3
        yield number, Arrival(row.timestamp / in_a_second, row.input_length, row.output_length, blocks)


def _mooncake_row(line: int, fields: Mapping[str, object]) -> _MooncakeRow:
    if "hash_ids" not in fields:  # it is optional, so a slip in its name would lose every shared prefix
        for key, value in fields.items():
            if "hash" in key.lower() and isinstance(value, list):
                raise ValueError(f"line {line} has {key[:40]!r} and no hash_ids: rename it, or drop it")
    try:
        return msgspec.convert(fields, _MooncakeRow, strict=False)
    except msgspec.ValidationError as error:
        hint = ": give its time in milliseconds" if "$.timestamp" in str(error) else ""
        raise ValueError(f"line {line} is not one request in Mooncake's format: {error}{hint}") from error


def _azure(rows: Mapping[int, Sequence[str]]) -> Iterator[tuple[int, Arrival]]:
    counts = [(number, cell) for number, cells in rows.items() for cell in cells[1:]]
    marked = [(number, cell) for number, cell in counts if _GROUPED.fullmatch(cell)]
    if marked and all(re.fullmatch(r"\d+[.,]000", cell) for _, cell in marked):
        number, cell = marked[0]
        raise ValueError(
            f"line {number} has {cell!r}, whose zeros may be decimals or thousands: drop the mark"
        )
    times = seconds_of({number: cells[0] for number, cells in rows.items()})
    for number, (_, prompt, answer) in rows.items():
        lengths = _count(number, 1, prompt, least=1), _count(number, 2, answer, least=0)
        yield number, Arrival(times[number], *lengths)


def _count(line: int, column: int, cell: str, least: int) -> int:
    grouped = _GROUPED.fullmatch(cell)
    with suppress(ValueError):
        count = float((cell.replace(grouped[1], "") if grouped else cell).replace(",", "."))
        if count.is_integer() and least <= count <= _MOST_TOKENS:
            return int(count)
    raise ValueError(
        f"line {line} has {cell[:40]!r} for {_AZURE_COLUMNS[column]}: "
        f"give a whole number, {least} or more, up to {_MOST_TOKENS:,}"
    )
