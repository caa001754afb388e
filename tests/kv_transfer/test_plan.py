from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.errors import KvbatonError
from kvbaton.kv_transfer.plan import plan
from kvbaton.kv_transfer.planes import Shard, geometry, heads_of_rank
from kvbaton.protocol.messages import Piece
from tests.kv_transfer.caches import planes


@st.composite
def fleets(draw):
    heads = draw(st.sampled_from([1, 2, 3, 5, 6, 8, 12, 32]))
    sizes = st.sampled_from([tp for tp in range(1, 33) if heads % tp == 0 or tp % heads == 0])
    return planes(heads, layers=draw(st.integers(1, 5))), draw(sizes), draw(sizes)


@given(fleets())
def test_each_decode_rank_gets_exactly_its_heads_once_from_a_rank_that_holds_them(fleet):
    model, prefill_tp, decode_tp = fleet
    for rank in range(decode_tp):
        shard, received = Shard(model, rank, decode_tp), Counter()
        for source, pieces in plan(shard, prefill_tp, 128, 300).items():
            for piece in pieces:
                heads = range(piece.head, piece.head + piece.heads)
                assert set(heads) <= set(Shard(model, source, prefill_tp).heads(piece.plane))
                assert (piece.start, piece.stop) == (128, 300)
                received.update((piece.plane, head) for head in heads)
        assert received == Counter(
            (plane, head) for plane in range(len(model)) for head in shard.heads(plane)
        )


def test_three_ranks_to_two():
    assert plan(Shard(planes(6, layers=1), 1, 2), 3, 0, 9) == {
        1: (Piece(0, 3, 1, 0, 9), Piece(1, 3, 1, 0, 9)),
        2: (Piece(0, 4, 2, 0, 9), Piece(1, 4, 2, 0, 9)),
    }


def test_ranks_that_hold_copies_share_the_sending_evenly():
    shares = plan(Shard(planes(2, layers=8), 0, 1), 8, 0, 9)
    assert {source: len(pieces) for source, pieces in shares.items()} == dict.fromkeys(range(8), 4)


def test_neighbouring_ranks_hold_copies_when_there_are_more_ranks_than_heads():
    assert [list(heads_of_rank(2, rank, 4)) for rank in range(4)] == [[0], [0], [1], [1]]


def test_heads_that_cannot_be_spread_are_refused():
    with pytest.raises(KvbatonError, match="3 KV heads cannot be spread over 2 ranks"):
        heads_of_rank(3, 0, 2)


def test_geometry_reads_well_and_tells_caches_apart():
    assert geometry(planes(6)).startswith("2 layers of K 6x32, V 6x32")
    assert len({geometry(planes(6)), geometry(planes(3)), geometry(planes(6)[::-1])}) == 3
