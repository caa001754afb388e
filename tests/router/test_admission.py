import asyncio
import json
from contextlib import ExitStack

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.router.errors import ApiError
from kvbaton.router.workers.admission import CALM_SECONDS, Gate, vacancies
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.roster import Listing
from tests.router.fake_worker import TEXT, FakeWorker, crash, descriptor, wait
from tests.router.rig import eventually


def member(role="decode", free=None, inflight=0, hold=None, **changes):
    made = Member(Listing(role, role, "", hold=hold))
    made.answered(descriptor(role, **changes))
    for load in made.loads:
        load.free, load.inflight = free, inflight
    return made


def test_seats_are_those_of_every_decode_rank_in_rotation():
    fleet = [
        member("prefill"),
        member(seats=2, endpoints=("a", "b")),
        member(seats=3),
        member(hold="draining"),
    ]
    assert [vacancies(fleet, taken, 1) for taken in (0, 6, 7, 8)] == [1, 1, 0, 0]


def test_a_full_cache_closes_the_gate_unless_waiting_would_free_nothing():
    assert vacancies([member(free=0, inflight=1)], 1, 1) == 0
    assert vacancies([member(free=0, inflight=1), member(free=1, inflight=1)], 2, 1) == 1
    assert vacancies([member(free=-5)], 0, 1) == 1


def test_a_little_room_lets_in_one_request_for_each_rank():
    assert vacancies([member(free=100, inflight=1), member(free=100, inflight=1)], 2, 50) == 2


def test_without_decode_the_seats_are_those_of_whoever_serves_alone():
    assert [vacancies([member("prefill", seats=2)], taken, 1) for taken in (1, 2)] == [1, 0]
    assert vacancies([member("prefill", runs_whole=False)], 1000, 7) == 7


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["come", "end", "pass"]), st.integers(0, 7)), max_size=40))
def test_whenever_requests_come_and_go_the_bounds_and_the_order_hold_and_no_seat_is_lost(steps):
    async def run():
        fleet, entered, tasks = [member(seats=2)], [], []
        gate = Gate(lambda: fleet, limit=3)

        async def request(number):
            with ExitStack() as scope:
                await gate.enter(scope)
                entered.append(number)
                await asyncio.Future()

        for step, which in steps:
            if step == "come":
                tasks.append(asyncio.create_task(request(len(tasks))))
            elif step == "end" and tasks:
                tasks[which % len(tasks)].cancel()
            else:
                await asyncio.sleep(0)
            assert gate.taken <= 2
            assert gate.waiting <= 3
        for _ in range(10):
            await asyncio.sleep(0)
        assert gate.taken == min(2, sum(not task.done() for task in tasks))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        assert (gate.taken, gate.waiting) == (0, 0)
        assert sorted(entered) == entered

    uvloop.run(run())


def test_the_time_to_try_again_is_how_long_the_queue_now_takes(monkeypatch):
    async def run():
        fleet, now = [member(seats=1)], [100.0]
        gate = Gate(lambda: fleet, limit=1)
        with ExitStack() as scope, monkeypatch.context() as patch:
            patch.setattr("kvbaton.router.workers.admission.time.monotonic", lambda: now[0])
            await gate.enter(scope)
            waiter = asyncio.create_task(gate.enter(scope))
            await asyncio.sleep(0)
            for now[0], expected in ((100.0, 1), (106.5, 7), (1000.0, 60)):
                with pytest.raises(ApiError) as refusal:
                    gate.refuse_if_full()
                assert (refusal.value.status, refusal.value.retry_after) == (429, expected)
            waiter.cancel()

    uvloop.run(run())


def test_lasting_overload_cuts_the_queue_until_it_has_passed_and_a_burst_does_not(monkeypatch):
    async def run():
        fleet, now = [member(seats=1)], [100.0]
        gate = Gate(lambda: fleet, limit=32)

        async def waiting_of(count):
            tasks = [asyncio.create_task(gate.enter(scope)) for _ in range(count)]
            await asyncio.sleep(0)
            waiting = gate.waiting
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            return waiting

        with ExitStack() as scope, monkeypatch.context() as patch:
            patch.setattr("kvbaton.router.workers.admission.time.monotonic", lambda: now[0])
            await gate.enter(scope)
            assert [await waiting_of(count) for count in (40, 32, 60, 32)] == [32, 32, 32, 2]
            now[0] += CALM_SECONDS - 1
            assert await waiting_of(32) == 2
            now[0] += CALM_SECONDS
            assert await waiting_of(32) == 32

    uvloop.run(run())


def full(start, **settings):
    """A router whose one seat is taken."""
    decode = FakeWorker("decode", seats=1)
    decode.script = [wait]
    rig = start(decode=[decode], **settings)
    first = rig.begin()
    eventually(lambda: decode.calls)
    return rig, first


def queued(rig):
    return float(rig.http.get("/metrics").text.rpartition("kvbaton_router_queued{")[2].split()[1])


def text_of(connection):
    return json.load(connection.getresponse())["choices"][0]["text"]


def test_requests_wait_before_prefill_sees_them_and_beyond_the_queue_get_a_429(start):
    rig, first = full(start, max_queue=1)
    second = rig.begin()
    eventually(lambda: queued(rig) == 1)
    refused = rig.post(b'{"prompt": "Hello"}')
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, 429)
    assert int(refused.headers["retry-after"]) >= 1
    assert len(rig.prefill.calls) == 1
    rig.decode.proceed.set()
    assert [text_of(first), text_of(second)] == [TEXT, TEXT]
    assert rig.counts("requests") == {"served": 2, "shed": 1}


def test_a_client_that_leaves_the_queue_frees_its_place(start):
    rig, first = full(start, max_queue=1)
    second = rig.begin()
    eventually(lambda: queued(rig) == 1)
    second.close()
    eventually(lambda: queued(rig) == 0)
    rig.decode.proceed.set()
    assert text_of(first) == TEXT
    assert len(rig.decode.calls) == 1


@pytest.mark.parametrize("old", ["stays", "drains", "leaves"])
def test_a_new_worker_takes_requests_from_the_queue(start, old):
    rig, first = full(start)
    second = rig.begin()
    eventually(lambda: queued(rig) == 1)
    kept = {} if old == "leaves" else {"decode-0": (rig.decode, "draining" if old == "drains" else None)}
    rig.enrol(**{"prefill-0": rig.prefill, "new": rig.add(FakeWorker("decode", seats=1))}, **kept)
    assert text_of(second) == TEXT
    first.close()


def test_the_queue_is_told_at_once_when_no_worker_is_left(start):
    rig, first = full(start)
    second = rig.begin()
    eventually(lambda: queued(rig) == 1)
    rig.enrol()
    assert second.getresponse().status == 503
    first.close()


def test_a_retry_keeps_its_seat(start):
    decodes = [FakeWorker("decode", seats=1), FakeWorker("decode", seats=1)]
    decodes[0].script = [crash]
    assert start(decode=decodes, max_queue=0).text() == TEXT
    assert len(decodes[1].calls) == 1
