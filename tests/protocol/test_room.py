from kvbaton.decode_worker.room import HEADROOM_TOKENS, Demand, Room
from kvbaton.kv_transfer.groups import Group

BLOCK = 128
OPEN_ENDED = 100_000


def test_a_load_leaves_running_streams_room_to_grow():
    running = Demand(tokens=2 * BLOCK, more=OPEN_ENDED, held=2)
    load, headroom = Demand(3 * BLOCK - 10, more=10, held=0), HEADROOM_TOKENS // BLOCK
    assert Room([running], 3 + headroom, [Group(BLOCK)], seats=8).admit(load)
    assert not Room([running], 2 + headroom, [Group(BLOCK)], seats=8).admit(load)


def test_blocks_that_a_load_shares_take_no_room():
    room = Room([Demand(4 * BLOCK, 0, 4)], 1, [Group(BLOCK)], seats=8)
    assert room.admit(Demand(5 * BLOCK, 0, held=4))


def test_a_load_needs_a_seat_in_the_batch():
    room = Room([Demand(1, 1, 1)], 1000, [Group(BLOCK)], seats=3)
    assert [room.admit(Demand(10, 10, 0)) for _ in range(3)] == [True, True, False]


def test_a_request_alone_is_admitted_without_its_headroom():
    assert Room([], 2, [Group(BLOCK)], seats=8).admit(Demand(2 * BLOCK, OPEN_ENDED, 0))


def test_short_prompts_do_not_overtake_a_long_one_that_waits():
    room = Room([Demand(1, 1, 1)], 4, [Group(BLOCK)], seats=8)
    assert not room.admit(Demand(10 * BLOCK, 1, 0))
    assert not room.admit(Demand(1, 1, 0))
