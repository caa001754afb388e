"""A router that is told to stop while it has clients."""

import asyncio
import json
import signal
import socket
import time

import httpx
import openai
import pytest

from kvbaton.protocol.cluster import SETTLE_SECONDS
from kvbaton.router import server
from tests.router import fake_worker as fake
from tests.router.fake_worker import DONE, TEXT, FakeWorker
from tests.router.process import RouterProcess
from tests.router.rig import eventually

BODY, HEADERS = b'{"prompt": "Hello"}', {"content-type": "application/json"}


@pytest.fixture
def drain(monkeypatch):
    monkeypatch.setattr(server, "SETTLE_SECONDS", 1)

    def drain(rig, seconds):
        done = asyncio.run_coroutine_threadsafe(rig.router.drain(seconds), rig.loop)
        eventually(lambda: rig.http.get("/health").headers.get("connection") == "close")
        return done

    return drain


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def test_a_draining_router_is_unready_serves_a_while_and_finishes_its_streams(rig, drain):
    rig.decode.script = [fake.pause_stream(fake.finish)]
    chunks = rig.create(stream=True)
    first = next(chunks)
    kept = rig.begin()
    with kept.getresponse() as response:
        assert (json.load(response)["choices"][0]["text"], response.will_close) == (TEXT, False)

    done = drain(rig, 30)
    assert rig.http.get("/ready").status_code == rig.control.get("/ready").status_code == 503
    kept.request("POST", "/v1/completions", BODY, HEADERS)
    for connection in (kept, rig.begin()):
        with connection.getresponse() as response:
            assert (json.load(response)["choices"][0]["text"], response.will_close) == (TEXT, True)

    eventually(lambda: not listens(rig.port))
    assert rig.control.get("/health").status_code == 200
    assert not done.done()
    rig.decode.proceed.set()
    assert "".join(chunk.choices[0].text for chunk in (first, *chunks)) == TEXT
    done.result(10)


def test_a_connection_that_was_promised_keep_alive_is_answered_once_more(rig, drain):
    rig.decode.script = [fake.pause_stream(fake.finish)]
    connection = rig.begin(stream=True)
    stream = connection.getresponse()
    done = drain(rig, 30)
    eventually(lambda: not listens(rig.port))
    rig.decode.proceed.set()
    assert stream.read().endswith(DONE)
    connection.request("POST", "/v1/completions", BODY, HEADERS)
    with connection.getresponse() as response:
        assert (json.load(response)["choices"][0]["text"], response.will_close) == (TEXT, True)
    done.result(10)


def test_a_request_whose_body_is_still_arriving_is_served_and_not_kept_alive(rig, drain):
    connection = rig.connect()
    connection.request("POST", "/v1/completions", BODY[:5], HEADERS | {"content-length": str(len(BODY))})
    done = drain(rig, 30)
    connection.send(BODY[5:])
    with connection.getresponse() as response:
        assert (json.load(response)["choices"][0]["text"], response.will_close) == (TEXT, True)
    done.result(10)


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(rig, drain):
    rig.decode.script = [fake.pause_stream(fake.finish)]
    chunks = rig.create(stream=True)
    next(chunks)
    drain(rig, 1).result(10)
    with pytest.raises(openai.APIError, match="shutting down"):
        next(chunks)


@pytest.mark.parametrize("second", [None, signal.SIGTERM])
def test_sigterm_drains_the_command_and_a_second_cuts_that_short(start, second):
    decode = start(0, 0, ready=False).add(FakeWorker("decode"))
    decode.script = [fake.pause_stream(fake.finish)]
    with RouterProcess("--split", "never", "--decode", decode.url, "--drain-seconds", "60") as router:
        eventually(lambda: router.ready())
        body = {"prompt": "Hello", "stream": True}
        with httpx.stream("POST", f"{router.url}/v1/completions", json=body, timeout=20) as response:
            began = time.monotonic()
            router.process.terminate()
            eventually(lambda: not router.ready())
            if second:
                router.process.send_signal(second)
            else:
                decode.proceed.set()
            assert (b"shutting down" if second else DONE) in response.read()
        assert router.process.wait(30) == 0
        assert second or time.monotonic() - began >= SETTLE_SECONDS
