"""The router's spans, as an OTLP receiver gets them. `tests/monitoring` has the engines' too."""

import json
import socket
import subprocess
import sys

import pytest

from kvbaton.protocol.tracing import GRPC, HTTP, export_of
from tests import otlp
from tests.otlp import tree
from tests.router import fake_worker as fake
from tests.router.rig import eventually
from tests.router.test_resume import dying, generating

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

PRIVATE = "confidential"
TRACE, PARENT = "ab" * 16, "cd" * 8
ROOT = "kvbaton-router POST /v1/completions"
BEFORE = {"kvbaton-router queue": {}, "kvbaton-router placement": {}}
LEGS = {"kvbaton-router prefill": {}, "kvbaton-router decode": {}}


@pytest.fixture
def receiver():
    with otlp.Receiver() as receiver:
        yield receiver


@pytest.fixture
def traced(receiver, start, monkeypatch):
    def traced(protocol=HTTP, url=None, **variables):
        for name, value in (otlp.PROMPTLY | variables).items():
            monkeypatch.setenv(name, value)
        told = {"ENDPOINT": url or receiver.urls[protocol], "PROTOCOL": protocol}
        return start(tracing=export_of({f"OTEL_EXPORTER_OTLP_{name}": told[name] for name in told}))

    return traced


def ask(rig, receiver, headers=(), **fields):
    """The spans of one request. Its root ends last."""
    response = rig.post(json.dumps({"prompt": PRIVATE} | fields), **dict(headers))
    eventually(lambda: receiver.of_request(response.headers["x-request-id"]))
    return receiver.of_request(response.headers["x-request-id"])


def failures(spans):
    return {(span.name, span.attributes["error.type"]) for span in spans if span.failed}


@pytest.mark.parametrize("protocol", [GRPC, HTTP])
def test_each_engine_is_sent_its_own_leg_as_its_parent(traced, receiver, protocol):
    rig = traced(protocol)
    spans = ask(rig, receiver, stream=True)
    assert tree(spans) == {ROOT: BEFORE | {"kvbaton-router attempt 1": LEGS}}
    named, root = {span.name: span for span in spans}, spans[-1]
    for role in ("prefill", "decode"):
        (call,) = getattr(rig, role).calls
        assert call.request.headers["traceparent"].startswith(f"00-{root.trace}-{named[role].id}-")
        assert named[role].attributes == {"kvbaton.worker": f"{role}-0"}
    assert all(root.began <= span.began <= span.ended <= root.ended for span in spans)
    assert (root.attributes["kvbaton.outcome"], root.attributes["http.response.status_code"]) == (
        "served",
        200,
    )
    assert root.attributes["gen_ai.latency.time_to_first_token"] > 0


def test_a_retry_is_a_second_attempt_and_the_first_says_what_failed(traced, receiver):
    rig = traced()
    rig.decode.script = [fake.fail_transfer(PRIVATE)]
    spans = ask(rig, receiver)
    assert tree(spans) == {ROOT: BEFORE | {f"kvbaton-router attempt {number}": LEGS for number in (1, 2)}}
    assert failures(spans) == {("attempt", "transfer"), ("decode", "transfer")}
    assert PRIVATE not in str(spans)


def test_a_resumed_answer_stays_in_its_trace(traced, receiver):
    rig = traced()
    rig.decode.script = [dying(2), generating()]
    rig.decode.proceed.set()
    spans = ask(rig, receiver, stream=True)
    assert (spans[-1].attributes["kvbaton.outcome"], spans[-1].attributes["kvbaton.attempts"]) == (
        "served",
        2,
    )
    assert failures(spans) == {("attempt", "interruption"), ("decode", "interruption")}


def test_only_the_fleets_own_fault_fails_the_root(traced, receiver):
    rig = traced()
    assert tree(refused := ask(rig, receiver, request_id="\n")) == {ROOT: {}}
    assert not failures(refused)
    rig.prefill.habit = rig.decode.habit = fake.reply(500, PRIVATE)
    spans = ask(rig, receiver, n=2)
    assert tree(spans)[ROOT]["kvbaton-router attempt 1"] == {"kvbaton-router whole": {}}
    assert failures(spans) == {("POST /v1/completions", "500"), ("attempt", "whole"), ("whole", "whole")}
    assert PRIVATE not in str(spans)


def test_a_clients_trace_goes_on_whatever_the_share_and_engines_hear_of_no_other(traced, receiver):
    rig = traced(OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0")
    rig.text()
    rig.text(extra_headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    spans = ask(rig, receiver, {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"})
    assert (receiver.spans, spans[-1].trace, spans[-1].parent) == (spans, TRACE, PARENT)
    sent = [call.request.headers for call in rig.decode.calls]
    assert ["traceparent" in headers for headers in sent] == [False, False, True]
    assert sent[-1]["tracestate"] == "vendor=1"


def test_a_malformed_trace_header_reaches_no_span_engine_or_log(traced, receiver, caplog):
    rig = traced()
    for headers in (
        {"traceparent": PRIVATE},
        {"traceparent": f"00-{'0' * 32}-{PARENT}-01"},
        {"traceparent": f"00-{TRACE}-{PARENT}-01-{PRIVATE}"},
    ):
        assert ROOT in tree(ask(rig, receiver, headers))
    ask(rig, receiver, {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": f"{PRIVATE} %s"})
    sent = [dict(call.request.headers) for worker in rig.workers for call in worker.calls]
    assert PRIVATE not in f"{receiver.spans} {sent} {caplog.text}"


@pytest.mark.parametrize("protocol", [GRPC, HTTP])
def test_a_receiver_that_hangs_costs_spans_and_no_request(traced, receiver, protocol):
    small = {"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8"}
    rig = traced(protocol, OTEL_EXPORTER_OTLP_TIMEOUT="600", **small)
    receiver.answering.clear()
    rig.text()
    eventually(lambda: receiver.calls)
    assert [rig.text() for _ in range(10)] == [fake.TEXT] * 10
    assert (receiver.calls, receiver.spans) == (1, [])
    receiver.answering.set()
    ask(rig, receiver)
    assert len(receiver.spans) < 11 * 6


def test_the_router_serves_and_stops_with_no_receiver_there(traced):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rig = traced(url=f"http://127.0.0.1:{closed.getsockname()[1]}", OTEL_EXPORTER_OTLP_TIMEOUT="2")
        assert [rig.text() for _ in range(3)] == [fake.TEXT] * 3
        rig.close().result(20)


def test_with_tracing_off_the_sdk_is_not_even_imported():
    check = "import sys, kvbaton.router.server; sys.exit('opentelemetry.sdk' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
