"""The fleet's manifest turns tracing on, and the router and both engines send to one OTLP receiver."""

import json

import pytest

from tests.cli.commands import eventually
from tests.otlp import tree

pytestmark = pytest.mark.engine

WORDS = "Say something confidential. " * 7  # fewer than 16 tokens would cross unquantized
CHAT = {"messages": [{"role": "user", "content": WORDS}], "max_tokens": 4}
BODIES = {
    "completions": {"prompt": WORDS, "max_tokens": 4},
    "chat/completions": CHAT,
    "responses": {"input": WORDS, "max_output_tokens": 4},
    "messages": CHAT,
}
PARTS = {
    "kvbaton-router queue": {},
    "kvbaton-router placement": {},
    "kvbaton-router attempt 1": {
        "kvbaton-router prefill": {"kvbaton-prefill llm_request": {}},
        "kvbaton-router decode": {"kvbaton-decode handover": {}, "kvbaton-decode llm_request": {}},
    },
}


def whole_trace(receiver, request_id):
    eventually(lambda: len(receiver.of_request(request_id)) >= 9, seconds=60)
    return receiver.of_request(request_id)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", BODIES)
def test_one_request_is_one_trace_of_router_prefill_hand_over_and_decode(fleet, receiver, path, stream):
    request_id = fleet.post(path, BODIES[path] | {"stream": stream}, {}).headers["x-request-id"]
    spans = whole_trace(receiver, request_id)
    assert len({span.trace for span in spans}) == 1
    assert tree(spans) == {f"kvbaton-router POST /v1/{path}": PARTS}
    assert not any(span.failed for span in spans)
    assert fleet.private not in str(spans)

    named = {(span.service.removeprefix("kvbaton-"), span.name): span for span in spans}
    leg, handover, decode = (
        named["router", "decode"],
        named["decode", "handover"],
        named["decode", "llm_request"],
    )
    assert leg.began < handover.began < handover.ended < leg.ended
    said = {name.removeprefix("kvbaton.handover."): value for name, value in handover.attributes.items()}
    assert (said["outcome"], said["codec"]) == ("done", "c8")
    assert 0 < said["tokens"] < decode.attributes["gen_ai.usage.prompt_tokens"]
    assert 0 < said["wire_bytes"] < said["raw_bytes"]
    assert all(said[f"{phase}_seconds"] > 0 for phase in ("prefill_wait", "frames", "pack", "wire", "unpack"))


@pytest.mark.parametrize("path", BODIES)
def test_the_routers_id_leads_to_all_three_logs_and_from_there_to_the_trace(fleet, receiver, path):
    request_id = fleet.post(path, BODIES[path], {}).headers["x-request-id"]

    def lines(name):
        (log,) = fleet.folder.glob(f"kvbaton-*/{name}.log")
        whole = map(json.loads, log.read_text().split("\n")[:-1])
        return [line for line in whole if line.get("request_id") == request_id]

    eventually(lambda: all(map(lines, ("router", "prefill-0", "decode-0"))), seconds=30)
    assert lines("router")[-1]["trace_id"] == whole_trace(receiver, request_id)[0].trace


def test_a_clients_trace_goes_on_unless_it_is_not_sampled_and_nothing_else_makes_spans(fleet, receiver):
    parent = "cd" * 8
    for request_id, trace, flags in (("unsampled", "01" * 16, "00"), ("sampled", "02" * 16, "01")):
        headers = {"x-request-id": request_id, "traceparent": f"00-{trace}-{parent}-{flags}"}
        fleet.post("completions", BODIES["completions"], headers)
    spans = whole_trace(receiver, "sampled")
    assert (spans[0].trace, tree(spans, parent)) == (trace, {"kvbaton-router POST /v1/completions": PARTS})
    # Each process sends in order, so any span of a start-up, a probe or the first request would be here.
    roots = {span.trace for span in receiver.spans if "kvbaton.request_id" in span.attributes}
    assert {span.trace for span in receiver.spans} == roots - {"01" * 16}


def test_requests_are_served_while_the_receiver_hangs(fleet, receiver):
    calls = receiver.calls
    receiver.answering.clear()
    try:
        fleet.post("completions", BODIES["completions"], {})
        # The router, prefill's server, and decode's server and scheduler.
        eventually(lambda: receiver.calls >= calls + 4)
        answers = [fleet.post("completions", BODIES["completions"], {}) for _ in range(5)]
    finally:
        receiver.answering.set()
    assert {answer.headers["x-kvbaton-route"] for answer in answers} == {"split"}
    whole_trace(receiver, answers[-1].headers["x-request-id"])
