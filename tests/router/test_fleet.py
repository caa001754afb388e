"""How the router learns its workers, and the routes that report on them."""

import logging
import signal
import socket
import subprocess
import sys

import httpx
import openai
import pytest
import uvloop
from msgspec.structs import replace

from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving
from tests.router import fake_worker as fake
from tests.router.fake_worker import COMPATIBILITY, MODEL, TEXT, FakeWorker
from tests.router.rig import eventually


def loading(role):
    worker = FakeWorker(role)
    worker.loading = True
    return worker


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


def test_the_fleet_lists_every_worker_by_position(start):
    rig = start([FakeWorker("prefill", tensor_parallel=3, revision="r1")], [loading("decode")], ready=False)
    eventually(lambda: rig.fleet("state")[0] == "ready")
    columns = ("id", "role", "url", "node", "tensor_parallel", "revision", "state", "inflight")
    rows = [
        ("prefill-0", "prefill", rig.prefill.url, "node-a", 3, "r1", "ready", 0),
        ("decode-0", "decode", rig.decode.url, None, None, None, "starting", 0),
    ]
    assert rig.http.get("/fleet").json() == {
        "workers": [dict(zip(columns, row, strict=True)) for row in rows]
    }


def test_the_router_is_alive_at_once_and_ready_with_its_workers(start):
    rig = start([loading("prefill")], [loading("decode")], ready=False)
    statuses = [rig.http.get(path).status_code for path in ("/health", "/ready", "/v1/models")]
    assert statuses == [200, 503, 503]
    with pytest.raises(openai.InternalServerError, match="no decode worker is ready") as caught:
        rig.create()
    assert caught.value.status_code == 503

    rig.prefill.loading = rig.decode.loading = False
    eventually(lambda: rig.http.get("/ready").status_code == 200)
    assert [model.id for model in rig.client.models.list()] == [MODEL]


def test_a_hung_worker_delays_no_other(start):
    hung = FakeWorker("prefill")
    hung.control_hangs = True
    rig = start([hung, FakeWorker("prefill")], ready=False)
    eventually(lambda: rig.fleet("state") == ["starting", "ready", "ready"])
    assert rig.text() == TEXT
    assert (hung.calls, rig.counts("fallbacks")) == ([], {})


def test_a_restarted_worker_is_addressed_by_its_new_identity_and_its_old_calls_are_broken(rig):
    rig.prefill.script = [fake.wait]
    waiting = rig.begin()
    eventually(lambda: rig.prefill.calls and rig.decode.calls)
    rig.prefill.descriptor = fake.descriptor("prefill", boot_id="new", endpoints=("tcp://[::1]:2",))
    assert waiting.getresponse().status == 200
    assert rig.decode.calls[1].params.items() >= {"boot_id": "new", "endpoint": "tcp://[::1]:2"}.items()
    assert (rig.counts("failures"), rig.counts("fallbacks")) == ({"prefill": 1}, {})
    waiting.close()


def test_a_worker_leaves_rotation_while_its_engine_is_down(rig):
    rig.prefill.loading = True
    eventually(lambda: rig.fleet("state") == ["down", "ready"])
    assert rig.text() == TEXT
    assert rig.counts("fallbacks") == {"no_pair": 1}
    assert rig.counts("ready_workers") == {"decode": 1}
    rig.prefill.loading = False
    eventually(lambda: rig.fleet("state") == ["ready", "ready"])


def test_a_wrong_role_and_a_wrong_secret_are_each_logged_once(start, caplog):
    rig = start([FakeWorker("decode")], [FakeWorker("decode", secret=b"another")], ready=False)
    eventually(lambda: all(worker.polls > 3 for worker in rig.workers))
    assert rig.fleet("state") == ["misconfigured"] * 2
    secret, role = sorted(errors(caplog))
    assert "set the same KVBATON_SECRET" in secret
    assert "is a decode worker" in role


def test_incompatible_workers_never_pair_and_the_field_is_named(start, caplog):
    rig = start([FakeWorker("prefill", compatibility=replace(COMPATIBILITY, weights="other"))])
    assert rig.text() == TEXT
    assert rig.prefill.calls == []
    assert rig.counts("fallbacks") == {"no_pair": 1}
    [logged] = errors(caplog)
    assert "weights differs: prefill has 'other'" in logged


def test_metrics_carry_the_workers_model_name_and_never_the_clients(rig):
    rig.post(b'{"prompt": "Hello", "model": "forged"}')
    series = [line for line in rig.http.get("/metrics").text.splitlines() if not line.startswith("#")]
    assert f'kvbaton_router_requests_total{{model_name="{MODEL}",outcome="served"}} 1.0' in series
    assert all(line.startswith("kvbaton_router_") and f'model_name="{MODEL}"' in line for line in series)


def test_nothing_else_of_vllm_is_reachable(rig):
    for path in ("/kvbaton/descriptor", "/reset_prefix_cache", "/docs", "/openapi.json", "/v1/models/"):
        for response in (rig.http.get(path), rig.http.post(path)):
            assert (response.status_code, response.json()["error"]["code"]) == (404, 404)
    assert rig.http.get("/v1/completions").status_code == rig.http.get("/probe").status_code == 405


def test_the_key_guards_all_but_health_readiness_and_metrics(start):
    rig = start(api_key="sesame")
    guarded = ["/v1/completions", "/v1/chat/completions", "/v1/models", "/fleet", "/probe", "/health/x"]
    with httpx.Client(base_url=rig.url, verify=False) as stranger:
        for wrong in (b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
            headers = {"authorization": wrong} if wrong else {}
            assert {stranger.post(path, headers=headers).status_code for path in guarded} == {401}
        assert {stranger.get(path).status_code for path in ("/health", "/ready", "/metrics")} == {200}
    assert rig.text() == TEXT


def test_serving_leaves_signals_to_its_caller():
    async def handler_while_serving():
        before = signal.getsignal(signal.SIGTERM)
        async with serving(RouterConfig((), ()), socket.create_server(("127.0.0.1", 0))):
            return before, signal.getsignal(signal.SIGTERM)

    before, during = uvloop.run(handler_while_serving())
    assert during == before


def test_the_router_loads_neither_the_data_plane_nor_kubernetes():
    heavy = {"torch", "vllm", "zmq", "kubernetes"}
    code = f"import sys, kvbaton.router.server; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_a_worker_that_says_it_is_draining_is_sent_no_more(start):
    rig = start(1, 2)
    rig.decodes[0].descriptor = replace(rig.decodes[0].descriptor, draining=True)
    eventually(lambda: rig.fleet("state") == ["ready", "draining", "ready"])
    for _ in range(3):
        rig.create()
    assert [len(worker.calls) for worker in rig.decodes] == [0, 3]
