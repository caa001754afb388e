"""Responses, Messages, tokenizing and divided requests on real engines, against one plain vLLM server."""

import anthropic
import pytest

from kvbaton.router.answering.dispatch import Dispatcher
from tests import engines
from tests.engines import MAX_MODEL_LEN, MODEL
from tests.router import clients, fake_named
from tests.router import test_fidelity as completions
from tests.router.clients import comparable, fresh
from tests.router.test_fidelity import CHAT, SCHEMA, STORY, TEXT, USAGE, router_counts, servers

__all__ = ["servers"]

pytestmark = [pytest.mark.engine(turn=1), pytest.mark.filterwarnings("ignore:deprecated")]

RESPONSE = {"input": STORY, "max_output_tokens": 4}
MESSAGE = CHAT | {"max_tokens": 4}
FUNCTION = {"type": "function", "name": "pick", "parameters": SCHEMA}
TOOL = {"name": "pick", "input_schema": SCHEMA, "strict": True}
FORMAT = {"type": "json_schema", "name": "s", "schema": SCHEMA}
# The end token as soon as the grammar allows it, and no white space before.
TERSE = {"logit_bias": {"2": 100}, "max_output_tokens": 60}
APIS = pytest.mark.parametrize("asked", [RESPONSE, MESSAGE], ids=["responses", "messages"])
STREAMS = pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])


@pytest.fixture(autouse=True)
def ends_idle(servers):
    yield
    engines.wait_idle(servers.prefill, servers.decode)
    engines.until(lambda: not router_counts(servers, "inflight"), "the router to be idle")


def assert_same(ours, plain):
    assert comparable(ours) == comparable(plain, lambda number: pytest.approx(number, abs=2e-3))


def prompt_tokens(answer):
    usage = answer["usage"]
    return sum(count or 0 for name, count in usage.items() if name.endswith("input_tokens"))


def hits(answer):
    usage = answer["usage"]
    return usage.get("input_tokens_details", {}).get("cached_tokens", usage.get("cache_read_input_tokens"))


def handed_over(servers, body):
    before, failures = servers.decode.received_tokens(), router_counts(servers, "failures")
    ours = clients.ask(servers.url, body)
    assert_same(ours, clients.ask(servers.plain.url, body))
    assert servers.decode.received_tokens() - before == prompt_tokens(ours) - 1
    assert router_counts(servers, "failures") == failures
    return ours


def slow(cases, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in cases]


SPLIT = {
    "a response with turns": RESPONSE
    | {"instructions": "Be brief.", "input": [{"role": "user", "content": STORY}], "store": False},
    "a response that ends at once": {"input": STORY, "logit_bias": {"2": 100}},
    "a response with logprobs": RESPONSE | {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
    "a response with a schema": RESPONSE | TERSE | {"text": {"format": FORMAT}},
    "a response with a named tool": RESPONSE
    | TERSE
    | {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "pick"}},
    "a response with a required tool": RESPONSE | TERSE | {"tools": [FUNCTION], "tool_choice": "required"},
    "a response that repeats our words": RESPONSE
    | {
        "metadata": {"finish_reason": "abort", "stop_reason": "recomputed"},
        "tools": [FUNCTION | {"parameters": SCHEMA | {"default": {"finish_reason": "abort"}}}],
    },
    "a message with a system prompt": MESSAGE | {"system": "Be brief."},
    "a message of one token": MESSAGE | {"max_tokens": 1},
    "a message with stop sequences": MESSAGE | {"max_tokens": 30, "stop_sequences": ["e", "a"]},
    "a message with a schema": MESSAGE | {"max_tokens": 60, "output_config": {"format": FORMAT}},
    "a message with a named tool": MESSAGE
    | {"max_tokens": 6, "tools": [TOOL], "tool_choice": {"type": "tool", "name": "pick"}},
    "a message with an optional tool": MESSAGE | {"tools": [TOOL]},
}


@STREAMS
@pytest.mark.parametrize(
    "name", slow(SPLIT, "a response that repeats our words", "a message with a named tool")
)
def test_a_handed_over_request_gets_one_engines_answer(servers, name, stream):
    """A random model fills a tool's arguments with white space. `test_named_resume.py` has whole calls."""
    handed_over(servers, fresh(SPLIT[name] | {"stream": stream}))


@APIS
@STREAMS
def test_cached_tokens_are_real_prefix_hits(servers, asked, stream):
    body = fresh(asked | {"stream": stream})
    assert hits(handed_over(servers, body)) == 0
    repeat = clients.ask(servers.url, body)
    assert_same(repeat, clients.ask(servers.plain.url, body))
    assert 256 <= hits(repeat) < prompt_tokens(repeat)


@APIS
def test_a_failed_hand_over_is_retried_unseen_and_a_clients_parameters_change_nothing(servers, asked):
    body, before = fresh(asked), router_counts(servers, "failures").get("transfer", 0)
    theirs = {"kv_transfer_params": {"do_remote_decode": True}, "kvbaton_resume": {"steps": [[5]]}}
    received = servers.decode.received_tokens()
    servers.decode.ranks("fail_reads", 0, 1)
    try:
        ours = clients.events(servers.url, body | theirs)
    finally:
        servers.decode.ranks("mend")
    clients.ask(servers.plain.url, body)  # the retry hits what prefill computed for the first attempt
    assert_same(clients.joined(ours), clients.joined(clients.events(servers.plain.url, body)))
    assert router_counts(servers, "failures")["transfer"] == before + 1
    assert servers.decode.received_tokens() - received > 256


INVALID = {
    "a response for an unknown model": RESPONSE | {"model": "another"},
    "a response with bad input": {"input": 5},
    "a response with too long a limit": RESPONSE | {"max_output_tokens": MAX_MODEL_LEN + 1},
    "a message for an unknown model": MESSAGE | {"model": "another"},
    "a message with a bad limit": CHAT | {"max_tokens": "many"},
    "a message with too long a limit": MESSAGE | {"max_tokens": MAX_MODEL_LEN + 1},
}


@pytest.mark.parametrize("name", slow(INVALID, "a message with a bad limit"))
def test_an_invalid_request_gets_one_engines_error(servers, name):
    body = fresh(INVALID[name] | {"stream": True})
    path = clients.path_of(body)
    (status, ours), (expected, plain) = (
        engines.call(url + path, body) for url in (servers.url, servers.plain.url)
    )
    assert (status, ours["error"]["message"]) == (expected, plain["error"]["message"])
    assert ours.get("type") == ("error" if path == clients.MESSAGES else None)


def test_prefill_compiles_no_grammar_and_decode_still_refuses_a_bad_one(servers):
    body = fresh(RESPONSE | {"structured_outputs": {"regex": "("}})
    leg = body | {"kv_transfer_params": {"transfer_id": "bad", "collector": "d", "do_remote_decode": True}}
    assert engines.call(servers.prefill.url + clients.RESPONSES, leg)[0] == 200
    servers.prefill.private("/kvbaton/transfers/bad", "DELETE")
    plain = engines.call(servers.plain.url + clients.RESPONSES, body)
    assert plain[0] == 400
    assert engines.call(servers.url + clients.RESPONSES, body | {"stream": True}) == plain


def test_tokenizing_is_vllms(servers):
    def both(path, body):
        ours, plain = (engines.call(url + path, body) for url in (servers.url, servers.plain.url))
        assert ours == plain
        return ours[1]

    assert both("/detokenize", {"tokens": both("/tokenize", TEXT)["tokens"]})["prompt"] == STORY
    assert "error" in both("/tokenize", TEXT | {"model": "another"})
    with anthropic.Anthropic(base_url=servers.url, api_key="unused") as client:
        assert (
            client.messages.count_tokens(model=MODEL, **CHAT).input_tokens == both("/tokenize", CHAT)["count"]
        )


SAMPLED = {"max_tokens": 5, "temperature": 1, "seed": 3}
DIVIDED = {
    "choices in a chat": (CHAT | SAMPLED | {"n": 3, "logprobs": True, "return_token_ids": True}, 3),
    "choices of each prompt": ({"prompt": [STORY, "Another one"], "n": 2, "logprobs": 1} | SAMPLED, 4),
    "lists of tokens": ({"prompt": [[5, 6, 7], [8, 9]], "max_tokens": 3, "echo": True}, 2),
}


@pytest.mark.parametrize("delivery", [{}, USAGE], ids=["unstreamed", "streamed"])
@pytest.mark.parametrize("name", slow(DIVIDED, "choices in a chat", "choices of each prompt"))
def test_a_divided_request_gets_one_engines_answer(servers, name, delivery, monkeypatch):
    def transfers():
        return engines.metrics(servers.decode.url)("vllm:request_success_total")

    monkeypatch.setattr(Dispatcher, "runs_whole", lambda *_: False)
    (fields, parts), before = DIVIDED[name], transfers()
    body, fallbacks = fresh(fields | delivery), router_counts(servers, "fallbacks")
    received = servers.decode.received_tokens()
    ours, plain = (completions.ask(url, body) for url in (servers.url, servers.plain.url))
    # vLLM reports the hits of whichever choice it heard from, and one choice hits what another computed.
    assert ours["usage"].pop("prompt_tokens_details")["cached_tokens"] == 0
    del plain["usage"]["prompt_tokens_details"]
    close = lambda number: pytest.approx(number, abs=2e-3)  # noqa: E731
    assert completions.comparable(ours) == completions.comparable(plain, close)
    assert len({str(choice | {"index": 0}) for choice in ours["choices"]}) == parts
    assert servers.decode.received_tokens() - received >= ours["usage"]["prompt_tokens"] - parts
    assert (transfers() - before, router_counts(servers, "fallbacks")) == (parts, fallbacks)


@APIS
def test_the_fake_workers_named_events_are_a_real_ones(servers, asked):
    def outline(text):
        """Each event's first line or its keys, and whether it has a mark. Deltas may come joined."""
        heads = [event.partition("\n")[0] for event in text.split("\n\n")[:-1]]
        return [head for head, before in zip(heads, [None, *heads], strict=False) if head != before]

    path = clients.path_of(asked)
    body = fresh(asked | {"stream": True, "kvbaton_resume": {"steps": [[5]]}, "ignore_eos": True})
    real = engines.call(servers.prefill.url + path, body)[1]
    faked = b"".join(fake_named.framed(path, 1, 0)).decode()
    assert set(outline(faked)) <= set(outline(real)) | {"event: response.completed"}
    assert (outline(faked)[0], outline(faked)[-1]) == (outline(real)[0], outline(real)[-1])
    assert "\n:kvbaton " in real.partition("\n\n")[0]
