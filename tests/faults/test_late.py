"""Bytes, messages and ids that come late or twice. Most drive the legs by hand, so no retry hides a fault."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from kvbaton.protocol import messages, routes
from kvbaton.protocol.messages import Commit, Inspect, Release, Report
from tests.engine.handover import TOLERANCE, Attempt, gap, request
from tests.engines import SECRET, metrics
from tests.faults.client import Request
from tests.faults.fleet import AFTER_A_CUT_SECONDS, until
from tests.faults.model import tokens

pytestmark = pytest.mark.faults


@pytest.fixture
def threads(fleet):
    with ThreadPoolExecutor() as threads:
        yield threads
        fleet.heal()


def check_answer(attempt, collected):
    status, answer = collected
    assert status == 200, (answer, attempt.receipt())
    assert gap(attempt.decode, attempt.body["prompt"], answer) < TOLERANCE["none"]
    assert attempt.receipt().raw_bytes > 0


def hand_over(prefill, decode, length, seed):
    attempt = Attempt(prefill, decode, request(tokens(length, seed)))
    attempt.offer()
    check_answer(attempt, attempt.collect())


def begin(fleet, threads, prefill, decode, seed=0):
    """A hand-over in the middle of its copy over a slow link, and the future of decode's answer."""
    attempt = Attempt(prefill, decode, request(tokens(2000, seed)))
    fleet.network.slow(prefill.name, decode.name, "4mbit")
    attempt.offer()
    with fleet.transfers_begun((prefill, decode)):
        collected = threads.submit(attempt.collect)
    return attempt, collected


def tell(address, message):
    """Send a scheduler or a rank one control message. Returns its report, made once it has handled that."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(address)
        for each in (message, Inspect("")):
            socket.send(messages.encode(each, SECRET))
        while not isinstance(reply := messages.decode(socket.recv(), SECRET), Report):
            pass
    return reply


def test_frozen_peers_hold_up_nobody_else(fleet, threads):
    fleet.ready()
    (prefill, frozen_prefill), (decode, frozen_decode) = fleet.prefills, fleet.decodes
    stuck = [
        begin(fleet, threads, frozen_prefill, decode, 1),
        begin(fleet, threads, prefill, frozen_decode, 2),
    ]
    frozen_prefill.freeze()
    frozen_decode.freeze()
    for seed in range(3, 7):
        hand_over(prefill, decode, 900, seed)
    # Had these waited for any deadline, the stuck ones would have failed by it.
    assert not any(collected.done() for _, collected in stuck)
    fleet.heal()
    for attempt, collected in stuck:
        check_answer(attempt, collected.result())
    fleet.wait_idle()


@pytest.mark.parametrize("ended_by", ["release", pytest.param("lease", marks=pytest.mark.slow)])
def test_a_decode_that_freezes_in_mid_read_while_its_slots_are_reused_gets_a_miss(fleet, threads, ended_by):
    fleet.ready()
    prefill, (frozen, other) = fleet.prefills[0], fleet.decodes
    attempt, collected = begin(fleet, threads, prefill, frozen)
    frozen.freeze()
    assert prefill.held()["kvbaton_buffer_slots_in_use"]
    if ended_by == "release":
        assert prefill.private(routes.TRANSFERS_PATH + attempt.id, "DELETE")[0] == 204
    fleet.wait_idle(30 if ended_by == "lease" else 10, [prefill])
    for seed in (1, 2):
        hand_over(prefill, other, 3000, seed)
    fleet.heal()
    assert collected.result()[0] == 500
    assert attempt.receipt().failure
    fleet.wait_idle()
    # Under the same salt, any block of the first attempt that had been kept would be used.
    Attempt(prefill, frozen, attempt.body).check(sent=1999)


def test_bytes_that_land_after_an_abort_touch_nobodys_memory(fleet, baseline, threads):
    fleet.ready()
    (cut, other), decode = fleet.prefills, fleet.decodes[0]
    aborted = Attempt(cut, decode, {"prompt": baseline(3900).prompt, "cache_salt": "aborted"})
    fleet.slow_links()
    aborted.offer()
    with fleet.transfers_begun((cut, decode)):
        client = Request(decode.url, baseline(3900), **aborted.decode_body())
    fleet.network.cut(cut.name, decode.name)
    fleet.network.speed_up()
    client.leave()
    until(lambda: not decode.state()["blocks"], "decode's blocks")
    assert decode.held()["kvbaton_buffer_slots_in_use"], "a slot is kept while bytes can land in it"

    # These two take nearly all of decode's blocks, and are still decoding when the rest of the bytes come.
    fleet.pace(0.5, [decode])
    heirs = [Attempt(other, decode, request(tokens(3000, seed), max_tokens=150)) for seed in (1, 2)]
    answers = []
    for heir in heirs:
        heir.offer()
        answers.append(threads.submit(heir.collect))
    until(lambda: decode.state()["running"] == 2, "the blocks' new owners")
    before = fleet.network.carried(cut.name, decode.name)
    fleet.heal()
    until(lambda: "kvbaton_buffer_slots_in_use" not in decode.held(), "the reads", AFTER_A_CUT_SECONDS, 0.2)
    assert fleet.network.carried(cut.name, decode.name) - before > 100_000
    assert decode.state(pace=0)["running"] == 2
    for heir, answer in zip(heirs, answers, strict=True):
        check_answer(heir, answer.result())
    fleet.wait_idle()


def test_a_commit_or_release_that_comes_twice_or_late_is_ignored(fleet, threads):
    fleet.ready()
    prefill, decode = fleet.pairs[0]
    done, released = (Attempt(prefill, decode, request(tokens(2000, seed))) for seed in (1, 2))
    done.check(sent=1999)
    released.offer()
    assert prefill.private(routes.TRANSFERS_PATH + released.id, "DELETE")[0] == 204
    fleet.wait_idle()

    heir, collected = begin(fleet, threads, prefill, decode)
    before = prefill.state(), metrics(prefill.url)("kvbaton_handovers_total")
    for old in (done, released) * 2:
        assert prefill.private(routes.TRANSFERS_PATH + old.id, "DELETE")[0] == 204
        for message in (Commit(old.id, 0, 1), Release(old.id, "late")):
            for rank in tell(old.params.endpoint, message).ranks:
                tell(rank, message)
    assert (prefill.state(), metrics(prefill.url)("kvbaton_handovers_total")) == before
    assert not collected.done()
    fleet.heal()
    check_answer(heir, collected.result())
    fleet.wait_idle()


def test_requests_with_one_id_each_get_their_own_cache_and_their_own_abort(fleet, baseline):
    prompts = [baseline(words, chat) for words in (200, 900) for chat in (False, True)]
    fleet.ready()
    received, failures = fleet.received(), fleet.router.count("failures")
    same = {"headers": {"x-request-id": "same"}, "request_id": "same"}
    fleet.slow_links()
    with fleet.transfers_begun(among=fleet.pairs):
        leaver = Request(fleet.router.url, baseline(900), **same)
    requests = [Request(fleet.router.url, prompt, **same) for prompt in prompts]
    until(lambda: sum(worker.state()["requests"] for worker in fleet.decodes) == 5, "all five")
    leaver.leave()
    until(lambda: sum(worker.state()["requests"] for worker in fleet.decodes) < 5, "the abort")
    fleet.heal()
    for one in requests:
        one.check()
    fleet.wait_idle()
    assert received() == sum(prompt.prompt_tokens - 1 for prompt in prompts)
    assert fleet.router.count("failures") == failures
