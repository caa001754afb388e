import itertools
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.bench import workload
from kvbaton.capacity.costs import Costs
from kvbaton.capacity.engine import Profile
from kvbaton.capacity.layout import Layout, Replica
from kvbaton.capacity.planning import Planner
from kvbaton.capacity.search import Search, Verdict
from kvbaton.capacity.simulator import simulate
from kvbaton.capacity.sizing import Targets
from kvbaton.capacity.trace import Arrival, Trace

RANK = Profile(Costs(0.005, 0.02, 2e-4, 4e-9, 1e-3, 1e-7, 0.01, 2e-5), 100_000, chunk=2048, seats=16)
ONE = Replica(RANK, ranks=1, devices=1)


def bursty(seed, count=120):
    source, at = random.Random(seed), 0.0
    return Trace(
        [
            Arrival(
                at := at + source.gammavariate(0.5, 0.4), source.randint(50, 3000), source.randint(1, 200)
            )
            for _ in range(count)
        ],
        128,
    )


def share(trace, targets, prefills, decodes):
    served = simulate(trace, [RANK] * prefills, [RANK] * decodes).served
    good = sum(s.first_token <= targets.first_token and s.token_gap <= targets.token_gap for s in served)
    return good / len(served)


@pytest.mark.parametrize(("seed", "devices", "ranks"), [(0, (1, 1), 1), (1, (4, 1), 1), (2, (1, 4), 2)])
def test_no_cheaper_counts_meet_the_limits(seed, devices, ranks):
    trace, targets = bursty(seed), Targets(1.2, 0.03, 0.9)
    layout = Layout(Replica(RANK, 1, devices[0]), Replica(RANK, ranks, devices[1]))
    found = Planner(trace, layout, targets, 10**6).cheapest()
    assert found.devices == found.prefill * devices[0] + found.decode * devices[1]
    assert found.share == share(trace, targets, found.prefill, found.decode * ranks) >= 0.9
    assert found.prefill + found.decode > 3
    for prefill in range(1, found.devices):
        if (decode := (found.devices - 1 - prefill * devices[0]) // devices[1]) > 0:
            assert share(trace, targets, prefill, decode * ranks) < 0.9


@settings(max_examples=100, derandomize=True, deadline=None)
@given(*[st.tuples(st.integers(1, top), st.integers(1, top)) for top in (30, 8, 60)])
def test_from_any_start_the_search_ends_at_the_cheapest_where_roles_share_the_misses(busy, devices, start):
    def trial(counts):
        blame = tuple(round(1000 * 0.6 ** max(0, n - need)) for n, need in zip(counts, busy, strict=True))
        return Verdict(sum(blame) <= 50, blame, (1000, 1000))

    search = Search(trial, devices, (1, 1))
    near = itertools.product(*(range(need, need + 18) for need in busy))
    assert search.cost(search.cheapest(start)) == min(search.cost(c) for c in near if trial(c).passed)
    assert len(search.tried) < 40


@pytest.mark.parametrize("rate", [4, 12])
def test_the_autoscalers_model_comes_within_a_replica_of_the_replays_at_a_steady_rate(rate):
    trace = workload.synthetic(workload.poisson(600, rate), 2000, 100)
    planner = Planner(trace, Layout(ONE, ONE), Targets(1.2, 0.035), 10**6, rate)
    found = planner.cheapest()
    assert planner.modelled() == pytest.approx((found.prefill, found.decode), abs=1)
    assert found.prefill > rate / 3


def test_not_splitting_is_tried_only_up_to_the_cost_to_beat():
    trace, targets = bursty(0), Targets(1.2, 0.04, 0.9)
    found = Planner(trace, Layout(None, ONE), targets, 10**6).cheapest()
    assert share(trace, targets, 0, found.decode) >= 0.9 > share(trace, targets, 0, found.decode - 1)
    planner = Planner(trace, Layout(None, ONE), targets, 10**6)
    assert "misses the limits" in planner.cheapest_within(found.devices - 1)
    assert planner.cheapest_within(found.devices + 3) == found


@pytest.mark.parametrize(
    ("targets", "context", "said"),
    [
        (
            Targets(0.3, 1),
            10**6,
            r"first token late even on idle engines \(a prompt of 2,\d+ tokens takes \d+ms",
        ),
        (
            Targets(9, 0.02),
            10**6,
            r"a step is longer than the token gap even with no other answer in it \(21",
        ),
        (Targets(9, 1), 2000, "requests are longer than the 2,000 tokens that fit"),
        (Targets(9, 1), 10, "all requests are longer"),
    ],
)
def test_limits_that_no_count_can_meet_are_explained_with_no_replay(targets, context, said):
    planner = Planner(
        bursty(0), Layout(ONE, ONE), targets, context, watch=lambda *_: pytest.fail("it was replayed")
    )
    assert re.search(said, planner.cheapest())


def test_a_few_requests_that_cannot_be_served_use_up_the_allowance():
    trace = Trace([Arrival(n * 10, 9000 if n < 4 else 100, 2) for n in range(100)])
    assert Planner(trace, Layout(ONE, ONE), Targets(1, 1, 0.96), 8192).cheapest().share == 0.96
    assert "4 of 100" in Planner(trace, Layout(ONE, ONE), Targets(1, 1, 0.97), 8192).cheapest()


def test_a_cached_prefix_is_not_held_against_a_prompt_and_the_search_ends_if_it_is_never_found():
    # Two chats take turns. When they come at once, each turn waits for the first to be computed.
    turns = [Arrival(n * 0.01, 8 * 512 + 1, 1, [n % 2 * 8 + k for k in range(8)]) for n in range(20)]
    slow = [Arrival(n * 5, each.prompt_tokens, 1, each.blocks) for n, each in enumerate(turns)]
    targets = Targets(0.3, 1, 0.9)
    assert Planner(Trace(slow), Layout(ONE, ONE), targets, 10**6).cheapest().share == 0.9
    assert "even with a rank for each" in Planner(Trace(turns), Layout(ONE, ONE), targets, 10**6).cheapest()


def test_a_rate_gets_enough_to_keep_up_though_its_sample_would_pass_on_fewer():
    trace, patient = Trace([Arrival(n / 4, 2000, 2) for n in range(50)]), Targets(600, 1)
    assert Planner(trace, Layout(ONE, ONE), patient, 10**6).cheapest().prefill == 1
    assert Planner(trace, Layout(ONE, ONE), patient, 10**6, rate=4).cheapest().prefill == 2


def test_the_longest_gap_is_the_stall_behind_a_prompt():
    arrivals = [Arrival(0, 10, 100), Arrival(1, 2000, 50), Arrival(5, 10, 1)]
    stalled, later, single = simulate(Trace(arrivals), [], [RANK]).served
    assert stalled.longest_gap == pytest.approx(0.02 + 0.4 + 0.008 + 0.001, rel=0.01)
    assert (later.longest_gap, single.longest_gap) == (pytest.approx(0.022, rel=0.02), 0)
