import pytest

from kvbaton.cli.activity import Progress, activity_of


def reading(*ranks, sent=0, unfinished=0, transfers=0):
    """Each rank is (running, generated tokens, share of the cache in use)."""
    labels = 'model_name="a {b} \\"c\\""'
    lines = [
        f"kvbaton_requests_open{{{labels}}} {sent}",
        f"kvbaton_requests_unfinished{{{labels}}} {unfinished}",
        f"kvbaton_transfers_open{{{labels}}} {transfers}",
    ]
    names = ("num_requests_running", "generation_tokens_total", "kv_cache_usage_perc")
    for index, rank in enumerate(ranks):
        lines += [f'vllm:{n}{{engine="{index}",{labels}}} {v}' for n, v in zip(names, rank, strict=True)]
    return activity_of("\n".join(lines))


def fault(role, moment):
    """The first fault in an hour of readings, and the minute in which it was found."""
    progress = Progress(role, 600)
    found = ((progress.fault(moment(minute), 60), minute) for minute in range(60))
    return next(((cause, minute) for cause, minute in found if cause), None)


def test_work_anywhere_keeps_an_engine_from_being_idle():
    assert reading((0, 9, 0), (0, 9, 0)).idle
    assert not reading((0, 9, 0), (1, 9, 0)).idle
    assert not reading((0, 9, 0), sent=1).idle
    assert not reading((0, 9, 0), transfers=1).idle


@pytest.mark.parametrize(
    ("role", "moment"),
    [
        pytest.param("decode", lambda _: reading((0, 9, 0)), id="idle"),
        pytest.param("decode", lambda _: reading((0, 9, 0), unfinished=2, transfers=2), id="awaits prefill"),
        pytest.param("decode", lambda _: reading((0, 9, 0), sent=1), id="a client reads slowly"),
        pytest.param("prefill", lambda _: reading((0, 9, 0.5), transfers=2), id="holds leases"),
        pytest.param("prefill", lambda m: reading((1, 0, m / 60), unfinished=1), id="one long prompt"),
        pytest.param("decode", lambda m: reading((1, m // 9, 0), unfinished=1), id="starved"),
        pytest.param("decode", lambda m: reading((1, m, 0), (0, 9, 0), unfinished=1), id="one rank idle"),
        pytest.param("decode", lambda _: reading(unfinished=1), id="keeps no statistics"),
    ],
)
def test_a_sound_engine_is_left_alone(role, moment):
    assert fault(role, moment) is None


@pytest.mark.parametrize(
    ("role", "moment", "cause"),
    [
        ("decode", lambda _: reading((1, 9, 0.5)), "made no progress"),
        # Stuck in its first step, so vLLM's own gauge still says that nothing runs.
        ("prefill", lambda _: reading((0, 9, 0), unfinished=1, transfers=1), "made no progress"),
        ("decode", lambda _: reading((0, 9, 0), unfinished=2, transfers=1), "made no progress"),
        ("decode", lambda m: reading((1, m, 0), (1, 9, 0), unfinished=2), "data-parallel rank 1 had"),
    ],
)
def test_a_stuck_engine_is_found_when_the_limit_is_up(role, moment, cause):
    found, minute = fault(role, moment)
    assert cause in found
    assert minute in (9, 10)


@pytest.mark.parametrize(("limit", "silence"), [(15, 15), (300, 60), (600, 60), (3000, 300)])
def test_silence_has_a_shorter_limit_which_any_answer_starts_anew(limit, silence):
    progress = Progress("decode", limit)
    server_alone = activity_of('vllm:num_requests_running{engine="0"} 0')
    assert progress.fault(server_alone, silence - 1) is None
    assert progress.fault(reading((0, 9, 0)), 1) is None
    assert progress.fault(server_alone, silence - 1) is None
    assert progress.fault(server_alone, 1) == f"its engine did not answer for {silence} s"


def test_under_the_upstream_connector_vllms_gauges_tell_of_hand_overs():
    def transfers(running, usage, deferred):
        lines = [
            'kvbaton_upstream_connector{connector="MooncakeConnector"} 1',
            f'vllm:num_requests_running{{engine="0"}} {running}',
            f'vllm:kv_cache_usage_perc{{engine="0"}} {usage}',
            f'vllm:num_requests_waiting_by_reason{{engine="0",reason="deferred"}} {deferred}',
            'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9',
        ]
        return activity_of("\n".join(lines)).transfers

    assert [transfers(*gauges) for gauges in [(0, 0, 0), (1, 0.1, 0), (0, 0.1, 0), (1, 0.5, 3)]] == [
        0,
        0,
        1,
        3,
    ]
