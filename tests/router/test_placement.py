from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvbaton.protocol.prefixes import Prompt
from kvbaton.router.policy.load import FIRST_WINDOW, Claim, Load
from kvbaton.router.policy.placement import Worker, place_decode, place_linked, place_pair, place_whole, seen
from tests.router.fake_worker import COMPATIBILITY, descriptor


def worker(name, role, inflight=0, weights="a", runs_whole=True, last_turn=0):
    compatibility = replace(COMPATIBILITY, weights=weights)
    about = descriptor(role, compatibility=compatibility, runs_whole=runs_whole)
    return Worker(name, "", about, inflight, last_turn)


rows = st.tuples(st.sampled_from(["prefill", "decode"]), st.integers(0, 5), st.sampled_from("ab"))
fleets = st.lists(rows, max_size=8).map(lambda rows: [worker(str(i), *row) for i, row in enumerate(rows)])


@given(fleets, st.lists(st.sampled_from("01234567"), max_size=4))
def test_the_pair_is_the_least_loaded_of_the_compatible_ones_that_failed_least(workers, suspects):
    def cost(pair):
        return sum(suspects.count(w.id) for w in pair), sum(w.inflight for w in pair)

    possible = [
        (p, d)
        for p, d in product(workers, workers)
        if (p.descriptor.role, d.descriptor.role) == ("prefill", "decode")
        and p.descriptor.compatibility == d.descriptor.compatibility
    ]
    chosen = place_pair(workers, suspects)
    if not possible:
        assert chosen is None
    else:
        assert (chosen.prefill, chosen.decode) in possible
        assert cost((chosen.prefill, chosen.decode)) == min(map(cost, possible))


def test_equally_loaded_workers_take_turns():
    workers = [
        worker("p", "prefill"),
        worker("d0", "decode", last_turn=7),
        worker("d1", "decode", last_turn=3),
    ]
    assert place_pair(workers).decode.id == "d1"


def test_a_whole_request_prefers_decode_unless_decode_failed_it_or_cannot():
    unable = worker("unable", "decode", runs_whole=False)
    workers = [worker("p", "prefill"), worker("d0", "decode", 5), worker("d1", "decode", 4), unable]
    assert place_whole(workers).id == "d1"
    assert place_whole(workers, ["d1"]).id == "d0"
    assert place_whole(workers, ["d0", "d1"]).id == "p"
    assert place_whole([unable]) is None


def test_a_second_decode_must_be_able_to_collect_from_the_same_prefill():
    held = worker("p0", "prefill", 9)
    workers = [worker("p1", "prefill", weights="b"), worker("d1", "decode", weights="b")]
    assert place_decode(workers, held) is None
    assert place_decode([*workers, worker("d2", "decode", 7), worker("d3", "decode", 6)], held).id == "d3"


def rank(name, role="prefill", tokens=10_000, **state):
    return Worker(name, "", descriptor(role), prompt=Prompt(tokens), **state)


def prefill_of(*prefills, **options):
    return place_pair([*prefills, rank("d", "decode")], **options).prefill.id


def decode_of(*decodes, **options):
    return place_pair([rank("p"), *decodes], **options).decode.id


def test_prefill_waits_for_a_cached_prefix_only_as_long_as_that_is_worth():
    def chosen(held, backlog):
        return prefill_of(rank("warm", held=held, inflight=1, backlog=backlog), rank("idle"))

    assert chosen(held=9_000, backlog=90_000) == "warm"
    assert chosen(held=500, backlog=20_000) == "idle"
    assert chosen(held=9_000, backlog=150_000) == "idle"


def test_a_prefix_is_worth_less_waiting_where_many_ranks_are_idle():
    warm = rank("warm", held=2_000, inflight=1, backlog=40_000)
    assert prefill_of(warm, *[rank("idle")] * 4) == "warm"
    assert prefill_of(warm, *[rank("idle")] * 40) == "idle"


def test_prefill_counts_tokens_and_not_requests():
    assert prefill_of(rank("one", inflight=1, backlog=90_000), rank("two", inflight=2, backlog=900)) == "two"


def test_decode_prefers_the_prefix_it_holds_unless_it_is_much_busier():
    def chosen(held, inflight):
        return decode_of(
            rank("warm", "decode", held=held, inflight=inflight), rank("other", "decode", inflight=9)
        )

    assert chosen(held=9_000, inflight=12) == "warm"
    assert chosen(held=500, inflight=12) == "other"
    assert chosen(held=9_999, inflight=30) == "other"


def test_decode_needs_a_seat_and_room_for_what_it_lacks():
    busy = rank("busy", "decode", inflight=50, free=20_000)
    assert decode_of(rank("tight", "decode", free=10_000), busy) == "busy"
    assert decode_of(rank("tight", "decode", free=10_000, held=2_000), busy) == "tight"
    small = Worker("small", "", descriptor("decode", seats=2), inflight=2, prompt=busy.prompt)
    assert decode_of(small, busy) == "busy"


def test_of_full_decodes_the_nearest_to_having_room_is_chosen():
    assert decode_of(rank("far", "decode", free=0), rank("near", "decode", free=9_000, inflight=5)) == "near"


def test_failures_outweigh_room_and_room_outweighs_warmth():
    cold, full = rank("cold", "decode", cold=True), rank("full", "decode", free=0)
    assert decode_of(cold, rank("busy", "decode", inflight=100)) == "busy"
    assert decode_of(cold, full) == "cold"
    assert decode_of(cold, full, suspects=["cold"]) == "full"
    assert prefill_of(rank("warm", held=9_999, doubted=True), rank("other", backlog=10**6)) == "other"


def test_a_whole_request_follows_its_prefix_too():
    warm = rank("warm", "decode", held=9_000, inflight=1)
    assert place_whole([warm, rank("idle", "decode")]).id == "warm"
    assert place_whole([replace(warm, free=0), rank("idle", "decode")]).id == "idle"


class Traffic:
    """Prompts that differ only at their end, on prefill ranks that keep the rest once given it."""

    def __init__(self, warm, new):
        self.loads = [Load(window=1000) for _ in range(warm)] + [Load() for _ in range(new)]
        self.holders, self.turn = set(range(warm)), 0

    def place(self):
        about, prompt = descriptor("prefill"), Prompt(100_000)
        held = [99_990 * (i in self.holders) for i in range(len(self.loads))]
        ranks = [
            seen(str(i), "", about, 0, load, prompt, held[i], False) for i, load in enumerate(self.loads)
        ]
        chosen = int(prefill_of(*ranks))
        self.holders.add(chosen)
        self.turn += 1
        return chosen, Claim(self.loads[chosen], self.turn, ranks[chosen].uncached, computes=True)


def test_a_burst_on_one_prefix_reaches_a_new_rank_but_only_as_fast_as_it_answers():
    traffic = Traffic(warm=1, new=1)
    claims = [claim for chosen, claim in (traffic.place() for _ in range(40)) if chosen == 1]
    assert len(claims) == FIRST_WINDOW
    for claim in claims:
        claim.result()
        claim.close()
    assert sum(traffic.place()[0] for _ in range(40)) == 2 * FIRST_WINDOW


@pytest.mark.parametrize(("at_once", "reached"), [(1, False), (3, True)])
def test_steady_traffic_on_one_prefix_reaches_a_new_rank_if_any_of_it_waits(at_once, reached):
    traffic = Traffic(warm=2, new=1)
    for _ in range(100):
        for _, claim in [traffic.place() for _ in range(at_once)]:
            claim.result()
            claim.close()
    assert (2 in traffic.holders) == reached


def test_a_faster_link_is_preferred_without_weighing_every_pair():
    asked = []

    def link(prefill, decode):
        asked.append((prefill.id, decode.id))
        return 0 if prefill.id[1:] == decode.id[1:] else 30_000

    prefills = [rank(f"p{i}", held=9_000 * (i == 5)) for i in range(16)]
    decodes = [rank(f"d{i}", "decode", inflight=i == 5) for i in range(16)]
    pair = place_pair([*prefills, *decodes], link=link)
    assert (pair.prefill.id, pair.decode.id) == ("p5", "d5")
    assert len(asked) <= 2 * (16 + 1)
    assert prefill_of(rank("p-far"), rank("p", inflight=1, backlog=5_000), link=link) == "p"


def test_around_a_cut_link_the_cache_still_counts():
    workers = [rank("p0", held=9_500), rank("p1", held=9_000, inflight=1), rank("p2"), rank("d", "decode")]
    assert place_linked(workers, (), lambda pair: pair.prefill.id == "p0").prefill.id == "p1"
    assert place_linked(workers, ["p1"], lambda pair: pair.prefill.id == "p0").prefill.id == "p2"
    assert place_linked(workers, (), lambda pair: True) is None
