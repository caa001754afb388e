from itertools import product

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvbaton.router.placement import Worker, place_decode, place_pair, place_whole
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
