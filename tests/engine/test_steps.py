"""What a scheduler counts of its steps. `test_async_scheduling.py` has the same under vLLM's own."""

from types import SimpleNamespace

import pytest

from kvbaton.engine.steps import GAP_BOUNDS, MILLION, Occupancy, Steps


def admit(steps, name, prompt, computed=0):
    request = SimpleNamespace(
        request_id=name,
        num_prompt_tokens=prompt,
        num_computed_tokens=computed,
        num_output_tokens=0,
        status=SimpleNamespace(name="WAITING"),
    )
    steps.admit(request)
    return request


def begin(steps, now, *work):
    steps.begin({request.request_id: tokens for request, tokens in work}, now)
    for request, tokens in work:
        request.num_computed_tokens += tokens
        request.status.name = "RUNNING"


def end(steps, now, *made):
    for request in made:
        request.num_output_tokens += 1
    steps.end(now)


def figures(steps, now, *names):
    found = steps.figures(now)
    return tuple(
        found.get(name, 0) / (MILLION if name in ("busy", "stepping", "gaps") else 1) for name in names
    )


def test_a_chunks_tokens_and_time_count_together_when_its_step_ends():
    steps = Steps()
    request = admit(steps, "a", 300, computed=128)
    begin(steps, 10, (request, 100))
    names = ("computed_tokens", "cached_tokens", "requests", "busy", "stepping", "running")
    assert figures(steps, 12, *names) == (0, 0, 0, 0, 2, 1)
    end(steps, 13)
    assert figures(steps, 13, *names) == (100, 128, 1, 3, 0, 1)
    begin(steps, 13.5, (request, 72))  # the scheduler was at work meanwhile
    steps.finish("a")
    end(steps, 15, request)
    assert figures(steps, 99, *names, "generated_tokens", "steps") == (172, 128, 1, 5, 0, 0, 1, 2)


def test_idling_and_waiting_for_a_peer_are_not_work():
    steps = Steps()
    first, second = admit(steps, "a", 10), admit(steps, "b", 300)
    begin(steps, 1, (first, 10))
    steps.finish("a")
    end(steps, 2, first)
    steps.loads("b", 171)
    for now in range(2, 9):
        begin(steps, now)
        end(steps, now + 0.9)
    assert figures(steps, 9, "busy", "steps", "received_tokens", "waiting") == (1, 1, 0, 1)
    second.num_computed_tokens = 299
    steps.loads("b", 0)  # as vLLM says once the load has ended
    begin(steps, 9, (second, 1))
    end(steps, 10, second)
    assert figures(steps, 10, "busy", "received_tokens", "cached_tokens", "computed_tokens") == (
        2,
        171,
        128,
        11,
    )


def test_steps_that_overlap_count_their_time_once():
    steps = Steps()
    request = admit(steps, "a", 1)
    begin(steps, 0, (request, 1))
    for now in (1, 2, 3):
        begin(steps, now - 0.9, (request, 1))
        end(steps, now, request)
    assert figures(steps, 3.5, "busy", "stepping", "steps", "computed_tokens") == (3, 0.5, 3, 1)


def test_a_gap_runs_from_one_token_to_the_next_even_over_a_preemption():
    steps = Steps()
    stays, yields = admit(steps, "a", 1), admit(steps, "b", 1)
    for now, batch in [(0, [stays, yields]), (0.11, [stays]), (0.22, [stays, yields])]:
        begin(steps, now, *((request, 1) for request in batch))
        end(steps, now + 0.11, *batch)
    short, long = (f"gaps_{GAP_BOUNDS.index(bound)}" for bound in (0.125, 0.25))
    assert figures(steps, 1, short, long, "gaps", "generated_tokens") == pytest.approx((2, 1, 0.44, 5))


def test_occupancy_counts_each_rank_once_however_many_requests_it_has():
    occupancy = Occupancy()
    for rank, change, now in [("0", 1, 10), ("0", 1, 11), ("1", 1, 12), ("0", -1, 13), ("0", -1, 14)]:
        occupancy.change(rank, change, now)
    assert occupancy.seconds(15) == 4 + 3
    occupancy.change("1", -1, 15)
    assert occupancy.seconds(100) == 7
