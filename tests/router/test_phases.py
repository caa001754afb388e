"""The router's histograms of each phase of a request."""

import time
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.router import fake_worker as fake
from tests.router.fake_worker import FakeWorker
from tests.router.rig import eventually
from tests.router.test_resume import dying, generating

HELD = 0.05
BEFORE_A_TOKEN = ("queue", "placement", "prefill", "handover_tail")


def times(rig, kind):
    """Each histogram's `count` or `sum`, by its phase or else its short name."""
    ending = f"_seconds_{kind}"
    return +Counter(
        {
            sample.labels.get("phase") or sample.name[len("kvbaton_router_") : -len(ending)]: sample.value
            for family in text_string_to_metric_families(rig.http.get("/metrics").text)
            for sample in family.samples
            if sample.name.startswith("kvbaton_router_") and sample.name.endswith(ending)
        }
    )


def read(connection):
    with connection.getresponse() as response:
        response.read()
    connection.close()


def test_the_phases_of_a_stream_add_up_to_its_time_to_first_token(rig):
    rig.prefill.script = rig.decode.script = [fake.wait, fake.wait]
    connection = rig.begin(stream=True)
    eventually(lambda: rig.prefill.calls)
    time.sleep(HELD)
    rig.prefill.proceed.set()
    eventually(lambda: rig.fleet("inflight") == [0, 1])
    time.sleep(HELD)
    rig.decode.proceed.set()
    read(connection)
    assert times(rig, "count") == dict.fromkeys(
        (*BEFORE_A_TOKEN, "time_to_first_token", "request_duration"), 1
    )
    seconds = times(rig, "sum")
    assert min(seconds["prefill"], seconds["handover_tail"]) >= HELD
    # The rest is the reading of its body, and the writing of the answer's head.
    assert (
        sum(map(seconds.get, BEFORE_A_TOKEN)) <= seconds["time_to_first_token"] < seconds["request_duration"]
    )


def test_the_phases_are_counted_at_the_first_token_and_a_resume_adds_none(rig):
    rig.decode.script = [fake.after(lambda: not rig.router.fleet.members["prefill-0"].inflight, dying(2))]
    rig.decode.habit = generating()
    connection = rig.begin(stream=True)
    eventually(lambda: times(rig, "count") == dict.fromkeys((*BEFORE_A_TOKEN, "time_to_first_token"), 1))
    rig.decode.proceed.set()
    read(connection)
    assert len(rig.prefill.calls) == 2
    assert list(times(rig, "count").values()) == [1] * 6


def test_a_reply_of_prefills_that_follows_the_first_token_is_still_counted(rig):
    rig.prefill.script = [fake.wait]
    rig.decode.script = [fake.at_once(fake.pause_stream(fake.finish))]
    connection = rig.begin(stream=True)
    eventually(lambda: times(rig, "count")["time_to_first_token"])
    rig.prefill.proceed.set()
    eventually(lambda: rig.fleet("inflight") == [0, 1])
    rig.decode.proceed.set()
    read(connection)
    assert list(times(rig, "count").values()) == [1] * 6
    assert not times(rig, "sum")["handover_tail"]


@pytest.mark.parametrize(
    ("fields", "script", "counted"),
    [
        ('"prompt": "Hello"', [], {"prefill": 1, "request_duration": 1}),
        ('"prompt": "Hello", "n": 2', [], {"request_duration": 1}),
        ('"prompt": "Hello"', [fake.reply(400, "no")] * 2, {}),
    ],
    ids=["not streamed", "not split", "refused"],
)
def test_a_request_is_in_the_phases_that_it_had(rig, fields, script, counted):
    rig.prefill.script, rig.decode.script = list(script), list(script)
    rig.post(f"{{{fields}}}")
    assert times(rig, "count") == {"queue": 1, "placement": 1} | counted


def test_the_wait_of_a_client_that_gives_up_in_the_queue_is_counted(start):
    rig = start(1, [FakeWorker("decode", seats=1)])
    rig.decode.script = [fake.wait]
    seated = rig.begin()
    eventually(lambda: rig.decode.calls)
    waiting = rig.begin()
    eventually(lambda: 'kvbaton_router_queued{model_name="fake-model"} 1' in rig.http.get("/metrics").text)
    time.sleep(HELD)
    waiting.close()
    eventually(lambda: times(rig, "count") == {"queue": 1})
    assert times(rig, "sum")["queue"] >= HELD
    assert rig.http.get("/fleet?stats=true").json()["router"]["abandoned"] == 1
    rig.decode.proceed.set()
    read(seated)
