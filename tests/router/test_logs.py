"""Keys and prompts stay out of logs, and a client's text forges no log line, header or label."""

import asyncio
import gc
import io
import json
import logging
import re
import socket
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.cli import logs as cli_logs
from kvbaton.router.answering import faults
from kvbaton.router.door import logs
from kvbaton.router.formats import legs
from kvbaton.router.workers.upstream import Answer
from tests.router import fake_worker as fake

PRIVATE = "confidential"
FORGED = f"{PRIVATE}'\"\\\nERROR {PRIVATE}\r\u2028\x1b[2J"
REQUEST = {"prompt": FORGED, "model": FORGED, "user": FORGED}


@pytest.fixture
def log(monkeypatch):
    """What the commands would write."""
    text, root, ours = io.StringIO(), logging.getLogger(), logging.getLogger("kvbaton")
    level, handler = ours.level, logging.StreamHandler(text)
    monkeypatch.setattr(logging, "basicConfig", lambda handlers: root.addHandler(*handlers))
    cli_logs.send_log_to(handler)
    yield text.getvalue
    root.removeHandler(handler)
    ours.setLevel(level)


def formatted(name, message):
    return logs.Formatter().format(logging.makeLogRecord({"name": name, "msg": "%s", "args": (message,)}))


@given(st.text("'\"\\\n a:\u2028", max_size=8), st.sampled_from([1, 301]))
def test_whatever_an_engine_says_is_left_out(words, times):
    words *= times
    answer = Answer(500, [], json.dumps(fake.error(500, words)).encode(), 500)
    cause = faults.described(SimpleNamespace(id="decode-0"), answer)
    line = formatted("kvbaton.router.answering.dispatch", f"{cause}, and then {cause}.")
    assert line == "decode-0 answered 500, and then decode-0 answered 500."


def test_a_message_is_one_line():
    assert formatted("kvbaton.router.workers.fleet", "a\nb\r\x1b\u2028ü") == r"a\nb\r\x1b\u2028ü"


def test_what_kubernetes_says_is_kept():
    said = "the API server answered 403: 'pods is forbidden'"
    assert formatted("kvbaton.router.workers.mirror", said) == said


def test_errors_that_quote_the_prompt_reach_the_client_and_not_the_log(start, log):
    async def fail(call, response, rest):
        await response.write(fake.event(fake.error(500, call.body["prompt"])) + fake.DONE)

    rig = start(api_key=f"{PRIVATE}-key")
    rig.decode.script = [fake.pause_stream(fail)]
    with rig.http.stream("POST", "/v1/completions", json=REQUEST | {"stream": True}) as response:
        rig.decode.proceed.set()
        assert PRIVATE.encode() in response.read()
    for worker in rig.workers:
        worker.habit = fake.reply(500, lambda call: call.body["prompt"])
    assert PRIVATE in rig.post(json.dumps(REQUEST)).text
    assert rig.http.get(f"/{PRIVATE}?key={PRIVATE}", headers={"authorization": PRIVATE}).status_code == 401
    assert "A stream failed" in log()
    assert "answered 500" in log()
    assert PRIVATE not in log()
    assert all(re.match(r"\d{4}-\d\d-\d\d ", line) for line in log().splitlines())


def test_a_traceback_has_its_frames_and_types_and_no_message(rig, log, monkeypatch):
    def stumble(*_):
        try:
            raise KeyError(FORGED)
        except KeyError as error:
            raise ExceptionGroup(FORGED, [ValueError(FORGED)]) from error

    async def leave_to_the_loop():
        asyncio.get_running_loop().call_soon(stumble, PRIVATE)
        task = asyncio.ensure_future(asyncio.to_thread(int, PRIVATE))
        await asyncio.wait([task])

    monkeypatch.setattr(legs, "prefill_leg", stumble)
    monkeypatch.setattr("kvbaton.router.door.routes.generate_latest", stumble)
    assert rig.post(json.dumps(REQUEST)).status_code == rig.http.get("/metrics").status_code == 500
    rig.run(leave_to_the_loop())
    gc.collect()
    for said in ("inside the router", "in ASGI application", "in callback", "never retrieved"):
        assert said in log()
    assert re.search(r"in stumble\n.*\nKeyError\n", log())
    assert PRIVATE not in log()


def test_odd_bytes_in_a_header_stay_text(rig):
    body = json.dumps(REQUEST).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n" % len(body)
    odd = "a\u2028b\x85set-cookie:\tc".encode() + b"\xff%0A"
    with socket.create_connection(("127.0.0.1", rig.port), timeout=10) as sock, sock.makefile("rb") as file:
        sock.sendall(head + b"x-session-id: %s\r\n\r\n" % odd + body)
        file.read()
    text = "a%E2%80%A8b%C2%85set-cookie:%09c%FF%0A"
    assert [worker.calls[0].request.headers["x-session-id"] for worker in rig.workers] == [text] * 2


def test_no_request_adds_a_series_or_a_header(rig):
    def series():
        return {line.rpartition(" ")[0] for line in rig.http.get("/metrics").text.splitlines()}

    rig.text()
    before = series()
    for habit in (fake.answer, fake.check_model):
        rig.decode.habit = habit
        response = rig.post(json.dumps(REQUEST), **{"x-session-id": PRIVATE})
        assert PRIVATE not in str(response.headers.raw)
    rig.http.get(f"/{PRIVATE}")
    assert series() == before
