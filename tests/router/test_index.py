"""What the router believes that each rank holds."""

import random

import pytest

from kvbaton.protocol.prefixes import UNKNOWN, Prompt
from kvbaton.router.policy import index as module
from kvbaton.router.policy.index import PrefixIndex

A, B = ("a", 0), ("a", 1)


def prompt(*blocks: int) -> Prompt:
    return Prompt(10 * len(blocks) + 5, [hash(blocks[: end + 1]) for end in range(len(blocks))], 10)


def test_each_rank_holds_the_longest_prefix_that_it_has_or_awaits() -> None:
    rng = random.Random(0)
    for _ in range(200):
        index, has = PrefixIndex(), {A: set[int](), B: set[int]()}
        asked, *others = (prompt(*rng.choices((0, 1), (5, 1), k=rng.randrange(12))) for _ in range(6))
        for other in others:
            rank = rng.choice((A, B))
            has[rank].update(other.digests)
            if rng.random() < 0.5:
                index.stored(rank, other.digests)
            else:
                index.expect(rank, other)
        expected = {rank: 10 * len(known.intersection(asked.digests)) for rank, known in has.items()}
        assert index.held(asked) == {rank: tokens for rank, tokens in expected.items() if tokens}


def test_a_prompt_with_no_digests_is_held_nowhere() -> None:
    index = PrefixIndex()
    index.expect(A, UNKNOWN)(True)
    assert index.held(UNKNOWN) == {}


def test_a_request_counts_until_it_fails_and_leaves_what_another_brings() -> None:
    index = PrefixIndex()
    long, short = index.expect(A, prompt(1, 2, 3)), index.expect(A, prompt(1, 2))
    assert index.held(prompt(1, 2, 3)) == {A: 30}
    long(False)
    assert index.held(prompt(1, 2, 3)) == {A: 20}
    short(False)
    assert index.held(prompt(1, 2, 3)) == {}


def test_the_guess_evicts_as_an_engine_does() -> None:
    index = PrefixIndex()
    index.sized(A, 60)
    for each in (prompt(1, 2, 3), prompt(4, 5, 6), prompt(1, 2, 3), prompt(7, 8)):
        index.expect(A, each)(True)
    held = [index.held(each)[A] for each in (prompt(1, 2, 3), prompt(4, 5, 6), prompt(7, 8))]
    assert held == [30, 10, 20]


def test_events_end_the_guessing() -> None:
    index = PrefixIndex()
    index.expect(A, prompt(1))(True)
    index.stored(A, ())
    assert index.held(prompt(1)) == {}


def test_an_ended_request_counts_until_its_events_must_have_come() -> None:
    index = PrefixIndex()
    index.stored(A, ())
    index.expect(A, prompt(1, 2))(True)
    index.stored(A, ())
    assert index.held(prompt(1, 2)) == {A: 20}
    index.stored(A, ())
    assert index.held(prompt(1, 2)) == {}


@pytest.mark.parametrize("events_first", [True, False])
def test_an_eviction_counts_at_once_whichever_of_events_and_end_came_first(events_first: bool) -> None:
    index, asked = PrefixIndex(), prompt(1, 2)
    index.stored(A, ())
    end = index.expect(A, asked)
    steps = [lambda: end(True), lambda: index.stored(A, asked.digests)]
    for step in reversed(steps) if events_first else steps:
        step()
    index.removed(A, asked.digests[1:])
    assert index.held(asked) == {A: 10}


def test_a_snapshot_replaces_what_was_reported_and_keeps_what_is_on_its_way() -> None:
    index = PrefixIndex()
    index.stored(A, prompt(1).digests)
    index.expect(A, prompt(2))
    index.replace(A, prompt(3).digests)
    assert [index.held(prompt(block)) for block in (1, 2, 3)] == [{}, {A: 10}, {A: 10}]


def test_a_request_that_outlives_its_rank_tells_nothing_of_the_next() -> None:
    index = PrefixIndex()
    end = index.expect(A, prompt(1))
    index.forget(A)
    end(True)
    assert index.held(prompt(1)) == {}


def test_a_rank_that_never_evicts_or_never_reports_is_bounded(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(module, "MAX_DIGESTS", 8)
    index, prompts = PrefixIndex(), [prompt(block) for block in range(2000)]
    index.stored(B, ())
    for each in prompts:
        index.stored(A, each.digests)
        index.expect(B, each)(True)
    assert sum(A in index.held(each) for each in prompts) == 8
    assert sum(B in index.held(each) for each in prompts) == 1024
