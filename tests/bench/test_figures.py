"""The load and its figures, with no server."""

import itertools
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.bench import prompts, workload
from kvbaton.bench.outcome import Outcome
from kvbaton.bench.report import Offered, Report, Result, warnings
from kvbaton.bench.summary import summarize
from kvbaton.capacity.trace import Arrival, Trace


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_arrivals_have_the_rate_and_the_burstiness_asked_for(burstiness, variation):
    offsets = workload.poisson(5001, 50, burstiness=burstiness)
    gaps = [later - earlier for earlier, later in itertools.pairwise(offsets)]
    assert (offsets[0], offsets[-1]) == (0, pytest.approx(100))
    assert statistics.stdev(gaps) * 50 == pytest.approx(variation, abs=0.1)
    assert offsets == workload.poisson(5001, 50, burstiness=burstiness)
    assert workload.poisson(3, math.inf) + workload.poisson(1, 5) == [0] * 4


@given(st.floats(0.5, 2000), st.integers(2, 5000), st.integers(1, 900))
def test_a_fitted_trace_fits_and_still_shares_its_prefixes(shrink, context, answer):
    trace = Trace([Arrival(0, 1600, answer, (0, 1, 2)), Arrival(1, 1700, answer, (0, 1, 3))])
    load = workload.fitted(workload.scaled(trace, shrink=shrink), context)
    texts = [prompts.prompt(each, n, load.block_tokens, "").split() for n, each in enumerate(load.arrivals)]
    for each, text in zip(load.arrivals, texts, strict=True):
        assert 1 <= len(text) == each.prompt_tokens <= context - each.answer_tokens < context
    shared = min(2 * load.block_tokens, *map(len, texts))
    assert texts[0][:shared] == texts[1][:shared]
    assert len(texts[0]) < shared + 4 or texts[0][: shared + 4] != texts[1][: shared + 4]


def answered(due, *tokens, **fields):
    return Outcome(due, due, list(tokens), tokens[-1], "completed", **fields)


def test_what_was_refused_or_failed_or_left_unfinished_counts_against_goodput():
    outcomes = [
        answered(0, 0.1, 0.2, 0.3),
        answered(1, 1.9, 2.0, 2.1),  # its first token is late
        answered(2, 2.1, 2.15, 2.8),  # it has a long gap
        Outcome(3, 3, ended=3.01, state="refused"),
        Outcome(4, 4, [4.01, 4.02], ended=10, state="failed", error="broke"),
        Outcome(5, 5, [5.01]),
    ]
    found = summarize(outcomes, [Arrival(0, 10, 3)] * 9, {"ttft": 500, "itl": 600})
    assert (found.sent, found.completed, found.refused, found.failed, found.unfinished) == (6, 3, 1, 1, 1)
    assert (found.good, found.good_share, found.request_goodput) == (1, 1 / 6, 0.1)
    assert (found.output_throughput, found.total_token_throughput) == (0.9, 3.9)
    assert (found.ttft_ms.p50, found.ttft_ms.p90, found.itl_ms.max) == (100, 740, 650)
    assert found.errors == {"broke": 1}


@pytest.mark.parametrize(
    ("late", "first", "warned"), [(0.002, 0.01, False), (0.05, 5, False), (0.05, 0.1, True)]
)
def test_a_late_generator_is_named_where_that_bends_the_figures(late, first, warned):
    load = Trace([Arrival(0, 10, 1)])
    found = summarize([Outcome(0, late, [first], first, "completed")], load.arrivals, {})
    report = Report(Offered.of(load), {}, False, [Result("url", "tiny", "/", True, found)])
    assert ["fell behind, by 50 ms" in each for each in warnings(report)] == [True] * warned
