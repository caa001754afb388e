"""Many transfers at once, and peers that are slow, full or frozen."""

import numpy as np

from kvbaton.decode_worker.load import Load
from kvbaton.protocol.messages import Fetch, Frame, Grant, Refusal
from kvbaton.protocol.transfer import DecodeParams
from tests.protocol.world import BLOCKS, SLOTS, TIMING, TOKENS, World, prompt, receiver, started


def test_a_frozen_decode_holds_half_the_slots_and_delays_nobody():
    world = World(decode_tps=(1, 1))
    world.frozen = {"d0r0"}
    for name in "abc":
        started(world, name, "d0")
    world.settle()
    assert world.held()["p0", "buffer_slots_in_use"] == SLOTS.count // 2
    healthy = started(world, "healthy", "d1")
    world.settle()
    assert healthy.succeeded


def test_two_frozen_decodes_still_leave_a_slot():
    world = World(decode_tps=(1, 1, 1))
    world.frozen = {"d0r0", "d1r0"}
    for name in ("d0", "d1"):
        started(world, name, name)
        world.settle()
    healthy = started(world, "healthy", "d2")
    world.settle()
    assert healthy.succeeded


def test_a_read_that_thaws_after_its_slot_was_reused_fails_even_if_the_refusal_is_lost():
    world = World(decode_tps=(1, 1, 1, 1))
    world.frozen = {"d0r0", "d1r0", "d2r0"}
    frozen = []
    for name in ("d0", "d1", "d2"):
        frozen.append(started(world, name, name))
        world.settle()
    deliver = world.deliver
    world.deliver = lambda n: world.network.pop(n) if isinstance(world.network[n][2], Refusal) else deliver(n)
    waiting = started(world, "waiting", "d3")
    world.settle(int(TIMING.unread))
    assert not waiting.endings
    world.settle(2)
    assert waiting.succeeded

    world.frozen = set()
    world.settle(int(TIMING.stall) + 1)
    spoiled = [one for one in frozen if any("wrong" in dict(rows).values() for rows in one.cache.values())]
    assert spoiled
    assert not any(request.succeeded for request in spoiled)
    assert all(request.endings for request in frozen)
    assert not world.held()


def test_a_frozen_prefill_leaves_slots_for_reads_from_another():
    rank = receiver("d0", 0, 1, static=False)

    def announce(boot):
        params = DecodeParams(boot, f"tcp://{boot}:1", boot, "none")
        rank.begin(Load(boot, params, "d0", Grant(boot, (boot,)), [np.arange(4)], 0, TOKENS - 1, TOKENS), 0)
        piece = next(message for _, message in rank.outbox if isinstance(message, Fetch)).pieces[0]
        for index in range(SLOTS.count):
            rank.receive(boot, Frame(boot, index, boot, 0, (piece._replace(start=index, stop=index + 1),)), 0)
        return [read.peer for read in iter(lambda: rank.next_read(0), None)]

    assert announce("frozen") == ["frozen"] * (SLOTS.count // 2)
    assert announce("healthy") == ["healthy"]


def test_a_transfer_that_arrives_later_gets_the_next_slot():
    world = World()
    world.frozen = {"d0r0"}
    started(world, "early")
    world.settle()
    started(world, "late")
    world.settle()
    world.land(0)
    world.settle()
    assert [read.frame.transfer for _, read in world.reads] == ["early", "late"]


def test_frames_grow_on_a_fast_link_and_stay_small_on_a_slow_one():
    def largest_frame(seconds_per_read):
        world = World(prefill_tp=6)
        world.frozen = {"d0r0"}
        request, sizes = started(world), []
        world.settle()
        while world.reads:
            sizes += [read.size for _, read in world.reads]
            world.wait(seconds_per_read)
            world.land(0)
            world.settle()
        assert world.is_whole(request)
        return max(sizes)

    assert largest_frame(0.001) > 1.5 * largest_frame(0.5)


def test_a_full_decode_leaves_half_of_prefills_cache_to_the_others():
    world, capacity = World(decode_tps=(1, 1)), 6 * len(BLOCKS[0])
    step, world.step_decode = world.step_decode, lambda: None

    def may_start(name, collector):
        world.leases.offer(name, prompt(name), collector, len(BLOCKS[0]))
        return world.leases.may_start(name, capacity)

    for name in "abc":
        assert may_start(f"after {name}", "d0")
        started(world, name, "d0")
    assert not may_start("fourth", "d0")
    world.leases.offer("tiny", prompt("tiny"), "d0", 0)
    assert not world.leases.may_start("tiny", capacity), "it would overtake"
    assert may_start("another's", "d1")

    world.step_decode = step
    world.settle()
    assert world.leases.may_start("fourth", capacity)
    assert world.leases.may_start("tiny", capacity)


def test_a_silent_prefills_backlog_takes_no_room_on_decode_until_it_speaks():
    world = World()
    step, world.step_decode = world.step_decode, lambda: None
    request = started(world)
    world.settle()
    receive, world.leases.receive = world.leases.receive, lambda *_: None
    world.settle(5)
    world.step_decode = step
    world.settle()
    assert not request.loading

    world.leases.receive = receive
    world.settle(1)
    assert request.succeeded
