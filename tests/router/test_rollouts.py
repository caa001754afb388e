"""A fleet that changes while requests run, and the control port through which the operator sees it."""

import json

import pytest
from msgspec.structs import replace

from kvbaton.router.workers import fleet
from tests.router import fake_worker as fake
from tests.router.fake_worker import COMPATIBILITY, MODEL, TEXT, FakeWorker
from tests.router.rig import eventually


@pytest.fixture
def rig(start):
    return start(0, 0, ready=False)


def pair(rig, runs_whole=False, **changes):
    """Workers that cannot run a request alone, so that no fallback hides a failure."""
    compatibility = replace(COMPATIBILITY, **changes)
    roles = ("prefill", "decode")
    return [rig.add(FakeWorker(role, compatibility=compatibility, runs_whole=runs_whole)) for role in roles]


def text_of(connection):
    response = connection.getresponse()
    document = json.load(response)
    connection.close()
    assert response.status == 200, document
    return document["choices"][0]["text"]


def readiness(rig):
    return rig.http.get("/ready").status_code, rig.control.get("/ready").status_code


@pytest.mark.parametrize("hold", ["unverified", "unready", "draining"])
def test_a_held_worker_can_be_probed_but_takes_no_traffic(rig, hold):
    p, d = pair(rig)
    assert rig.probe("p", "d").status_code == 404
    rig.enrol(p=p, d=(d, hold))
    assert rig.states() == {"p": "ready", "d": hold}
    refused = rig.post(b'{"prompt": "Hello"}')
    assert (refused.status_code, d.calls) == (503, [])
    assert "no decode worker is ready: d " in refused.text
    assert rig.probe("p", "d").json()["verdict"] == "pass"
    rig.enrol(p=p, d=d)
    assert rig.text() == TEXT


def test_the_control_port_needs_no_key_and_serves_nothing_else(start):
    rig = start(api_key="sesame")
    assert {rig.control.get(path).status_code for path in ("/health", "/ready", "/fleet")} == {200}
    assert rig.probe("prefill-0", "decode-0").json()["verdict"] == "pass"
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/models", "/metrics", "/docs"):
        assert rig.control.get(path).status_code == rig.control.post(path, json={}).status_code == 404


def test_the_control_port_is_ready_unless_another_router_could_do_better(rig):
    p, d = pair(rig)
    assert readiness(rig) == (503, 200)
    rig.enrol(p=p, d=(d, "unverified"))
    assert readiness(rig) == (503, 200)
    rig.enrol(p=p, d=rig.add(FakeWorker("decode", secret=b"another")))
    assert readiness(rig) == (503, 503)
    rig.enrol(p=p, d=d)
    assert readiness(rig) == (200, 200)


def test_a_stream_outlives_its_workers_membership_and_is_not_counted_against_its_namesake(rig):
    p, old = pair(rig)
    rig.enrol(p=p, d=old)
    old.script = [fake.pause_stream(fake.finish)]
    chunks = rig.create(stream=True)
    first = next(chunks)
    new = rig.add(FakeWorker("decode"), "127.0.0.2")
    rig.enrol(p=p, d=new)
    assert (rig.fleet("url"), rig.fleet("inflight")) == ([p.url, new.url], [0, 0])
    old.proceed.set()
    assert "".join(chunk.choices[0].text for chunk in (first, *chunks)) == TEXT
    assert rig.fleet("inflight") == [0, 0]
    polled, target = old.polls, new.polls + 2
    eventually(lambda: new.polls >= target)
    assert old.polls == polled


def test_a_worker_that_leaves_as_its_probe_begins_fails_it(rig):
    p, d = pair(rig)
    rig.enrol(p=p, d=d)
    d.control_hangs, polls = True, d.polls
    eventually(lambda: d.polls > polls)  # the poll is now stuck, so the next call is the probe's
    connection = rig.connect()
    connection.request("POST", "/probe", '{"prefill": "p", "decode": "d"}')
    eventually(lambda: d.polls > polls + 1)
    rig.enrol(p=p)
    d.proceed.set()
    assert json.load(connection.getresponse())["reason"] == "d has left the fleet"
    connection.close()


def begin_prefill(rig, p, d):
    rig.enrol(p=p, d=d)
    p.script = [fake.wait]
    connection = rig.begin()
    eventually(lambda: p.calls)
    return connection


def test_a_pair_that_leaves_rotation_during_prefill_finishes_its_request(rig):
    (p, d), (new_p, new_d) = pair(rig), pair(rig, weights="new")
    connection = begin_prefill(rig, p, d)
    rig.enrol(p=(p, "draining"), d=(d, "draining"), new_p=new_p, new_d=new_d)
    p.proceed.set()
    assert text_of(connection) == TEXT
    assert ([len(worker.calls) for worker in rig.workers], rig.counts("failures")) == ([1, 1, 0, 0], {})


def test_under_an_upstream_connector_a_decode_that_leaves_during_prefill_gives_way(rig):
    (p, d), (_, same) = (pair(rig, protocol="MooncakeConnector") for _ in range(2))
    _, other = pair(rig, protocol="MooncakeConnector", weights="new")
    connection = begin_prefill(rig, p, d)
    rig.enrol(p=(p, "draining"), d=(d, "draining"), other=other, same=same)
    same.script = [fake.wait]
    p.proceed.set()
    eventually(lambda: same.calls)
    assert rig.fleet("inflight") == [0, 0, 0, 1]
    same.proceed.set()
    assert text_of(connection) == TEXT
    assert [call.params["transfer_id"] for call in same.calls] == [p.calls[0].params["transfer_id"]]
    assert (len(p.calls), d.calls, other.calls, rig.counts("failures")) == (1, [], [], {})


@pytest.mark.parametrize(("split", "gone"), [("always", 0), ("always", 1), ("never", 1)])
def test_any_number_of_workers_that_refuse_connections_are_stepped_around(start, monkeypatch, split, gone):
    monkeypatch.setattr(fleet, "_READY_POLL_SECONDS", 60)  # so that only requests can find out
    rig = start(0, 0, ready=False, split=split)
    whole = split == "never"
    old = [pair(rig, whole) for _ in range(5)]
    new_p, new_d = pair(rig, whole, weights="new")
    names = {f"{w.descriptor.role}{index}": w for index, both in enumerate(old) for w in both}
    rig.enrol(new_p=new_p, new_d=new_d)
    new_d.script = [fake.wait]
    held = rig.begin()  # busier, and so the last choice
    eventually(lambda: new_d.calls)
    rig.enrol(**names, new_p=new_p, new_d=new_d)
    for both in old:
        rig.run(both[gone].stop())
        rig.workers.remove(both[gone])

    assert rig.text(stream=True) == TEXT
    assert sum(rig.counts("failures").values()) == rig.fleet("state").count("down") == 5
    assert rig.text() == TEXT
    assert sum(rig.counts("failures").values()) == 5
    assert (len(new_d.calls), len(new_p.calls)) == (3, 0 if whole else 3)
    held.close()


@pytest.fixture
def two_models(rig):
    (p, d), (new_p, new_d) = pair(rig), pair(rig, model="next")
    for worker in rig.workers:
        worker.habit = fake.check_model
        worker.names += ["shared", f"alias of {worker.names[0]}"]
    rig.enrol(p=p, d=d, new_p=new_p, new_d=new_d)
    return p, d, new_p, new_d


def ask(rig, model, times=4):
    body = json.dumps({"prompt": "Hello", "model": model})
    return {rig.post(body).status_code for _ in range(times)}


def test_requests_go_to_the_model_that_they_name(rig, two_models):
    assert ask(rig, MODEL, 3) == ask(rig, "next", 5) == {200}
    assert [len(worker.calls) for worker in two_models] == [3, 3, 5, 5]


def test_an_alias_is_served_by_every_model_that_has_it(rig, two_models):
    assert ask(rig, "shared") == ask(rig, None) == {200}
    assert [len(worker.calls) for worker in two_models] == [4, 4, 4, 4]
    assert ask(rig, "alias of next") == {200}
    assert len(two_models[-1].calls) == 8


@pytest.mark.parametrize("name", ["unknown", ["next"]])
def test_an_unknown_model_gets_an_engines_404_after_one_try(rig, two_models, name):
    response = rig.post(json.dumps({"prompt": "Hello", "model": name}))
    assert (response.status_code, response.json()) == (
        404,
        fake.error(404, f"The model `{name}` does not exist."),
    )
    assert sum(len(worker.calls) for worker in two_models) == 2


def test_a_name_that_lives_on_as_an_alias_is_not_held_to_the_remains_of_its_workers(rig, two_models):
    p, _, new_p, new_d = two_models
    new_p.names = new_d.names = ["next", MODEL]
    rig.enrol(p=p, new_p=new_p, new_d=new_d)
    assert ask(rig, MODEL) == {200}


def test_the_models_in_rotation_are_listed_once_each(rig, two_models):
    def listed():
        return [model.id for model in rig.client.models.list()]

    p, d, new_p, new_d = two_models
    assert listed() == [MODEL, "shared", f"alias of {MODEL}", "next", "alias of next"]
    rig.enrol(p=(p, "draining"), d=(d, "draining"), new_p=new_p, new_d=new_d)
    assert listed() == new_d.names
    assert 'ready_workers{model_name="next",role="decode"} 1.0' in rig.http.get("/metrics").text
