"""`GET /fleet?stats=true`. `test_real_stats.py` checks the fake workers' figures against real ones."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from aiohttp import web

from kvbaton.protocol.stats import FleetStats
from kvbaton.router.workers import census
from tests.router import fake_worker as fake
from tests.router.rig import eventually

PATH = "/fleet?stats=true"


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(census, "SHARED_SECONDS", 0)
    monkeypatch.setattr(census, "PATIENCE_SECONDS", 10)


def read(client):
    return msgspec.json.decode(client.get(PATH).raise_for_status().content, type=FleetStats)


def test_both_ports_give_every_figure_and_the_public_one_needs_the_key(start):
    rig = start(api_key="key")
    rig.text(stream=True)
    eventually(rig.idle)
    for client in (rig.http, rig.control):
        found = read(client)
        assert [(row.id, row.stats.handovers) for row in found.workers] == [("prefill-0", 1), ("decode-0", 1)]
        assert (found.router.requests["served"], found.router.first_tokens.count) == (1, 1)
    assert rig.http.get(PATH, headers={"authorization": "Bearer other"}).status_code == 401


@pytest.mark.parametrize("query", ["", "?stats=false"])
def test_the_plain_fleet_keeps_its_rows_and_asks_no_worker(rig, query):
    found = rig.http.get("/fleet" + query).json()
    assert list(found) == ["workers"]
    assert " ".join(found["workers"][0]) == "id role url node tensor_parallel revision state inflight"
    assert not rig.decode.stats_asked


def test_a_value_that_is_no_switch_is_refused(rig):
    answer = rig.http.get("/fleet?stats=all")
    assert (answer.status_code, "true or false" in answer.text) == (400, True)


def test_a_prompt_is_backlog_until_prefill_has_computed_it(rig):
    rig.prefill.script = [fake.wait]
    connection = rig.begin(prompt=list(range(100)))
    eventually(lambda: rig.prefill.calls)
    assert [(row.inflight, row.backlog) for row in read(rig.http).workers] == [(1, 100), (1, 0)]
    rig.prefill.proceed.set()
    assert connection.getresponse().status == 200
    connection.close()
    eventually(lambda: not any(row.backlog for row in read(rig.http).workers))


def test_workers_are_asked_at_once_and_callers_share_a_round_that_outlives_its_first(start, monkeypatch):
    monkeypatch.setattr(census, "SHARED_SECONDS", 3600)
    rig = start(2, 2)
    for worker in rig.workers:
        worker.control_hangs = True
    first = rig.connect()
    first.request("GET", PATH)
    eventually(lambda: all(worker.stats_asked for worker in rig.workers))
    first.close()
    with ThreadPoolExecutor() as threads:
        others = [threads.submit(read, client) for client in (rig.http, rig.control)]
        for worker in rig.workers:
            worker.proceed.set()
    assert others[0].result() == others[1].result() == read(rig.http)
    assert all(row.stats for row in others[0].result().workers)
    assert [worker.stats_asked for worker in rig.workers] == [1] * 4


def test_a_worker_that_hangs_loses_its_figures_but_not_its_place(rig, monkeypatch):
    monkeypatch.setattr(census, "PATIENCE_SECONDS", 0.05)
    rig.prefill.stats_reply = rig.prefill.held
    row = read(rig.http).workers[0]
    assert (row.state, row.stats) == ("ready", None)


def test_a_worker_of_another_version_costs_only_its_own_figures(rig):
    whole = msgspec.to_builtins(rig.prefill.stats())
    for status, body in [
        (404, b'{"detail": "Not Found"}'),
        (200, b"<html>"),
        (200, b"\xff"),
        (200, b"{}"),
        (200, b'{"more": ' + b"[" * 30_000),
        (200, msgspec.json.encode(whole | {"token_gaps": {"bounds": [1], "counts": []}})),
        (200, msgspec.json.encode(whole | {"boot_id": "x" * 100_000})),
    ]:

        async def reply(status=status, body=body):
            return web.Response(status=status, body=body)

        rig.prefill.stats_reply = reply
        assert [row.stats is None for row in read(rig.http).workers] == [True, False]


def test_a_worker_that_drains_is_asked_and_one_that_is_down_is_not(rig):
    rig.prefill.loading = True
    rig.decode.descriptor = msgspec.structs.replace(rig.decode.descriptor, draining=True)
    rig.beat(1)
    eventually(lambda: rig.fleet("state") == ["down", "draining"])
    rows = read(rig.http).workers
    assert [(row.state, row.stats is None) for row in rows] == [("down", True), ("draining", False)]
    assert not rig.prefill.stats_asked
