"""A real decode worker that dies if it is made to prefill, against one plain engine."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
import tokenizers

from kvbaton.cli.activity import activity_of
from kvbaton.router import resume
from tests import engines
from tests.engines import Wanted
from tests.router import fake_worker as fake
from tests.router.test_fidelity import (
    CHAT,
    SCHEMA,
    STORY,
    TEXT,
    TOOLS,
    USAGE,
    ask,
    comparable,
    joined,
    path_of,
    router_counts,
    salted,
)

pytestmark = [pytest.mark.engine(turn=2), pytest.mark.filterwarnings("ignore:deprecated")]

# Room for one request of 512 tokens, or for two until they outgrow 256 each.
CRAMPED = ("--block-size", "32", "--num-gpu-blocks-override", "17", "--max-model-len", "512")
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who runs first?"},
    {"role": "assistant", "content": "Grüße 🙂"},
    {"role": "user", "content": STORY[:150]},
]
SHORT = {"text": {"prompt": STORY[:250]}, "chat": {"messages": TURNS}}
DELIVERIES = pytest.mark.parametrize("delivery", [{}, USAGE], ids=["unstreamed", "streamed"])


def scheduled(name):
    return "--scheduler-cls", f"tests.schedulers.{name}"


def decode_only(scheduler, *args):
    return Wanted("decode", args=(*scheduled(scheduler), *args), env=(("KVBATON_DECODE_ONLY", "1"),))


@contextmanager
def serving(pool, *wanted):
    plain, prefill, decode = pool.get(*wanted)
    with engines.router([prefill], [decode], codec="none") as url:
        yield SimpleNamespace(plain=plain, prefill=prefill, decode=decode, url=url)
        assert decode.is_up()
        engines.wait_idle(prefill, decode)
        engines.until(lambda: not router_counts(SimpleNamespace(url=url), "inflight"), "an idle router")


@pytest.fixture
def servers(pool):
    """Decode ends a preempted request as vllm-ascend does."""
    wanted = engines.PLAIN, engines.PREFILL, decode_only("Recomputing", *CRAMPED, *engines.TOOLS)
    with serving(pool, *wanted) as servers:
        yield servers


@pytest.fixture(scope="module")
def parsing(tiny, tmp_path_factory):
    """The flags for both parsers, with a tokenizer that has their tags."""
    folder = tmp_path_factory.mktemp("tokenizer")
    for file in Path(tiny("six-heads")).glob("*"):
        if file.suffix != ".safetensors":
            shutil.copy(file, folder)
    tags = {3: "<think>", 4: "</think>", 5: "<tool_call>", 6: "</tool_call>"}
    described = json.loads((folder / "tokenizer.json").read_text())
    for token in described["added_tokens"]:
        if tag := tags.get(token["id"]):
            described["model"]["vocab"][tag] = described["model"]["vocab"].pop(token["content"])
            token.update(content=tag, special=False)
    (folder / "tokenizer.json").write_text(json.dumps(described))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    parsers = (
        "--reasoning-parser",
        "qwen3",
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "qwen3_coder",
    )
    return SimpleNamespace(args=("--tokenizer", str(folder), *parsers), encode=tokenizer.encode)


@pytest.fixture
def parsed(pool, parsing):
    """Decode has vLLM's own preemption, so it is our connector that keeps it from prefilling."""
    args = (*scheduled("Scripted"), *parsing.args)
    wanted = (
        Wanted("plain", args=(*args, "--middleware", "kvbaton.engine.upstream.UpstreamRoutes")),
        Wanted("prefill", args=args),
        decode_only("DecodeOnly", *parsing.args),
    )
    with serving(pool, *wanted) as servers:
        yield servers


def preempted(body, after, **more):
    return salted(body | {"vllm_xargs": {"preempt_after": after, **more}})


def assert_same(ours, plain):
    assert comparable(ours) == comparable(plain, lambda number: pytest.approx(number, abs=2e-3))


def same_answer(servers, body):
    ours = ask(servers.url, body)
    assert_same(ours, ask(servers.plain.url, body))
    return ours


def chunks(url, body):
    """A stream's payloads, `[DONE]` included."""
    text = httpx.post(url + path_of(body), json=body | USAGE, timeout=120).text
    payloads = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def test_answers_survive_a_full_cache_and_a_failed_handover(servers):
    long = {"max_tokens": 150, "ignore_eos": True}
    bodies = [salted(prompt | long | delivery) for prompt in SHORT.values() for delivery in ({}, USAGE)]
    with ThreadPoolExecutor(2 * len(bodies)) as threads:
        ours = threads.map(ask, [servers.url] * len(bodies), bodies)
        plain = threads.map(ask, [servers.plain.url] * len(bodies), bodies)
        assert_same(list(ours), list(plain))
    assert router_counts(servers, "preemptions")["resumed"]
    assert not router_counts(servers, "failures")

    servers.decode.ranks("fail_reads", 0, 1)
    try:
        same_answer(servers, preempted(SHORT["chat"] | USAGE | {"max_tokens": 6}, 3))
    finally:
        servers.decode.ranks("mend")
    assert router_counts(servers, "failures") == {"transfer": 1}
    assert not router_counts(servers, "fallbacks")


RESUMED = {
    "no limit": SHORT["text"],
    "chat": SHORT["chat"] | {"max_completion_tokens": 8},
    "min_tokens": SHORT["text"] | {"max_tokens": 12, "min_tokens": 7, "logit_bias": {"2": 100}},
    "token ids": SHORT["chat"] | {"max_tokens": 8, "return_token_ids": True},
    "echo": SHORT["text"] | {"max_tokens": 8, "echo": True},
    "truncation": TEXT | {"max_tokens": 8, "truncate_prompt_tokens": 150},
    "repetition penalty": SHORT["text"] | {"max_tokens": 8, "repetition_penalty": 1.5},
    "a seed with no sampling": SHORT["text"] | {"max_tokens": 8, "seed": 1},
    "an optional tool": SHORT["chat"] | {"max_tokens": 8, "tools": TOOLS},
    "a stream interval": SHORT["text"] | {"max_tokens": 12, "stream_interval": 2},
}


@pytest.mark.slow
@DELIVERIES
@pytest.mark.parametrize("name", RESUMED)
def test_a_preempted_request_goes_on_from_its_tokens(servers, name, delivery):
    before = servers.decode.received_tokens()
    answer = same_answer(servers, preempted(RESUMED[name] | delivery, 3))
    resumes = router_counts(servers, "preemptions")["resumed"]
    assert resumes >= 2
    assert servers.decode.received_tokens() - before >= answer["usage"]["prompt_tokens"] - 1
    assert not router_counts(servers, "failures")


INEXACT = {
    "seeded sampling": {"temperature": 1, "seed": 7},
    "a presence or frequency penalty": {"frequency_penalty": 1},
    "a grammar": {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    "`bad_words`": {"bad_words": ["two words"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", INEXACT)
def test_what_cannot_be_resumed_exactly_ends_with_the_cause(servers, cause, monkeypatch):
    monkeypatch.setattr(resume, "PAUSE_SECONDS", (0, 0))
    body = preempted(SHORT["chat"] | INEXACT[cause] | {"max_tokens": 12}, 2)
    with pytest.raises(openai.InternalServerError, match="3 times in a row"):
        ask(servers.url, body)
    assert router_counts(servers, "preemptions") == {"restarted": 2, "failed": 1}
    # A stream starts again too, if its preemption is read along with its first token.
    last = chunks(servers.url, preempted(body | {"max_tokens": 100, "min_tokens": 100}, 8))[-1]
    assert cause in last["error"]["message"] or "in a row" in last["error"]["message"]


@pytest.mark.slow
@DELIVERIES
@pytest.mark.parametrize("prompt", SHORT)
def test_a_preemption_before_the_first_token_is_no_empty_answer(servers, prompt, delivery, monkeypatch):
    monkeypatch.setattr(resume, "PAUSE_SECONDS", (0,))
    with pytest.raises(openai.InternalServerError, match="2 times in a row with no progress"):
        ask(servers.url, preempted(SHORT[prompt] | delivery, 0))


@pytest.mark.slow
@DELIVERIES
def test_what_no_handover_can_serve_runs_on_prefill(servers, delivery):
    same_answer(servers, salted({"prompt": [500], "max_tokens": 4} | delivery))
    same_answer(servers, salted(CHAT | {"max_tokens": 4, "n": 2, "temperature": 1, "seed": 1} | delivery))
    servers.decode.ranks("fail_reads", 0, 2)
    try:
        same_answer(servers, salted(SHORT["text"] | delivery))
    finally:
        servers.decode.ranks("mend")
    assert router_counts(servers, "fallbacks") == {"leg_refused": 1, "unsplittable": 1, "failed": 1}


@pytest.mark.slow
def test_the_probe_passes_and_invalid_requests_get_one_engines_errors(servers):
    assert engines.call(f"{servers.url}/probe", {"prefill": "prefill-0", "decode": "decode-0"})[1][
        "verdict"
    ] == "pass"  # fmt: skip
    for body in ({}, {"messages": [{"content": "Hello"}]}, SHORT["text"] | {"min_tokens": 99}):
        ours, plain = (engines.call(url + path_of(body), body) for url in (servers.url, servers.plain.url))
        assert ours == plain
        assert ours[0] == 400


@pytest.mark.slow
def test_the_fake_workers_marks_are_a_real_ones(servers):
    body = preempted(SHORT["text"] | {"stream": True}, 0) | {"kvbaton_resume": {"steps": []}}
    _, given_back = engines.call(f"{servers.decode.url}/v1/completions", body)
    assert given_back.encode() == fake.marked(fake.preemption("recomputed"), "") + fake.DONE
    _, text = engines.call(f"{servers.prefill.url}/v1/completions", body | {"return_token_ids": True})
    first = text.partition("\n")[0]
    tokens = json.loads(first.removeprefix("data: "))["choices"][0]["token_ids"]
    assert text.encode().startswith(fake.marked(f"{first}\n\n".encode(), f"{tokens},"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "problem"),
    [
        ({"steps": [[10**7]]}, "which this model lacks"),
        ({"steps": [[-1]]}, "is not valid"),
        ({"steps": [[5]] * 16}, "allows no more"),
    ],
)
def test_a_worker_refuses_tokens_that_would_kill_its_engine(servers, asked, problem):
    status, answer = engines.call(f"{servers.prefill.url}/v1/completions", TEXT | {"kvbaton_resume": asked})
    assert status == 400
    assert problem in answer["error"]["message"]


CALL = (
    "<think>Wohin? 東京 🙂</think>I pick.<tool_call>\n<function=pick>\n<parameter=zebra>\n東 a\n"
    "</parameter>\n<parameter=apple>\ntrue\n</parameter>\n</function>\n</tool_call><|im_end|>"
)
WORDS = "Grüße 🙂🙂 aus 東京, all recomputed by END OF TEXT and more<|im_end|>"
SCRIPTED = {
    "reasoning and a tool call": (CALL, SHORT["chat"] | {"tools": TOOLS}),
    "hidden reasoning": (CALL, SHORT["chat"] | {"tools": TOOLS, "include_reasoning": False}),
    "characters of several tokens": (WORDS, SHORT["text"]),
    "a stop string": (WORDS, SHORT["text"] | {"stop": ["END OF TEXT", "東 "]}),
    "the stop string `recomputed`": (WORDS, SHORT["text"] | {"stop": "recomputed"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTED)
def test_text_and_parsers_are_whole_with_a_join_after_every_token(parsed, parsing, name):
    text, fields = SCRIPTED[name]
    body = fields | {"max_tokens": 100}
    script = parsing.encode(text).ids
    *ours, done = chunks(parsed.url, preempted(body, 1, script=script))
    *plain, _ = chunks(parsed.plain.url, preempted(body, 1, script=script))
    answer = joined(ours)
    assert done == "[DONE]"
    assert_same(answer, joined(plain))
    assert len({(chunk["id"], chunk["created"]) for chunk in ours}) == 1
    assert str(ours).count("'role'") == ("messages" in body)
    # No join follows the last token, nor one that begins a block, where decode goes on from its prefix cache.
    assert router_counts(parsed, "preemptions")["resumed"] >= answer["usage"]["completion_tokens"] - 2
    if text is CALL:
        (call,) = answer["choices"][0]["delta"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"zebra": "東 a", "apple": True}
        assert str(ours).count(call["id"]) == 1
        assert ("Wohin" in str(answer)) == body.get("include_reasoning", True)
    same_answer(parsed, preempted(body, 5, script=script))
    assert not router_counts(parsed, "failures")


@pytest.mark.slow
@pytest.mark.parametrize("asked", [SHORT["text"] | {"logprobs": 2}, SHORT["chat"] | {"logprobs": True}])
def test_a_streams_logprobs_go_on_across_a_join(parsed, asked):
    same_answer(parsed, preempted(asked | USAGE | {"max_tokens": 8}, 3))
    assert router_counts(parsed, "preemptions")["resumed"] >= 2


@pytest.mark.slow
def test_an_engine_with_no_connector_joins_a_router_that_never_splits(parsed):
    """As Ascend's are started for `split: never`."""
    body = salted(SHORT["chat"] | {"max_tokens": 4})
    with engines.router([], [parsed.plain], split="never") as url:
        assert_same(ask(url, body), ask(parsed.prefill.url, body))
    engines.until(lambda: activity_of(engines.call(f"{parsed.plain.url}/metrics")[1]).idle, "no activity")
