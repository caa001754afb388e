"""How commands call a URL, and print what they found."""

import asyncio
import json
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from rich.text import Text

from kvbaton.cli import report
from kvbaton.cli.client import Client, server_url
from kvbaton.errors import KvbatonError


@pytest.mark.parametrize(
    ("typed", "root"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://Localhost:8000/ ", "http://localhost:8000"),
        ("127.0.0.1:8000/v1", "http://127.0.0.1:8000"),
        ("[::1]:8000/v1/", "http://[::1]:8000"),
        ("https://chat.test/v1/chat/completions", "https://chat.test"),
        ("https://gateway.test/team/chat/v1", "https://gateway.test/team/chat"),
        ("http://v1", "http://v1"),
    ],
)
def test_a_url_is_taken_as_people_type_it(typed, root):
    assert server_url(typed) == root


@pytest.mark.parametrize(
    "typed",
    ["", "8000", ":8000", "ftp://a", "a:b", "a:99999", "a:0", "a b", "[::1", "a..b", "a/?k=1", "a\x1bb"],
)
def test_what_is_no_url_is_named(typed):
    with pytest.raises(KvbatonError, match="is not a server's URL"):
        server_url(typed)


def test_a_password_in_a_url_is_not_repeated():
    with pytest.raises(KvbatonError, match="give --api-key") as caught:
        server_url("http://me:hunter2@localhost")
    assert "hunter2" not in str(caught.value)


def ask(handler, key=None, url="{host}", seconds=60):
    async def run():
        async with (
            RawTestServer(handler) as server,
            Client(url.format(host=f"127.0.0.1:{server.port}"), key) as client,
        ):
            return await client.get("/fleet", dict[str, str], seconds)

    return asyncio.run(run())


def answering(status=200, **options):
    async def handler(_):
        return web.Response(status=status, **options)

    return handler


async def echo(request):
    return web.json_response({"key": request.headers.get("Authorization", ""), "host": request.host})


def test_the_key_is_sent_and_no_proxy_is_used_for_this_machine(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert ask(echo, "sesame\n")["key"] == "Bearer sesame"


def test_another_machine_is_reached_through_the_proxy(monkeypatch):
    async def run():
        async with RawTestServer(echo) as proxy:
            monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.port}")
            monkeypatch.setenv("no_proxy", "")
            async with Client("router.invalid") as client:
                return await client.get("/fleet", dict[str, str])

    assert asyncio.run(run())["host"] == "router.invalid"


@pytest.mark.parametrize(
    ("handler", "options", "cause"),
    [
        (answering(401), {}, "needs an API key"),
        (answering(401), {"key": "wrong"}, "refuses the API key"),
        (answering(), {"key": "cl\xe9"}, "cannot go in a header"),
        (answering(307, headers={"Location": "/fleet"}), {}, "redirects elsewhere"),
        (answering(503, text='{"error": {"message": "Draining."}}'), {}, "answers 503: Draining.$"),
        (answering(502, text="<html>"), {}, "answers 502$"),
        (answering(text="<html>"), {}, "does not answer as expected"),
        (answering(body=b'{"a": "\xff"}'), {}, "does not answer as expected"),
        (answering(), {"url": "https://{host}"}, "try http://"),
        (lambda _: asyncio.Event().wait(), {"seconds": 0.05}, "no answer in time"),
    ],
)
def test_each_fault_names_its_cause(handler, options, cause):
    with pytest.raises(KvbatonError, match=cause):
        ask(handler, **options)


def test_a_closed_port_is_one_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(KvbatonError, match=r"^cannot reach http://127.0.0.1:\d+ \(connection refused\)"):
            ask(echo, url=f"127.0.0.1:{closed.getsockname()[1]}")


ROWS = [["[red]a\x1b[2J\nb", Text("1", "green")], ["w" * 200, "1,000"]]


def test_a_piped_table_is_plain_and_never_cut(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    report.say_table(["NAME", ">COUNT"], ROWS)
    header, first, second = capsys.readouterr().out.splitlines()
    assert header.split() == ["NAME", "COUNT"]
    assert first == "[red]a [2J b".ljust(206) + "1"
    assert second == "w" * 200 + "  1,000"


def test_text_stays_text_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    report.say_table(["NAME", ">COUNT"], ROWS)
    assert "[red]a [2J b" in capsys.readouterr().out


def test_json_is_strict_and_has_no_control_characters(capsys):
    report.say_json({"a": float("nan"), "b": "\x9b2J"})
    out = capsys.readouterr().out
    assert out.isascii()
    assert json.loads(out) == {"a": None, "b": "\x9b2J"}
