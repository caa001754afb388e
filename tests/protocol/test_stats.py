from bisect import bisect_left

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.protocol.stats import Histogram

BOUNDS = (0.01, 0.1, 1.0)
VALUES = st.lists(st.sampled_from([0.005, 0.01, 0.05, 0.5, 1.0, 7.0]), max_size=20)


def of(values, bounds=BOUNDS):
    buckets = [bisect_left(bounds, value) for value in values]
    return Histogram(bounds, tuple(map(buckets.count, range(len(bounds) + 1))), sum(values))


@settings(max_examples=30)
@given(VALUES, VALUES)
def test_a_difference_undoes_a_sum(early, late):
    both = of(early) + of(late)
    assert both.counts == of(early + late).counts
    assert both.since(of(early)).counts == of(late).counts
    assert both.since(of(early)).total == pytest.approx(sum(late), abs=1e-9)


def test_counts_that_fell_or_other_bounds_mean_a_fresh_start():
    assert of([0.05]).since(of([0.5])) == of([0.05]).since(Histogram()) == of([0.05])


def test_other_bounds_are_merged():
    merged = sum([of([0.05, 7]), of([0.2], (0.25,))], Histogram())
    assert (merged.bounds, merged.counts) == ((0.01, 0.1, 0.25, 1.0), (0, 1, 1, 0, 1))


def test_a_quantile_lies_evenly_in_its_bucket_and_never_beyond_the_last_bound():
    histogram = of([0.05] * 8 + [0.5, 7.0])
    quantiles = [histogram.quantile(share) for share in (0, 0.4, 0.85, 0.99)]
    assert quantiles == pytest.approx([0.01, 0.055, 0.55, 1.0])
    assert (of([]).quantile(0.5), of([]).mean, Histogram().quantile(0.5)) == (None, None, None)


def test_counts_that_do_not_fit_the_bounds_are_refused():
    with pytest.raises(msgspec.ValidationError, match="one count more"):
        msgspec.json.decode(b'{"bounds": [1], "counts": [1]}', type=Histogram)
