"""Workers that die, freeze, restart or cannot hear each other, before the first token. Beats are injected."""

import json
import time

import pytest
from msgspec.structs import replace

from kvbaton.decode_worker.claims import Claims
from kvbaton.kv_transfer.machine import Timing
from kvbaton.protocol.messages import Prompt
from kvbaton.protocol.transfer import DecodeParams
from kvbaton.router.answering.toll import MAX_LOSSES
from kvbaton.router.workers import fleet, links, upstream
from kvbaton.router.workers.fleet import DOUBTED_BEATS, DOWN_BEATS, LOST_BEATS, LOST_BEATS_NOT_LISTENING
from tests.router import fake_worker as fake
from tests.router.fake_worker import TEXT, FakeWorker
from tests.router.rig import eventually

BODY = b'{"prompt": "Hello"}'


@pytest.fixture(autouse=True)
def no_time_passes(monkeypatch):
    """After the first poll, the router learns only from requests and from `rig.beat`."""
    monkeypatch.setattr(fleet, "_BEAT_SECONDS", 600)
    monkeypatch.setattr(fleet, "_READY_POLL_SECONDS", 600)


def split_only(role, count=1):
    return [FakeWorker(role, runs_whole=False) for _ in range(count)]


def read(connection):
    with connection.getresponse() as response:
        status, body = response.status, response.read()
    connection.close()
    return status, body


def called(rig):
    return [len(worker.calls) for worker in rig.workers]


async def open_and_wait(call):
    """vLLM sends a stream's head at once."""
    response = await call.open_stream(b": keep-alive\n\n")
    call.worker.frozen = True
    await call.worker.thawed()
    return response


async def freeze(call):
    call.worker.frozen = True
    await call.worker.thawed()
    return await fake.answer(call)


@pytest.mark.parametrize(
    ("role", "fault", "stream"),
    [("prefill", freeze, False), ("decode", freeze, False), ("decode", open_and_wait, True)],
)
def test_a_frozen_worker_is_avoided_then_left_out_and_then_its_requests_move(
    start, caplog, role, fault, stream
):
    rig = start(split_only("prefill", 2), split_only("decode", 2))
    frozen, name = getattr(rig, role), f"{role}-0"
    frozen.script = [fault]
    stuck = rig.begin(stream=stream)
    eventually(lambda: frozen.frozen)

    rig.beat(DOWN_BEATS)
    assert rig.states()[name] == "ready"
    rig.beat(LOST_BEATS - DOWN_BEATS)
    assert (rig.states()[name], rig.counts("failures")) == ("down", {})
    rig.beat(1)
    assert read(stuck)[0] == 200
    assert rig.counts("failures") == {role: 1}
    assert f"An attempt failed: {name} has gone silent" in caplog.text
    eventually(lambda: frozen.calls[0].cancelled)

    frozen.frozen = False
    rig.beat(1)
    assert set(rig.fleet("state")) == {"ready"}


def test_a_silent_worker_is_the_last_choice_long_before_it_is_down(start):
    rig = start(1, 2)
    rig.decode.frozen = True
    rig.beat(DOUBTED_BEATS + 1)
    assert [rig.text(), rig.text()] == [TEXT] * 2
    assert (called(rig), set(rig.fleet("state"))) == ([2, 0, 2], {"ready"})


def test_a_worker_that_answers_polls_may_take_any_time_over_a_request(rig):
    rig.prefill.script = [fake.wait]
    slow = rig.begin()
    eventually(lambda: rig.prefill.calls)
    rig.beat(2 * LOST_BEATS)
    rig.prefill.proceed.set()
    assert (read(slow)[0], rig.counts("failures")) == (200, {})


@pytest.mark.parametrize(
    ("sign", "lives"), [(fake.event({"choices": []}), True), (b": keep-alive\n\n", False)]
)
def test_events_show_that_a_worker_too_busy_for_polls_is_alive_and_keep_alives_do_not(rig, sign, lives):
    responses = []

    async def serve(call):
        responses.append(await call.open_stream(call.events()[0]))
        await call.worker.held()
        return responses[0]

    rig.decode.script, rig.decode.control_hangs = [serve], True
    with rig.http.stream("POST", "/v1/completions", json={"prompt": "Hello", "stream": True}) as response:
        reads = response.iter_raw()
        next(reads)
        for _ in range(2):
            rig.run(responses[0].write(sign))
            assert next(reads) == sign
            rig.beat(DOWN_BEATS - 1)
        assert rig.states()["decode-0"] == ("ready" if lives else "down")


def test_a_router_that_stalls_during_a_poll_blames_nobody(rig, monkeypatch):
    monkeypatch.setattr(upstream, "_SHORT_CALL_SECONDS", 0.01)
    rig.decode.control_hangs = True

    async def stall():
        rig.loop.call_soon(time.sleep, 0.02)
        await rig.router.fleet.refresh(rig.router.fleet.members["decode-0"])

    rig.run(stall())
    assert rig.states()["decode-0"] == "ready"


def test_a_server_that_has_closed_its_port_has_longer_to_finish(start):
    rig = start(0, 2, split="never")
    rig.decode.script = [fake.wait]
    waiting = rig.begin()
    eventually(lambda: rig.decode.calls)
    rig.run(rig.decode.stop_listening())
    rig.beat(LOST_BEATS_NOT_LISTENING)
    assert (rig.fleet("state"), rig.fleet("inflight")) == (["down", "ready"], [1, 0])
    rig.beat(1)
    assert (read(waiting)[0], called(rig)) == (200, [1, 1])


def test_a_frozen_worker_that_has_left_the_fleet_still_loses_its_requests(start):
    rig = start(1, 2)
    rig.decode.script = [freeze]
    stuck = rig.begin()
    eventually(lambda: rig.decode.frozen)
    rig.enrol(**{"prefill-0": rig.prefill, "decode-1": rig.decodes[1]})
    rig.beat(LOST_BEATS + 1)
    assert read(stuck)[0] == 200


def test_a_restart_that_decode_notices_first_is_retried_under_the_new_identity(start):
    rig = start(split_only("prefill"), split_only("decode"))
    rig.run(rig.prefill.restart())
    rig.decode.script = [fake.fail_transfer("boot_id differs: prefill has restarted")]
    assert rig.text() == TEXT
    assert rig.decode.calls[-1].params["boot_id"] == rig.prefill.descriptor.boot_id
    assert set(rig.counts("failures")) == {"prefill"}


@pytest.mark.parametrize("whole", [True, False])
def test_with_no_prefill_left_decode_serves_alone_only_if_it_can(start, whole):
    rig = start(1, [FakeWorker("decode", runs_whole=whole)])
    rig.prefill.script = [fake.crash]
    assert [rig.post(BODY).status_code for _ in range(2)] == ([200, 200] if whole else [502, 503])
    assert rig.http.get("/ready").status_code == (200 if whole else 503)
    assert rig.counts("fallbacks") == ({"failed": 1, "no_pair": 1} if whole else {})
    assert sum(call.params is None for call in rig.decode.calls) == 2 * whole


def test_workers_that_died_together_are_not_held_against_a_request(start):
    rig = start(4, 1)

    async def lose_the_node(call):
        for worker in rig.prefills:
            await worker.kill()
        return await fake.page(call)

    rig.prefill.script = [lose_the_node]
    assert rig.text() == TEXT
    assert sum(call.params is not None for call in rig.decode.calls) <= 2, "only the first was sent a leg"
    assert rig.counts("fallbacks") == {"failed": 1}


def test_a_request_outlives_two_deaths_where_there_are_workers_to_spare(start):
    rig = start(split_only("prefill"), split_only("decode", 4))
    rig.decodes[0].script, rig.decodes[1].script = [fake.crash], [fake.crash]
    assert rig.text() == TEXT
    assert called(rig) == [3, 1, 1, 1, 0]


def test_workers_that_were_told_to_stop_are_not_held_against_a_request(start):
    rig = start(split_only("prefill"), split_only("decode", MAX_LOSSES + 1))

    async def drain_runs_out(call):
        call.worker.descriptor = replace(call.worker.descriptor, draining=True)
        await rig.router.fleet.check(rig.router.fleet.members)
        return await fake.crash(call)

    for worker in rig.decodes[:MAX_LOSSES]:
        worker.script = [drain_runs_out]
    assert rig.text() == TEXT


def test_a_pair_that_is_lost_with_its_node_is_one_loss(start):
    rig = start(split_only("prefill", 2), split_only("decode", 2))

    async def node_fails(call):
        await rig.decode.kill()
        return await fake.crash(call)

    rig.prefill.script = [fake.after(lambda: rig.decode.calls, node_fails)]
    assert rig.text() == TEXT
    assert called(rig) == [1, 1, 1, 1]


def test_a_prefill_that_dies_after_its_reply_is_not_waited_for(start):
    rig = start(2, 1)
    rig.decode.script = [fake.at_once(fake.wait)]  # for KV that never comes
    connection = rig.begin()
    eventually(lambda: rig.decode.calls and rig.prefill.calls and rig.fleet("inflight")[0] == 0)
    rig.run(rig.prefill.kill())
    rig.beat(1)
    assert read(connection)[0] == 200
    assert (called(rig), rig.counts("failures")) == ([1, 1, 2], {"prefill": 1})


@pytest.mark.parametrize(
    ("prefills", "decodes", "kills", "dead"),
    [
        (1, 2, "whoever computes it", 2),
        (2, 1, "whoever computes it", 2),
        (2, 2, "whoever computes it", 3),
        (5, 5, "whoever computes it", 3),
        (2, 2, "whoever is sent it", 3),
    ],
)
def test_a_request_that_kills_its_workers_leaves_a_fleet_that_serves(start, prefills, decodes, kills, dead):
    rig = start(prefills, decodes)

    def both_have_it():
        return rig.prefill.calls and rig.decode.calls

    poison = (
        fake.crash if kills == "whoever computes it" else fake.at_once(fake.after(both_have_it, fake.crash))
    )
    for worker in rig.workers:
        worker.habit = poison
    response = rig.post(BODY)
    assert response.status_code == 502
    assert "went away while they had it, so it may be what stops them" in response.text
    rig.beat(1)
    assert rig.fleet("state").count("down") == dead
    for worker in rig.workers:
        worker.habit = fake.answer
    assert rig.text() == TEXT


@pytest.mark.parametrize(("pairs", "route"), [(2, "whole"), (3, "split")])
def test_after_both_of_a_pair_are_lost_the_last_pair_is_not_risked(start, pairs, route):
    async def take_both(call):
        await rig.prefill.kill()
        return await fake.crash(call)

    rig = start(pairs, pairs)
    rig.decode.script = [take_both]
    response = rig.post(BODY)
    assert (response.status_code, response.headers["x-kvbaton-route"]) == (200, route)


def test_a_request_does_not_go_round_workers_that_come_back_at_once(start):
    rig = start(0, MAX_LOSSES + 1, split="never")
    for worker in rig.workers:
        worker.habit = fake.hang_up
    response = rig.post(BODY)
    assert (response.status_code, sum(called(rig))) == (502, MAX_LOSSES)
    assert f"lost its worker {MAX_LOSSES} times" in response.text


def test_a_client_may_leave_while_the_next_worker_is_checked(start):
    rig = start(1, 2)
    spare, polls = rig.decodes[1], rig.decodes[1].polls
    rig.decode.script, spare.frozen = [fake.crash], True
    connection = rig.begin()
    eventually(lambda: spare.polls > polls)
    connection.close()
    eventually(rig.idle)
    assert (spare.calls, rig.counts("requests")) == ([], {"cancelled": 1})


def unheard():
    """A real decode worker's words for a prefill that it cannot reach."""
    claims, timing = Claims(fake.descriptor("decode"), (), Timing()), Timing()
    claims.open(DecodeParams("id", "tcp://127.0.0.1:1", "boot", "c8"), Prompt("", "", "", ""), 0)
    claims.tick(timing.lease + 1)
    return fake.fail_transfer(claims.answer("id").reason)


@pytest.fixture
def slow_failures(monkeypatch):
    monkeypatch.setattr(links, "_COSTLY_SECONDS", 0)


def pairs_used(rig, requests):
    for worker in rig.workers:
        worker.calls.clear()
    for _ in range(requests):
        assert rig.text() == TEXT
    sources = {call.params["transfer_id"]: at for at, p in enumerate(rig.prefills) for call in p.calls}
    calls = ((at, call) for at, decode in enumerate(rig.decodes) for call in decode.calls)
    return {(call.params and sources[call.params["transfer_id"]], at) for at, call in calls}


@pytest.mark.usefixtures("slow_failures")
def test_a_cut_link_is_avoided_and_both_its_workers_go_on_with_others(start):
    rig = start(2, 2)
    rig.decode.script = [unheard()]
    assert pairs_used(rig, 1) == {(0, 0), (1, 1)}
    used = pairs_used(rig, 4)
    assert (0, 0) not in used
    assert {p for p, _ in used} == {d for _, d in used} == {0, 1}
    assert (rig.counts("failures"), rig.counts("fallbacks")) == ({"transfer": 1}, {})


@pytest.mark.usefixtures("slow_failures")
def test_an_answer_that_began_before_a_cut_does_not_mend_it(start):
    rig = start()
    rig.decode.script = [fake.wait, unheard()]
    connection = rig.begin()
    eventually(lambda: rig.decode.calls)
    assert rig.text() == TEXT
    rig.decode.proceed.set()
    assert read(connection)[0] == 200
    assert rig.router.fleet.links


@pytest.mark.usefixtures("slow_failures")
@pytest.mark.parametrize("cure", ["time", "restart"])
def test_the_only_pair_is_given_up_for_decode_alone_and_later_tried_again(rig, monkeypatch, caplog, cure):
    rig.decode.script = [unheard()]
    assert pairs_used(rig, 1) == {(0, 0), (None, 0)}
    assert pairs_used(rig, 1) == {(None, 0)}
    assert "because decode-0 cannot reach prefill-0" in caplog.text
    with monkeypatch.context() as later:
        if cure == "time":
            later.setattr(links, "AVOID_SECONDS", 0)
        else:
            rig.run(rig.prefill.restart())
            rig.beat(2)
        assert pairs_used(rig, 1) == {(0, 0)}
    assert pairs_used(rig, 1) == {(0, 0)}


@pytest.mark.usefixtures("slow_failures")
def test_a_cut_link_is_tried_when_there_is_no_other_way(start):
    rig = start(split_only("prefill"), split_only("decode"))
    rig.decode.script = [unheard()] * 2
    response = rig.post(BODY)
    assert response.status_code == 502
    assert "prefill at prefill-0 did not answer" in json.loads(response.text)["error"]["message"]
    assert rig.text() == TEXT


@pytest.mark.usefixtures("slow_failures")
def test_a_failure_that_prefill_reported_is_no_cut_link(rig):
    rig.decode.script = [fake.fail_transfer("prefill preempted the request")]
    assert pairs_used(rig, 2) == {(0, 0)}
