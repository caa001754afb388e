"""The two legs run side by side, so either can end first, in any way."""

import asyncio
import json
import random
from collections import Counter

import aiohttp
import pytest
from msgspec.structs import replace

from kvbaton.router.answering import prefill_leg
from tests.router import fake_worker as fake
from tests.router.fake_worker import COMPATIBILITY, TEXT, FakeWorker
from tests.router.rig import eventually

BODY = b'{"prompt": "Hello"}'


def ids(worker):
    return [call.params["transfer_id"] for call in worker.calls if call.params]


def split_only(role, count=1):
    return [FakeWorker(role, runs_whole=False) for _ in range(count)]


def handing_over(then):
    """A prefill whose KV is out before it replies."""

    async def behaviour(call):
        call.computed()
        return await then(call)

    return behaviour


def test_decode_has_its_leg_while_prefill_computes_and_prefill_is_told_who_collects(start):
    rig = start(1, [FakeWorker("decode", boot_id="d", endpoints=("tcp://a:1", "tcp://a:2"))])
    rig.prefill.habit = fake.wait
    connections = [rig.begin(), rig.begin()]
    eventually(lambda: len(rig.decode.calls) == len(rig.prefill.calls) == 2)
    collectors = {call.params["transfer_id"]: call.params["collector"] for call in rig.prefill.calls}
    assert collectors == {call.params["transfer_id"]: f"d/{call.rank}" for call in rig.decode.calls}
    assert set(collectors.values()) == {"d/0", "d/1"}
    rig.prefill.proceed.set()
    assert [connection.getresponse().status for connection in connections] == [200, 200]


def test_under_an_upstream_connector_decode_is_asked_only_after_prefills_reply(start):
    upstream = replace(COMPATIBILITY, protocol="MooncakeConnector")
    rig = start(*([FakeWorker(role, compatibility=upstream)] for role in ("prefill", "decode")))
    rig.prefill.script = [fake.wait]
    connection = rig.begin()
    eventually(lambda: rig.prefill.calls)
    assert (rig.fleet("inflight"), rig.decode.calls) == ([1, 1], [])
    connection.close()
    eventually(lambda: rig.prefill.calls[0].cancelled)
    assert rig.decode.calls == []


def test_tokens_do_not_wait_for_prefills_reply_and_usage_does(rig):
    rig.prefill.script, rig.decode.script = [handing_over(fake.wait)], [fake.pause_stream(fake.finish)]
    chunks = rig.create(stream=True, stream_options={"include_usage": True})
    assert next(chunks).choices[0].text == fake.WORDS[0]
    rig.decode.proceed.set()
    rig.prefill.proceed.set()
    assert [*chunks][-1].usage.prompt_tokens_details.cached_tokens == 128


def test_a_reply_that_prefill_never_sends_costs_only_its_cache_hits(rig, monkeypatch):
    monkeypatch.setattr(prefill_leg, "GRACE_SECONDS", 0.01)
    rig.prefill.script = [handing_over(fake.wait)]
    answer = rig.create()
    assert (answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens) == (TEXT, 0)
    eventually(lambda: rig.prefill.calls[0].cancelled)
    assert rig.counts("failures") == {}


def test_a_client_that_leaves_a_stream_cancels_a_prefill_that_has_not_replied(rig, monkeypatch):
    monkeypatch.setattr(prefill_leg, "GRACE_SECONDS", 60)
    rig.prefill.script, rig.decode.script = [handing_over(fake.wait)], [fake.pause_stream(fake.finish)]
    with rig.create(stream=True) as chunks:
        next(chunks)
    eventually(lambda: rig.prefill.calls[0].cancelled and rig.decode.calls[0].cancelled)


def test_a_prefill_that_dies_once_its_kv_has_arrived_costs_no_retry(rig):
    rig.prefill.script = [handing_over(fake.after(lambda: rig.decode.receipts, fake.crash))]
    rig.decode.script = [fake.after(lambda: rig.decode.receipts_asked, fake.answer)]
    assert rig.text() == TEXT
    assert (len(rig.decode.calls), rig.counts("failures")) == (1, {})


@pytest.mark.parametrize(
    "fault",
    [fake.crash, fake.abort, fake.page, fake.reply(500, "Oops"), fake.reply(500, fake.ENGINE_DEAD)],
    ids=["dies", "aborts", "no completion", "500", "engine dead"],
)
def test_when_prefill_fails_first_decodes_wait_is_cancelled_and_another_prefill_serves(start, fault):
    rig = start(split_only("prefill", 2), split_only("decode"))
    rig.prefill.control_hangs = True  # so that no release can end decode's wait
    rig.prefill.script = [fake.after(lambda: rig.decode.calls, fault)]
    assert rig.text(stream=True) == TEXT
    eventually(lambda: rig.decode.calls[0].cancelled)
    assert ids(rig.decode) == ids(rig.prefill) + ids(rig.prefills[1])
    assert rig.counts("failures") == {"prefill": 1}
    rig.prefill.proceed.set()


def test_a_death_that_decode_reports_first_is_still_prefills(start):
    rig = start(split_only("prefill", 2), split_only("decode"))

    async def bereaved(call):
        await rig.prefill.kill()
        return await fake.fail_transfer("Mooncake could not read")(call)

    rig.decode.script = [fake.after(lambda: not rig.router.fleet.members["prefill-0"].inflight, bereaved)]
    assert rig.text() == TEXT
    assert rig.counts("failures") == {"prefill": 1}


@pytest.mark.parametrize(
    "fault",
    [fake.crash, fake.reply(500, "Oops"), fake.reply(500, fake.ENGINE_DEAD)],
    ids=["dies", "500", "engine dead"],
)
def test_when_decode_fails_first_prefill_is_cancelled_released_and_asked_again_as_it_is_warm(start, fault):
    rig = start(split_only("prefill", 2), split_only("decode", 2))
    rig.prefill.script = [fake.wait]
    rig.decode.script = [fake.at_once(fake.after(lambda: rig.prefill.calls, fault))]
    assert rig.text() == TEXT
    eventually(lambda: rig.prefill.calls[0].cancelled and rig.prefill.released == ids(rig.decode))
    assert [len(worker.calls) for worker in rig.workers] == [2, 0, 1, 1]
    assert rig.counts("failures") == {"decode": 1}


def test_both_legs_failing_at_once_are_one_failed_attempt(rig):
    def both_have_theirs():
        return rig.prefill.calls and rig.decode.calls

    for worker in rig.workers:
        worker.script = [fake.at_once(fake.after(both_have_theirs, fake.hang_up))]
    assert rig.text() == TEXT
    assert (sum(rig.counts("failures").values()), rig.counts("fallbacks")) == (1, {})


@pytest.mark.parametrize("prefill", [fake.answer, fake.wait], ids=["served", "computing"])
def test_prefill_is_released_at_once_when_decode_rejects_the_request(rig, prefill):
    rig.prefill.script = [prefill]
    rig.decode.script = [fake.after(lambda: rig.prefill.calls, fake.reply(422, "No"))]
    assert rig.post(BODY).json() == fake.error(422, "No")
    eventually(lambda: rig.prefill.released == ids(rig.prefill) and rig.idle())
    assert rig.counts("failures") == {}


def test_of_two_refusals_the_client_gets_decodes_even_if_it_comes_second(start):
    rig = start(split_only("prefill"), split_only("decode"))
    rig.prefill.script = [fake.reply(400, "About one token")]
    rig.decode.script = [fake.after(lambda: rig.prefill.released, fake.reply(400, "About your body"))]
    assert rig.post(BODY).json() == fake.error(400, "About your body")


def test_prefills_refusal_stands_when_decode_says_nothing(start, monkeypatch):
    monkeypatch.setattr(prefill_leg, "GRACE_SECONDS", 0.01)
    rig = start(split_only("prefill"), split_only("decode"))
    rig.prefill.script = [fake.after(lambda: rig.decode.calls, fake.reply(429, "Slow down"))]
    rig.decode.script = [fake.at_once(fake.wait)]
    assert rig.post(BODY).json() == fake.error(429, "Slow down")
    eventually(lambda: rig.decode.calls[0].cancelled)


@pytest.mark.parametrize("failing", ["prefill", "decode"])
def test_a_client_may_leave_while_the_router_looks_into_a_failure(rig, failing):
    async def fail(call):
        rig.decode.control_hangs = True
        return await fake.reply(500, "Oops")(call)

    getattr(rig, failing).script = [fake.after(lambda: rig.decode.calls, fail)]
    connection = rig.begin()
    eventually(lambda: rig.decode.receipts_asked)
    connection.close()
    eventually(lambda: rig.idle() and rig.prefill.released == ids(rig.prefill))
    assert (len(rig.prefill.calls), rig.counts("requests")) == (1, {"cancelled": 1})


def test_a_full_decode_stops_drawing_requests_and_holds_no_load_on_prefill(start):
    rig = start(1, 2)
    full, other = rig.decodes
    full.habit = fake.at_once(fake.wait)
    waiting = rig.begin()
    eventually(lambda: full.calls and rig.fleet("inflight") == [0, 1, 0])
    assert [rig.text() for _ in range(3)] == [TEXT] * 3
    assert (len(full.calls), len(other.calls)) == (1, 3)
    full.proceed.set()
    assert json.load(waiting.getresponse())["choices"][0]["text"] == TEXT


def test_under_random_faults_and_cancels_every_transfer_is_collected_or_released(start, monkeypatch):
    monkeypatch.setattr(prefill_leg, "GRACE_SECONDS", 0.05)
    rig, chance, endings = start(2, 2), random.Random(0), Counter()
    faults = [fake.hang_up, fake.reply(500, "Oops"), fake.reply(500, fake.ENGINE_DEAD), fake.reply(429, "No")]

    @fake.at_once
    async def erratic(call):
        await asyncio.sleep(chance.random() / 100)
        if call.collects and chance.random() < 0.9 and (refusal := await fake.collect(call)) is not None:
            return refusal
        starved = call.collects and call.params["transfer_id"] not in call.worker.receipts
        return await (chance.choice(faults) if starved or chance.random() < 0.15 else fake.answer)(call)

    async def client(session):
        for _ in range(25):
            body = {"prompt": "Hello", "stream": chance.random() < 0.5}
            try:
                async with asyncio.timeout(chance.random() / 20 if chance.random() < 0.3 else None):
                    response = await session.post(f"{rig.url}/v1/completions", json=body)
                    text = await response.text()
            except TimeoutError:
                endings["left"] += 1
            else:
                endings[response.status] += 1
                assert "The router failed" not in text
                assert response.status != 200 or text.endswith("[DONE]\n\n") or '"length"' in text

    async def clients():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(8)))

    def unsettled():
        offered = {transfer for worker in rig.prefills for transfer in ids(worker)}
        return offered.difference(*(w.released for w in rig.prefills), *(w.receipts for w in rig.decodes))

    for worker in rig.workers:
        worker.habit = erratic
    rig.run(clients())
    assert endings.keys() >= {200, 429, "left"}
    eventually(lambda: not unsettled())
