"""The router over real engines, against one plain vLLM server that gets the same requests."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import openai
import pytest

from kvbaton.protocol.routes import TRANSFERS_PATH
from kvbaton.router.answering.probe import PASS_MARK
from tests import engines
from tests.engine.handover import Attempt
from tests.engines import MAX_MODEL_LEN, MODEL
from tests.router import fake_worker as fake
from tests.router.rig import counts

pytestmark = [pytest.mark.engine(turn=1), pytest.mark.filterwarnings("ignore:deprecated")]

STORY = "The baton passes from hand to hand, über 東京 🙂. " * 16
TEXT = {"prompt": STORY}
CHAT = {"messages": [{"role": "user", "content": STORY}]}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
# Not in alphabetical order: a grammar generates the keys in the order that it was given.
SCHEMA = {
    "type": "object",
    "properties": {"zebra": {"enum": ["a", "b"]}, "apple": {"type": "boolean"}},
    "required": ["zebra", "apple"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}]
PER_RESPONSE = {"id", "created", "system_fingerprint"}
TEXTS = ("text", "content", "reasoning", "arguments")


@pytest.fixture(scope="module")
def servers(pool):
    plain, prefill, decode = pool.get(engines.PLAIN, engines.PREFILL, engines.DECODE)
    with engines.router([prefill], [decode], codec="none") as url:
        yield SimpleNamespace(plain=plain, prefill=prefill, decode=decode, url=url)


@pytest.fixture(autouse=True)
def ends_idle_with_no_failure(servers):
    before = router_counts(servers, "failures")
    yield
    engines.wait_idle(servers.prefill, servers.decode)
    engines.until(lambda: not router_counts(servers, "inflight"), "the router to be idle")
    assert router_counts(servers, "failures") == before


def router_counts(servers, name):
    return counts(engines.call(f"{servers.url}/metrics")[1], name)


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def salted(body):
    return {"model": MODEL, "temperature": 0, "cache_salt": uuid.uuid4().hex} | body


def ask(url, body):
    """Through the official client, with the response or its chunks as plain data."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=120) as client:
        route, prompt = (
            (client.chat.completions, "messages") if "messages" in body else (client.completions, "prompt")
        )
        result = route.create(
            model=MODEL, stream=body.get("stream", False), **{prompt: body[prompt]}, extra_body=body
        )
        if body.get("stream"):
            return joined(chunk.to_dict(warnings=False) for chunk in result)
        return result.to_dict(warnings=False)


def joined(chunks):
    """A stream as one document, since vLLM puts several tokens in a chunk when its reader lags."""

    def add(total, part, key=None):
        if isinstance(total, dict) and isinstance(part, dict):
            return total | {name: add(total.get(name), value, name) for name, value in part.items()}
        if total is None or part is None:
            return part if total is None else total
        if key in ("choices", "tool_calls"):
            by_index = {item["index"]: item for item in total}
            by_index |= {item["index"]: add(by_index.get(item["index"]), item) for item in part}
            return [by_index[index] for index in sorted(by_index)]
        return total + part if isinstance(part, list) or key in TEXTS else part

    document = {}
    for chunk in chunks:
        document = add(document, chunk)
    return document


def comparable(value, number=float):
    if isinstance(value, dict):
        return {k: k in PER_RESPONSE or comparable(v, number) for k, v in value.items()}
    if isinstance(value, list):
        return [comparable(item, number) for item in value]
    return number(value) if isinstance(value, float) else value


def same_answer(servers, body):
    """Asserts it, and returns the answer with the number of tokens that decode received for it."""
    before = servers.decode.received_tokens()
    ours, plain = ask(servers.url, body), ask(servers.plain.url, body)
    assert comparable(ours) == comparable(plain, lambda number: pytest.approx(number, abs=2e-3))
    return ours, servers.decode.received_tokens() - before


SPLIT = {
    "no limit": TEXT,
    "null limit": TEXT | {"max_tokens": None},
    "chat with no limit": CHAT | {"logit_bias": {"2": 100}, "min_tokens": 3},
    "limits that disagree": CHAT | {"max_tokens": 2, "max_completion_tokens": 5},
    "min_tokens": TEXT | {"max_tokens": 8, "min_tokens": 4, "logit_bias": {"2": 100}},
    "the first token ends it": TEXT | {"logit_bias": {"2": 100}},
    "a limit past the context": TEXT | {"max_tokens": MAX_MODEL_LEN, "logit_bias": {"2": 100}},
    "token ids": {"prompt": list(range(100, 400)), "max_tokens": 4, "return_token_ids": True},
    "a list of one prompt": {"prompt": [STORY], "max_tokens": 4},
    "truncation": TEXT | {"max_tokens": 4, "truncate_prompt_tokens": 150},
    "echo": TEXT | {"max_tokens": 4, "echo": True},
    "logprobs": TEXT | {"max_tokens": 4, "logprobs": 3},
    "chat logprobs": CHAT | {"max_tokens": 4, "logprobs": True, "top_logprobs": 2},
    "seed": CHAT | {"max_tokens": 8, "temperature": 1, "seed": 7},
    "penalties": TEXT
    | {"max_tokens": 8, "repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1},
    "stop strings": TEXT | {"max_tokens": 30, "stop": ["e", "a"]},
    "JSON schema": CHAT
    | {
        "max_tokens": 24,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    },
    "named tool": CHAT
    | {"max_tokens": 24, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "pick"}}},
    "required tool": CHAT | {"max_tokens": 24, "tools": TOOLS, "tool_choice": "required"},
    "optional tool": CHAT | {"max_tokens": 4, "tools": TOOLS},
    "parts and unknown fields": {
        "messages": [{"role": "user", "content": [{"type": "text", "text": STORY}]}],
        "max_tokens": 4,
        "mine": {"b": 1, "a": [2.5]},
    },
}

WHOLE = {
    "several choices": {"prompt": "A few words", "max_tokens": 4, "n": 2, "temperature": 1, "seed": 1},
    "a list of prompts": {"prompt": [STORY, "Another"], "max_tokens": 4},
    "prompt logprobs": {"prompt": "A few words", "max_tokens": 2, "prompt_logprobs": 0},
    "echo with logprobs": {"prompt": "A few words", "max_tokens": 2, "echo": True, "logprobs": 1},
    "echo alone": TEXT | {"max_tokens": 0, "echo": True},
    "chat echo": CHAT | {"max_tokens": 2, "echo": True},
    "truncation to fit": TEXT | {"max_tokens": 2, "truncate_prompt_tokens": -1},
}

INVALID = {
    "unknown model": TEXT | {"model": "another"},
    "no prompt": {},
    "no role": {"messages": [{"content": "Hello"}]},
    "prompt too long": {"prompt": [5] * (MAX_MODEL_LEN + 1), "max_tokens": 9},
    "no room for a token": {"prompt": [5] * MAX_MODEL_LEN, "max_tokens": 9},
    "limit too large": CHAT | {"max_completion_tokens": MAX_MODEL_LEN + 1},
    "limit of zero": TEXT | {"max_tokens": 0},
    "two faults, one in the limit": TEXT | {"max_tokens": "many", "temperature": "hot"},
    "min_tokens over the limit": TEXT | {"max_tokens": 2, "min_tokens": 3},
    "stream options with no stream": CHAT | {"stream": False, "stream_options": {"include_usage": True}},
    "unknown token": {"prompt": [10**7]},
    "too many logprobs": TEXT | {"logprobs": 1000},
    "bad grammar": TEXT | {"structured_outputs": {"regex": "("}},
    "tool choice with no tools": CHAT | {"tool_choice": "required"},
}


@pytest.mark.parametrize("delivery", [{}, USAGE], ids=["unstreamed", "streamed"])
@pytest.mark.parametrize("name", SPLIT)
def test_a_split_request_gets_one_engines_answer(servers, name, delivery):
    answer, received = same_answer(servers, salted(SPLIT[name] | delivery))
    assert received == answer["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize("delivery", [{}, USAGE], ids=["unstreamed", "streamed"])
@pytest.mark.parametrize("name", WHOLE)
def test_what_cannot_be_split_gets_one_engines_answer_and_is_counted(servers, name, delivery):
    before = router_counts(servers, "fallbacks").get("unsplittable", 0)
    _, received = same_answer(servers, salted(WHOLE[name] | delivery))
    assert received == 0
    assert router_counts(servers, "fallbacks")["unsplittable"] == before + 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_request_gets_one_engines_error(servers, name, stream):
    body = salted({"stream": stream} | INVALID[name])
    ours, plain = (engines.call(url + path_of(body), body) for url in (servers.url, servers.plain.url))
    assert "error" in plain[1]
    assert ours == plain


@pytest.mark.parametrize(
    "delivery",
    [{}, USAGE, {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}],
    ids=["unstreamed", "streamed", "continuous"],
)
@pytest.mark.parametrize("prompt", [TEXT, CHAT], ids=["text", "chat"])
def test_cached_tokens_are_real_prefix_hits(servers, prompt, delivery):
    body = salted(prompt | delivery | {"max_tokens": 2})
    (new, received), (repeat, _) = same_answer(servers, body), same_answer(servers, body)
    assert received > 256
    assert new["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert 256 <= repeat["usage"]["prompt_tokens_details"]["cached_tokens"] < repeat["usage"]["prompt_tokens"]


def test_a_clients_transfer_parameters_change_nothing(servers):
    body = salted(CHAT | {"max_tokens": 4})
    theirs = {"kv_transfer_params": {"prompt_token_ids": [1, 2]}, "vllm_xargs": {"ec_transfer_params": "x"}}
    assert comparable(ask(servers.url, body | theirs)) == comparable(ask(servers.plain.url, body))


def test_ids_content_types_and_models_are_vllms(servers):
    def seen(url, body):
        response = httpx.post(f"{url}/v1/completions", json=salted(body), headers={"x-request-id": "mine"})
        return response.headers["content-type"], '"id":"cmpl-mine"' in response.text, response.text[-9:]

    def models(url):
        return [
            (model["id"], model["max_model_len"]) for model in engines.call(f"{url}/v1/models")[1]["data"]
        ]

    for body in (TEXT, TEXT | {"stream": True}):
        assert seen(servers.url, body) == seen(servers.plain.url, body)
    assert models(servers.url) == models(servers.plain.url)


def test_a_client_that_leaves_stops_the_engines(servers):
    def generated():
        return engines.metrics(servers.decode.url)("vllm:generation_tokens_total")

    before, limit = generated(), 3000
    body = salted(TEXT | {"max_tokens": limit, "ignore_eos": True, "stream": True})
    with httpx.stream("POST", f"{servers.url}/v1/completions", json=body, timeout=60) as response:
        next(response.iter_lines())
    engines.wait_idle(servers.prefill, servers.decode)
    assert generated() - before < limit


@pytest.mark.parametrize("prompt", [TEXT, CHAT], ids=["text", "chat"])
def test_the_fake_worker_says_nothing_that_vllm_does_not(servers, prompt):
    def paths(value, at=()):
        if isinstance(value, list):
            return {path for item in value for path in paths(item, at)}
        members = value.items() if isinstance(value, dict) else ()
        return {at} | {path for name, member in members for path in paths(member, (*at, name))}

    def payloads(text):
        return [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n") if line.endswith("}")]

    chat, url = prompt is CHAT, servers.plain.url + path_of(prompt)
    body = salted(prompt | {"max_tokens": 4})
    assert paths(fake.completion(chat, body, 0)) <= paths(engines.call(url, body)[1])
    assert paths(fake.error(404, "")) == paths(engines.call(url, body | {"model": "another"})[1])

    real = engines.call(url, body | USAGE)[1]
    faked = payloads(b"".join(fake.chunks(chat, body | USAGE, 0)).decode())
    assert real.endswith(fake.DONE.decode())
    for end in (0, -1):
        assert paths(faked[end]) <= paths(payloads(real)[end])


def test_the_fake_decode_leg_waits_and_fails_as_a_real_one_does(servers):
    from vllm.v1.engine.exceptions import EngineDeadError

    assert str(EngineDeadError()) == fake.ENGINE_DEAD
    invalid, orphan = (Attempt(servers.prefill, servers.decode, salted(TEXT)) for _ in range(2))
    assert invalid.collect(max_tokens=0)[0] == 400, "refused with no word from prefill"
    with ThreadPoolExecutor() as threads:
        collected = threads.submit(orphan.collect)
        engines.until(lambda: engines.metrics(servers.decode.url)("kvbaton_transfers_open"), "the claim")
        assert (collected.done(), orphan.receipt()) == (False, None)
        servers.prefill.private(TRANSFERS_PATH + orphan.id, "DELETE")
        assert collected.result() == (500, fake.error(500, "Internal server error"))
    assert orphan.receipt().failure == "the router released the transfer"


def test_the_probe_passes_c8_and_fails_two_swapped_heads_by_wide_margins(servers):
    pair = {"prefill": "prefill-0", "decode": "decode-0"}
    with engines.router([servers.prefill], [servers.decode], codec="c8") as url:
        _, right = engines.call(f"{url}/probe", pair)
        servers.prefill.ranks("swap_heads")
        try:
            _, wrong = engines.call(f"{url}/probe", pair)
        finally:
            servers.prefill.ranks("mend")
    assert (right["verdict"], wrong["verdict"]) == ("pass", "fail"), (right, wrong)
    assert right["logprob_gap"] * 2 < PASS_MARK < wrong["logprob_gap"] / 2
    assert 0 < right["codec_error"] < 0.02
    assert 0 < right["wire_bytes"] < right["raw_bytes"] / 3


def test_auto_learns_from_real_receipts_and_decode_times_its_steps_beside_a_hand_over(servers):
    def route():
        body = salted(TEXT | {"max_tokens": 1, "stream": True})
        said = httpx.post(f"{url}/v1/completions", json=body, timeout=120).raise_for_status().headers
        return said["x-kvbaton-codec"], said["x-kvbaton-reason"]

    with engines.router([servers.prefill], [servers.decode], codec="auto") as url:
        assert route() == ("c8", "always, new_link")
        learnt = engines.until(lambda: (said := route())[1] != "always, new_link" and said, "a timed link")
    assert learnt in {("none", "always, fast_link"), ("c8", "always, fewer_bytes")}

    def stall():
        attempt = Attempt(servers.prefill, servers.decode, salted(TEXT | {"max_tokens": 1}))
        attempt.offer()
        long = salted({"prompt": "Go", "max_tokens": MAX_MODEL_LEN - 8, "ignore_eos": True, "stream": True})
        with httpx.stream("POST", f"{servers.decode.url}/v1/completions", json=long, timeout=120) as answer:
            lines = answer.iter_lines()
            for _ in range(10):
                next(lines)
            attempt.collect()
        return attempt.receipt().stall_seconds

    engines.until(lambda: stall() is not None, "a hand-over beside an answer")
