"""Workers that fail, and clients that leave."""

import json

import openai
import pytest

from tests.router import fake_worker as fake
from tests.router.fake_worker import TEXT, FakeWorker
from tests.router.rig import eventually

LOST = fake.fail_transfer("rank 1 could not read {transfer_id}\nfrom {endpoint}")

BUSY = fake.reply(503, "The queue is full")


def ids(worker):
    return [call.params["transfer_id"] for call in worker.calls if call.params]


def start_split_only(start):
    return start([FakeWorker("prefill", runs_whole=False)], [FakeWorker("decode", runs_whole=False)])


def test_a_failed_handover_is_retried_unseen_under_a_new_id(rig):
    for chat in (False, True):
        for stream in (False, True):
            rig.decode.script = [LOST]
            assert rig.text(chat, stream) == TEXT
    assert len(set(ids(rig.decode))) == 8
    assert rig.counts("failures") == {"transfer": 4}
    assert rig.counts("requests") == {"served": 4}
    assert rig.counts("fallbacks") == {}
    eventually(lambda: sorted(rig.prefill.released) == sorted(ids(rig.prefill)[::2]))


def test_nothing_of_a_failed_attempt_is_in_the_stream(rig):
    rig.decode.script = [LOST]
    response = rig.post(b'{"messages": [], "stream": true}', "/v1/chat/completions")
    assert response.content == b"".join(rig.decode.calls[1].events()) + fake.DONE


def test_a_retry_takes_another_pair_even_if_it_is_busier(start):
    rig = start(2, 2)
    rig.decode.script = [fake.wait]
    waiting = rig.begin()
    eventually(lambda: rig.decode.calls)
    rig.decodes[1].script = [LOST]
    assert rig.text() == TEXT
    assert [len(worker.calls) for worker in rig.workers] == [2, 1, 2, 1]
    waiting.close()


def test_after_two_failed_handovers_the_request_runs_whole(rig, caplog):
    rig.decode.script = [LOST, LOST]
    assert rig.text(stream=True) == TEXT
    assert [call.params is None for call in rig.decode.calls] == [False, False, True]
    assert rig.counts("failures") == {"transfer": 2}
    assert rig.counts("fallbacks") == {"failed": 1}
    assert "runs whole on one engine, because the hand-over from prefill-0" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_with_no_fallback_the_client_is_told_the_cause(start, stream):
    rig = start_split_only(start)
    rig.decode.script = [LOST, LOST]
    with pytest.raises(openai.InternalServerError) as caught:
        rig.create(chat=True, stream=stream)
    assert caught.value.status_code == 502
    assert "failed: rank 1 could not read ... from prefill-0" in caught.value.body["message"]
    assert rig.counts("requests") == {"failed": 1}


@pytest.mark.parametrize(
    "fault",
    [
        fake.hang_up,
        fake.stream(),
        fake.stream(fake.DONE),
        fake.stream(b'data: {"cho'),
        BUSY,
    ],
    ids=["hangs up", "empty stream", "only the end", "half an event", "503"],
)
def test_decode_failing_before_a_token_is_an_error_status(start, fault):
    rig = start_split_only(start)
    rig.decode.script = [fault, fault]
    assert rig.post(b'{"prompt": "Hello", "stream": true}').status_code == (503 if fault is BUSY else 502)
    assert rig.counts("failures") == {"decode": 2}
    eventually(lambda: sorted(rig.prefill.released) == sorted(ids(rig.prefill)))


def test_a_success_that_is_no_completion_counts_as_the_workers_failure(rig):
    rig.prefill.script = [fake.page]
    rig.decode.script = [fake.page]
    assert rig.text() == TEXT
    assert rig.counts("failures") == {"prefill": 1, "decode": 1}


def test_a_failing_prefill_leaves_decode_to_serve_alone(rig):
    rig.prefill.script = [fake.hang_up, fake.reply(500, "Engine\ndead")]
    assert rig.text() == TEXT
    assert rig.decode.calls[-1].params is None
    assert rig.counts("failures") == {"prefill": 2}


def test_a_failing_decode_leaves_prefill_to_serve_alone(rig):
    rig.decode.script = [fake.hang_up] * 2
    assert rig.text() == TEXT
    assert rig.prefill.calls[-1].params is None


def test_a_5xx_that_the_request_itself_causes_is_relayed(rig):
    for worker in rig.workers:
        worker.script = [fake.reply(501, "Not supported")] * 3
    response = rig.post(b'{"prompt": "Hello"}')
    assert (response.status_code, response.json()) == (501, fake.error(501, "Not supported"))


async def cut_mid_event(call, response, rest):
    await response.write(rest[0][:30])
    call.request.transport.close()


async def end_early(call, response, rest):
    await response.write_eof()


async def send_error(call, response, rest):
    await response.write(fake.event(fake.error(500, "Engine dead")) + fake.DONE)


@pytest.mark.parametrize("fault", [cut_mid_event, end_early, send_error])
def test_decode_failing_mid_stream_is_an_error_event_with_no_replay(rig, fault):
    rig.decode.script = [fake.pause_stream(fault)]
    chunks = rig.create(stream=True)
    assert next(chunks).choices[0].text == fake.WORDS[0]
    rig.decode.proceed.set()
    with pytest.raises(openai.APIError, match=r"[Ee]ngine") as caught:
        next(chunks)
    assert caught.value.body["code"] >= 500
    assert len(rig.decode.calls) == 1
    assert rig.counts("failures") == {"stream": 1}
    assert rig.counts("requests") == {"failed": 1}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("role", "load"), [("prefill", [1, 1]), ("decode", [0, 1])])
def test_a_client_that_leaves_cancels_its_legs_and_releases_prefill(rig, role, load, stream):
    worker = getattr(rig, role)
    worker.script = [fake.wait]
    connection = rig.begin(stream=stream)
    eventually(lambda: rig.prefill.calls and rig.decode.calls and rig.fleet("inflight") == load)
    connection.close()
    eventually(lambda: worker.calls[0].cancelled and rig.decode.calls[0].cancelled and rig.prefill.released)
    assert rig.prefill.released == ids(rig.prefill)
    assert rig.counts("requests") == {"cancelled": 1}
    assert rig.counts("failures") == {}


@pytest.mark.parametrize("size", [70_000, 1_000_000])
def test_a_client_that_leaves_after_a_large_body_cancels_decode(rig, size):
    rig.decode.script = [fake.wait]
    connection = rig.begin(prompt="x" * size)
    eventually(lambda: rig.decode.calls)
    connection.close()
    eventually(lambda: rig.decode.calls[0].cancelled)


def test_a_client_that_leaves_mid_stream_cancels_decode(rig):
    rig.decode.script = [fake.pause_stream(fake.finish)]
    with rig.create(stream=True) as chunks:
        next(chunks)
    eventually(lambda: rig.decode.calls[0].cancelled)
    assert rig.counts("requests") == {"cancelled": 1}


def test_a_hung_release_does_not_hold_up_the_client(rig):
    rig.prefill.control_hangs = True
    rig.decode.script = [LOST]
    assert rig.text() == TEXT
    eventually(lambda: rig.prefill.released)


def test_more_requests_than_a_default_pool_are_all_in_flight_and_spread(start):
    rig = start(1, 2)
    for decode in rig.decodes:
        decode.script = [fake.wait] * 120
    connections = [rig.begin() for _ in range(120)]
    eventually(lambda: [len(decode.calls) for decode in rig.decodes] == [60, 60])
    assert rig.fleet("inflight") == [0, 60, 60]
    for decode in rig.decodes:
        decode.proceed.set()
    for connection in connections:
        assert json.load(connection.getresponse())["choices"][0]["text"] == TEXT
        connection.close()


def test_stopping_the_router_ends_open_requests_with_errors(rig):
    rig.decode.script = [fake.pause_stream(fake.finish), fake.wait]
    chunks = rig.create(stream=True)
    next(chunks)
    waiting = rig.begin()
    eventually(lambda: len(rig.decode.calls) == 2)
    rig.http.close()
    rig.stop_router()
    with pytest.raises(openai.APIError, match="shutting down"):
        next(chunks)
    assert waiting.getresponse().status == 503
    assert rig.prefill.released == ids(rig.prefill)[1:]
    waiting.close()
