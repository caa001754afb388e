"""What the router knows of real engines' caches is what those engines then find in them."""

import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.protocol import routes
from kvbaton.protocol.descriptor import HEADROOM_TOKENS
from kvbaton.protocol.prefixes import STRIDE
from tests.engine.handover import Attempt, request, tokens
from tests.engine.test_transfer import post_and_stay
from tests.engines import DECODE, DECODE_2, MODEL, PREFILL, Engine, Wanted, call, metrics, until, wait_idle
from tests.following import following

pytestmark = pytest.mark.engine(turn=1)

TEXT = "The runner passes the baton to the next one. " * 40
SCHEMA = {"type": "object", "properties": {"image": {"type": "string"}}}
TOOL = {"name": "run", "description": TEXT[:300]}
USER = [{"role": "user", "content": TEXT}]
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1, "truncate_prompt_tokens": 300},
    "/v1/chat/completions": {
        "messages": USER,
        "tools": [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}],
        "max_tokens": 1,
    },
    "/v1/responses": {"instructions": "Be brief.", "input": TEXT, "max_output_tokens": 1},
    "/v1/messages": {"system": "Be short.", "messages": USER, "max_tokens": 1},
}


@pytest.fixture
def engines(pool):
    """Their blocks are of 128, 128 and 64 tokens."""
    return pool.get(PREFILL, DECODE, DECODE_2)


def hits(engine, body, **headers):
    """Run it whole. Returns the engine's own count of cached tokens, in whole strides."""
    status, answer = call(f"{engine.url}/v1/completions", {**body, "max_tokens": 1}, headers=headers)
    assert status == 200, answer
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"] // STRIDE * STRIDE


def holds(view, body, expected):
    prompt = view.prompt(body)
    until(lambda: view.held(prompt) == expected, f"the index to show {expected}")


def test_computed_and_received_blocks_show_whatever_the_block_size(engines):
    prefill, decode, other = engines
    body = request(tokens(600))
    fork = {**body, "prompt": body["prompt"][:330] + tokens(300, seed=1)}
    with following(*engines) as view:
        Attempt(prefill, other, body).check(sent=599)
        holds(view, body, [512, 0, 512])
        holds(view, fork, [256, 0, 256])
        holds(view, {**body, "cache_salt": "another"}, [0, 0, 0])
        assert [hits(engine, fork) for engine in engines] == [256, 0, 256]
        holds(view, fork, [512, 512, 512])
        holds(view, body, [512, 256, 512])
    with following(*engines) as late:
        assert late.held(late.prompt(body)) == [512, 256, 512]
    assert hits(decode, body) == 256


@pytest.mark.parametrize("path", BODIES)
def test_each_api_is_rendered_as_the_engine_runs_it_and_nothing_is_generated(engines, path):
    engine, body = engines[0], {"model": MODEL, "cache_salt": uuid.uuid4().hex, **BODIES[path]}
    with following(engine) as view:
        wait_idle(engine)
        before = metrics(engine.url)("vllm:prompt_tokens_total")
        prompt = view.prompt({**body, "stream": True}, path)
        assert not prompt.is_text
        assert call(engine.url + path, body)[0] == 200
        until(lambda: view.held(prompt) == [(prompt.tokens - 1) // STRIDE * STRIDE], "its blocks")
        assert metrics(engine.url)("vllm:prompt_tokens_total") - before == prompt.tokens > 2 * STRIDE


@pytest.mark.parametrize(
    "content",
    [5, [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]],
    ids=["bad", "media"],
)
def test_a_body_that_is_not_rendered_goes_by_its_text(engines, content):
    with following(engines[0]) as view:
        body = {"messages": [*USER, {"role": "user", "content": content}]}
        assert view.prompt(body, "/v1/chat/completions").is_text


def test_the_feed_and_the_prompt_need_the_secret(engines):
    url = engines[0].url
    assert call(url + routes.FEED_PATH)[0] == 403
    assert call(f"{url}{routes.PROMPT_PATH}?/v1/completions", {"prompt": TEXT})[0] == 403


def test_evictions_and_the_reset_of_an_idle_engine_show(engines):
    engine = engines[1]
    with following(engine) as view:
        size = view.members[0].descriptor.cache_tokens
        # vLLM then reports the blocks that it reuses as stored.
        first = request(tokens(1025), vllm_xargs={"kv_cache_report_mode": "full"})
        assert [hits(engine, first), hits(engine, first)] == [0, 1024]
        # These fill all but three blocks, with one at a time for a last token.
        rest = size - 4 * STRIDE
        for count in (min(2048, rest - done) for done in range(0, rest, 2048)):
            hits(engine, last := request(tokens(count + 1)))
        holds(view, first, [3 * STRIDE])
        assert hits(engine, first) == 3 * STRIDE
        holds(view, first, [1024])
        wait_idle(engine)
        assert call(f"{engine.url}/reset_prefix_cache", method="POST")[0] == 200
        holds(view, first, [0])
        holds(view, last, [0])


def test_room_counts_a_request_that_waits_and_comes_back_when_it_leaves(engines):
    prefill, decode, _ = engines
    with following(decode) as view:
        about = view.members[0].descriptor
        assert (about.seats, about.prefixes) == (16, "reported")
        until(lambda: view.free() == [about.cache_tokens], "an empty cache")
        attempt = Attempt(prefill, decode, request(tokens(1000), max_tokens=2000))
        client = post_and_stay(decode.url, attempt.decode_body())
        until(lambda: view.free() == [about.cache_tokens - 1000 - HEADROOM_TOKENS], "the request to count")
        client.close()
        until(lambda: view.free() == [about.cache_tokens], "the room to come back")
    wait_idle(prefill, decode)


@pytest.mark.slow
@pytest.mark.engine(turn=7)
def test_each_data_parallel_rank_reports_its_own_through_a_stop_and_a_restart(pool):
    wanted = Wanted("decode", args=("--block-size", "256"), fields='{"dataParallel": 2}')
    (engine,) = pool.get(wanted)
    body = request(tokens(700))
    with following(engine) as view:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda _: hits(engine, body, **{"x-data-parallel-rank": "1"}), range(3)))
        holds(view, body, [0, 512])
        assert [hits(engine, body, **{"x-data-parallel-rank": rank}) for rank in "01"] == [0, 512]
        holds(view, body, [512, 512])
        prompt = view.prompt(body)
        os.kill(engine.process.pid, signal.SIGTERM)
        until(lambda: engine.process.poll() is not None, "the engine to exit", 60)
        until(lambda: view.free() == [None, None], "the feed to be missed")
        assert view.held(prompt) == [0, 0]
        pool.stop(wanted)
        again = Engine(wanted, engine.folder, engine.log, int(engine.url.rpartition(":")[2]))
        try:
            until(lambda: again.is_up() and None not in view.free(), "the next process's feed", 400)
            assert view.held(prompt) == [0, 0]
            assert hits(again, body, **{"x-data-parallel-rank": "0"}) == 0
            holds(view, body, [512, 0])
        finally:
            again.stop()
