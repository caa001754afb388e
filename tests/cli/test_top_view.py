"""`top`'s figures and their layout, with no socket or terminal."""

import io

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from kvbaton.cli.top.rates import History
from kvbaton.cli.top.view import Screen, amount, duration
from kvbaton.protocol.stats import EngineStats, Histogram, RouterStats, WorkerRow

BOUNDS = (0.01, 0.02, 0.1)


def engine(at, boot="a", **changes):
    """One that has worked at a steady pace for `at` seconds."""
    steady = EngineStats(
        boot_id=boot,
        ranks=1,
        seats=8,
        cache_tokens=1000,
        running=3,
        waiting=1,
        cache_used=0.5,
        computed_tokens=300 * at,
        cached_tokens=100 * at,
        received_tokens=0,
        generated_tokens=50 * at,
        busy_seconds=0.25 * at,
        steps=10 * at,
        handovers=2 * at,
        failed_handovers=0,
        wire_bytes=2_000_000 * at,
        token_gaps=Histogram(BOUNDS, (0, 40 * at, 0, 0), 0.6 * at),
        requests=2 * at,
        uptime=at,
    )
    return msgspec.structs.replace(steady, **changes)


def router(at, boot="r", pace=4):
    return RouterStats(
        boot, at, "chat", 0, {"served": pace * at}, Histogram(BOUNDS, (0, 0, at, 0), 0.05 * at)
    )


def row(name, stats, state="ready"):
    role = "prefill" if "prefill" in name else "decode"
    return WorkerRow(name, role, "http://127.0.0.1:1", "node-a", 1, "", state, 2, 700, stats)


def after(*rounds):
    """The report after these rounds of workers, which the router gives 2 s apart."""
    history = History()
    return [history.report(router(10 + 2 * turn), rows) for turn, rows in enumerate(rounds)][-1]


def lines_of(screen, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(screen)
    return console.file.getvalue().splitlines()


def test_rates_cover_the_last_interval_by_each_workers_own_clock():
    slow_past = Histogram(BOUNDS, (0, 0, 0, 9999), 9999)
    then, now = (engine(at, token_gaps=engine(at).token_gaps + slow_past) for at in (100, 104))
    report = after([row("decode-0", engine(1))], [row("decode-0", then)], [row("decode-0", now)])
    assert msgspec.to_builtins(report.workers[0].figures) == {
        "inflight": 2,
        "backlog_tokens": 700,
        "running": 3,
        "waiting": 1,
        "cache_used": 0.5,
        "cache_hits": 0.25,
        "busy": 0.25,
        "requests_per_second": 2,
        "computed_tokens_per_second": 300,
        "generated_tokens_per_second": 50,
        "handovers_per_second": 2,
        "failed_handovers_per_second": 0,
        "wire_bytes_per_second": 2e6,
        "token_gap_seconds": pytest.approx({"p50": 0.015, "p99": 0.0199}),
    }
    assert (report.seconds, report.router.requests_per_second) == (2, {"served": 4})
    assert report.router.first_token_seconds.p50 == pytest.approx(0.06)


def test_a_roles_shares_are_weighted_and_a_step_under_way_is_work():
    big = {"ranks": 3, "cache_tokens": 3000, "cache_used": 0.9, "busy_seconds": 0, "cached_tokens": 0}
    report = after(
        [row("decode-0", engine(10)), row("decode-1", engine(10, **big))],
        [row("decode-0", engine(12)), row("decode-1", engine(12, **big, step_seconds=6))],
    )
    total = report.totals["decode"].figures
    assert (total.cache_used, total.busy, total.cache_hits) == pytest.approx((0.8, 3.25 / 4, 1 / 7))
    assert (total.running, total.generated_tokens_per_second) == (6, 100)
    assert report.totals["prefill"].figures.running is None


@pytest.mark.parametrize(
    ("readings", "rate"),
    [
        pytest.param([engine(10)], None, id="new"),
        pytest.param([engine(10), engine(500, "b")], None, id="restarted"),
        pytest.param([engine(10), engine(1, "b"), engine(3, "b")], 50, id="restarted earlier"),
        pytest.param([engine(10), engine(12), None], None, id="silent"),
        pytest.param([engine(10), None, engine(14)], 50, id="silent earlier"),
        pytest.param([engine(10), engine(12), engine(12)], 50, id="the same answer"),
        pytest.param([engine(10), engine(12), engine(11, generated_tokens=0)], 50, id="an older answer"),
    ],
)
def test_a_rate_is_right_or_unknown(readings, rate):
    report = after(*([row("decode-0", each)] for each in readings))
    assert report.workers[0].figures.generated_tokens_per_second == rate


def test_routers_that_answer_in_turn_are_each_compared_with_themselves():
    history = History()
    readings = [router(10), router(900, "other", 1), router(14), router(904, "other", 1), router(1, "new")]
    rates = [history.report(each, []).router.requests_per_second for each in readings]
    assert rates == [None, None, {"served": 4}, {"served": 1}, None]


def test_what_a_connector_does_not_count_is_unknown_and_not_zero():
    report = after(*([row("decode-0", engine(at, upstream=True))] for at in (1, 3)))
    assert report.totals["decode"].figures.handovers_per_second is None


def test_numbers_stay_short():
    values = [None, 0, 0.0, 0.001, 0.5, 7, 12.34, 99.97, 999.4, 999.6, 12345, 2e6, 3.2e11]
    assert " ".join(map(amount, values)) == "- 0 0 0.01 0.5 7 12.3 100 999 1.0k 12.3k 2.0M 320G"
    assert " ".join(map(duration, [None, 0.0012, 0.0456, 0.9999, 61])) == "- 1.2ms 46ms 1.0s 61.0s"


def crowd(at):
    prefills = [row(f"a-long-deployment-name-prefill-{n}", engine(at, waiting=n % 100)) for n in range(100)]
    decodes = [row(f"東京東京東京東京東京東京-decode-{n}", engine(at, running=n)) for n in range(300)]
    return [*prefills, *decodes, row("decode-lost", None, "down"), row("decode-mute", None)]


CROWD = after(crowd(10), crowd(12))


def test_of_hundreds_the_totals_come_first_and_then_the_troubled_and_the_loaded():
    lines = lines_of(Screen("http://chat", CROWD), 120, 11)
    assert lines[2] == "The totals lack 1 of the ready workers, which gave no figures."
    names = [line.split("  ")[0] for line in lines[3:]]
    assert names[:3] == ["WORKER", "all prefill", "all decode"]
    assert [name.rpartition("-")[2] for name in names[3:-1]] == ["99", "lost", "mute", "299"]
    assert names[-1].startswith("398 more workers")
    assert "301/302 ready" in lines[5]


@settings(max_examples=25)
@given(st.integers(36, 200), st.integers(4, 30), st.sampled_from(["", "cannot reach it " * 30]))
def test_any_terminal_is_never_overfilled_and_keeps_the_totals(width, height, trouble):
    lines = lines_of(Screen("http://chat", CROWD, trouble), width, height)
    assert len(lines) <= height
    assert max(map(cell_len, lines)) <= width
    assert any(line.startswith("all decode") and "301/302 ready" in line for line in lines)
    assert lines[0].startswith("cannot reach") == bool(trouble)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (5, 2), (20, 3)])
def test_a_tiny_terminal_breaks_nothing(width, height):
    assert max(map(cell_len, lines_of(Screen("http://chat", CROWD), width, height))) <= width


@pytest.mark.parametrize("name", ["decode-0", "a-long-deployment-name-decode-0"])
def test_80_columns_have_what_a_diagnosis_needs_and_the_footer_names_no_other(name):
    report = after(*([row(name, engine(at))] for at in (1, 3)))
    lines = lines_of(Screen("http://chat", report), 80, 24)
    assert {"BUSY", "BACKLOG", "CACHE", "WAIT", "GAP50", "HITS", "HAND/S"} <= set(lines[2].split())
    assert lines[-1] == 'With several routers, "This router" and BACKLOG count only one.'


def test_a_servers_text_stays_text():
    hostile = "[bold]\x1b[2J:smile:\n"
    report = History().report(
        RouterStats("r", 1, hostile, 0, {hostile: 1}, Histogram()),
        [WorkerRow(hostile, "decode", "", hostile, 1, "", hostile, 0)],
    )
    text = "\n".join(lines_of(Screen("http://chat", report, hostile), 250, 20))
    assert (text.count("[bold] [2J:smile:"), "\x1b" in text) == (5, False)
