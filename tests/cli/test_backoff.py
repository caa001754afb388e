from kvbaton.cli.backoff import STABLE_SECONDS, Backoff


def pauses(lives):
    """The answer to each failure. A life is the seconds that it loads, then those that it serves, if any."""
    backoff, now, answers = Backoff(), 0, []
    for loading, serving in lives:
        now += loading
        if serving is not None:
            backoff.recovered(now)
            now += serving
        answers.append(backoff.failed(now))
    return answers


def test_pauses_grow_until_the_fifth_failure_in_a_row():
    assert pauses([(20, STABLE_SECONDS - 1)] * 5) == [1, 3, 10, 30, None]


def test_a_stable_period_forgives_earlier_failures_once():
    lives = [(20, 1)] * 4 + [(20, STABLE_SECONDS)] + [(20, None)] * 4
    assert pauses(lives) == [1, 3, 10, 30, 1, 3, 10, 30, None]


def test_time_spent_loading_is_not_stability():
    assert pauses([(10 * STABLE_SECONDS, None), (10 * STABLE_SECONDS, 1)] * 3)[4] is None
