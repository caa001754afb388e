import gzip
import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from kvbaton.capacity.trace import Arrival, read
from kvbaton.errors import KvbatonError

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-12 23:59:58.5000000,374,44
2024-03-12 23:59:59.7500000,4808,0
2024-03-13 00:00:01.0000000,91,16
"""
MOONCAKE = """{"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}
{"timestamp": 3500, "input_length": 1024, "output_length": 7, "hash_ids": [0, 3]}
"""
TWO_LINES = '"two\nlines"'
EXPECTED = {
    AZURE: [Arrival(0, 374, 44), Arrival(1.25, 4808, 0), Arrival(2.5, 91, 16)],
    MOONCAKE: [Arrival(0, 1100, 5, (0, 1)), Arrival(2.5, 1024, 7, (0, 3))],
}


@pytest.fixture
def arrivals(tmp_path):
    def of(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path).arrivals

    return of


@pytest.mark.parametrize("clean", EXPECTED, ids=["azure", "mooncake"])
@pytest.mark.parametrize(
    "saved",
    [
        str,
        str.upper,
        str.lower,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: ("Requêtes, café; été\n\n" + text).encode("cp1252"),
        lambda text: 'Exported {today},"by hand\n' + text,
        lambda text: gzip.compress(text.encode()),
        lambda text: text + "\x1a",
        lambda text: f"```text\n{text}```\n",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(arrivals, clean, saved):
    assert arrivals(saved(clean)) == EXPECTED[clean]


def timed(*times):
    header, *rows = AZURE.splitlines()
    return "\n".join([header, *(time + row[27:] for time, row in zip(times, rows, strict=True))])


def spelled(form, start="2024-03-12 23:59:58"):
    moments = (datetime.fromisoformat(start) + timedelta(seconds=0.5 + 1.25 * n) for n in range(3))
    return timed(*(f'"{moment:{form}}"' for moment in moments))


def noted(*notes):
    return "\n".join(map("".join, zip(AZURE.splitlines(), (",Note", *notes), strict=True)))


def stamped(first, second):
    return MOONCAKE.replace(": 1000,", f": {first},").replace(": 3500,", f": {second},")


def dated(twelfth, thirteenth):
    return AZURE.replace("2024-03-12", twelfth).replace("2024-03-13", thirteenth)


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", ";").replace(".", ",").replace("4808", "4.808") + ";;\n",
        AZURE.replace(",", "\t").replace("374", "3.74E+02").replace("44", "44.0"),
        AZURE.replace("4808", '"4,808"').replace("ContextTokens", " context_tokens"),
        "".join(f"{n},{line},x\n" for n, line in enumerate(AZURE.splitlines())),
        "\n".join(AZURE.splitlines()[i] for i in (0, 3, 1, 2)),
        AZURE.replace("0000,", "0000+00:00,").replace("00:00:01.0000000+00:00", "01:00:01+01:00"),
        dated("12/03/2024", "13/03/2024"),
        dated("3/12/2024", "3/13/2024").replace(" 23:59:58.5000000", " 11:59:58.5 PM"),
        dated("12.03.2024", "13.03.2024"),
        dated("2024/03/12", "2024/03/13"),
        dated("12 Mar 2024", "13 Mar 2024"),
        dated("12/03/24", "13/03/24"),
        AZURE.replace("0000,", "0000 PST,"),
        AZURE.replace("0000,", "0000 UTC,").replace("00:00:01.0000000 UTC", "1:00:01 AM +01:00"),
        AZURE.replace("0\n2024-03-13", f"0\n\ufeff{AZURE.splitlines()[0]}\n2024-03-13"),
        spelled("%a %d/%m/%Y %H:%M:%S.%f"),
        spelled("%H:%M:%S.%f %d/%m/%Y"),
        spelled("%d. %m. %Y %H:%M:%S.%f"),
        spelled("%Y. %m. %d. %H:%M:%S.%f"),
        spelled("%Y%m%dT%H%M%S.%fZ"),
        spelled("%Y-%m-%d %H:%M:%S.%f +0100 CET m=+0.01"),
        spelled("%Y-%m-%dT%H:%M:%S.%f+01:00[Europe/Paris]"),
        spelled("%a %b %d %Y %H:%M:%S.%f GMT+0100 (Central European Standard Time)"),
        spelled("%d/%b/%Y:%H:%M:%S.%f +0000"),
        spelled("%b %d, %Y @ %H:%M:%S.%f"),
        spelled("%Y年%m月%d日 %H:%M:%S.%f"),
        spelled("%d-%b-%y %I.%M.%S.%f %p"),
        spelled("%d.%m.%Y %H.%M.%S.%f"),
        spelled("%Y-%m-%d %H:%M:%S.%f", "2024-03-12 12:59:58"),
        timed("2024-03-31 1:59:58.5 GMT+1", "2024-03-31 6:29:59.75 UTC+5:30", "2024-03-31 3:00:01 GMT+2"),
        timed("3/10/2024 1:59:58.5 AM GMT-8", "3/10/2024 9:59:59.75 UTC", "3/10/2024 3:00:01 UTC\u221207:00"),
        AZURE.replace("TIMESTAMP", "TIMESTAMP [UTC]"),
        noted(',"two\nlines, 3, 4"', ',"5" inch', ",7"),
        noted(",ok", "", ",ok"),
        "".join(f"{'Note' if n == 0 else TWO_LINES},{line}\n" for n, line in enumerate(AZURE.splitlines())),
        "\n".join(
            json.dumps({"TIMESTAMP": time, "ContextTokens": int(prompt), "GeneratedTokens": int(answer)})
            for time, prompt, answer in (line.split(",") for line in AZURE.splitlines()[1:])
        ),
        timed("1710287998.5", "1710287999.75", "1710288001"),
        timed("1710287998500", "1710287999750", "1710288001000"),
    ],
)
def test_a_table_reads_the_same_however_it_is_spelled(arrivals, text):
    assert arrivals(text) == EXPECTED[AZURE]


@pytest.mark.parametrize(
    "text",
    [
        MOONCAKE.replace("hash_ids", "hashIds").replace("input_length", "InputLength"),
        *(stamped(1_700_000_000_000 * unit, 1_700_000_002_500 * unit) for unit in (1, 10**3, 10**6)),
    ],
)
def test_json_lines_read_the_same_however_they_are_spelled(arrivals, text):
    assert arrivals(text) == EXPECTED[MOONCAKE]


def test_null_hash_ids_are_none(arrivals):
    assert arrivals(MOONCAKE.replace("[0, 3]", "null"))[1] == Arrival(2.5, 1024, 7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (spelled(form, "2023-11-04 23:59:58"), "line 4 .*day or month first")
            for form in (
                "%a %d/%m/%Y %T",
                "%T %d/%m/%Y",
                "%T %d-%m-%y",
                "%d. %m. %Y %T",
                "%d %m %Y %T",
                "%d%m%y %T",
            )
        ),
        (spelled("%F %I:%M:%S", "2024-03-12 12:59:58"), "line 4 .*AM or PM"),
        (spelled("%F %I:%M:%S"), "line 4 .*AM or PM"),
        (AZURE + "1970-01-01 00:00:00,5,5", "line 5 is 19,795 days before line 2"),
        (stamped(0, 1_700_000_000_000), "line 1 is 19,676 days before line 2"),
        (
            stamped(1700000000.125, 1700000002),
            "line 1 has the timestamp 1700000000.125, which may be seconds",
        ),
        (stamped('"2024-03-12 10:00:00"', 0), "line 1 .*give its time in milliseconds"),
        (noted(",ok", ',"5 inch', ",ok"), "line 3 opens a quote"),
        (noted(',"5 inch', ",ok", ',7 inch"'), "line 2 opens a quote"),
        (noted("", "", "").replace("4808", "4,808"), "line 3 has '4,808', which may be one cell or two"),
        (noted(",", ",", ",").replace("4808", "4,808"), "line 3 has '4,808', which may be one cell or two"),
        ("\n".join(AZURE.splitlines()[i] for i in (1, 0, 2, 3)), "line 1 is a row above the header"),
        (AZURE.replace("374", "1e300"), "line 2 has '1e300' for ContextTokens"),
        (MOONCAKE[10:], "line 1 is not one request"),
        (MOONCAKE.replace("hash_ids", "hash_id"), "line 1 has 'hash_id' and no hash_ids"),
        (MOONCAKE.replace("{", '{"inputLength": 1, '), "line 1 has two fields named input_length"),
        (dated("01/03/2024", "02/03/2024"), "line 4 has '02/03/2024.*day or month first"),
        (dated("03/14/2024", "15/03/2024"), "line 4 has the day first and line 3 the month"),
        (AZURE.replace("01.0000000", "01Z"), "line 4 has a time zone and line 2 has none"),
        (AZURE.replace("2024-03-13 00:00:01.0000000", "45364"), "line 4 has '45364' for its time"),
        (AZURE.replace("2024-03-13 00:00:01.0000000", "00:00:01"), "line 4 has '00:00:01' for its time"),
        (AZURE.replace("2024-03-13 00:00:01.0000000", "59:58.5"), "line 4 has '59:58.5' for its time"),
        (AZURE.replace("4808", "4,808"), "line 3 has 4 cells"),
        (AZURE.replace(",0\n", "\n"), "line 3 has 2 cells"),
        (AZURE.replace("374", "37.4"), "line 2 has '37.4' for ContextTokens"),
        (AZURE.replace("374", "0.374"), "line 2 has '0.374' for ContextTokens"),
        (AZURE.replace("374", "374.000"), "line 2 has '374.000', whose zeros may be decimals"),
        (AZURE.replace("374", "0"), "line 2 has '0' for ContextTokens: give a whole number, 1 or more"),
        (AZURE.replace("16", "inf"), "line 4 has 'inf' for GeneratedTokens"),
        (AZURE.replace("Tokens\n", "Tokens,timestamp\n"), "line 1 has two columns named TIMESTAMP"),
        (AZURE.replace("ContextTokens", "Input"), "neither Mooncake's JSON lines nor a header"),
        (AZURE.replace("ContextTokens", "Input"), "line 1 lacks ContextTokens"),
        (dated("24-03-12", "24-03-13"), "line 4 has '24-03-13.*year may be first or last"),
        (timed("3/12/2024 23:59", "3/12/2024 23:59", "3/13/2024 0:00"), "line 2 .* no time has seconds"),
        (timed(*(f"2024-03-10 3:00:00 {zone}" for zone in ("PST", "PDT", "PDT"))), "line 2 is in PST"),
        (AZURE.replace("374", '"374'), "line 2 opens a quote"),
        (MOONCAKE.replace('"', "'"), "line 1 is not one request"),
        ("", "is empty"),
        (AZURE.splitlines()[0], "has no requests"),
        (MOONCAKE[:-20], "line 2 is not one request"),
        (MOONCAKE.replace('"output_length": 7, ', ""), "line 2 .*missing required field `output_length`"),
        (MOONCAKE.replace("1024", "32"), "line 2 has 2 hash_ids for 32 tokens"),
        (MOONCAKE.replace("[0, 3]", "[3, 1]"), "line 2 has the hash id 1 after other blocks than line 1"),
        (f"[\n{MOONCAKE}]", "line 1 begins a JSON array"),
        (gzip.compress(AZURE.encode(), mtime=0)[:-9], "is a damaged gzip file"),
        (bytes(range(256)), "is not text"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named_with_its_line(arrivals, content, message):
    with pytest.raises(KvbatonError, match=message):
        arrivals(content)


def test_an_endless_trace_is_refused_packed_or_not(arrivals):
    with pytest.raises(KvbatonError, match="has over 128 MiB"):
        read(Path("/dev/zero"))
    with pytest.raises(KvbatonError, match="has over 128 MiB"):
        arrivals(gzip.compress(bytes(2**20)) * 129)


def test_a_missing_file_is_one_line(tmp_path):
    with pytest.raises(KvbatonError, match=r"absent: No such file"):
        read(tmp_path / "absent")
