"""The model that `plan` and the autoscaler share, against queueing theory and against the simulator."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.capacity import sizing
from kvbaton.capacity.costs import Costs
from kvbaton.capacity.engine import Profile
from kvbaton.capacity.simulator import simulate
from kvbaton.capacity.sizing import DecodeDemand, DecodeSpeed, PrefillDemand, PrefillSpeed, Targets
from kvbaton.capacity.trace import Arrival, Trace

TARGETS = Targets(first_token=2, token_gap=0.05)
DECODE = DecodeSpeed(step=0.02, sequence=0.001, seats=256, cache_tokens=1_000_000)


@pytest.mark.parametrize("busy", [0.3, 2, 17.5, 90])
def test_prefill_agrees_with_the_textbook_queue(busy):
    def late(ranks):
        all_busy = busy**ranks / math.factorial(ranks) * ranks / (ranks - busy)
        waits = all_busy / (all_busy + sum(busy**k / math.factorial(k) for k in range(ranks)))
        return waits * math.exp(-(ranks - busy))  # a prompt takes 1 s, and may wait another

    expected = next(ranks for ranks in range(int(busy) + 1, 150) if late(ranks) <= 0.025)
    need = sizing.prefill(PrefillDemand(busy, busy * 1000), PrefillSpeed(1e-3), TARGETS)
    assert need == (expected, "first token", True)


@pytest.mark.parametrize(
    ("change", "limit"), [({}, "token gap"), ({"seats": 8}, "seats"), ({"cache_tokens": 10_000}, "cache")]
)
def test_decode_names_its_first_limit(change, limit):
    assert sizing.decode(DecodeDemand(5000, 1000), DECODE._replace(**change), TARGETS).limit == limit


def test_a_target_that_an_idle_rank_misses_gets_a_count_that_keeps_up():
    need = sizing.prefill(PrefillDemand(1, 4000), PrefillSpeed(1e-3), TARGETS)
    assert not need.reachable
    assert 4 < need.replicas < 12
    need = sizing.decode(DecodeDemand(1000, 1000), DECODE._replace(step=0.06), TARGETS)
    assert not need.reachable
    assert 1 < need.replicas < 12


def test_a_tighter_token_gap_never_takes_fewer_replicas_even_near_an_idle_ranks():
    speed, gaps = DECODE._replace(step=0.0198, sequence=0.0002), (0.018, 0.0199, 0.0201, 0.021, 0.025, 0.05)
    counts = [sizing.decode(DecodeDemand(2000, 1000), speed, Targets(2, gap)).replicas for gap in gaps]
    assert counts == sorted(counts, reverse=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.floats(0, 1e9), st.floats(1, 10), st.integers(1, 8))
def test_more_demand_never_takes_fewer_replicas_nor_do_smaller_ones(tokens, times, ranks):
    def counts(tokens, ranks):
        return (
            sizing.prefill(PrefillDemand(tokens / 500, tokens), PrefillSpeed(1e-3, ranks), TARGETS).replicas,
            sizing.decode(DecodeDemand(tokens, 1000), DECODE._replace(ranks=ranks), TARGETS).replicas,
        )

    for less, more in zip(counts(tokens, ranks), counts(tokens * times, 1), strict=True):
        assert 1 <= less <= more <= sizing.MOST_REPLICAS


def test_a_steps_line_is_found_from_batches_that_differ_and_halved_from_one():
    seen = [(batch, 0.02 + 0.001 * batch) for batch in (5, 40, 10, 30)]
    assert sizing.step_line(seen) == pytest.approx((0.02, 0.001), rel=0.02)
    assert sizing.step_line([(10, 0.04)] * 3) == pytest.approx((0.02, 0.002))


def test_the_simulator_meets_the_targets_on_its_counts_and_not_on_two_thirds_of_either():
    source, at, rate = random.Random(0), 0.0, 20
    trace = Trace([Arrival(at := at + source.expovariate(rate), 500, 200) for _ in range(1500)], 16)
    rank = Profile(Costs(step=0.02, token=6e-4, sequence=0.001), 1_000_000, chunk=500)
    prefills = sizing.prefill(PrefillDemand(rate, rate * 500, 0.5), PrefillSpeed(0.32 / 500), TARGETS)
    decodes = sizing.decode(DecodeDemand(rate * 200, 600), DECODE, TARGETS)

    def share(prefills, decodes):
        served = simulate(trace, [rank] * prefills, [rank] * decodes).served
        return sum(s.first_token <= 2 and s.last_token - s.first_token <= 0.05 * 199 for s in served) / 1500

    assert share(prefills.replicas, decodes.replicas) >= 0.95
    assert share(prefills.replicas * 2 // 3, decodes.replicas) < 0.95
    assert share(prefills.replicas, decodes.replicas * 2 // 3) < 0.95
