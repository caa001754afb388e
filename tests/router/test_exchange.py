"""The router's HTTP client, against a server that sends exactly the bytes that a test names."""

import asyncio
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.router.errors import LateError, NotListeningError, WorkerError
from kvbaton.router.workers import pool
from kvbaton.router.workers.exchange import Connection, Exchange
from kvbaton.router.workers.upstream import Upstream

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = None


class Server(asyncio.Protocol):
    """Answers each request with the next of `replies`: bytes to write, and perhaps `CLOSE`."""

    def __init__(self, replies, seen):
        self.replies, self.seen = replies, seen

    def connection_made(self, transport):
        self.transport, self.heads, self.closed = transport, [], asyncio.Event()
        self.seen.append(self)

    def data_received(self, data):
        if b"\r\n\r\n" in data:
            self.heads.append(data.partition(b"\r\n\r\n")[0].decode().split("\r\n"))
            for piece in self.replies.pop(0):
                self.transport.close() if piece is CLOSE else self.transport.write(piece)

    def connection_lost(self, _):
        self.closed.set()


@asynccontextmanager
async def serving(*replies, host="127.0.0.1", tls=None):
    """Gives a client, the server's port, and the connections that the server has had."""
    replies, seen, upstream = list(replies), [], Upstream(b"")
    server = await asyncio.get_running_loop().create_server(lambda: Server(replies, seen), host, 0, ssl=tls)
    try:
        async with asyncio.timeout(10), upstream:
            yield upstream, server.sockets[0].getsockname()[1], seen
    finally:
        server.close()
        for connection in seen:
            connection.transport.abort()


def ask(*replies, times=1):
    """The bodies of so many calls, and how many requests each connection carried."""

    async def main():
        async with serving(*replies) as (upstream, port, seen):
            bodies = [(await upstream.call("GET", f"http://127.0.0.1:{port}/")).body for _ in range(times)]
            return bodies, [len(connection.heads) for connection in seen]

    return uvloop.run(main())


@pytest.mark.parametrize(
    ("reply", "carried"),
    [
        ([HELLO], [2]),
        ([CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"], [2]),
        ([b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n", HELLO], [2]),
        ([OK + b"\r\nhello", CLOSE], [1, 1]),
        ([HELLO.replace(OK, OK + b"Connection: close\r\n")], [1, 1]),
        ([HELLO + HELLO.replace(b"hello", b"other")], [1, 1]),
    ],
    ids=["length", "chunks", "interim", "until closed", "will close", "one answer too many"],
)
def test_a_connection_is_used_again_only_after_a_clean_answer(reply, carried):
    assert ask(reply, reply, times=2) == ([b"hello"] * 2, carried)


@pytest.mark.parametrize(
    "reply",
    [
        [CLOSE],
        [OK, CLOSE],
        [HELLO[:-1], CLOSE],
        [CHUNKED + b"5\r\nhello\r\n", CLOSE],
        [CHUNKED + b"5\r\nhello\r\nnonsense"],
        [b"SSH-2.0-OpenSSH_9.2\r\n"],
        [OK + b"x: " + b"y" * 2**17],
        [b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n"],
    ],
    ids=["nothing", "half a head", "short", "no last chunk", "bad chunk", "not HTTP", "long head", "upgrade"],
)
def test_a_broken_answer_is_an_error_at_once(reply):
    with pytest.raises(WorkerError, match=r"did not answer \((ConnectionReset|NotHttp)Error\)"):
        ask(reply)


def test_a_short_call_outlives_a_connection_that_the_worker_closes_as_it_is_used():
    assert ask([HELLO], [CLOSE], [HELLO], times=2) == ([b"hello"] * 2, [2, 1])


def test_an_idle_connection_is_closed_before_the_worker_would_close_it(monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.01)

    async def main():
        async with serving([HELLO]) as (upstream, port, seen):
            await upstream.call("GET", f"http://127.0.0.1:{port}/")
            await seen[0].closed.wait()

    uvloop.run(main())


def test_a_late_call_drops_its_connection_and_a_closed_port_is_told_apart():
    async def main():
        async with serving([HELLO], []) as (upstream, port, seen):
            await upstream.call("GET", f"http://127.0.0.1:{port}/")
            with pytest.raises(LateError):
                await upstream.call("GET", f"http://127.0.0.1:{port}/", seconds=0.01)
            await seen[0].closed.wait()
            with socket.socket() as unheard:
                unheard.bind(("127.0.0.1", 0))
                with pytest.raises(NotListeningError):
                    await upstream.call("GET", f"http://127.0.0.1:{unheard.getsockname()[1]}/")

    uvloop.run(main())


def test_a_url_may_have_a_name_and_a_login():
    async def main():
        async with serving([HELLO]) as (upstream, port, seen):
            await upstream.call("POST", f"http://me:p%40ss@localhost:{port}/path?a=1", b"{}")
            return port, seen[0].heads[0]

    port, lines = uvloop.run(main())
    assert lines[:2] == ["POST /path?a=1 HTTP/1.1", f"host: localhost:{port}"]
    assert {"authorization: Basic bWU6cEBzcw==", "content-length: 2", "content-type: application/json"} < {
        *lines
    }


def test_https_needs_a_trusted_certificate_for_the_workers_name(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=worker -addext"
    subprocess.run(
        [*make.split(), "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    async def main(host):
        pool._trust.cache_clear()
        async with serving([HELLO], [HELLO], tls=tls) as (upstream, port, seen):
            bodies = [(await upstream.call("GET", f"https://{host}:{port}/")).body for _ in range(2)]
            return bodies, len(seen)

    with pytest.raises(WorkerError, match="SSLCertVerificationError"):
        uvloop.run(main("localhost"))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert uvloop.run(main("localhost")) == ([b"hello"] * 2, 1)
    with pytest.raises(WorkerError, match="SSLCertVerificationError"):
        uvloop.run(main("127.0.0.1"))
    pool._trust.cache_clear()


@pytest.mark.parametrize(
    ("path", "value"), [("/", "a\r\nb: c"), ("/", "a\nb"), ("/", "a\rb"), ("/\r\n", "a")]
)
def test_no_value_can_add_a_line_to_a_request(path, value):
    with pytest.raises(ValueError, match="line break"):
        pool.head("GET", "http://worker", path, {"name": value}, b"")


class Wire:
    """A transport that only notes whether it may be read."""

    reading = True

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def writelines(self, _):
        pass

    def is_closing(self):
        return False

    def get_write_buffer_size(self):
        return 0


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(st.sampled_from([1, 300, 50_000]), max_size=8), st.data())
def test_a_body_comes_whole_and_is_held_back_however_it_is_cut_and_read(sizes, data):
    chunks = [bytes([index]) * size for index, size in enumerate(sizes)]
    sent = CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    cuts = sorted(data.draw(st.sets(st.integers(1, len(sent) - 1), max_size=12)))

    async def main():
        idle, wire, exchange, got = [], Wire(), Exchange(), b""
        connection = Connection(idle.append)
        connection.connection_made(wire)
        connection.send(exchange, b"", b"")
        for begin, end in pairwise([0, *cuts, len(sent)]):
            connection.data_received(sent[begin:end])
            unread = len(exchange._unread)
            assert wire.reading == (unread <= 2**16 or exchange.complete)
            if unread and (not wire.reading or data.draw(st.booleans())):
                got += await exchange.read()
                assert wire.reading
        assert idle == [connection]
        return got + await exchange.read_all()

    assert uvloop.run(main()) == b"".join(chunks)
