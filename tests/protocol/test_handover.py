"""The protocol, with time injected and no sockets."""

import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.prefill_worker.sender import Mark
from kvbaton.protocol import messages
from kvbaton.protocol.messages import AskScales, Commit, Credit, Frame, GiveScales, Piece
from tests.protocol.world import BLOCKS, COMPATIBILITY, TIMING, TOKENS, World, descriptor, started

FAULTS = ["lose", "repeat", "wait", "preempt", "abort", "fail a read"]
sizes = st.sampled_from([1, 2, 3, 12])


def run_at_random(world, requests, faults, rng):
    def some(items):
        return rng.randrange(len(items))

    actions = {
        "compute": lambda: world.compute(rng.choice(requests), rng.randrange(50, 250)),
        "compute a plane": lambda: world.compute_first_plane(rng.choice(requests), rng.randrange(50)),
        "claim": lambda: world.claim(rng.choice(requests)),
        "step prefill": world.step_prefill,
        "step decode": world.step_decode,
        "pack": lambda: world.pack(rng.choice(list(world.senders))),
        "read": lambda: world.start_read(rng.choice(list(world.receivers))),
        "land": lambda: world.reads and world.land(some(world.reads)),
        "deliver": lambda: world.network and world.deliver(some(world.network)),
        "lose": lambda: world.network and world.network.pop(some(world.network)),
        "repeat": lambda: world.network and world.deliver(some(world.network), keep=True),
        "wait": lambda: world.wait(rng.choice([1, 1, TIMING.unread + 1])),
        "preempt": lambda: world.preempt(rng.choice(requests)),
        "abort": lambda: world.abort(rng.choice(requests)),
        "fail a read": lambda: world.reads and world.land(some(world.reads), succeeded=False),
    }
    weights = {name: rng.choice([1, 5, 20]) for name in actions if name not in FAULTS}
    weights |= {name: 3 if name == "repeat" else 0.3 for name in faults}
    for name in rng.choices(list(weights), list(weights.values()), k=800):
        actions[name]()
        world.collect_messages()
    for request in requests:
        world.compute(request)
        world.claim(request)
    world.settle(int(TIMING.stall + TIMING.lease + 5))


@settings(max_examples=150)
@given(sizes, st.lists(sizes, min_size=1, max_size=3), st.sets(st.sampled_from(FAULTS)), st.integers())
def test_whatever_goes_wrong_a_success_is_whole_and_nothing_stays_held(prefill_tp, decode_tps, faults, seed):
    world = World(prefill_tp, decode_tps, static=("d1", "d2"))
    requests = [world.request(f"r{n}", f"d{n % len(decode_tps)}") for n in range(4)]
    run_at_random(world, requests, faults, random.Random(seed))
    for request in requests:
        assert world.is_whole(request) or not request.succeeded
        assert len(request.endings) == request.loading * len(world.ranks[request.decode])
        assert request.closings <= 1
        assert not request.blocks_are_its_own, "prefill still holds blocks"
        if faults <= {"repeat"}:
            assert request.succeeded, "late and repeated messages must do no harm"
    assert not world.held()


def test_frames_flow_while_prefill_computes_but_a_group_waits_for_its_extent():
    world = World()
    request = world.request("r")
    world.claim(request)
    world.settle()
    assert not request.loading

    world.compute(request, 300)
    world.settle()  # with no wait for the claim's renewal
    assert {len(rows) for rows in request.cache.values()} == {256}

    world.compute(request)
    world.settle()
    assert request.succeeded
    assert world.is_whole(request)


def test_a_layers_rows_leave_before_its_step_ends():
    world = World()
    request = world.request("r")
    world.claim(request)
    world.compute_first_plane(request)
    world.settle()
    assert {plane: len(rows) for (_, plane, _), rows in request.cache.items()} == {0: TOKENS - 1}
    assert not request.endings

    world.compute(request)
    world.settle()
    assert request.succeeded
    assert world.is_whole(request)


@pytest.mark.parametrize(("seconds", "survives"), [(TIMING.max_age - 5, True), (2 * TIMING.max_age, False)])
def test_a_slow_prefill_is_waited_for_unless_its_engine_has_stopped(seconds, survives):
    world = World()
    request = world.request("r")
    world.claim(request)
    for _ in range(2):
        world.compute(request, 150)
        world.settle(int(seconds))
    world.compute(request)
    world.settle()
    assert request.succeeded == survives
    assert not world.held()


def test_prefill_ranks_that_wait_for_a_frozen_one_do_not_put_off_the_deadline():
    world = World(prefill_tp=2)
    request = world.request("r")
    world.claim(request)
    world.compute(request, 150)
    world.settle()
    world.senders["p1"].tick = lambda now: None
    world.settle(int(TIMING.stall) + 2)
    assert "nothing arrived" in request.endings["d0r0"]


def test_a_release_that_overtakes_its_request_ends_an_early_claim_at_once():
    world = World()
    request = world.request("r")
    world.claim(request)
    world.settle()
    world.leases.revoke("r", "released")
    world.settle()
    assert request.endings == {"d0r0": "released"}


def test_static_scales_travel_once_and_are_asked_for_again_if_lost():
    world = World(2, (1,), static=("d0",))
    deliver, seen = world.deliver, []

    def lose_the_first_answer(index):
        seen.append(type(world.network[index][2]))
        lost = seen[-1] is GiveScales and seen.count(GiveScales) == 1
        return world.network.pop(index) if lost else deliver(index)

    world.deliver = lose_the_first_answer
    requests = [started(world, name) for name in "abc"]
    world.settle(2)
    requests.append(started(world, "later"))
    world.settle()
    assert all(request.succeeded and world.is_whole(request) for request in requests)
    assert seen.count(AskScales) == 3  # by each of two ranks, and by one of them again


def test_an_int8_cache_refuses_codec_none():
    world = World(static=("d0",))
    world.codecs["d0"] = "none"
    request = started(world)
    world.settle()
    assert "codec none" in request.endings["d0r0"]
    assert not world.held()


def test_rows_packed_after_a_preemption_are_never_committed():
    """Only the commit stands in the way here: the ranks and decode's scheduler hear nothing in time."""
    world = World()
    world.step_prefill = lambda: None
    request = world.request("r")
    world.compute(request, 100)
    world.claim(request)
    world.settle()
    world.claims["d0"].receive = lambda *_: None
    world.preempt(request)
    # The last chunk's step was already under way.
    request.ready = TOKENS
    world.senders["p0"].advance("r", Mark(BLOCKS, TOKENS, TOKENS), world.now)
    world.settle()
    assert {label for rows in request.cache.values() for _, label in rows} == {"wrong"}
    assert request.endings == {"d0r0": "preempted"}


def test_a_lost_commit_ends_by_the_stall_deadline_while_other_transfers_flow():
    world = World()
    deliver = world.deliver
    world.deliver = lambda n: world.network.pop(n) if world.network[n][2] == Commit("r", 0, 1) else deliver(n)
    request = started(world)
    for n in range(int(TIMING.stall) // 10 + 1):
        started(world, f"other{n}")
        world.settle(10)
    assert "nothing arrived" in request.endings["d0r0"]


def test_an_unclaimed_lease_expires_and_a_late_claim_is_an_explicit_miss():
    world = World()
    request = world.request("r")
    world.compute(request)
    world.settle(int(TIMING.lease))
    assert request.blocks_are_its_own
    world.settle(1)
    assert not world.held()
    world.claim(request)
    world.settle()
    assert "lease expired" in request.endings["d0r0"]
    assert world.leases.report("").figures["leases_expired"] == 1


def test_a_full_decode_keeps_its_lease_alive_but_not_past_the_maximum_age():
    world = World()
    world.step_decode = lambda: None
    request = started(world)
    world.settle(int(TIMING.max_age))
    assert request.blocks_are_its_own
    world.settle(1)
    assert not request.blocks_are_its_own
    assert "maximum age" in world.claims["d0"].answer("r").reason


def test_a_silent_prefill_ends_the_request_by_a_deadline():
    world = World()
    world.leases.receive = lambda *_: None
    request = started(world)
    world.settle(int(TIMING.lease) + 1)
    assert "did not answer" in request.endings["d0r0"]


def test_a_transfer_that_prefill_never_sees_ends_by_a_deadline():
    world = World()
    request = world.request("r")
    world.claim(request)
    world.settle(int(TIMING.max_age) + 2)
    assert "did not reach prefill" in request.endings["d0r0"]


@pytest.mark.parametrize("field", COMPATIBILITY.__struct_fields__)
def test_a_peer_that_differs_is_refused_by_the_name_of_the_field(field):
    world = World()
    other = msgspec.structs.replace(COMPATIBILITY, **{field: 99 if field == "protocol" else "other"})
    world.claims["d0"].descriptor = descriptor("decode", "d0", other)
    request = started(world)
    world.settle()
    assert request.endings["d0r0"].startswith(f"{field} differs")
    assert not request.cache
    assert not world.held()


def test_rows_that_were_not_asked_for_are_never_read():
    world = World()
    world.pack = lambda name: None
    request = started(world)
    world.settle()
    world.receivers["d0r0"].receive("p0", Frame("r", 0, "p0", 0, (Piece(0, 0, 6, 0, 4000),)), 0)
    world.settle()
    assert "not asked for" in request.endings["d0r0"]
    assert not request.cache


def test_a_message_needs_the_deployments_secret():
    data = messages.encode(Credit("r", 1, 2), b"ours")
    assert messages.decode(data, b"ours") == Credit("r", 1, 2)
    for forged, secret in ((data, b"theirs"), (data[:-1] + b"\x03", b"ours"), (b"", b"ours")):
        with pytest.raises(ValueError, match="secret"):
            messages.decode(forged, secret)
