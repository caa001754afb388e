"""One id for a request, in its answer and at both engines. `tests/monitoring` has real logs."""

import json
import re
import socket

import pytest

from tests.router import fake_worker as fake
from tests.router.rig import eventually

BODY = b'{"prompt": "Hello"}'
OURS = re.compile("[0-9a-f]{32}")


def seen(rig):
    return [call.request.headers.get("x-request-id") for worker in rig.workers for call in worker.calls]


def exchange(rig, head):
    """The ids of the answer to a request with these raw lines among its headers."""
    start = b"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n" % len(BODY)
    with socket.create_connection(("127.0.0.1", rig.port), timeout=10) as sock, sock.makefile("rb") as file:
        sock.sendall(start + head + b"\r\n\r\n" + BODY)
        return re.findall(r"\r\nx-request-id: ([^\r]*)", file.read().decode("latin-1"))


def test_each_request_gets_its_own_and_every_attempt_carries_it(rig):
    rig.decode.script = [fake.fail_transfer("no route")]
    first, second = (
        rig.post(json.dumps({"prompt": "Hello", "stream": stream})).headers["x-request-id"]
        for stream in (True, False)
    )
    assert OURS.fullmatch(first)
    assert first != second
    assert seen(rig) == [first, first, second] * 2


def test_a_clients_own_is_kept_only_if_it_is_safe_in_a_header_and_a_log(rig):
    for sent in (b"order-17", b"Root=1-6789:a/b+c@d_e.f", b"a" * 128):
        assert exchange(rig, b"X-Request-ID: \t%s " % sent) == [sent.decode()]
    odd = (b"", b"a" * 129, b"a b", b'a","level":"ERROR', b"%s%0A", b"<b>", b"\xff", "a\u2028b".encode())
    for sent in odd:
        (given,) = exchange(rig, b"x-request-id: " + sent)
        assert OURS.fullmatch(given)
        assert [worker.calls[-1].request.headers["x-request-id"] for worker in rig.workers] == [given] * 2
    assert exchange(rig, b"x-request-id: first\r\nx-request-id: second") == ["first"]


@pytest.mark.parametrize(
    ("header", "field", "answered", "forwarded"),
    [("mine", "body", "mine", "mine"), (None, "body", "body", "body"), (None, "two words", OURS, None)],
)
def test_a_bodys_request_id_names_the_answer_as_it_would_in_vllm(rig, header, field, answered, forwarded):
    headers = {"x-request-id": header} if header else {}
    response = rig.post(json.dumps({"prompt": "Hello", "request_id": field}), **headers)
    assert re.fullmatch(answered, response.headers["x-request-id"])
    assert seen(rig) == [forwarded] * 2


def test_every_kind_of_refusal_has_one(start):
    rig, mine = start(api_key="key"), {"x-request-id": "mine"}
    rig.decode.habit = fake.reply(400, "no", **{"x-request-id": "the engine's"})
    responses = [
        rig.post(BODY, **mine),
        rig.post(b"{", **mine),
        rig.post(BODY, authorization="wrong", **mine),
        rig.http.get("/nowhere", headers=mine),
        rig.http.get("/v1/completions", headers=mine),
    ]
    assert [each.status_code for each in responses] == [400, 400, 401, 404, 405]
    assert all(each.headers.get_list("x-request-id") == ["mine"] for each in responses)
    (given,) = exchange(rig, b"x-request-id: a\x1b[2J")  # which is not HTTP
    assert OURS.fullmatch(given)
    eventually(lambda: rig.counts("rejections") == {"unauthorized": 1, "malformed": 1})
