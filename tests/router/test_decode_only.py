"""Resumed answers against one plain engine's, on a real decode worker that dies if it is made to prefill."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
import tokenizers

from kvbaton.cli.activity import activity_of
from kvbaton.cli.guard import GRACE_SECONDS
from kvbaton.router.answering import resume
from kvbaton.router.workers import admission
from tests import engines
from tests.engines import Wanted
from tests.router import fake_worker as fake
from tests.router.breaking import Breaks, breaking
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
COUNTED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def decode_only(scheduler, *args):
    args = ("--scheduler-cls", f"tests.router.crowding.{scheduler}", *CRAMPED, *args)
    return Wanted("decode", args=args, env=(("KVBATON_DECODE_ONLY", "1"),))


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
    wanted = engines.PLAIN, engines.PREFILL, decode_only("Recomputing", *engines.TOOLS)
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
def with_parsers(parsing):
    """Decode has vLLM's own preemption, so it is our connector that keeps it from prefilling."""
    args = ("--scheduler-cls", "tests.schedulers.Scripted", *parsing.args)
    return (
        Wanted("plain", args=(*args, "--middleware", "kvbaton.engine.upstream.UpstreamRoutes")),
        Wanted("prefill", args=args),
        decode_only("DecodeOnly", *parsing.args),
    )


@pytest.fixture
def parsed(pool, with_parsers):
    with serving(pool, *with_parsers) as servers:
        yield servers


@pytest.fixture
def crowded(monkeypatch):
    """The router too admits all that comes. It would otherwise keep the cache from ever filling."""
    monkeypatch.setattr(admission, "vacancies", lambda members, taken, wanted: wanted)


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
    text = httpx.post(url + path_of(body), json=body | COUNTED, timeout=120).text
    payloads = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def assert_same_events(ours, plain):
    """vLLM joins tokens when its reader lags, so single events are compared where they span the same ones."""

    def by_tokens(events):
        counts = [-1, *(event["usage"]["completion_tokens"] for event in events)]
        assert all(before < after for before, after in pairwise(counts[:-1]))  # the last is the usage alone
        return dict(zip(pairwise(counts), events, strict=True))

    assert ours[-1] == plain[-1] == "[DONE]", ours[-1]
    ours, plain = ours[:-1], plain[:-1]
    assert_same(joined(ours), joined(plain))
    assert len({(event["id"], event["created"]) for event in ours}) == 1
    assert str(ours).count("'role'") == str(plain).count("'role'")
    mine, theirs = by_tokens(ours), by_tokens(plain)
    shared = sorted(mine.keys() & theirs.keys())
    assert_same([mine[span] for span in shared], [theirs[span] for span in shared])
    print(f"{len(shared)} of the baseline's {len(plain)} events were compared singly")
    return joined(ours)


def test_answers_survive_a_full_cache_and_a_failed_handover(servers, crowded):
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
    "`frequency_penalty`": {"frequency_penalty": 1},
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
    ours, plain = (chunks(url, preempted(body, 1, script=script)) for url in (parsed.url, parsed.plain.url))
    answer = assert_same_events(ours, plain)
    # No join follows the last token, nor one that begins a block, where decode goes on from its prefix cache.
    assert router_counts(parsed, "preemptions")["resumed"] >= answer["usage"]["completion_tokens"] - 2
    if text is CALL:
        (call,) = answer["choices"][0]["delta"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"zebra": "東 a", "apple": True}
        assert str(ours).count(call["id"]) == 1
        assert ("Wohin" in str(answer)) == body.get("include_reasoning", True)
    same_answer(parsed, preempted(body, 5, script=script))
    assert not router_counts(parsed, "failures")
    print(router_counts(parsed, "preemptions"))


@pytest.mark.slow
def test_parsed_streams_survive_a_full_cache(parsed, parsing, crowded):
    text = CALL.replace("Wohin?", "Wohin, und warum? " * 12)
    body = SHORT["chat"] | {
        "tools": TOOLS,
        "max_tokens": 300,
        "vllm_xargs": {"script": parsing.encode(text).ids},
    }
    plain = chunks(parsed.plain.url, salted(body))
    with ThreadPoolExecutor(8) as threads:
        for ours in threads.map(lambda _: chunks(parsed.url, salted(body)), range(8)):
            assert assert_same_events(ours, plain)["choices"][0]["finish_reason"] == "tool_calls"
    print(counts := router_counts(parsed, "preemptions"))
    assert counts["resumed"]
    assert router_counts(parsed, "requests") == {"served": 8}
    assert not any(router_counts(parsed, name) for name in ("failures", "fallbacks", "interruptions"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [("reasoning and a tool call", "always"), ("hidden reasoning", "always"), ("a stop string", "never")],
)
def test_a_stream_is_whole_though_its_connection_keeps_breaking(parsed, parsing, name, split, monkeypatch):
    monkeypatch.setattr(resume, "MAX_INTERRUPTIONS", 100)
    text, fields = SCRIPTED[name]
    body = fields | {"max_tokens": 100, "vllm_xargs": {"script": parsing.encode(text).ids}}
    prefills, decode = ([parsed.prefill], parsed.decode) if split == "always" else ([], parsed.plain)
    with (
        breaking(decode, breaks := Breaks(stride=4)) as proxy,
        engines.router(prefills, [proxy], codec="none", split=split) as url,
    ):
        assert_same_events(chunks(url, salted(body)), chunks(parsed.plain.url, salted(body)))
        router = SimpleNamespace(url=url)
        assert router_counts(router, "interruptions")["resumed"] >= 2
        assert not breaks.endings
        assert not any(router_counts(router, name) for name in ("failures", "fallbacks"))


def endless_calls(parsing):
    """A script with no end token begins again."""
    script = parsing.encode(CALL.removesuffix("<|im_end|>")).ids
    return SHORT["chat"] | {"tools": TOOLS, "max_tokens": 380, "vllm_xargs": {"script": script}}


def struck(engine, answer, strike):
    """`answer()`, with `strike()` once the engine has made a whole tool call of it."""

    def generated():
        return engines.metrics(engine.url)("vllm:generation_tokens_total")

    before = generated()
    with ThreadPoolExecutor(1) as threads:
        result = threads.submit(answer)
        engines.until(lambda: generated() > before + 80, "a tool call")
        strike()
        return result.result()


@pytest.mark.slow
def test_an_aborted_answer_is_not_taken_for_a_finished_tool_call(parsed, parsing):
    def abort():
        assert engines.call(f"{parsed.decode.url}/abort_requests", {})[1]["aborted"] == 1

    body = endless_calls(parsing)
    ours = struck(parsed.decode, lambda: ask(parsed.url, salted(body)), abort)
    assert_same(ours, ask(parsed.plain.url, salted(body)))
    assert router_counts(parsed, "failures") == {"decode": 1}

    ours = struck(parsed.decode, lambda: chunks(parsed.url, salted(body)), abort)
    assert_same_events(ours, chunks(parsed.plain.url, salted(body)))
    assert router_counts(parsed, "interruptions") == {"resumed": 1}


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


@pytest.mark.slow
def test_a_stream_outlives_a_drain_that_runs_out_of_time(pool, with_parsers, parsing):
    """Last, since it ends decode as `cli/guard.py` does. Prefill is then the only one left to go on."""
    plain, prefill, decode = pool.get(*with_parsers)

    def end():
        os.killpg(decode.process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            decode.process.wait(GRACE_SECONDS)
        pool.stop(decode.wanted)

    body = endless_calls(parsing)
    with engines.router([prefill], [decode], codec="none") as url:
        assert_same_events(
            struck(decode, lambda: chunks(url, salted(body)), end), chunks(plain.url, salted(body))
        )
        assert router_counts(SimpleNamespace(url=url), "interruptions") == {"resumed": 1}
    engines.wait_idle(prefill)
