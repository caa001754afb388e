import asyncio
import itertools
import time

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.bench.dialect import Dialect
from kvbaton.bench.generator import Generator, Request
from kvbaton.bench.outcome import Outcome, Reader
from kvbaton.cli.client import Client
from tests.bench.server import DONE, event, events, hang, reset, token

BODY = Dialect("tiny").body(" one two", 3)


def generate(server, requests, **options):
    async def run():
        async with Client(server.url) as client:
            return await Generator(client.session, f"{server.url}/v1/completions", **options).run(requests)

    return asyncio.run(run())


def test_every_request_leaves_though_none_has_been_answered(serve):
    count, all_here = 150, asyncio.Event()  # more than a client's usual pool

    def answer(body):
        if len(server.bodies) == count:
            all_here.set()
        return [lambda _: all_here.wait(), *events(body)]

    server = serve(answer)
    outcomes = generate(server, [Request(n / 2000, BODY) for n in range(count)], timeout=60)
    assert {one.state for one in outcomes} == {"completed"}
    assert [one.due - outcomes[0].due for one in outcomes] == pytest.approx(
        [n / 2000 for n in range(count)], abs=1e-6
    )
    assert all(one.sent >= one.due for one in outcomes)


def test_latency_counts_from_when_a_request_was_due_however_late_it_left(serve):
    def requests():
        time.sleep(0.1)
        yield Request(0, BODY)

    (one,) = generate(serve(), requests())
    assert one.whole >= one.first > one.sent - one.due >= 0.1


@pytest.mark.parametrize(
    ("answer", "state", "cause"),
    [
        (web.json_response({"error": {"message": "full"}}, status=429), "refused", "HTTP 429: full"),
        (web.json_response({"message": "a\x1b[2J\nb"}, status=500), "failed", "HTTP 500: a [2J b"),
        (web.Response(status=307, headers={"Location": "/v1/completions"}), "failed", "HTTP 307"),
        (web.json_response({"choices": [{"text": "whole"}]}), "failed", "the answer is no stream of tokens"),
        ([DONE], "failed", "the answer is no stream of tokens"),
        ([token()], "failed", "the stream ended before the answer did"),
        ([token(), reset], "failed", "the connection broke"),
        ([token(), event(error={"message": "died"}), DONE], "failed", "the stream broke off: died"),
        ([token(), token("", "abort"), DONE], "failed", "the stream broke off: its finish_reason is abort"),
        ([token(), b"data: {\n\n", DONE], "failed", "the stream has an event that is not OpenAI's"),
        ([b"data: " + b"x" * 2**23], "failed", "the answer has a line of over 4 MiB"),
    ],
)
def test_only_a_whole_answer_completes(serve, answer, state, cause):
    (one,) = generate(serve(lambda _: answer), [Request(0, BODY)])
    assert (one.state, one.error) == (state, cause)


def test_a_stream_that_stalls_fails_at_its_time(serve):
    (one,) = generate(serve(lambda _: [token(), hang]), [Request(0, BODY)], timeout=0.05)
    assert (one.state, one.error) == ("failed", "not done within 0.05 s")


def read(parts):
    """Each part comes a second after the one before, and the first at 1."""
    reader = Reader(outcome := Outcome(0, 0))
    for now, part in enumerate(parts, 1):
        reader.feed(part, now)
    reader.close(len(parts) + 1)
    return outcome


def test_events_that_only_open_or_end_an_answer_are_no_tokens():
    opening = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
    thought, special = event(choices=[{"delta": {"reasoning": "hm"}}]), token("", chat=True)
    ending = event(choices=[{"delta": {}, "finish_reason": "stop"}])
    one = read([opening, b": ping\n\n", thought, special, token(chat=True), ending, DONE])
    assert (list(one.tokens), one.first, one.whole) == ([3, 4, 5], 3, 6)


@pytest.mark.parametrize(
    ("texts", "count", "times"),
    [
        pytest.param("_aa", None, [2, 3], id="a keep-alive, and no count"),
        pytest.param("_a_a", 2, [2, 4], id="keep-alives hide no gap"),
        pytest.param("_aa", 8, [2, 3], id="a keep-alive, and several tokens an event"),
        pytest.param("_a_a", 4, [1, 2, 3, 4], id="special tokens"),
        pytest.param("___", 1, [3], id="keep-alives, and then only the end"),
    ],
)
@pytest.mark.parametrize("chat", [False, True])
def test_an_empty_event_is_a_token_only_as_the_count_allows(texts, count, times, chat):
    parts = [
        token(text.strip("_"), "stop" if n == len(texts) else None, chat) for n, text in enumerate(texts, 1)
    ]
    assert list(read([*parts, event(usage={"completion_tokens": count}), DONE]).tokens) == times


def test_time_per_token_goes_by_the_servers_count_where_an_event_holds_several():
    one = read(
        [token(), token(" a b c d", "length"), event(choices=[], usage={"completion_tokens": 5}), DONE]
    )
    assert (one.gaps, one.per_token, one.whole) == ([1], 0.25, 2)


@given(
    st.lists(st.integers(0, 400)), st.sampled_from([b"\n", b"\r\n"]), st.sampled_from([b"data: ", b"data:"])
)
def test_a_stream_reads_the_same_however_it_is_cut(cuts, newline, field):
    whole = b"".join(events({"prompt": "a b", "max_tokens": 4, "stream_options": {}}))
    whole = whole.replace(b"\n", newline).replace(b"data: ", field).replace(b" a", "é".encode())
    edges = [0, *sorted(cuts), len(whole)]
    one = read([whole[start:end] for start, end in itertools.pairwise(edges)])
    assert (len(one.tokens), one.prompt_tokens, one.finish_reason) == (4, 2, "length")
