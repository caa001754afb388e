"""Requests that go well, and requests that are the client's own fault."""

import asyncio
import json

import msgspec
import openai
import pytest

from kvbaton.protocol.transfer import DecodeParams, PrefillParams
from kvbaton.router.formats.body import MAX_BYTES
from tests.router import fake_worker as fake
from tests.router.fake_worker import TEXT, FakeWorker
from tests.router.rig import eventually

FORMS = [(chat, stream) for chat in (False, True) for stream in (False, True)]


def test_every_form_of_request_is_one_handover_under_a_private_id(start):
    rig = start(codec="none")
    for chat, stream in FORMS:
        assert rig.text(chat, stream, extra_headers={"X-Request-Id": "reused"}) == TEXT

    offers = [msgspec.convert(call.params, PrefillParams) for call in rig.prefill.calls]
    claims = [msgspec.convert(call.params, DecodeParams) for call in rig.decode.calls]
    source = rig.prefill.descriptor
    assert claims == [
        DecodeParams(o.transfer_id, source.endpoints[0], source.boot_id, "none") for o in offers
    ]
    assert len({offer.transfer_id for offer in offers}) == 4
    assert rig.counts("requests") == {"served": 4}
    assert rig.counts("fallbacks") == rig.counts("failures") == {}
    assert rig.prefill.released == []


def test_cached_tokens_are_prefills_hits_streamed_or_not(rig):
    options = {"include_usage": True, "continuous_usage_stats": True}
    for chat in (False, True):
        assert rig.create(chat).usage.prompt_tokens_details.cached_tokens == 128
        *tokens, last = rig.create(chat, stream=True, stream_options=options)
        assert last.usage.prompt_tokens_details.cached_tokens == 128
        assert [chunk.usage.completion_tokens for chunk in tokens][-4:] == [1, 2, 3, 4]
        assert all(chunk.usage is None for chunk in rig.create(chat, stream=True))


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_no_hits_are_claimed_when_an_engine_does_not_report_them(rig, role):
    getattr(rig, role).cached = None
    assert rig.create().usage.prompt_tokens_details is None
    *_, last = rig.create(stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens_details is None


def test_decode_gets_the_clients_bytes(rig):
    body = b'{"z":1e2,"prompt":"\\u00e9","schema":{"b":0.10,"a":[123456789012345678901234567890]},"a":-0}'
    assert rig.post(body).status_code == 200
    assert rig.decode.calls[0].raw.startswith(body[:-1] + b',"kv_transfer_params":')


def test_transfer_parameters_pass_in_neither_direction(rig):
    theirs = {"kv_transfer_params": {"endpoint": "theirs"}, "ec_transfer_params": {"a": "theirs"}}
    smuggled = {"vllm_xargs": {"kv_transfer_params": "theirs", "mine": 1}}
    for more in ({}, {"n": 2}):
        response = rig.post(json.dumps({"prompt": "Hello", **theirs, **smuggled, **more}))
        assert response.json()["kv_transfer_params"] is None
    calls = rig.prefill.calls + rig.decode.calls
    assert [call.body["vllm_xargs"] for call in calls] == [{"mine": 1}] * 3
    assert not any(b"theirs" in call.raw for call in calls)


def test_only_chosen_headers_cross_the_router(rig):
    sent = {"x-request-id": "abc", "traceparent": "00-1", "cookie": "c", "x-data-parallel-rank": "3"}
    response = rig.post(b'{"prompt": "Hello"}', **sent)
    for worker in rig.workers:
        seen = {name.lower() for name in worker.calls[0].request.headers}
        assert seen == {"host", "content-type", "content-length", "x-request-id", "traceparent"}
    assert response.headers["x-request-id"] == "abc"
    assert "x-internal" not in response.headers


def test_several_choices_run_whole_on_decode_and_are_counted(rig):
    assert rig.create(n=2).usage.prompt_tokens_details.cached_tokens == rig.decode.cached
    assert rig.prefill.calls == []
    assert rig.decode.calls[0].params is None
    assert rig.counts("fallbacks") == {"unsplittable": 1}


def test_a_worker_that_cannot_run_whole_is_never_asked_to(start):
    rig = start(decode=[FakeWorker("decode", runs_whole=False)])
    assert rig.text(n=2) == TEXT
    assert (len(rig.prefill.calls), rig.decode.calls) == (1, [])


def test_with_nobody_to_run_it_whole_the_error_names_the_field(start):
    rig = start([FakeWorker("prefill", runs_whole=False)], [FakeWorker("decode", runs_whole=False)])
    with pytest.raises(openai.InternalServerError, match="`prompt_logprobs`") as caught:
        rig.create(n=2, extra_body={"prompt_logprobs": 1})
    assert caught.value.status_code == 503
    assert rig.counts("fallbacks") == {}


def test_split_never_uses_decode_alone_and_is_no_fallback(start):
    rig = start(split="never")
    assert rig.text(stream=True) == TEXT
    assert rig.prefill.calls == []
    assert rig.decode.calls[0].params is None
    assert rig.counts("fallbacks") == {}


def test_events_cut_at_every_byte_arrive_whole(rig):
    async def dribble(call):
        response = await call.open_stream()
        for byte in b"".join(call.events()) + fake.DONE:
            await response.write(bytes([byte]))
            await asyncio.sleep(0)
        return response

    rig.decode.script = [dribble]
    response = rig.post(b'{"messages": [], "stream": true}', "/v1/chat/completions")
    assert response.content == b"".join(rig.decode.calls[0].events()) + fake.DONE
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"


def test_a_token_is_relayed_before_the_next_exists(rig):
    rig.decode.script = [fake.pause_stream(fake.finish)]
    chunks = rig.create(stream=True)
    first = next(chunks).choices[0].text
    assert rig.fleet("inflight") == [0, 1]
    rig.decode.proceed.set()
    assert first + "".join(chunk.choices[0].text for chunk in chunks) == TEXT


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_4xx_reaches_the_client_with_no_retry_or_penalty(start, role):
    rig = start(2, 2)
    getattr(rig, role).script = [fake.reply(429, "Slow down", **{"retry-after": "3"})]
    response = rig.post(b'{"prompt": "Hello"}')
    assert (response.status_code, response.json()) == (429, fake.error(429, "Slow down"))
    assert response.headers["retry-after"] == "3"
    assert [len(worker.calls) for worker in rig.workers] == [1, 0, 1, 0]
    assert rig.counts("requests") == {"refused": 1}
    assert rig.counts("failures") == rig.counts("fallbacks") == {}
    assert set(rig.fleet("state")) == {"ready"}
    eventually(lambda: rig.prefill.released == [rig.prefill.calls[0].params["transfer_id"]])


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_400_is_worded_for_the_clients_own_body(rig, role):
    refusal = fake.reply(400, lambda call: f"Bad input: {call.body}")
    rig.prefill.script, rig.decode.script = [refusal] * (role == "prefill"), [refusal] * 2
    body = {"prompt": "Hello", "max_tokens": 7}
    response = rig.post(json.dumps(body))
    assert (response.status_code, response.json()) == (400, fake.error(400, f"Bad input: {body}"))
    assert rig.counts("failures") == rig.counts("fallbacks") == {}


def test_an_echo_of_a_leg_is_cut_when_nobody_can_be_asked_again(start):
    rig = start([FakeWorker("prefill", runs_whole=False)], [FakeWorker("decode", runs_whole=False)])
    rig.decode.script = [fake.reply(400, lambda call: f"Bad input: {call.body}")]
    response = rig.post(b'{"prompt": "Hello"}')
    assert response.status_code == 400
    assert response.json()["error"]["message"] == "Bad input: {'prompt': 'Hello..."


def test_a_request_that_is_invalid_only_when_cut_runs_whole(rig):
    rig.prefill.script = [fake.reply(400, "One token is no tool call")]
    assert rig.text(chat=True) == TEXT
    assert rig.counts("fallbacks") == {"leg_refused": 1}
    assert (len(rig.prefill.calls), rig.decode.calls[-1].params) == (1, None)


def test_a_stream_that_opens_with_a_4xx_event_is_relayed_as_it_is(rig):
    events = fake.event(fake.error(400, "Bad grammar")) + fake.DONE
    rig.decode.script = [fake.stream(events)]
    response = rig.post(b'{"prompt": "Hello", "stream": true}')
    assert (response.status_code, response.content) == (200, events)
    assert rig.counts("requests") == {"refused": 1}
    assert rig.counts("failures") == {}
    eventually(lambda: rig.prefill.released)


def test_unreadable_bodies_get_an_openai_error_and_reach_no_worker(rig):
    for body in (b"", b'{"prompt": ', b"[1]", b"\xff\xfe", b'{"a":' + b"[" * 100_000):
        response = rig.post(body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, 400)
    assert rig.prefill.calls == rig.decode.calls == []


def test_a_body_declared_too_large_is_refused_before_it_is_sent(rig):
    connection = rig.connect()
    connection.request("POST", "/v1/completions", headers={"content-length": str(MAX_BYTES + 1)})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, 413)
    connection.close()


def test_a_chunked_body_is_refused_once_it_passes_the_limit(rig):
    megabytes = (b" " * 2**20 for _ in range(MAX_BYTES // 2**20 + 1))
    assert rig.post(megabytes).status_code == 413
