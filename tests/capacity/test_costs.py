import pytest

from kvbaton.capacity.costs import Costs, first_token, fit, seconds, token_gap
from kvbaton.errors import KvbatonError

TRUE = Costs(0.004, 0.02, 1e-4, 3e-9, 5e-4, 2e-7, 0.01, 2e-5)
WORK = [
    *(first_token(n, 2048, cached) for n, cached in [(16, 0), (900, 0), (8000, 0), (8000, 7000), (3000, 0)]),
    *(token_gap(n, context) for n in (1, 16) for context in (100, 5000)),
    *(Costs(request=1, step=2, handover=1, travel=n) for n in (256, 8000)),
]


def test_the_fit_finds_the_costs_behind_exact_runs():
    assert fit([(work, seconds(TRUE, work)) for work in WORK]) == pytest.approx(TRUE, rel=0.01)


def test_noise_never_makes_a_price_negative_and_work_that_no_run_did_is_free():
    costs = fit([(first_token(n, 8192), took) for n, took in [(100, 0.12), (1000, 1.0), (4000, 3.6)]])
    assert costs.pair == costs.travel == costs.sequence == 0
    assert seconds(costs, first_token(2000, 8192)) == pytest.approx(1.9, rel=0.05)


@pytest.mark.parametrize("took", [0, -1, float("nan")])
def test_a_run_must_have_taken_time(took):
    with pytest.raises(KvbatonError, match="each took some time"):
        fit([(WORK[0], took)])
