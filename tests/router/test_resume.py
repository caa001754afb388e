"""Answers that lose their engine or are preempted. `test_decode_only.py` has the same on real engines."""

import json

import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvbaton.protocol.resume import FIELD, STOPPED
from kvbaton.router.answering import resume
from kvbaton.router.formats import events
from tests.router import fake_worker as fake
from tests.router.fake_worker import DONE, TEXT, WORDS, FakeWorker, marked, preemption
from tests.router.rig import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CHATS = pytest.mark.parametrize("chat", [False, True], ids=["text", "chat"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(resume, "PAUSE_SECONDS", (0, 0))
    monkeypatch.setattr(resume, "WAIT_SECONDS", 0)


@pytest.fixture
def rig(start):
    return start([FakeWorker("prefill", runs_whole=False)], [FakeWorker("decode", runs_whole=False)])


def events_of(call, obstacle=None):
    """A worker's marked events after the router's steps. A word's token is its index."""
    first = len(call.body[FIELD]["steps"])
    own = b'"id":"cmpl-%d","object"' % (first + 1)
    sent = [event.replace(b'"id":"cmpl-1","object"', own) for event in call.events()]
    sent = [event.replace(b'"created":1', b'"created":%d' % (first + 1)) for event in sent]
    role, said = sent[: call.chat and not first], sent[call.chat + first :]
    marks = [f"!{obstacle}"] if obstacle else [f"[{token}]," for token in range(first, len(WORDS) - 1)]
    marks = marks or [""]
    return role, [marked(event, marks.pop(0)) if marks else event for event in said] + [DONE]


def dying(count, last=lambda event: b"", obstacle=None):
    """Send `count` events, wait for the test, send `last(the next event)` and break the connection."""

    async def behaviour(call):
        role, said = events_of(call, obstacle)
        response = await call.open_stream(*role, *said[:count])
        await call.worker.held()
        await response.write(last(said[count]))
        call.request.transport.close()
        return response

    return behaviour


def failure(code, message):
    """Spaced as vLLM's own."""
    return lambda _: b"data: %s\n\n" % json.dumps(fake.error(code, message)).encode() + DONE


def generating(words=None, obstacle=None, then=None):
    """Go on from the router's steps, and be preempted after so many `words`.

    With `then`, the preemption waits until the test lets it proceed, and `then()` has run.
    """

    async def behaviour(call):
        asked, pieces, mark = call.body[FIELD], [], ""
        if call.body.get("stream"):
            role, said = events_of(call, obstacle)
            if words is None:
                return await call.open_stream(*role, *said)
            pieces = role + said[:words] if words else []
        elif words is None:
            return await fake.answer(call)
        else:
            tokens = range(len(asked["steps"]), len(asked["steps"]) + words)
            mark = f"!{obstacle}" if obstacle else "".join(f"[{token}]," for token in tokens)
        ending = marked(preemption(asked["stop_reason"]), mark) + DONE
        if then is None:
            return await call.open_stream(b"".join(pieces) + ending)
        response = await call.open_stream(*pieces)
        await call.worker.held()
        then()
        await response.write(ending)
        return response

    return behaviour


async def unmarked(call):
    """As vLLM alone answers under vllm-ascend's scheduler. Its last event lets go of text that was held."""
    ending = {"finish_reason": "stop", "stop_reason": "recomputed"}
    if not call.body.get("stream"):
        document = fake.completion(call.chat, call.body | {"max_tokens": 1}, 0)
        document["choices"][0] |= ending
        return web.json_response(document)
    response = await call.open_stream(*call.events()[: 1 + call.chat])
    await call.worker.held()
    await response.write(fake.event({"choices": [{"index": 0, "text": "held", **ending}]}) + DONE)
    return response


def steps(worker):
    return [call.body[FIELD]["steps"] for call in worker.calls]


def begun(rig, chat=False, **fields):
    """A stream's events, with decode held up until the client has the first."""
    path = "/v1/chat/completions" if chat else "/v1/completions"
    with rig.http.stream("POST", path, json={"prompt": "Hello", "stream": True} | fields) as response:
        chunks = response.iter_bytes()
        text = next(chunks)
        for worker in rig.workers:
            worker.proceed.set()
        return text + b"".join(chunks)


def last_error(text):
    assert DONE not in text
    assert b"recomputed" not in text
    return json.loads(text.split(b"data: ")[-1])["error"]["message"]


USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
ABORT = fake.event({"choices": [{"index": 0, "text": "held", "finish_reason": "abort"}]}) + DONE
DEATHS = {
    "between events": (dying(2), 2),
    "inside a character": (dying(2, lambda event: event[: event.index("東".encode()) + 1]), 2),
    "inside a mark": (dying(2, lambda event: event[:-4]), 2),
    "before an event's blank line": (dying(2, lambda event: event[:-1]), 2),
    "a 5xx event": (dying(1, failure(500, "EngineCore encountered an issue.")), 1),
    "a token and a 5xx event in one read": (dying(1, lambda event: event + failure(503, "No")(event)), 2),
    "a shutdown": (dying(1, failure(500, STOPPED.decode())), 1),
    "an abort": (dying(1, lambda _: ABORT), 1),
    "before the last token": (dying(3), 3),
    "before the usage": (dying(4), 3),
    "a 5xx event for the usage": (dying(4, failure(500, "No")), 3),
    "before the end": (dying(5), 3),
}


@pytest.mark.parametrize(
    ("death", "chat"),
    [("between events", False), ("before the usage", False), *((name, True) for name in DEATHS)],
)
def test_a_stream_outlives_its_decode_worker(start, chat, death):
    rig, (behaviour, kept) = start(1, 2), DEATHS[death]
    victim, survivor = rig.decodes
    victim.script, survivor.script = [behaviour], [generating()]
    assert begun(rig, chat, **USAGE) == b"".join(fake.chunks(chat, USAGE, 128)) + DONE
    tokens = [[token] for token in range(kept)]
    assert (steps(victim), steps(survivor), steps(rig.prefill)) == ([[]], [tokens], [[], tokens])
    assert (rig.counts("interruptions"), rig.counts("requests")) == ({"resumed": 1}, {"served": 1})
    assert rig.counts("failures") == {}


def test_a_connection_that_breaks_after_the_end_changes_nothing(rig):
    rig.decode.script = [dying(3, lambda last: last + DONE)]
    assert begun(rig) == b"".join(fake.chunks(False, {}, 0)) + DONE
    assert (rig.counts("interruptions"), rig.counts("requests")) == ({}, {"served": 1})


@pytest.mark.parametrize("split", ["always", "never"])
def test_a_stream_that_runs_whole_outlives_its_worker(start, split):
    rig = start(0, 2, split=split)
    rig.decodes[0].script, rig.decodes[1].script = [dying(2)], [generating()]
    assert begun(rig, True, **USAGE) == b"".join(fake.chunks(True, USAGE, 0)) + DONE
    assert [call.params for worker in rig.decodes for call in worker.calls] == [None, None]


def test_a_stream_outlives_three_workers_and_tries_each_once(start):
    rig = start(1, 4)
    for worker, behaviour in zip(rig.decodes, [*[dying(1)] * 3, generating()], strict=True):
        worker.script = [behaviour]
    assert begun(rig, True, **USAGE) == b"".join(fake.chunks(True, USAGE, 128)) + DONE
    assert rig.counts("interruptions") == {"resumed": 3}


@pytest.mark.parametrize(("ending", "count"), [("kill", 3), ("drain", resume.MAX_INTERRUPTIONS + 1)])
def test_a_stream_that_makes_progress_outlives_workers_that_stay_down(start, ending, count):
    rig = start(1, count + 1)

    async def ends(call):
        role, said = events_of(call)
        response = await call.open_stream(*role, *said[: len(call.body[FIELD]["steps"]) < len(WORDS) - 1])
        await call.worker.held()
        call.worker.descriptor = replace(call.worker.descriptor, draining=ending == "drain")
        await rig.router.fleet.check(rig.router.fleet.members)
        await call.worker.kill()
        return response

    for worker, behaviour in zip(rig.decodes, [*[ends] * count, generating()], strict=True):
        worker.script = [behaviour]
    assert begun(rig) == b"".join(fake.chunks(False, {}, 0)) + DONE
    assert [len(worker.calls) for worker in rig.decodes] == [1] * (count + 1)


@pytest.mark.parametrize("runs_whole", [True, False])
def test_a_stream_waits_for_workers_whose_queues_are_full(start, monkeypatch, runs_whole):
    monkeypatch.setattr(resume, "WAIT_SECONDS", 60)
    monkeypatch.setattr(resume, "_BUSY_SECONDS", 0)
    rig = start([FakeWorker("prefill", runs_whole=False)], [FakeWorker("decode", runs_whole=runs_whole)])
    rig.decode.script = [dying(1), *[fake.reply(503, "The queue is full")] * 9, generating()]
    assert begun(rig) == b"".join(fake.chunks(False, {}, 0)) + DONE


def test_a_stream_that_loses_every_engine_is_given_up(rig):
    rig.decode.script, rig.decode.habit = [dying(3)], dying(1)
    text = begun(rig)
    assert "lost its engine 4 times" in last_error(text)
    assert text.startswith(b"".join(list(fake.chunks(False, {}, 0))[:3]) + events.ERROR)
    assert rig.counts("interruptions") == {"resumed": 3, "failed": 1}


@pytest.mark.parametrize("comes", [True, False])
def test_a_stream_waits_a_while_for_a_worker_to_go_on_with(rig, monkeypatch, comes):
    monkeypatch.setattr(resume, "WAIT_SECONDS", 60 if comes else 0.1)
    rig.decode.script, spare = [dying(1)], rig.add(FakeWorker("decode", runs_whole=False))
    spare.script = [generating()]
    stream = rig.create(stream=True)
    first = next(stream).choices[0].text
    rig.run(rig.decode.stop())
    eventually(lambda: rig.states()["decode-0"] == "down" and rig.idle())
    if comes:
        rig.enrol(**{"prefill-0": rig.prefill, "decode-1": spare})
        assert first + "".join(chunk.choices[0].text for chunk in stream) == TEXT
    else:
        with pytest.raises(openai.APIError, match=r"decode-0 stopped answering\. No workers were ready"):
            list(stream)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (lambda _: b"", "stopped answering"),
        (failure(500, "Out of\nmemory"), "answered 500: 'Out of\\nmemory'"),
    ],
)
def test_a_stream_that_cannot_outlive_its_worker_names_both_causes(rig, last, cause):
    rig.decode.script = [dying(1, last, "seeded sampling")]
    rest = "The stream cannot be resumed exactly, since it has seeded sampling."
    assert last_error(begun(rig)) == f"The engine of decode-0 {cause}. {rest}"
    assert (rig.counts("interruptions"), len(rig.decode.calls)) == ({"failed": 1}, 1)


def test_a_4xx_event_is_the_streams_own_ending(rig):
    ending = failure(400, 'Not "code": 500')
    rig.decode.script = [dying(1, ending)]
    assert begun(rig) == next(fake.chunks(False, {}, 0)) + ending(b"")
    assert (rig.counts("interruptions"), rig.counts("requests")) == ({}, {"failed": 1})


def test_an_unstreamed_answer_that_was_aborted_starts_again(start):
    async def aborted(call):
        document = fake.completion(call.chat, call.body | {"max_tokens": 1}, 0)
        document["choices"][0]["finish_reason"] = "abort"
        return web.json_response(document)

    rig = start()
    rig.decode.script = [aborted]
    assert rig.text() == TEXT
    assert rig.counts("interruptions") == {"restarted": 1}


def test_a_choice_that_ends_does_not_wait_for_the_others(rig):
    ended = fake.event({"choices": [{"index": 1, "text": "", "finish_reason": "stop"}]})

    async def two_choices(call):
        response = await call.open_stream(marked(ended, "!several choices"))
        await call.worker.held()
        await response.write(DONE)
        return response

    rig.decode.script = [two_choices]
    assert begun(rig) == ended + DONE


@CHATS
@pytest.mark.parametrize("then", [None, lambda: None], ids=["before the client has any", "in mid-stream"])
def test_a_stream_goes_on_through_prefill_as_if_nothing_had_happened(rig, chat, then):
    def forget_hits():
        rig.prefill.cached = 999

    later = generating(2, then=forget_hits) if then else generating(2)
    rig.decode.script = [generating(1, then=then), generating(0), later, generating()]
    fields = {"stream_options": {"include_usage": True}}
    assert begun(rig, chat, **fields) == b"".join(fake.chunks(chat, fields, 128)) + DONE
    assert steps(rig.prefill) == steps(rig.decode) == [[], [[0]], [[0]], [[0], [1], [2]]]
    assert len({call.params["transfer_id"] for call in rig.decode.calls}) == 4
    assert (rig.counts("preemptions"), rig.counts("requests")) == ({"resumed": 3}, {"served": 1})
    assert rig.counts("failures") == {}


@CHATS
def test_an_unstreamed_request_goes_on_if_it_can_and_else_starts_again(rig, chat):
    rig.decode.script = [generating(2), generating(1, "a grammar"), unmarked, generating()]
    assert rig.text(chat) == TEXT
    assert steps(rig.decode) == [[], [[0], [1]], [], []]
    assert rig.counts("preemptions") == {"resumed": 1, "restarted": 2}


@CHATS
def test_a_stream_that_the_client_has_not_seen_can_start_again(rig, chat):
    rig.decode.script = [generating(2, "a grammar"), generating()]
    assert rig.text(chat, stream=True) == TEXT
    assert rig.counts("preemptions") == {"restarted": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_whose_resume_is_refused_starts_again_if_the_client_has_seen_nothing(rig, stream):
    rig.decode.script = [generating(2), fake.reply(400, "too long"), generating()]
    assert rig.text(False, stream=stream) == TEXT
    assert steps(rig.decode) == [[], [[0], [1]], []]


@CHATS
def test_usage_with_no_token_before_it_is_no_answer(rig, chat):
    whole = list(fake.chunks(chat, {"stream_options": {"include_usage": True}}, 0))
    rig.decode.script = [fake.stream(*whole[:chat], whole[-1], DONE)]
    assert rig.text(chat, stream=True) == TEXT


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([generating(1, "a grammar", then=lambda: None)], "since it has a grammar"),
        ([unmarked], "did not name its tokens"),
        ([generating(1, then=lambda: None), *[generating(0)] * 3], "3 times in a row with no progress"),
        ([generating(1, then=lambda: None), fake.answer], "decode-0 cannot resume it"),
        ([generating(1, then=lambda: None), fake.reply(400, "too long")], "too long"),
        ([generating(1, then=lambda: None), *[fake.fail_transfer("cut")] * 2], "decode-0 cannot prefill"),
    ],
    ids=["inexact", "no marks", "no progress", "not understood", "refused", "no hand-over"],
)
def test_a_stream_that_cannot_go_on_ends_with_the_cause(rig, script, cause):
    rig.decode.script = list(script)
    text = begun(rig)
    assert cause in last_error(text)
    assert text.count(b"data: ") == 2
    assert all(call.params for call in rig.decode.calls)
    assert (rig.counts("requests"), rig.counts("failures")["stream"]) == ({"failed": 1}, 1)


def test_restarts_are_bounded(rig):
    rig.decode.habit = unmarked
    with pytest.raises(openai.InternalServerError, match="larger cache"):
        rig.text()
    assert rig.counts("preemptions") == {"restarted": 2, "failed": 1}


def test_an_answer_moves_to_another_worker_with_the_same_weights(start):
    other = {"runs_whole": False, "compatibility": replace(fake.COMPATIBILITY, weights="b")}
    prefill, full, spare = (FakeWorker(role, runs_whole=False) for role in ("prefill", "decode", "decode"))
    rig = start([prefill], [full, spare])
    new = {role: rig.add(FakeWorker(role, **other)) for role in ("prefill", "decode")}
    for retired in ({"prefill-0": prefill, "decode-0": full, "decode-1": spare}, {}):
        rig.enrol(**{"prefill-0": prefill, "decode-0": full})
        full.proceed.clear()
        full.script, spare.script = [generating(1, then=lambda: None)], [generating()]
        stream = iter(rig.create(stream=True))
        first = next(stream).choices[0].text
        rig.enrol(**new, **retired)
        full.proceed.set()
        if retired:
            assert first + "".join(chunk.choices[0].text for chunk in stream) == TEXT
        else:
            with pytest.raises(openai.APIError, match="same weights"):
                list(stream)
    assert (len(full.calls), len(spare.calls), new["decode"].calls) == (2, 1, [])


def test_after_failed_handovers_a_stream_goes_on_whole_on_prefill(start):
    rig = start(decode=[FakeWorker("decode", runs_whole=False)])
    rig.prefill.script = [*[fake.answer] * 3, generating()]
    rig.decode.script = [generating(1), *[fake.fail_transfer("cut")] * 2]
    assert rig.text(stream=True) == TEXT
    assert (rig.prefill.calls[-1].params, steps(rig.prefill)[-1]) == (None, [[0]])


def test_a_client_that_leaves_during_a_resume_frees_both_workers(rig):
    rig.prefill.script = [fake.answer, fake.wait]
    rig.decode.script = [generating(1, then=lambda: None)]
    connection = rig.begin(stream=True)
    response = connection.getresponse()
    rig.decode.proceed.set()
    eventually(lambda: len(rig.prefill.calls) == 2)
    assert rig.fleet("inflight") == [1, 1]
    response.close()
    connection.close()
    eventually(lambda: rig.prefill.released == [rig.prefill.calls[1].params["transfer_id"]])
    eventually(lambda: rig.counts("requests") == {"cancelled": 1})


def test_a_request_holds_no_worker_while_it_pauses(rig, monkeypatch):
    monkeypatch.setattr(resume, "PAUSE_SECONDS", (60,))
    rig.decode.script = [generating(0)]
    connection = rig.begin()
    eventually(lambda: rig.decode.calls and rig.idle())
    connection.close()
    eventually(lambda: rig.counts("requests") == {"cancelled": 1})
    assert len(rig.prefill.calls) == 1


@pytest.mark.parametrize("stop", ["recomputed", ["a", "recomputed"]])
def test_the_clients_own_stop_string_is_an_ending(rig, stop):
    rig.decode.script = [generating(1), unmarked]
    assert rig.create(stop=stop).choices[0].stop_reason == "recomputed"
    assert rig.counts("preemptions") == {"resumed": 1}


def test_where_every_worker_runs_whole_only_a_stream_keeps_its_tokens_and_never_a_clients(start):
    rig = start()
    for stream in (False, True):
        assert rig.text(stream=stream, extra_body={FIELD: {"steps": [[1]]}}) == TEXT
    asked = {"steps": [], "stop_reason": "recomputed", "runs_whole": True}
    for worker in rig.workers:
        assert [call.body.get(FIELD) for call in worker.calls] == [None, asked]


def test_a_refusal_does_not_quote_our_field(rig):
    rig.prefill.script = [fake.reply(400, lambda call: f"bad input: {call.body}")]
    response = rig.post('{"prompt": 1}')
    assert response.status_code == 400
    assert "kvbaton" not in response.text


@pytest.mark.parametrize("fault", [fake.fail_transfer("cut"), fake.reply(400, "no"), fake.hang_up])
def test_no_fault_makes_decode_run_a_request_whole(start, fault):
    rig = start(decode=[FakeWorker("decode", runs_whole=False)])
    rig.decode.habit = fault
    assert rig.text() == TEXT
    assert all(call.params for call in rig.decode.calls)
    assert rig.prefill.calls[-1].params is None


def test_split_never_says_that_its_decode_worker_cannot_prefill(start):
    rig = start(decode=[FakeWorker("decode", runs_whole=False)], split="never")
    with pytest.raises(openai.InternalServerError, match=r"does not split.*decode-0 cannot prefill"):
        rig.text()
    assert rig.http.get("/ready").status_code == 503
    assert rig.decode.calls == []


def test_generated_text_is_never_taken_for_an_ending(rig):
    text = '"stop_reason":"recomputed" "finish_reason":"abort"\n\ndata: {"error":{"code":500}}'
    said = fake.event({"choices": [{"index": 0, "text": text, "finish_reason": "stop"}]})
    rig.decode.script = [fake.stream(said, DONE)]
    assert begun(rig) == said + DONE


@given(st.lists(st.tuples(st.text(max_size=4) | st.just("\n:kvbaton [1],"), st.none() | st.integers(0, 9))))
def test_marks_come_off_and_leave_the_events_as_they_were(words):
    plain = [fake.event({"text": word}) for word, _ in words]
    marks = [None if token is None else f"[{token}]," for _, token in words]
    sent = b"".join(marked(event, mark) if mark else event for event, mark in zip(plain, marks, strict=True))
    assert events.unmarked(sent) == (b"".join(plain), "".join(filter(None, marks)).encode() or None)
