"""Plain events reach the client without waking the request's task. Nobody must be able to tell."""

import asyncio
import json
import random
import socket
from itertools import accumulate, pairwise

import pytest

from kvbaton.router.door import relay
from kvbaton.router.formats import events
from tests.router import fake_worker as fake
from tests.router.fake_worker import DONE, marked
from tests.router.rig import eventually

TOKENS = 12
DETAILS = {"prompt_tokens_details": {"cached_tokens": 299}}


def chunk(text, name="cmpl-1", finish=None, **more):
    return fake.event({"id": name, "choices": [{"text": text, "finish_reason": finish}], **more})


def said(first, name):
    """An engine's events from a token on, each of a kind that the router treats in its own way."""
    tokens = [marked(chunk(f"w{token} 東", name), f"[{token}],") for token in range(first, TOKENS)]
    tokens.insert(2, b": keep-alive\n\n")
    tokens.insert(5, chunk("", name, usage=DETAILS))
    return [*tokens, chunk("", name, "length"), chunk("", name), chunk("", name, usage=DETAILS), DONE]


def dribbling(seed, dies_after):
    """Reads end between events or inside one. The first engine dies, and the second goes on."""

    async def behaviour(call):
        chance, first = random.Random(seed), len(call.body["kvbaton_resume"]["steps"])
        pieces = said(first, f"cmpl-{first}")[: None if first else dies_after]
        sent = b"".join(pieces)
        cuts = {end for end in accumulate(map(len, pieces)) if chance.random() < 0.8}
        response = await call.open_stream()
        for begin, end in pairwise(sorted({0, *cuts, *chance.sample(range(len(sent)), 2), len(sent)})):
            await response.write(sent[begin:end])
            await asyncio.sleep(0.001)
        return response

    return behaviour


@pytest.fixture
def written(monkeypatch):
    """For each use of the outlet, the bytes that the client had then yet to take."""
    backlog, write = [], relay._write

    def noted(connection, chunk):
        backlog.append(connection.transport.get_write_buffer_size())
        return write(connection, chunk)

    monkeypatch.setattr(relay, "_write", noted)
    return backlog


def test_a_stream_is_the_same_with_the_outlet_as_without(rig, monkeypatch, written):
    def streams():
        for seed, dies_after in enumerate([None, None, None, 7, 9, 11]):
            rig.decode.habit = dribbling(seed, dies_after)
            yield rig.post(b'{"prompt": "Hello", "stream": true}').content

    quick, used = list(streams()), len(written)
    monkeypatch.setattr(events, "are_plain", lambda _: False)
    assert quick == list(streams())
    assert len(written) == used > 0
    for stream in quick:
        texts = [
            json.loads(event[6:])["choices"][0]["text"] for event in stream.split(b"\n\n") if b"{" in event
        ]
        assert "".join(texts) == "".join(f"w{token} 東" for token in range(TOKENS))
    assert rig.counts("requests") == {"served": 12}


@pytest.mark.parametrize(
    "event",
    [
        chunk("", finish="stop"),
        chunk("", usage=DETAILS),
        fake.event(fake.error(500, "Oops")),
        DONE,
        b"data: ",
    ],
    ids=["finish", "cache hits", "error", "done", "unfinished"],
)
def test_a_read_with_anything_to_act_on_is_not_plain(event):
    assert events.are_plain(chunk(event.decode()) * 2), "text is never taken for protocol"
    assert not events.are_plain(event)
    assert not events.are_plain(chunk("a") + event)


def test_the_outlet_closes_while_the_client_does_not_read(rig, written):
    event, rounds = chunk("a" * 2**14), []

    async def steady(call):
        call.request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        response = await call.open_stream()
        for _ in range(2**11):
            await response.write(event)
            rounds.append(None)
            for _ in range(3):  # so that each event is a read of its own
                await asyncio.sleep(0)
        return response

    def stalled():
        before = len(rounds)
        for _ in range(5):
            rig.http.get("/health")
        return len(rounds) == before > 0

    rig.decode.script = [steady]
    connection = rig.begin(stream=True)
    eventually(stalled)
    connection.close()
    assert len(rounds) < 2**11
    assert max(written) < 2**20
