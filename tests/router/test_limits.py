"""Clients that send too much, send too slowly, or do not read. The listener's seconds are the test's."""

import http.client
import json
import resource
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from kvbaton.router.door import connection as limits
from kvbaton.router.door import listener, room
from tests.router import fake_worker as fake
from tests.router.fake_worker import TEXT
from tests.router.rig import eventually

BODY = b'{"prompt": "Hello"}'
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
MIB = 2**20


@pytest.fixture(autouse=True)
def no_seconds_pass_and_nothing_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(listener, "TICK_SECONDS", 3600)
    yield
    assert not [record for record in caplog.get_records("call") if record.name.startswith(("uvi", "asy"))]


@pytest.fixture
def dial():
    socks = []

    def dial(rig, data=b""):
        """Returns once the router has the connection."""
        socks.append(sock := socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        sock.settimeout(10)
        sock.connect(("127.0.0.1", rig.port))
        eventually(lambda: far_end(rig, sock))
        sock.sendall(data)
        return sock

    yield dial
    for sock in socks:
        sock.close()


def on_loop(rig, function):
    async def call():
        return function()

    return rig.run(call())


def far_end(rig, sock):
    connections = on_loop(rig, lambda: rig.router.public.connections)
    return next((each for each in connections if each.client == sock.getsockname()), None)


def wait(rig, seconds):
    rig.http.get("/health")  # by its answer, the router has read what was sent before
    on_loop(rig, lambda: [rig.router.public.tick() for _ in range(seconds)])
    rig.http.close()
    rig.http = type(rig.http)(base_url=rig.url, headers=rig.http.headers, verify=False)


def post(size, *headers, path=b"/v1/completions"):
    length = b"transfer-encoding: chunked" if size is None else b"content-length: %d" % size
    return b"\r\n".join([b"POST %s HTTP/1.1" % path, length, *headers, b"", b""])


def padded(size):
    return BODY[:-1].ljust(size - 1) + b"}"


def answer(sock):
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        response.content = response.read()
    return response


def refusal(sock):
    """The status of an error that ends the connection."""
    response = answer(sock)
    assert json.loads(response.content)["error"]["message"]
    assert response.will_close
    assert sock.recv(1) == b""
    return response.status


def test_a_head_that_is_too_large_or_malformed_is_refused(rig, dial):
    get, large = b"GET /health HTTP/1.1\r\n", b"a" * limits.MAX_HEAD_BYTES
    for status, data in [
        (414, b"GET /%s HTTP/1.1\r\n\r\n" % large[: limits.MAX_URL_BYTES]),
        (414, b"GET /" + large),
        (431, get + b"a: %s\r\n\r\n" % large),
        (431, get + b"a: " + large * 100),  # it has no end, and the client is still sending
        (431, get + b"a: b\r\n" * (limits.MAX_HEADERS + 1) + b"\r\n"),
        (431, get + b"a: b\r\n" * (limits.MAX_HEADERS + 2)),
        (431, post(None) + b"1\r\n{\r\n0\r\ntrailer: " + large * 100),
        (400, post(None) + b"no chunk\r\n"),
        (400, post(None, b"content-length: 5")),
        (400, get + b"x-request-id: a\rset-cookie: b\r\n\r\n"),
        (400, get + b"x-request-id: a\x1b[2J\r\n\r\n"),
        (400, b"GET /\xff HTTP/1.1\r\n\r\n"),
        (400, b"\x16\x03\x01\x02\x00\x01"),  # TLS
        (400, b"CONNECT /health HTTP/1.1\r\n\r\n"),
    ]:
        assert refusal(dial(rig, data)) == status, data[:60]
    assert rig.prefill.calls == rig.decode.calls == []

    for data in [
        get + b"a: %s\r\n\r\n" % large[:-100],
        get + b"a: b\r\n" * limits.MAX_HEADERS + b"\r\n",
        post(MIB) + padded(MIB),
        post(len(BODY)).replace(b"length: ", b"length: " + b"0" * 5000) + BODY,
    ]:
        assert answer(dial(rig, data)).status == 200, data[:60]


def test_an_offer_of_http2_is_declined_and_the_request_served(rig, dial):
    request = post(len(BODY), b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c") + BODY
    sock = dial(rig, request)
    assert json.loads(answer(sock).content)["choices"][0]["text"] == TEXT
    sock.sendall(request)
    assert answer(sock).status == 200


def test_a_head_has_a_deadline_that_no_trickle_extends(rig, dial):
    silent, trickling, kept = dial(rig), dial(rig, b"GET /hea"), dial(rig, HEALTH)
    late = dial(rig, HEALTH[:-2])
    answer(kept)
    kept.sendall(b"G")
    wait(rig, limits.HEAD_SECONDS)
    trickling.sendall(b"lth")
    late.sendall(HEALTH[-2:])
    assert answer(late).status == 200
    wait(rig, 1)
    assert [refusal(sock) for sock in (silent, trickling, kept)] == [408] * 3


def test_an_idle_connection_is_closed_and_one_that_awaits_its_answer_is_not(rig, dial):
    rig.decode.script = [fake.wait]
    idle, patient = dial(rig, HEALTH), dial(rig, post(len(BODY)) + BODY)
    answer(idle)
    wait(rig, limits.IDLE_SECONDS)
    assert far_end(rig, idle)
    wait(rig, 1000)
    assert idle.recv(1) == b""
    rig.decode.proceed.set()
    assert answer(patient).status == 200


def test_a_body_may_be_slow_but_not_stall(rig, dial):
    step = limits.BODY_STEP_BYTES
    slow, body = dial(rig, post(3 * step)), padded(3 * step)
    stalled = [dial(rig, post(100, path=path)) for path in (b"/v1/completions", b"/probe")]
    for start in range(0, len(body), step):
        wait(rig, limits.BODY_SECONDS)
        slow.sendall(body[start : start + step])
        for sock in stalled:
            sock.sendall(b" ")
    response = answer(slow)
    assert (response.status, response.will_close) == (200, False)
    assert [refusal(sock) for sock in stalled] == [408, 408]
    assert rig.counts("requests") == {"served": 1, "refused": 1}


def test_a_client_that_leaves_in_mid_body_leaves_nothing(rig, dial):
    for path in (b"/v1/completions", b"/probe"):
        sock = dial(rig, post(MIB, path=path) + b" " * (MIB // 2))
        shared = far_end(rig, sock).server_state
        eventually(lambda shared=shared: shared.room.body_bytes == room.MAX_BODIES_BYTES - MIB // 2)
        sock.close()
        eventually(lambda shared=shared: shared.room.body_bytes == room.MAX_BODIES_BYTES and not shared.tasks)


def test_a_refused_body_is_neither_awaited_nor_kept_and_its_sender_sees_why(start, dial):
    rig = start(api_key="sesame")
    sock = dial(rig, post(30 * MIB, b"expect: 100-continue"))
    assert sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 401"
    assert refusal(sock) == 401
    sock.sendall(b" " * 8 * MIB)
    held = far_end(rig, sock)
    assert (held.cycle.body, held.server_state.room.body_bytes) == (b"", room.MAX_BODIES_BYTES)
    wait(rig, limits.CLOSING_SECONDS + 1)
    eventually(lambda: not far_end(rig, sock))

    # urllib asks for the connection to be closed, and sends everything before it reads anything.
    for status, key in ((401, "wrong"), (413, "sesame")):
        request = urllib.request.Request(f"{rig.url}/v1/completions", b" " * 40 * MIB, {"x-api-key": key})
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(request, timeout=10)
        with caught.value as response:
            assert json.load(response)["error"]["code"] == status

    sock = dial(rig, post(len(BODY)) + BODY)
    assert not answer(sock).will_close
    assert far_end(rig, sock).cycle.body == b""


def test_a_full_queue_refuses_before_the_body(start, dial):
    rig = start(decode=[fake.FakeWorker("decode", seats=1)], max_queue=0)
    rig.decode.script = [fake.wait]
    seated = dial(rig, post(len(BODY)) + BODY)
    eventually(lambda: rig.decode.calls)
    response = answer(dial(rig, post(MIB)))
    assert (response.status, response.getheader("retry-after")) == (429, "1")
    assert rig.counts("requests") == {"shed": 1}
    rig.decode.proceed.set()
    assert answer(seated).status == 200


def test_large_bodies_share_a_budget_until_they_are_answered(start, dial, monkeypatch):
    monkeypatch.setattr(room, "MAX_BODIES_BYTES", MIB)
    rig = start()
    rig.decode.script = [fake.wait]
    holder = dial(rig, post(MIB) + padded(MIB))
    eventually(lambda: rig.decode.calls and not rig.decode.script)
    large = padded(room.SMALL_BODY_BYTES + 1)
    for body in (large, iter([large])):
        response = rig.post(body)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert rig.post(padded(room.SMALL_BODY_BYTES)).status_code == 200
    rig.decode.proceed.set()
    assert answer(holder).status == 200
    assert rig.post(padded(MIB)).status_code == 200


def test_idle_connections_make_way_and_requests_beyond_the_limit_are_refused(start, dial, monkeypatch):
    monkeypatch.setattr(room, "MAX_CONNECTIONS", 5)
    rig = start()
    rig.decode.habit = fake.wait
    silent, busy = [dial(rig) for _ in range(5)], []
    for count in range(1, 5):
        busy.append(dial(rig, post(len(BODY)) + BODY))
        eventually(lambda count=count: len(rig.decode.calls) == count)
    assert [sock.recv(1) for sock in silent[:4]] == [b""] * 4
    for _ in range(3):
        assert refusal(dial(rig, post(len(BODY)) + BODY)) == 429
        assert len(rig.router.public.connections) == 5
    rig.decode.proceed.set()
    assert [answer(sock).status for sock in busy] == [200] * 4
    assert rig.text() == TEXT


def test_the_file_limit_is_raised_and_what_it_allows_is_said():
    hard = min(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    script = f"""
import resource
from kvbaton.router.door.room import Room
resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard}))
print(Room().requests, *resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    requests, *files = map(int, done.stdout.split())
    assert files == [hard, hard]
    assert hard / 2 < 3 * requests < hard
    assert f"only {requests} requests at once" in done.stderr


def test_pipelined_requests_are_not_queued(rig, dial):
    sock = dial(rig, (post(len(BODY)) + BODY) * 5000)
    response = answer(sock)
    assert (response.status, response.will_close, sock.recv(1)) == (200, True, b"")
    assert len(rig.decode.calls) == 1


def test_answers_that_are_not_read_do_not_pile_up_or_hold_a_place(rig, dial):
    sock = dial(rig)
    held, get = far_end(rig, sock), b"GET /metrics HTTP/1.1\r\n\r\n"
    while not on_loop(rig, held.transport.get_write_buffer_size):
        last = held.cycle
        sock.sendall(get)
        eventually(lambda last=last: held.cycle is not last and held.cycle.response_complete)
    last = held.cycle
    sock.sendall(get)
    wait(rig, 0)
    assert held.cycle is last
    assert held in held.server_state.waiting
    while sock.recv(MIB):
        pass


class Flood:
    """A stream of 64 MiB, as fast as it is taken."""

    EVENT = fake.event({"choices": [{"index": 0, "text": "a" * 2**14}]})
    written = 0

    async def __call__(self, call):
        call.request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        response = await call.open_stream()
        while self.written < 64 * MIB:
            await response.write(self.EVENT)
            self.written += len(self.EVENT)
        await response.write(fake.DONE)
        return response

    def stalled(self, rig):
        before = self.written
        for _ in range(5):
            rig.http.get("/health")
        return self.written == before > 0


@pytest.fixture
def flooded(rig, dial):
    rig.decode.script = [flood := Flood()]
    body = b'{"prompt": "Hello", "stream": true}'
    sock = dial(rig, post(len(body)) + body)
    eventually(lambda: far_end(rig, sock).flow.write_paused and flood.stalled(rig))
    return sock, flood


def test_a_slow_reader_slows_its_engine_and_grows_no_buffer(rig, flooded):
    (sock, flood), read = flooded, 0
    held = far_end(rig, sock)
    for _ in range(3):
        # All that the worker has written and the client has not read, the kernel's buffers included.
        assert flood.written - read < 40 * MIB
        assert on_loop(rig, held.transport.get_write_buffer_size) < MIB
        wait(rig, limits.UNREAD_SECONDS - 1)
        for _ in range(32):
            read += len(sock.recv(2**15, socket.MSG_WAITALL))
        eventually(lambda: flood.stalled(rig))
    assert far_end(rig, sock)
    sock.close()


def test_a_reader_that_has_stopped_is_dropped_and_frees_its_engine(rig, flooded):
    sock, _ = flooded
    wait(rig, limits.UNREAD_SECONDS - 1)
    assert far_end(rig, sock)

    def dropped():
        wait(rig, limits.UNREAD_SECONDS + 1)
        return not far_end(rig, sock)

    eventually(dropped)
    eventually(lambda: rig.decode.calls[0].cancelled and rig.idle())
    assert rig.counts("requests") == {"cancelled": 1}


def test_the_listener_keeps_time_by_itself(start, monkeypatch):
    monkeypatch.setattr(listener, "TICK_SECONDS", 0.01)
    rig = start(0, 0, ready=False)
    with socket.create_connection(("127.0.0.1", rig.port), timeout=10) as sock:
        assert refusal(sock) == 408
    monkeypatch.setattr(listener, "TICK_SECONDS", 3600)
