"""Responses and messages that are cut short, on the real engines of `test_decode_only.py`."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kvbaton.router.answering import resume
from tests import engines
from tests.router import clients
from tests.router import test_decode_only as decode_only
from tests.router.breaking import breaking
from tests.router.clients import fresh
from tests.router.test_decode_only import CALL, WORDS, parsed, parsing, servers, with_parsers
from tests.router.test_fidelity import SCHEMA, STORY, router_counts
from tests.router.test_whole_api import STREAMS, assert_same, prompt_tokens

__all__ = ["parsed", "parsing", "servers", "with_parsers"]

pytestmark = [pytest.mark.engine(turn=2), pytest.mark.slow]

RESPONSE = {"input": STORY[:150], "max_output_tokens": 100}
MESSAGE = {"messages": [{"role": "user", "content": STORY[:150]}], "max_tokens": 100}
APIS = pytest.mark.parametrize("asked", [RESPONSE, MESSAGE], ids=["responses", "messages"])
SCRIPTED = {
    "a response with a tool call": (
        CALL,
        RESPONSE | {"tools": [{"type": "function", "name": "pick", "parameters": SCHEMA}]},
    ),
    "a message with a tool call": (CALL, MESSAGE | {"tools": [{"name": "pick", "input_schema": SCHEMA}]}),
    "a message that stops at `recomputed`": (
        "<think></think>" + WORDS,
        MESSAGE | {"stop_sequences": ["recomputed"]},
    ),
}


def limited(asked, tokens):
    return asked | {"max_output_tokens" if "input" in asked else "max_tokens": tokens}


def steered(asked, **steering):
    return fresh(asked | {"vllm_xargs": steering})


def assert_same_events(url, plain, body):
    ours, theirs = clients.events(url, body), clients.events(plain.url, body)
    for last in (ours[-1], theirs[-1]):
        if "response" in last:  # in a stream, vLLM's count depends on how its reader grouped the tokens
            assert last["response"]["usage"]["output_tokens_details"].pop("reasoning_tokens")
    assert_same(clients.joined(ours), clients.joined(theirs))
    return ours


@APIS
@STREAMS
def test_a_preempted_request_goes_on_from_its_tokens(servers, asked, stream):
    body, before = (
        steered(limited(asked, 12) | {"stream": stream}, preempt_after=3),
        servers.decode.received_tokens(),
    )
    ours = clients.ask(servers.url, body)
    assert_same(ours, clients.ask(servers.plain.url, body))
    assert servers.decode.received_tokens() - before >= prompt_tokens(ours) - 1
    assert router_counts(servers, "preemptions")["resumed"] >= 2
    assert not router_counts(servers, "failures")


@APIS
@STREAMS
def test_a_preemption_before_the_first_token_is_no_empty_answer(servers, asked, stream, monkeypatch):
    monkeypatch.setattr(resume, "PAUSE_SECONDS", (0,))
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="2 times in a row") as caught:
        clients.ask(servers.url, steered(asked | {"stream": stream}, preempt_after=0))
    assert caught.value.status_code == 503


@pytest.mark.parametrize("name", SCRIPTED)
def test_events_and_ids_are_whole_with_a_join_after_every_token(parsed, parsing, name):
    text, fields = SCRIPTED[name]
    script = parsing.encode(text).ids
    ours = assert_same_events(parsed.url, parsed.plain, steered(fields, preempt_after=1, script=script))
    assert router_counts(parsed, "preemptions")["resumed"] >= 10
    assert ("Wohin" if text is CALL else '"stop_sequence": "recomputed"') in json.dumps(clients.joined(ours))

    body = steered(fields, preempt_after=5, script=script)
    answer = clients.ask(parsed.url, body)
    assert_same(answer, clients.ask(parsed.plain.url, body))
    if text is CALL:
        call = (answer.get("output") or answer["content"])[-1]
        assert (call.get("input") or json.loads(call["arguments"])) == {"zebra": "東 a", "apple": True}
    assert not router_counts(parsed, "failures")


@pytest.mark.parametrize("name", list(SCRIPTED)[:2])
def test_a_stream_is_whole_though_its_connection_keeps_breaking(parsed, parsing, name, monkeypatch):
    """Each engine gets further, and some are cut among the events of one token or of the ending."""
    monkeypatch.setattr(resume, "MAX_INTERRUPTIONS", 100)
    (text, fields), lengths = SCRIPTED[name], iter(range(3, 1000, 2))

    def shorten(stream):
        return b"".join(event + b"\n\n" for event in stream.split(b"\n\n")[:-1][: next(lengths)])

    with (
        breaking(parsed.decode, shorten) as proxy,
        engines.router([parsed.prefill], [proxy], codec="none") as url,
    ):
        assert_same_events(url, parsed.plain, steered(fields, script=parsing.encode(text).ids))
        assert router_counts(SimpleNamespace(url=url), "interruptions")["resumed"] >= 2


@APIS
def test_an_aborted_stream_goes_on(parsed, parsing, asked):
    def abort():
        assert engines.call(f"{parsed.decode.url}/abort_requests", {})[1]["aborted"] == 1

    body = steered(limited(asked, 380), script=parsing.encode(WORDS.removesuffix("<|im_end|>")).ids)
    decode_only.struck(parsed.decode, lambda: assert_same_events(parsed.url, parsed.plain, body), abort)
    assert router_counts(parsed, "interruptions") == {"resumed": 1}


FORCED = {
    "responses": SCRIPTED["a response with a tool call"][1]
    | {"tool_choice": {"type": "function", "name": "pick"}},
    "messages": SCRIPTED["a message with a tool call"][1] | {"tool_choice": {"type": "tool", "name": "pick"}},
}


@STREAMS
@pytest.mark.parametrize("name", FORCED)
def test_a_forced_tool_call_is_handed_over(parsed, parsing, name, stream):
    text = CALL.replace("I pick.", "").replace("東 a", "a")
    body = steered(FORCED[name] | {"stream": stream}, script=parsing.encode(text).ids)
    answer = clients.ask(parsed.url, body)
    assert_same(answer, clients.ask(parsed.plain.url, body))
    call = (answer.get("output") or answer["content"])[-1]
    assert (call.get("input") or json.loads(call["arguments"])) == {"zebra": "a", "apple": True}
    assert not any(router_counts(parsed, name) for name in ("failures", "fallbacks"))
