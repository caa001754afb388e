"""The Responses and Messages APIs with workers that fail on demand. `test_whole_api.py` has real engines."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.protocol.resume import ENDING, FIELD
from kvbaton.router.answering import resume
from kvbaton.router.formats import body, events, legs, named, pull
from tests.router import clients, fake_named
from tests.router import fake_worker as fake
from tests.router.clients import MESSAGES, RESPONSES
from tests.router.fake_named import framed, plain, streaming
from tests.router.fake_worker import DONE, FakeWorker, preemption
from tests.router.test_resume import failure

PATHS = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
HITS = 128


async def one_token(call):
    call.computed()
    return web.json_response({"usage": fake_named.usage(call.request.path, HITS), "tools": [fake_named.ECHO]})


@pytest.fixture
def rig(start, monkeypatch):
    monkeypatch.setattr(resume, "WAIT_SECONDS", 0)
    rig = start([FakeWorker("prefill", runs_whole=False)], [FakeWorker("decode", runs_whole=False)])
    rig.prefill.habit, rig.decode.habit = one_token, streaming()
    return rig


def begun(rig, path):
    with rig.http.stream("POST", path, json={"stream": True}) as response:
        chunks = response.iter_bytes()
        text = next(chunks)
        rig.decode.proceed.set()
        return text + b"".join(chunks)


@given(st.sampled_from([RESPONSES, MESSAGES]), st.lists(st.integers(1, 10), max_size=4), st.booleans())
def test_wherever_its_engines_are_cut_a_stream_is_as_from_one(path, cuts, at_once):
    transcript, steps, told = named.Transcript(), 0, b""
    for cut in (*cuts, None):
        part, pieces = named.Part("recomputed"), framed(path, steps, 0)[:cut]
        transcript.rewind()
        for chunk in [b"".join(pieces)] if at_once else pieces:
            chunk, marks = events.unmarked(chunk)
            steps += (marks or b"").count(b"[")
            told += transcript.news(part.events(chunk, None))
        assert part.cut is None
        if part.done:
            break
    ours, first = (clients.comparable(clients.parsed(each.decode())) for each in (told, plain(path, 0)))
    assert ours == first


@PATHS
@pytest.mark.parametrize(
    ("count", "last", "counted"),
    [
        (2, b"", "interruptions"),
        (7, b"", "interruptions"),
        (4, failure(500, "No")(b""), "interruptions"),
        (4, preemption("recomputed") + DONE, "preemptions"),
    ],
    ids=["among one token's events", "in the ending", "a 5xx event", "a preemption"],
)
def test_a_cut_stream_goes_on_with_its_ids_and_prefills_hits(rig, path, count, last, counted):
    rig.decode.script = [streaming(count, last)]
    assert begun(rig, path) == plain(path, HITS)
    assert (rig.counts(counted), rig.counts("requests")) == ({"resumed": 1}, {"served": 1})


@PATHS
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([streaming(3, obstacle="a grammar")], "since it has a grammar"),
        ([streaming(3), fake.reply(400, "too long")], "too long"),
        ([streaming(3, failure(400, "no good")(b""))], "no good"),
    ],
    ids=["inexact", "refused", "a 4xx event"],
)
def test_a_stream_that_cannot_go_on_makes_the_official_client_raise(rig, path, script, cause):
    rig.decode.script = list(script)
    *said, last = clients.parsed(begun(rig, path).decode())
    assert (len(said), last["type"]) == (3, "error")
    assert cause in last["error"]["message"]
    assert last.get("sequence_number") == (3 if path == RESPONSES else None)
    assert rig.counts("requests") == {"failed": 1}

    rig.decode.script = [fake.stream(*framed(path, 0, 0)[:3], failure(400, cause)(b""))]
    asked = {"input": ""} if path == RESPONSES else {"messages": [], "max_tokens": 1}
    http = anthropic.DefaultHttpxClient(verify=False)
    with anthropic.Anthropic(base_url=rig.url, api_key="-", http_client=http) as client:
        route = rig.client.responses if path == RESPONSES else client.messages
        with pytest.raises((openai.APIError, anthropic.APIError), match=cause):
            list(route.create(model="m", stream=True, **asked))


@PATHS
def test_an_answer_that_is_cut_before_anything_can_go_out_starts_again(rig, path):
    rig.decode.script = [fake.stream(fake.marked(ENDING, ""), plain(path, 0))]
    assert begun(rig, path) == plain(path, HITS)
    assert rig.counts("interruptions") == {"restarted": 1}


def test_a_worker_that_does_not_frame_its_stream_is_named(rig):
    rig.decode.script = [fake.stream(plain(MESSAGES, 0))]
    response = rig.http.post(MESSAGES, json={"stream": True})
    assert (response.status_code, response.json()["error"]["type"]) == (502, "api_error")
    assert "decode-0 cannot stream this route" in response.text


def test_every_error_on_anthropics_routes_has_its_shape(rig):
    rig.decode.script = [fake.reply(400, lambda call: f"bad input: {call.body}")]
    answers = [rig.post("{}", MESSAGES), rig.post("[]", MESSAGES), rig.post("[", MESSAGES + "/count_tokens")]
    for answer in answers:
        assert (answer.json()["type"], answer.json()["error"]["type"]) == ("error", "invalid_request_error")
        assert "kv_transfer" not in answer.text
        assert FIELD not in answer.text


def test_what_needs_a_stored_response_is_refused(rig):
    for name, value in {
        "store": True,
        "background": True,
        "previous_response_id": "r",
        "conversation": "c",
    }.items():
        response = rig.http.post(RESPONSES, json={"input": "Hello", name: value})
        assert (response.status_code, f"`{name}`" in response.text) == (400, True)
    assert "stores no responses" in rig.http.get(RESPONSES + "/r").text
    assert not rig.prefill.calls


def test_a_response_that_may_be_truncated_cannot_be_split():
    def named_field(truncation):
        return legs.unsplittable(legs.Request(RESPONSES, {"truncation": body.raw(truncation)}, {}))

    assert (named_field("auto"), named_field("disabled")) == ("truncation", None)


@pytest.mark.parametrize(
    ("ending", "kept"), [({"status": "incomplete"}, True), ({"status": "completed"}, False), ({}, True)]
)
def test_under_vllms_connector_only_a_reply_that_ran_to_its_limit_keeps_blocks(ending, kept):
    prefill = SimpleNamespace(descriptor=fake.descriptor("prefill"), rank=0)
    assert (
        pull.decode_params(prefill, "id", json.dumps({"usage": {}} | ending).encode()) is not None
    ) == kept
